import colorsys
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import NET, Wrapped, generator, linear_problem, patterns, picture, snapshot
from PIL import Image
from scipy import ndimage, stats
from scipy.fft import dctn
from simulated_device import DEVICE, SimulatedDevice, is_there

import bandprobe as bp
from bandprobe.core.randomness import Draws
from bandprobe.corruption import blur, filtering
from bandprobe.corruption.suite import CORRUPTIONS, SEVERITIES, Suite
from bandprobe.engine import workers

IMAGENET = Suite.of(["all"], SEVERITIES, "imagenet")
IMAGES = patterns(3, shape=(3, 40, 52))[0]
FEW = {"corruption": ["gaussian_noise", "contrast"], "severities": [1, 5], "parameters": "imagenet", "spectrum": False}


def corrupted(images, name, severity, suite=IMAGENET, ids=None):
    return suite.corrupted(images, name, severity, Draws.of(0, torch.arange(len(images)) if ids is None else ids))


def levels_apart(ours, wanted):
    return np.abs(ours.numpy() - np.clip(wanted, 0, 1)).max() * 255


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_gives_images_on_the_grid_whatever_the_shape_and_batch(name):
    for shape, parameters in [
        ((3, 33, 20), "imagenet"),
        ((1, 28, 28), None),
        ((4, 5, 3), "imagenet"),
        ((3, 1, 1), None),
    ]:
        x = (torch.rand(3, *shape, generator=generator(), dtype=torch.float64) * 255).round() / 255
        x[0], suite = 0, Suite.of([name], SEVERITIES, parameters)
        before = x.clone()
        for severity in (1, 5):
            whole = corrupted(x, name, severity, suite)
            assert (whole.shape, whole.dtype) == (x.shape, x.dtype) and torch.equal(x, before)
            assert torch.equal(whole, (whole.clamp(0, 1) * 255).round() / 255)
            assert (corrupted(x[2:], name, severity, suite, torch.tensor([2])) - whole[2:]).abs().max() < 1.01 / 255
    mild, harsh = ((corrupted(IMAGES, name, severity) - IMAGES).abs().mean() for severity in (1, 5))
    assert 0 < mild < harsh


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_works_on_the_images_device(name):
    with SimulatedDevice(limited=True):
        there = corrupted(IMAGES.to(DEVICE), name, 3, ids=torch.arange(3).to(DEVICE))
        assert is_there(there)
        there = there.cpu()
    assert torch.equal(there, corrupted(IMAGES, name, 3))


def test_the_filters_are_scipys():
    x = IMAGES.numpy()
    assert (
        levels_apart(corrupted(IMAGES, "gaussian_blur", 5), ndimage.gaussian_filter(x, (0, 0, 6, 6), mode="nearest"))
        < 0.51
    )
    disc = np.hypot(*np.mgrid[-8:9, -8:9]) <= 6
    kernel = ndimage.gaussian_filter(disc / disc.sum(), 0.5, radius=1)
    assert (
        levels_apart(corrupted(IMAGES, "defocus_blur", 3), ndimage.correlate(x, kernel[None, None], mode="mirror"))
        < 0.51
    )
    wanted = ndimage.zoom(x[..., 4:36, 5:47], (1, 1, 1.25, 1.25), order=1)
    assert levels_apart(filtering.zoomed(IMAGES, 1.25), wanted) < 0.01


def test_motion_is_a_fading_sum_of_shifted_images():
    degrees, weights = torch.tensor([-100.0, 10.0, 40.0]), np.exp(-np.square(np.arange(9) / 3) / 2)
    for ours, image, angle in zip(
        filtering.streaked(IMAGES, degrees, 4, 3), IMAGES.numpy(), np.radians(degrees.numpy()), strict=True
    ):
        steps = [(0, -round(step * np.sin(angle)), -round(step * np.cos(angle))) for step in range(9)]
        shifted = [ndimage.shift(image, step, order=0, mode="nearest") for step in steps]
        assert levels_apart(ours, np.average(shifted, 0, weights)) < 0.01


@pytest.mark.parametrize("reach", [1, 3])
def test_glass_scatters_as_a_loop_over_the_pixels_would(reach):
    offsets = torch.randint(-reach, reach, (1, 2, 17, 21), generator=generator())
    wanted = np.arange(17 * 21).reshape(17, 21)
    for row in reversed(range(reach + 1, 18 - reach)):
        for column in reversed(range(reach + 1, 22 - reach)):
            down, right = offsets[0, :, row, column].tolist()
            wanted[row, column] = wanted[row + down, column + right]
    assert blur.scattered(offsets, reach)[0].tolist() == wanted.ravel().tolist()


def test_colours_change_as_in_hsv():
    x = torch.rand(1, 3, 6, 6, generator=generator())
    x[0, :, 0, :2] = torch.tensor([0.0, 0.5])
    pixels = [colorsys.rgb_to_hsv(*each) for each in x.view(3, -1).T.tolist()]
    for name, severity, wanted in [
        ("brightness", 3, [colorsys.hsv_to_rgb(h, s, min(1, v + 0.3)) for h, s, v in pixels]),
        ("saturate", 4, [colorsys.hsv_to_rgb(h, min(1, 5 * s + 0.1), v) for h, s, v in pixels]),
    ]:
        assert levels_apart(corrupted(x, name, severity).view(3, -1).T, wanted) < 0.51


def test_pixelation_and_jpeg_are_pillows():
    def apart(name, image):
        return np.abs(np.asarray(picture(corrupted(IMAGES, name, 3)[0]), int) - np.asarray(image))

    image = picture(IMAGES[0])
    assert apart("pixelate", image.resize((20, 16), Image.BOX).resize(image.size, Image.NEAREST)).max() <= 1
    image.save(file := io.BytesIO(), "JPEG", quality=15)
    assert apart("jpeg_compression", Image.open(file)).mean() < 1


def test_the_noises_have_their_distributions():
    grey = torch.full((1, 3, 150, 150), 102 / 255)
    counts = np.bincount((corrupted(grey, "shot_noise", 4) * 5).round().long().flatten()) / grey.numel()
    assert counts == pytest.approx([*stats.poisson.pmf(range(5), 2), stats.poisson.sf(4, 2)], abs=0.005)
    stuck = corrupted(grey, "impulse_noise", 5)
    assert [(stuck == value).float().mean() for value in (0, 102 / 255, 1)] == pytest.approx(
        [0.135, 0.73, 0.135], abs=0.005
    )
    assert corrupted(grey, "gaussian_noise", 1).std() == pytest.approx(0.08, rel=0.02)
    assert corrupted(grey, "speckle_noise", 2).std() == pytest.approx(0.4 * 0.2, rel=0.02)


def test_a_run_scores_the_model_behind_its_defence_and_leaves_it_alone(net, data):
    (x, y), before = data, snapshot(net)
    result = bp.corruptions(net, data, **FEW, defense=lambda images: images.flip(2))
    mean = x.mean((2, 3), keepdim=True)
    wanted = net((((x - mean) * 0.05 + mean) * 255).round().flip(2) / 255).argmax(1) == y
    assert result.per_image()["contrast_5"] == wanted.int().tolist() and snapshot(net) == before
    assert result.accuracies["contrast"][5] == pytest.approx(wanted.float().mean())
    assert result.accuracy == pytest.approx(np.mean([list(each.values()) for each in result.accuracies.values()]))
    assert result.interval[0] < result.accuracy < result.interval[1]
    assert result.summary["passes"]["forward"] >= 5 * len(x)


def test_the_spectra_are_a_linear_models_closed_form_and_white_noises(tmp_path):
    model, x, y = linear_problem(4, shape=(1, 16, 16))
    spectrum = bp.corruptions(model, (x, y), corruption=["noise", "blur"], severities=3, out=tmp_path).summary[
        "spectrum"
    ]
    slope = dctn((model[1].weight[0] - model[1].weight[1]).detach().view(16, 16).numpy(), norm="ortho")
    margin = np.median(model(x).detach().diff().abs())
    shells = np.maximum(*np.mgrid[:16, :16])
    masks = [(inner <= shells) & (shells < outer) for inner, outer in [(0, 2), (2, 4), (4, 8), (8, 16)]]
    assert spectrum["budgets"] == pytest.approx([margin / np.linalg.norm(slope[mask]) for mask in masks], rel=0.03)
    noise = spectrum["corruptions"][0]
    assert noise["rms"] == pytest.approx([0.08] * 4, rel=0.3)
    assert noise["sensitivity"] == pytest.approx(1, rel=0.05)
    assert "corruptions'</h2>" in (tmp_path / "report.html").read_text()


def test_a_model_with_no_gradient_keeps_its_accuracies(net, data):
    def opaque(images):
        return (images.detach().flatten(1).numpy() @ weights).astype(np.float32)

    weights = np.linalg.lstsq(data[0].flatten(1).numpy(), np.eye(4)[data[1]], rcond=None)[0]
    result = bp.corruptions(opaque, data, corruption="fog")
    assert result.clean_accuracy == 1 and result.summary["spectrum"] is None
    assert "no_spectrum" in [each.code for each in result.findings]


def test_an_image_meets_the_same_noise_in_any_order_batch_or_stream(net):
    x, y = patterns(40)
    wanted = bp.corruptions(net, (x, y), **FEW).columns["correct"]
    stream = torch.utils.data.DataLoader(list(zip(x.flip(0), y.flip(0), strict=True)), batch_size=7)
    assert np.array_equal(bp.corruptions(net, stream, **FEW, batch_size=3, shard=16).columns["correct"][::-1], wanted)
    assert not np.array_equal(bp.corruptions(net, (x, y), **FEW, seed=1).columns["correct"], wanted)


def test_no_labels_rejection_and_randomness(net, data):
    unlabelled = bp.corruptions(net, data[0], **FEW)
    assert "predictions kept" in unlabelled.verdict and "no_labels" in [each.code for each in unlabelled.findings]
    assert not bp.corruptions(net, data[0], **FEW, reject=3).columns["correct"][data[1] == 3].any()
    noisy = Wrapped(net, before=lambda images: images + 0.05 * torch.randn_like(images))
    assert "random" in [each.code for each in bp.corruptions(noisy, data, **FEW).findings]


def test_it_resumes_refuses_another_run_and_loads(net, data, tmp_path, monkeypatch):
    whole, done, shard = bp.corruptions(net, data, **FEW, shard=8), [], workers.corruptions_shard

    def stopping(run, keys, batch):
        done.append(int(batch.ids[0]))
        if len(done) == 2:
            raise KeyboardInterrupt
        return shard(run, keys, batch)

    monkeypatch.setattr(workers, "corruptions_shard", stopping)
    with pytest.raises(KeyboardInterrupt):
        bp.corruptions(net, data, **FEW, shard=8, out=tmp_path / "a")
    resumed = bp.corruptions(net, data, **FEW, shard=8, out=tmp_path / "a")
    assert done == [0, 8, 8, 16] and resumed.per_image() == whole.per_image()
    assert bp.load_result(bp.load_result(tmp_path / "a").save(tmp_path / "b")).per_image() == whole.per_image()
    with pytest.raises(bp.InputError, match="differs in: corruptions"):
        bp.corruptions(net, data, **FEW | {"severities": 2}, shard=8, out=tmp_path / "a")


def test_the_command_its_page_and_its_workers(net, folder, tmp_path, cli):
    words = (
        "--model",
        NET,
        "--data",
        folder,
        "--corruption",
        "noise",
        "--severities",
        "2,4",
        "--shard",
        12,
        "--no-spectrum",
    )
    status, output, _ = cli("corruptions", *words, "--workers", 2, "--out", tmp_path / "run")
    table = pd.read_csv(tmp_path / "run/per_image.csv")
    assert status == 0 and f"{table['robust'].mean():.1%}" in output
    here = bp.corruptions(net, folder, corruption="noise", severities=[2, 4], shard=12, spectrum=False)
    assert table["impulse_noise_4"].tolist() == here.per_image()["impulse_noise_4"]
    assert "--corruption noise --severities 2,4" in json.loads((tmp_path / "run/summary.json").read_text())["command"]
    assert cli("report", tmp_path / "run", "--save", "csv")[0] == 0 and any((tmp_path / "run/exported").iterdir())
    assert "glass_blur" in cli("list", "corruptions")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruption": "gausian_noise"}, "Did you mean 'gaussian_noise'"), ({"corruption": []}, "empty"),
        ({"severities": [0]}, "1 to 5"), ({"severities": 2.5}, "1 to 5"), ({"parameters": "mnist"}, "cifar"),
    ],
)  # fmt: skip
def test_bad_choices_are_refused(options, message, net, data):
    with pytest.raises(bp.InputError, match=message):
        bp.corruptions(net, data, **options)
