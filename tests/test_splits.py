import re
import shutil

import numpy as np
import pytest
import torch
from helpers import patterns, save_folder
from torch.utils.data import TensorDataset

import bandprobe as bp
from bandprobe.data.matching import shift_remedy
from bandprobe.data.overlap import check_disjoint

TRAIN, TEST = patterns(12, 1), patterns(8, 2)


def holds(data, wanted):
    batch = data.peek(99)
    return torch.equal(batch.images, wanted[0]) and torch.equal(batch.labels, wanted[1])


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "trainX trainY testX testY",
        "x y X_test Y_test",
    ],
)
def test_archives_and_npy_folders_honour_the_split(names, tmp_path):
    arrays = dict(zip(names.split(), (*TRAIN, *TEST), strict=True))
    np.savez(tmp_path / "d.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    for path in (tmp_path / "d.npz", tmp_path):
        assert holds(bp.load_data(path), TEST) and holds(bp.load_data(path, split="train"), TRAIN)
    assert holds(bp.load_data(tmp_path / f"{names.split()[0]}.npy"), TRAIN)


@pytest.mark.parametrize(("held", "asked"), [("train", "test"), ("test", "train")])
def test_the_other_split_is_used_only_when_it_is_named(held, asked, tmp_path):
    np.savez(tmp_path / "d.npz", **{f"x_{held}": TEST[0], f"y_{held}": TEST[1]})
    with pytest.raises(bp.InputError, match="holds no t") as stop:
        bp.load_data(tmp_path / "d.npz", split=asked)
    data = bp.load_data(str(stop.value).split()[-1], split=asked)
    assert holds(data, TEST) and data.origin == (tmp_path / "d.npz",)


def test_labels_never_come_from_another_split(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=TEST[0], y_train=TEST[1], x_test=TEST[0])
    with pytest.raises(bp.InputError, match="labels y_test"):
        bp.load_data(tmp_path / "d.npz")


def test_npy_pairs(tmp_path):
    np.save(images := tmp_path / "fog.npy", TEST[0])
    assert bp.load_data(images).all_labels() is None
    np.save(tmp_path / "answers.npy", TEST[1])
    with pytest.raises(bp.InputError, match="give both") as stop:
        bp.load_data(images)
    assert holds(bp.load_data(re.search(r"both: (\S+)", str(stop.value))[1]), TEST)
    assert holds(bp.load_data((images, tmp_path / "answers.npy")), TEST)
    labels = (tmp_path / "answers.npy").rename(tmp_path / "labels.npy")
    assert holds(data := bp.load_data(images), TEST) and data.files() == [images, labels]
    np.save(labels, np.array([{}] * 8))
    with pytest.raises(bp.InputError, match=r"Cannot read .*labels\.npy"):
        bp.load_data(images)


def test_shared_images_are_found_in_any_form(tmp_path):
    x, y = patterns(40)
    train, files = bp.load_data((x[:30], y[:30])), save_folder(tmp_path / "a", x[20:], y[20:], "abcd")
    as_bytes = (x[20:] * 255).round().byte().permute(0, 2, 3, 1).numpy()
    for form in ((as_bytes, y[20:]), TensorDataset(x[20:].double(), y[20:]), files):
        with pytest.raises(bp.InputError, match="10 of the 20 test images are also training images"):
            check_disjoint(bp.load_data(form), train, "training")
    with pytest.raises(bp.InputError, match="20 of the 20"):
        check_disjoint(bp.load_data(files, size=8), bp.load_data(shutil.copytree(files, tmp_path / "b")), "training")
    assert check_disjoint(bp.load_data((x[30:], y[30:])), train, "training") == []


def test_a_few_natural_duplicates_only_give_a_note():
    x, y = patterns(2000)
    (note,) = check_disjoint(bp.load_data((x[997:], y[997:])), bp.load_data((x[:1000], y[:1000])), "training")
    assert note.startswith("3 of the 1,003")


@pytest.mark.parametrize(("first", "given"), [(0, 1), (1, 2), (1, 0), (-1, 0)])
def test_following_the_advice_on_shifted_labels_gives_the_right_ones(first, given):
    x, y = TRAIN
    for form in ((x, y + first), TensorDataset(x, y + first)):
        data = bp.load_data(form, first_label=given)
        option = re.search(r"first_label=(-?\d)", shift_remedy(data, data.all_labels(), given - first, 4))
        assert holds(bp.load_data(form, first_label=option and int(option[1])), TRAIN)


def test_a_last_label_that_stands_for_zero_is_not_blamed_on_an_option():
    x, y = TRAIN
    data = bp.load_data((x, torch.where(y == 0, 4, y)), first_label=1)
    assert re.match("If 4 stands for class 0.* write 0 for it, and leave out", shift_remedy(data, y, 1, 4))
