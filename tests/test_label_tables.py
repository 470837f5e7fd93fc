import pytest
import torch
from helpers import patterns, picture

import bandprobe as bp

TABLES = {
    "plain": "file,label\nimg/007.png,2\nimg/1e5.png,0\n",
    "semicolons, mark and CRLF": "\ufeffFile;LABEL\r\nimg/007.png;2\r\nimg/1e5.png;0\r\n",
    "tabs": "File Name\tClass\nimg/007.png\t2\nimg/1e5.png\t0",
    "title and blanks": "My labels, March\n,,\n,label,,filename\n\n,2,,img/007.png\n,,,\n,0,,img/1e5.png\n",
    "decimals": "file;label\nimg/007.png;2,0\nimg/1e5.png;0.0\n",
    "names": 'file, label\nimg/007.png, "Sea lion"\nimg/1e5.png, cat \n',
    "windows paths": "path,label\nimg\\007.png,2\nC:\\Users\\me\\img\\1E5.PNG,0\n",
    "ids": "id,label\n007,2\n1e5,0\n",
    "ids that lost their zeros": "id,label\n7,2\n1e5,0\n",
    "no header": "img/007.png,2\nimg/1e5.png,0\n",
    "an index column": ",id,image,label\n0,10,img/007.png,2\n1,11,img/1e5.png,0\n",
    "neurips": "ImageId,URL,TrueLabel,TargetClass\n007,x,3,1\n1e5,y,1,2\n",
}


@pytest.fixture
def load(tmp_path, net):
    (tmp_path / "img").mkdir()
    for name, image in zip(("007", "1e5"), patterns(2)[0], strict=True):
        picture(image).save(tmp_path / f"img/{name}.png")

    def read(content):
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return bp.load_data(tmp_path / "labels.csv", bp.load_model(net, classes="cat,dog,sea_lion,yak")).peek(9)

    return read


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_spreadsheets_save_them(form, load):
    batch = load(TABLES[form])
    assert batch.labels.tolist() == [2, 0] and torch.equal(batch.images, patterns(2)[0])
    assert (batch.targets is None) if form != "neurips" else batch.targets.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\nimg/007.png,2\nimg/gone.png,0\n", "line 3: there is no image 'img/gone.png'"),
        ("file,label\nimg/007.png,\n", "line 2, has no label"),
        ("file,label\nimg/007.png,1.5\n", "no class '1.5'"),
        ("file,label\nimg/007.png,1\nimg/1e5.png,NA\n", "Among numbers, the labels hold 'NA'"),
        ("file,label\nimg/007.png,1\nimg/007.png,2\n", "both '1' and '2'"),
        ("file,label\n", "lists no images"),
        ("a,b,c\n1,2,3\n", "no header"),
        ("", "no header"),
        ("file,label\nimg/007.png,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables(content, message, load):
    with pytest.raises(bp.InputError, match=message):
        load(content)


def test_the_neurips_table_works_as_it_is(real_data):
    batch = bp.load_data(real_data / "nips2017/dev_dataset.csv", limit=2).peek(2)
    assert (batch.labels.tolist(), batch.targets.tolist()) == ([305, 883], [778, 377])
