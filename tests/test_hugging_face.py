import io

import numpy as np
import pytest
import torch
from helpers import patterns, picture
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

import bandprobe as bp

datasets = pytest.importorskip("datasets")
NAMES = ["zebra", "ant", "yak", "bee"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def rows(seed=0, key="label", image="image", names=NAMES):
    """The data set numbers its classes in reverse."""
    x, y = patterns(24, seed)
    features = datasets.Features({image: datasets.Image(), key: datasets.ClassLabel(names=names[::-1])})
    return datasets.Dataset.from_dict({image: list(map(picture, x)), key: (3 - y).tolist()}, features)


def tensors(batch):
    return {"pixel_values": list(map(to_tensor, batch["image"])), "labels": batch["label"]}


def saved(data, path):
    data.save_to_disk(path)
    return path


def hub_folder(root):
    for split, seed in (("train", 1), ("validation", 0)):
        for shard in range(2):
            rows(seed).shard(2, shard).to_parquet(root / f"data/{split}-0000{shard}-of-00002.parquet")
    return root


def parquet(data, root):
    data.to_parquet(root / "a[1].tmp")
    return (root / "a[1].tmp").rename(root / "a[1].parquet")


def plain_parquet(root):
    x, y = patterns(24)
    files = [io.BytesIO() for _ in x]
    for image, file in zip(x, files, strict=True):
        picture(image).save(file, "PNG")
    columns = {"image": [file.getvalue() for file in files], "label": [NAMES[label] for label in y]}
    return parquet(datasets.Dataset.from_dict(columns), root)


FORMS = {
    "object": lambda root: rows(),
    "fine labels": lambda root: rows(key="fine_label", image="img").add_column("coarse_label", [0] * 24),
    "own names": lambda root: rows(key="species", image="photo"),
    "torch format": lambda root: rows().with_format("torch"),
    "loader": lambda root: DataLoader(rows().with_transform(tensors), 5),
    "streaming": lambda root: rows().to_iterable_dataset(),
    "splits": lambda root: datasets.DatasetDict(train=rows(1), test=rows()),
    "saved": lambda root: saved(rows(), root),
    "saved splits": lambda root: saved(datasets.DatasetDict(train=rows(1), test=rows()), root),
    "parquet": lambda root: parquet(rows(), root),
    "parquet of bytes and text": plain_parquet,
    "hub folder": hub_folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_give_the_result_of_the_arrays(form, net, data, tmp_path):
    model = bp.load_model(net, classes=NAMES)
    wanted, got = (bp.evaluate(model, each, bp.Threat(0.03), attack="fgsm") for each in (data, FORMS[form](tmp_path)))
    assert got.columns["label"].tolist() == data[1].tolist() and torch.equal(got.robust, wanted.robust)


def test_splits_of_a_folder(tmp_path):
    for data in (bp.load_data(hub_folder(tmp_path), split="train"), bp.load_data(f"{tmp_path}:train")):
        assert torch.equal(data.peek(24).images, patterns(24, 1)[0])
        assert data.identity() != bp.load_data(tmp_path).identity()
    with pytest.raises(bp.InputError, match=r"holds no test images.*data\['train'\]"):
        bp.load_data(datasets.DatasetDict(train=rows()))


def test_another_order_with_an_unknown_name_stops_until_the_names_are_given(net):
    names = ["zebra", "ant", "yak", "wasp"]
    data = rows(names=names)
    with pytest.raises(bp.InputError, match=r"another order.*'wasp'"):
        bp.evaluate(bp.load_model(net, classes=NAMES), data, bp.Threat(0), checks=False)
    assert bp.evaluate(bp.load_model(net, classes=names), data, bp.Threat(0)).clean_accuracy == 1


def test_labels_under_an_unknown_key_do_not_pass_for_none(data):
    items = [{"image": image, "image_id": 7, "digit": int(label)} for image, label in zip(*data, strict=True)]
    with pytest.raises(bp.InputError, match=r"\['digit'\] may hold the labels"):
        bp.load_data(items).peek(1)
    assert torch.equal(bp.load_data(items, label_column="digit").all_labels(), data[1])


def test_deep_images_and_array_columns(data):
    counts = np.arange(4080, 4096, dtype="uint16").reshape(4, 4)
    deep = datasets.Dataset.from_dict({"image": [Image.fromarray(counts)]})
    assert np.allclose(bp.load_data(deep, range=(0, 4095))[0][0], counts / 4095)
    features = datasets.Features(image=datasets.Array3D((3, 12, 12), "float32"), label=datasets.Value("int8"))
    arrays = datasets.Dataset.from_dict({"image": data[0].numpy(), "label": data[1].numpy()}, features)
    assert torch.equal(bp.load_data(arrays).peek(24).images, data[0])


def test_a_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "a.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(bp.InputError, match=r"Cannot read .*a\.parquet"):
        bp.load_data(tmp_path / "a.parquet")
