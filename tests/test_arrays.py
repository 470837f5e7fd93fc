import zipfile

import numpy as np
import pytest
import torch
from helpers import Wrapped, patterns, picture, trained_net
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

import bandprobe as bp

THREAT = bp.Threat(0.03)


def as_bytes(x):
    return (x * 255).round().byte()


FORMS = {
    "uint8": lambda x, y: (as_bytes(x), y),
    "numpy channels last": lambda x, y: (as_bytes(x).permute(0, 2, 3, 1).numpy(), y.numpy()),
    "float64 array, int32": lambda x, y: (x.double().numpy(), y.int()),
    "list of labels": lambda x, y: (x, y.tolist()),
    "list of images": lambda x, y: (list(x), list(y)),
    "column of floats": lambda x, y: (x, y[:, None].float()),
    "one-hot": lambda x, y: (x, one_hot(y)),
    "dataset": TensorDataset,
    "pillow dataset": lambda x, y: [(picture(image), int(label)) for image, label in zip(x, y, strict=True)],
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=5),
    "loader of dicts": lambda x, y: DataLoader([{"image": a, "label": b} for a, b in zip(x, y, strict=True)], 7),
    "generator": lambda x, y: zip(x, y, strict=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_same_data(form, net, data):
    wanted, result = (bp.evaluate(net, each, THREAT, attack="pgd(5)") for each in (data, FORMS[form](*data)))
    assert torch.equal(result.robust, wanted.robust) and 0 < wanted.robust_accuracy < 1
    torch.testing.assert_close(result.adversarial.float(), wanted.adversarial)


def test_a_stream_longer_than_a_shard_keeps_its_order(net):
    x, y = patterns(1100)
    wanted = bp.evaluate(net, (x, y), THREAT, attack="pgd(1)").adversarial
    assert torch.equal(
        bp.evaluate(net, DataLoader(TensorDataset(x, y), 300), THREAT, attack="pgd(1)").adversarial, wanted
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: ((x - 0.5) / 0.25, y), "look normalised.*mean="),
        (lambda x, y: (x * 255, y), "Divide them by 255"),
        (lambda x, y: (x.index_fill(0, y[:1], torch.nan), y), "NaN"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: DataLoader([]), "no images"),
        (lambda x, y: (x, y[:5]), "24 images and 5 labels"),
        (lambda x, y: (x, y + 1), "count from 1"),
        (lambda x, y: (x, y - 1), "run from -1 to 2"),
        (lambda x, y: (x, y + 0.5), "whole numbers"),
        (lambda x, y: TensorDataset(x * 255, y), "Divide them by 255"),
    ],
)
def test_bad_arrays(spoil, message, net, data):
    with pytest.raises(bp.InputError, match=message):
        bp.evaluate(net, spoil(*data), THREAT)


def test_rounding_error_from_undoing_a_normalisation_is_accepted(net, data):
    data[0][0, 0, 0, 0] = -3e-8
    assert bp.evaluate(net, data, THREAT, attack="fgsm").adversarial.min() >= 0


@pytest.mark.parametrize("shape", [(1, 12, 12), (4, 9, 13), (3, 5, 17)])
def test_other_shapes(shape):
    x, y = patterns(8, shape=shape)
    result = bp.evaluate(trained_net(shape=shape), (x.squeeze(1), y), bp.Threat(0.3, band="low(4)"), defense="jpeg")
    assert result.adversarial.shape == x.shape and result.robust_accuracy == 0 < result.clean_accuracy


def test_one_image_and_all_images_wrong(net, data):
    x, y = data
    assert bp.evaluate(net, (x[0], y[0]), bp.Threat(0.3)).success_rate == 1
    result = bp.evaluate(net, (x[:6], (y[:6] + 1) % 4), THREAT)
    assert (result.clean_accuracy, result.robust_accuracy, result.success_rate) == (0, 0, 0)
    assert torch.equal(result.adversarial, x[:6])


def test_accuracy_near_chance_stops_the_run_with_evidence():
    net, (x, y) = trained_net(8), patterns(96, classes=8)
    picky = Wrapped(net, lambda x: (x * 0.5 + 0.5) * (x.amin((1, 2, 3), keepdim=True) < 0))  # blind to [0, 1] input
    cases = [
        (net, (x[y > 0], y[y > 0] - 1), "off by one: adding 1 gives (9.|100)%"),
        (net, (x, (3 * y + 1) % 8), "class order looks wrong: reading label 0 as class 5"),
        (picky, (x, y), "expect normalised input: --mean .* --std .* gives (9.|100)%"),
        (Wrapped(net, after=torch.zeros_like), (x, y), "near chance. Check the weights, the labels"),
    ]
    for model, data, cause in cases:
        with pytest.raises(bp.InputError, match=cause):
            bp.evaluate(model, data, THREAT, attack="noise")
        assert bp.evaluate(model, data, THREAT, attack="noise", checks=False).clean_accuracy < 0.2


def test_an_npz_and_its_limit(npz):
    x, y = patterns(64)
    batch = bp.load_data(npz, limit=10).peek(99)
    assert torch.equal(batch.images, x[:10]) and torch.equal(batch.labels, y[:10])
    assert bp.load_data(npz, size=20)[0][0].shape == (3, 20, 20)


def test_limit_samples_arrays_that_are_sorted_by_class():
    x, y = patterns(200)
    assert len(bp.load_data((x, y.sort().values), limit=20).all_labels().unique()) == 4


def test_bad_npz_files(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]), y=[0])
    np.savez(tmp_path / "named.npz", pictures=np.zeros((2, 4, 4)), answers=[0, 1])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:200])
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = 2**40
    for name, cause in {
        "pickled": "Cannot read",
        "named": "Name the images x",
        "cut": "Cannot read",
        "huge": "limit is 8",
    }.items():
        with pytest.raises(bp.InputError, match=cause):
            bp.load_data(tmp_path / f"{name}.npz")


def test_named_data_sets_take_their_split(monkeypatch):
    class Fake:
        def __init__(self, root, train, download):
            self.data, self.targets, self.classes = np.zeros((3 + train, 32, 32, 3), "uint8"), [1] * (3 + train), "ab"

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Fake)
    assert [len(bp.load_data(name)) for name in ("cifar10", "CIFAR10:train")] == [3, 4]
    with pytest.raises(bp.InputError, match="Did you mean 'cifar10'"):
        bp.load_data("cifar-10")


def test_joined_data_sets_keep_their_class_names(net, tmp_path):
    def part(*names):
        dataset = torch.utils.data.TensorDataset(torch.zeros(2, 3, 12, 12), torch.tensor([0, 1]))
        dataset.class_to_idx = {name: index for index, name in enumerate(names)}
        return dataset

    assert bp.load_data(part("cat", "yak") + part("cat", "yak")).class_names == ("cat", "yak")
    with pytest.raises(bp.InputError, match="both 'dog' and 'yak'"):
        bp.load_data(part("cat", "yak") + part("cat", "dog"))


def test_class_names_stored_as_bytes(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((2, 3, 8, 8)), y=[0, 1], classes=[b"yak", "éland".encode()])
    assert bp.load_data(tmp_path / "d.npz").class_names == ("yak", "éland")


def test_a_name_under_an_unknown_key_may_be_a_label():
    item = {"image": torch.zeros(3, 8, 8), "path": "a/b", "caption": "A yak."}
    assert bp.load_data([item] * 3).peek(1).labels is None
    with pytest.raises(bp.InputError, match=r"'species'.* may hold the labels"):
        bp.load_data([item | {"species": "yak"}] * 3).peek(1)


def test_options_for_loaded_data_are_applied_once_or_refused(data, folder):
    x, y = data
    for form in ((x, y + 1), TensorDataset(x, y + 1)):
        again = bp.load_data(bp.load_data(form, size=6, first_label=1), size=(6, 6), first_label=1)
        assert torch.equal(again.all_labels(), y) and again[0][0].shape == (3, 6, 6)
    for form in (folder, TensorDataset(x, y)):
        for name in ("size", "first_label"):
            with pytest.raises(bp.InputError, match=f"loaded already. Give {name}"):
                bp.load_data(bp.load_data(form), **{name: 6})
