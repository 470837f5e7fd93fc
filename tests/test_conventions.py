"""Channel order, normalisation, class subsets and the options for data, through every command."""

import json
import re
import shlex

import numpy as np
import pytest
import torch
from helpers import NET, Wrapped, generator, patterns, save_folder, trained_net
from PIL import Image
from torch import nn

import bandprobe as bp
from bandprobe.core.fingerprints import fingerprint
from bandprobe.models.identity import ingredients

THREAT = bp.Threat(12 / 255)
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
CAFFE = torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)


def codes(result):
    return [each.code for each in result.findings]


def mostly_right(to_pixels, count=96, every=4):
    """A model that needs its own convention for one image in `every`, and gets the others right in any."""
    x, y = patterns(count, classes=2)
    marked = torch.arange(count) % (2 * every) < 2
    x[:, :, 0, :2] = x[:, :, 1, 0, None] = 0.5
    x[:, :, 0, 0], x[:, :, 1, 0] = (0.25 + 0.5 * each.float()[:, None] for each in (y, marked))
    x[:, :, 2, 0] = torch.tensor([0.1, 0.6, 0.9])

    def model(images):
        pixels = to_pixels(images)
        says, hard = (images[:, 0, row, 0] > images[:, 0, 0, 1] for row in (0, 1))
        confused = hard & ((pixels[:, :, 2, 0] - x[0, :, 2, 0]).abs().amax(1) > 0.002)
        return nn.functional.one_hot((says ^ confused).long(), 2).float()

    return model, (x, y)


def followed(error):
    flags = re.search(r": (--.*) gives", str(error))[1].split()
    numbers = {name: flags[flags.index(f"--{name}") + 1] for name in ("mean", "std") if f"--{name}" in flags}
    return {name: list(map(float, text.split(","))) for name, text in numbers.items()} | {"bgr": "--bgr" in flags}


@pytest.mark.parametrize(
    "to_pixels",
    [lambda x: x.flip(1), lambda x: x / 2 + 0.5, lambda x: x.flip(1) / 2 + 0.5, lambda x: x / 255,
     lambda x: x * IMAGENET[1] + IMAGENET[0], lambda x: (x + CAFFE).flip(1) / 255],
    ids=["bgr", "symmetric", "both", "bytes", "imagenet", "caffe"],
)  # fmt: skip
def test_a_better_convention_stops_the_run_above_half_right_and_its_remedy_works(to_pixels):
    model, data = mostly_right(to_pixels)
    with pytest.raises(bp.InputError, match=r"is 75% on 96 images.*gives 100%") as stop:
        bp.evaluate(model, data, THREAT, attack="noise")
    assert bp.evaluate(bp.load_model(model, **followed(stop.value)), data, THREAT, attack="noise").clean_accuracy == 1


def test_a_small_gain_is_settled_on_more_images():
    model, data = mostly_right(lambda x: x.flip(1), 960, every=25)
    with pytest.raises(bp.InputError, match="--bgr gives 100% against 96% on 960 images"):
        bp.evaluate(model, data, THREAT, attack="noise")


def test_bgr_given_by_mistake_is_found_too(net):
    with pytest.raises(bp.InputError, match="RGB order: --no-bgr gives 100%"):
        bp.evaluate(bp.load_model(net, bgr=True), patterns(48), THREAT, attack="noise")


def test_a_model_that_is_merely_imperfect_passes_at_little_cost(net):
    x, y = patterns(192)
    noisy = torch.where(
        torch.rand(192, generator=generator()) < 0.3, torch.randint(4, (192,), generator=generator(1)), y
    )
    checked, unchecked = (
        bp.evaluate(net, (x, noisy), THREAT, attack="noise", checks=each).summary["passes"]["forward"]
        for each in (True, False)
    )
    assert checked - unchecked < 2 * len(x)


@pytest.mark.parametrize("name", ["cifar_cnn_a_adv", "cifar_cnn_a_mix4", "cifar_resnet2b"])
def test_adversarially_trained_models_are_not_stopped(name, reference):
    bp.evaluate(reference.load(name), reference.images("cifar10_test", 1000), THREAT, attack="noise")


def test_random_targets_lie_among_the_classes_that_can_win(net):
    x, y = patterns(48)
    model, data = bp.load_model(net, among=[0, 1, 3]), (x[y != 2], y[y != 2])
    result = bp.evaluate(model, data, bp.Threat(0.5), attack="pgd", targets="random")
    assert result.success_rate == 1 and set(result.per_image()["target"]) == {0, 1, 3}
    assert result.summary["settings"]["among"] == 3 and "among" in codes(result)
    assert "Only 3 of the model's classes competed." in result.verdict
    for wrong, options in (((x, y), {}), (iter([(x, y)]), {}), (data, {"targets": [2] * 36}), (data, {"reject": 2})):
        with pytest.raises(bp.InputError, match="--among leaves out"):
            bp.evaluate(model, wrong, THREAT, attack="noise", **options)


def test_chance_is_that_of_the_subset():
    x, y = patterns(96, classes=2)
    blind = bp.load_model(lambda images: torch.arange(100.0).expand(len(images), -1), among=[0, 1])
    with pytest.raises(bp.InputError, match="50% on 96 images, which is near chance"):
        bp.evaluate(blind, (x, y), THREAT, attack="noise")


def test_the_verdict_says_that_all_of_imagenets_classes_competed(net, data):
    wide = Wrapped(net, after=lambda z: nn.functional.pad(z, (0, 996), value=-50.0))
    for form in (data, torch.utils.data.TensorDataset(*data)):
        result = bp.evaluate(wide, form, THREAT, attack="noise")
        assert "all_classes" in codes(result) and "All of the model's classes competed" in result.verdict
    spread = data[0], torch.arange(24) * 40
    assert "competed" not in bp.evaluate(wide, spread, THREAT, attack="noise", checks=False).verdict


def backwards_net():
    return Wrapped(trained_net(), lambda x: x.flip(1)).eval()


def deep_table(root, seed):
    """Twelve-bit TIFFs of three of the classes, with their labels, from 1, under an unusual name."""
    import tifffile

    root.mkdir()
    x, y = patterns(32, seed)
    for number, image in enumerate(x[y != 2]):
        tifffile.imwrite(root / f"{number}.tif", (image.permute(1, 2, 0) * 4095).round().numpy().astype(np.uint16))
    rows = (f"{number}.tif,1,{label + 1}" for number, label in enumerate(y[y != 2].tolist()))
    (root / "list.csv").write_text("\n".join(["file,label,finding", *rows]))
    return root / "list.csv"


MODEL = "--model", "test_conventions:backwards_net", "--bgr", "--among", "0,1,3"
READING = "--range", "0,4095", "--label-column", "finding", "--first-label", 1


@pytest.mark.parametrize("command", ["evaluate", "detect", "train"])
def test_the_recorded_command_repeats_a_run_with_every_option(command, cli, tmp_path):
    data, other = deep_table(tmp_path / "a", 0), deep_table(tmp_path / "b", 1)
    own = {
        "evaluate": ("--eps", "8/255", "--attack", "fgsm"),
        "detect": ("--eps", 0.001, "--detector", "test_conventions:brightness", "--calibration", other),
        "train": ("standard", "--epochs", 1, "--test", other),
    }[command]
    status, _, errors = cli(command, *own, *MODEL, "--data", data, *READING, "--out", tmp_path / "first")
    assert status == 0, errors
    name, rows = ("card.json", "model.safetensors") if command == "train" else ("summary.json", "per_image.csv")
    record = json.loads((tmp_path / "first" / name).read_text())
    assert record.get("measured", record)["clean_accuracy"] == 1
    assert cli(*shlex.split(record["command"])[1:-1], tmp_path / "again")[0] == 0
    if command == "train":
        first, again = (bp.load_model(backwards_net(), weights=tmp_path / each) for each in ("first", "again"))
        assert (first.info.bgr, first.info.among) == (True, (0, 1, 3))
        assert fingerprint(first.parameters()) == fingerprint(again.parameters())
    else:
        assert (tmp_path / "first" / rows).read_text() == (tmp_path / "again" / rows).read_text()


def brightness(images):
    return images.mean((1, 2, 3))


def test_studies_and_profiles_take_the_options(cli, tmp_path):
    data = deep_table(tmp_path / "a", 0)
    (tmp_path / "study.toml").write_text(
        'data = "a/list.csv"\nrange = [0, 4095]\nlabel_column = "finding"\nfirst_label = 1\neps = 0.01\n'
        'attacks = "fgsm"\nmodels = "Mine"\n[names]\n'
        'Mine = { model = "test_conventions:backwards_net", bgr = true, among = [0, 1, 3] }\n'
    )
    assert bp.run(tmp_path / "study.toml", tmp_path / "study").cells()["clean_accuracy"].tolist() == [1]
    words = "run", tmp_path / "study.toml", "--out", tmp_path / "other", "--label-column"
    assert cli(*words, "finding", "--range", "0,4095")[0] == 0 and cli(*words, "absent")[0] == 2
    assert (
        cli("profile", *MODEL, "--data", data, *READING, "--eps", 0.03, "--steps", 1, "--out", tmp_path / "p")[0] == 0
    )
    summary = json.loads((tmp_path / "p/summary.json").read_text())
    assert summary["subjects"][0]["right"] == 24 and "among" in [each["code"] for each in summary["findings"]]


@pytest.mark.parametrize(("name", "count"), [("sets/all.npz:test", 8), ("sets/all.npz:train", 12), ("a.npy,b.npy", 16)])
def test_a_split_or_a_pair_is_found_from_a_study_and_from_a_recorded_command(name, count, tmp_path, monkeypatch):
    x, y = (each.numpy() for each in patterns(20))
    for folder in ("sets", "elsewhere"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    np.savez("sets/all.npz", x_train=x[:12], y_train=y[:12], x_test=x[12:], y_test=y[12:])
    np.save("a.npy", x[:16])
    np.save("b.npy", y[:16])
    (tmp_path / "elsewhere/study.toml").write_text(f'eps = 0.01\nattacks = "noise"\nmodels = "{NET}"')
    cells = bp.run("elsewhere/study.toml", "out", data=name).cells()
    assert (cells["images"].tolist(), cells["clean_accuracy"].tolist()) == ([count], [1])
    assert bp.load_data(name).name.replace("\\", "/") == name


def test_a_source_of_another_size_gets_advice_that_works(net, data):
    source = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 4))
    with pytest.raises(bp.InputError, match=r"The source .*load_model\(model, size=32\)"):
        bp.evaluate(net, data, THREAT, source=source, attack="fgsm")
    bp.evaluate(net, data, THREAT, source=bp.load_model(source, size=32), attack="fgsm")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_conventions_and_programs_reach_the_fingerprint(net, data):
    def frozen(network):
        return torch.jit.freeze(torch.jit.script(network))

    other = trained_net()
    other[-1].bias.data += 1
    exported = (torch.export.export(Wrapped(net, each), (data[0],)) for each in (torch.sin, torch.cos))
    models = [bp.load_model(net, **each) for each in ({}, {"bgr": True}, {"among": [0, 1]}, {"among": [0, 2]})]
    models += map(bp.load_model, [frozen(net), frozen(other), *exported])
    for form in (lambda each: Wrapped(frozen(each)), lambda each: torch.jit.trace(each, data[0]), torch.jit.script):
        assert fingerprint(ingredients(form(net))) == fingerprint(ingredients(form(trained_net())))
        models += [form(net), form(other)]
    assert len({fingerprint(ingredients(each)) for each in models}) == len(models)


def test_a_new_head_ends_the_subset_and_another_convention_is_another_training(net, tmp_path):
    data, options = patterns(24, classes=3), {"epochs": 1, "out": tmp_path}
    bp.train("standard", data, model=bp.load_model(net, among=[0, 1, 2]), **options)
    info = bp.load_model(net, weights=tmp_path).info
    assert (info.classes, info.among) == (3, None)
    with pytest.raises(bp.InputError, match=r"differs in.*models"):
        bp.train("standard", data, model=bp.load_model(net, among=[0, 1, 2], bgr=True), **options)


def test_training_finds_an_odd_size_before_it_starts(folder, tmp_path):
    Image.new("RGB", (5, 5)).save(folder / "d/odd.png")
    with pytest.raises(bp.InputError, match=r"odd.png"):
        bp.train("standard(width=4)", folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_shared_images_stop_a_training_or_a_detection_and_a_few_are_noted(net, tmp_path):
    (x, y), fresh = patterns(120), patterns(120, 1)
    touching = torch.cat([x[:1], fresh[0][1:]]), y
    with pytest.raises(bp.InputError, match="60 of the 60 test images are also training images"):
        bp.train("standard(width=4)", (x, y), tmp_path, test=(x[:60], y[:60]))
    with pytest.raises(bp.InputError, match="are also calibration images"):
        bp.detect(net, (x[:60], y[:60]), brightness, THREAT, calibration=(x, y))
    bp.train("standard(width=4)", (x, y), tmp_path, test=touching, epochs=1)
    assert "1 of the 120" in json.loads((tmp_path / "card.json").read_text())["notes"][0]
    found = bp.detect(net, touching, brightness, bp.Threat(0.3), calibration=(x, y), attacks=["fgsm"])
    assert any("1 of the 120" in each for each in found.warnings)


def test_evaluating_on_the_training_images_is_noticed(folder, data, tmp_path):
    trained = bp.train("standard(width=4)", folder, tmp_path / "model", epochs=1)
    unseen = save_folder(tmp_path / "unseen", *patterns(24, 1), "abcd")
    for images, noticed in ((folder, True), (data, True), (unseen, False)):
        result = bp.evaluate(trained, images, THREAT, attack="noise", checks=False)
        assert ("training_images" in codes(result)) == noticed
    more = [torch.cat([each] * 4) for each in data]
    said = " ".join(bp.evaluate(trained, tuple(more), THREAT, attack="noise", checks=False).warnings)
    assert f"64 of a sample of 64 of the {len(more[0])} images" in said
