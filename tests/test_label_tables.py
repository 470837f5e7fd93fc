import openpyxl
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
    "spaces": "007.png 2\n1e5.png   0\n",
    "spaces and a name of two words": "img/007.png sea lion\nimg/1e5.png cat\n",
    "spaces under a header": "file label\n007.png 2\n1e5.png 0\n",
    "no header, and boxes": "007.png\t2\t0\t3\t44\t62\n1e5.png\t0\t5\t1\t40\t60\n",
    "no header, label first": "2,007.png\n0,1e5.png\n",
    "no header, row numbers": "7,007.png,2\n8,1e5.png,0\n",
    "one-hot by name": "image,yak,sea lion,cat\n007,0.0,1.0,0.0\n1e5,0.0,0.0,1.0\n",
    "one-hot with no header": "007.png,0,0,1,0\n1e5.png,1,0,0,0\n",
    "kaggle": "ImageId,PredictionString\n007,2 1 1 9 9 2 3 3 8 8 \n1e5,0 4 4 7 7 \n",
    "an unusual file column": "photo,label\n007.png,2\n1e5.png,0\n",
    "utf-16": "file\tlabel\r\n007.png\t2\r\n1e5.png\t0\r\n".encode("utf-16"),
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
        ("gone.png 1\n007.png 2\n", "line 1: there is no image 'gone.png'"),
        ("gone.png 1\nlost.png 2\n", "line 1: there is no image 'gone.png'"),
        ("gone,1\n007,2\n", "line 1: there is no image 'gone'"),
        ("image,cat,dog\n007,1,0\n1e5,1,1\n", "line 3, marks .* single 1"),
        ("image,cat,dog,yak\n007,NA,1,0\n1e5,0,0,1\n007,0,1,0\n", "line 2, marks .'cat': 'NA'"),
        ("image,cat,dog\n007,0,0\n", "line 2, marks no class"),
        ("id,breed\n007,cat\n", "only .'breed'.*--label-column"),
        ("007.png,1,0\n1e5.png,0,1\n", "several columns of 0 and 1"),
        ("1\n2\n3\n", "3 labels with no file names, and 2 images"),
    ],
)
def test_bad_tables(content, message, load):
    with pytest.raises(bp.InputError, match=message):
        load(content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_accents_in_each_encoding(encoding, load, net, tmp_path):
    (tmp_path / "img/007.png").rename(tmp_path / "img/bär.png")
    (tmp_path / "t.csv").write_text("file;label\nbär.png;thé\n1e5.png;œuf\n", encoding)
    assert bp.load_data(tmp_path, bp.load_model(net, classes="œuf,a,thé,b")).all_labels().tolist() == [2, 0]


def test_tables_beside_the_images_are_used(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the labels"])
    sheet = book.create_sheet("test")
    for row in (["Labels"], [], ["ID", None, "Class"], [7, None, 2.0], ["1e5", None, 0]):
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert bp.load_data(tmp_path).all_labels().tolist() == [2, 0]
    book.copy_worksheet(sheet)["C4"] = 3
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(bp.InputError, match="Name one") as stop:
        bp.load_data(tmp_path)
    assert bp.load_data(str(stop.value).split()[-1]).all_labels().tolist() == [2, 0]
    table = (tmp_path / "labels.xlsx").rename(tmp_path / "img/metadata.jsonl")
    table.write_text('{"file_name": "007.png", "label": 2}\n\n{"label": 0, "file_name": "1e5.png"}\n')
    assert bp.load_data(tmp_path / "img").all_labels().tolist() == [2, 0]
    table.rename(tmp_path / "img/labels.json")
    with pytest.raises(bp.InputError, match=r"labels\.json may hold the labels"):
        bp.load_data(tmp_path / "img")


def test_a_named_column_and_the_order_of_one_hot_columns(load, tmp_path):
    for text, column, labels in (
        ("id,width,grade\n007,12,2\n1e5,12,0\n", "Grade", [2, 0]),
        ("007.png,12,2\n1e5.png,12,0\n", 3, [2, 0]),
        ("image,age,z,y,x\n007,40,0,0,1\n1e5,50,1,0,0\n", None, [2, 0]),
    ):
        (tmp_path / "t.csv").write_text(text)
        assert bp.load_data(tmp_path, label_column=column).all_labels().tolist() == labels


@pytest.mark.parametrize("header", ["", "label\n"])
def test_labels_alone_are_paired_with_images_whose_order_is_plain(header, tmp_path):
    for number, image in enumerate(patterns(4)[0]):
        picture(image).save(tmp_path / f"{number}.png")
    (tmp_path / "labels.txt").write_text(header + "2\n0\n2\n1\n")
    batch = bp.load_data(tmp_path).peek(9)
    assert batch.labels.tolist() == [2, 0, 2, 1] and torch.equal(batch.images, patterns(4)[0])
    (tmp_path / "3.png").rename(tmp_path / "10.png")
    with pytest.raises(bp.InputError, match="sort differently"):
        bp.load_data(tmp_path)


def test_a_list_of_files_takes_its_classes_from_their_folders(folder):
    (folder / "list.txt").write_text("d/003.png\nb/001.png\n")
    assert bp.load_data(folder / "list.txt").all_labels().tolist() == [3, 1]


def test_a_table_that_contradicts_the_folders_stops_the_run(folder):
    (folder / "labels.csv").write_text("file,label\na/000.png,0\na/004.png,0\nb/001.png,1\n")
    assert len(bp.load_data(folder)) == 24
    (folder / "labels.csv").write_text("file,label\na/000.png,0\na/004.png,1\nb/001.png,1\n")
    with pytest.raises(bp.InputError, match="other classes than their folders"):
        bp.load_data(folder)


@pytest.mark.parametrize("place", ["ILSVRC/Data/CLS-LOC/val", "imagenet/val"])
def test_kaggles_imagenet_layout(place, tmp_path):
    (tmp_path / place).mkdir(parents=True)
    picture(patterns(1)[0][0]).save(tmp_path / place / "ILSVRC2012_val_00000001.JPEG")
    (tmp_path / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nILSVRC2012_val_00000001,n01443537 1 2 3 4 "
    )
    model = bp.load_model(torch.nn.Linear(1, 1000), classes=1000)
    assert bp.load_data(tmp_path / "LOC_val_solution.csv", model).all_labels().tolist() == [1]


def test_the_neurips_table_works_as_it_is(real_data):
    batch = bp.load_data(real_data / "nips2017/dev_dataset.csv", limit=2).peek(2)
    assert (batch.labels.tolist(), batch.targets.tolist()) == ([305, 883], [778, 377])


@pytest.mark.parametrize("text", ["0,1\n000.png,2\n001.png,0\n", ",0,1\n0,000.png,2\n1,001.png,0\n"])
def test_the_column_numbers_of_pandas_are_no_row(text, tmp_path):
    for index, image in enumerate(patterns(2)[0]):
        picture(image).save(tmp_path / f"00{index}.png")
    (tmp_path / "labels.csv").write_text(text)
    assert bp.load_data(tmp_path).all_labels().tolist() == [2, 0]


@pytest.mark.parametrize(
    ("column", "train", "test"), [("split", "Train", "test"), ("is_valid", False, True), ("is_training_image", 1, 0)]
)
def test_a_column_of_splits_keeps_training_images_out_of_an_evaluation(column, train, test, load, tmp_path):
    assert load(f"file,label,{column}\n007.png,2,{train}\n1e5.png,0,{test}\n").labels.tolist() == [0]
    for path in (tmp_path, tmp_path / "labels.csv"):
        training = bp.load_data(path, split="train")
        assert training.all_labels().tolist() == bp.load_data(training.name).all_labels().tolist() == [2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("img/gt.json", '{"007.png": 2, "1e5.png": 0}'),
        ("img/val_map.txt", "007.png 2\n1e5.png 0\n"),
        ("img.csv", "id,label\n007,2\n1e5,0\n"),
        ("img.lst", "0\t2.000000\t007.png\n1\t0.000000\t1e5.png\n"),
    ],
)
def test_labels_in_a_file_of_any_name_do_not_pass_for_none(name, text, load, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(bp.InputError, match="may hold their labels"):
        bp.load_data(tmp_path / "img")
    if not name.endswith(".json"):
        assert bp.load_data(tmp_path / name).all_labels().tolist() == [2, 0]


def test_a_column_that_only_mentions_a_train_is_no_split(load):
    assert load("file,label,type\n007.png,2,train\n1e5.png,0,bus\n").labels.tolist() == [2, 0]
