import io

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import skimage.data
import torch
import torch.nn.functional as F
from helpers import generator, patterns, picture, trained_net
from PIL import Image
from torch import nn

import bandprobe as bp


def noise(*shape):
    return torch.rand(*shape, generator=generator())


@pytest.mark.parametrize("size", [1, 3, 5])
def test_an_odd_median_equals_scipys(size):
    x = noise(2, 3, 9, 11)
    wanted = scipy.ndimage.median_filter(x.numpy(), (1, 1, size, size), mode="nearest")
    np.testing.assert_array_equal(bp.build(f"median({size})")(x), wanted)


def test_the_default_median_is_the_second_smallest_of_four_with_grey_padding():
    x = noise(2, 3, 9, 11)
    windows = F.pad(x, (0, 1, 0, 1), value=0.5).unfold(2, 2, 1).unfold(3, 2, 1).flatten(4)
    assert torch.equal(bp.build("median")(x), windows.sort(4).values[..., 1])


@pytest.mark.parametrize("quality", [30, 75, 95])
@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_follows_pillows(quality, channels):
    x = torch.from_numpy(skimage.data.chelsea()[100:175, 150:250, :channels]).permute(2, 0, 1) / 255
    picture(x).save(file := io.BytesIO(), "JPEG", quality=quality)
    wanted = torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1) / 255
    jpeg = bp.build(f"jpeg({quality})")
    assert (jpeg(x[None])[0] - wanted).square().mean() < 0.3 * (x - wanted).square().mean()
    assert torch.equal(jpeg(x[None].requires_grad_()), jpeg(x[None]))


def test_bit_depth_and_lowpass():
    x = noise(2, 3, 16, 16)
    assert (bp.build("bit_depth(2)")(x) * 3).unique().tolist() == [0, 1, 2, 3]
    spectrum = scipy.fft.dctn(x.numpy(), axes=(2, 3), norm="ortho")
    spectrum[:, :, 5:] = spectrum[..., 5:] = 0
    np.testing.assert_allclose(
        bp.build("lowpass(5)")(x), scipy.fft.idctn(spectrum, axes=(2, 3), norm="ortho"), atol=1e-5
    )


@pytest.mark.parametrize(("side", "canvas", "sides"), [(299, 331, range(310, 331)), (32, 36, range(33, 36))])
def test_resize_pad_has_the_papers_sizes(side, canvas, sides):
    output = bp.build("resize_pad(seed=0)")(torch.ones(150, 1, side, side))
    assert output.shape[2:] == (canvas, canvas) and output.unique().tolist() == [0.5, 1]
    assert (output == 1).sum((1, 2, 3)).sqrt().unique().tolist() == list(sides)


def test_resize_pad_is_a_nearest_neighbour_resize_that_mirrors_colour_images():
    x, mirrored = noise(1, 3, 32, 32) / 4, []
    for output in bp.build("resize_pad(seed=0)")(x.expand(20, -1, -1, -1)):
        side = int((output[0] < 0.5).sum() ** 0.5)
        inner = output[output < 0.5].view(1, 3, side, side)
        mirrored.append(not torch.equal(inner, F.interpolate(x, side)))
        assert torch.equal(inner, F.interpolate(x.flip(3) if mirrored[-1] else x, side))
    assert 3 < sum(mirrored) < 17


@pytest.mark.parametrize(("side", "least", "most"), [(299, 4, 7), (32, 0.5, 2)])
def test_warp_shifts_and_magnifies_a_little(side, least, most):
    ramp = torch.arange(side).float().view(1, 1, side, 1).expand(16, 1, side, side) / side
    source_rows = bp.build("warp(seed=0)")(ramp)[:, 0, :, side // 2] * side
    shift = source_rows[:, side // 2] - side // 2
    zoom = (source_rows[:, 3 * side // 4] - source_rows[:, side // 4]) / (side // 2)
    assert least <= shift.min() <= shift.max() <= most and 0.85 < zoom.min() < zoom.max() < 1.02


def test_the_baselines_do_what_they_say():
    ones = torch.ones(200, 1, 32, 32)
    assert (bp.build("gaussian_noise(seed=0)")(ones) - 1).std() == pytest.approx(0.025, rel=0.02)
    assert bp.build("crop_pad(seed=0)")(ones).sum((1, 2, 3)).sqrt().unique().tolist() == list(range(24, 33))
    ramp = torch.arange(32.0).expand(200, 1, 32, 32)
    slopes = bp.build("crop_resize(seed=0)")(ramp)[:, 0, 16, 15:17].diff()
    assert (slopes * 32).round().unique().tolist() == list(range(24, 33))
    angles = bp.build("rotation(seed=0)")(ramp)[:, 0, 15:17, 16].diff().asin().rad2deg()
    assert -20.01 < angles.min() < -18 and 18 < angles.max() < 20.01


def test_defenses_chain_in_the_order_given(net, data):
    x, (first, second) = data[0], (bp.build("median(3)"), bp.build("bit_depth(2)"))
    assert torch.equal(bp.defend(net, "median(3)", "jpeg")(x), net(bp.build("jpeg")(first(x))))
    assert torch.equal(bp.defend(bp.defend(net, first), second)(x), net(first(second(x))))


def test_draws_average_probabilities(net, data):
    seen = []
    net.register_forward_hook(lambda _, inputs, output: seen.append(output))
    averaged = bp.defend(net, "resize_pad(draws=30)")(data[0][:2]).softmax(1)
    torch.testing.assert_close(averaged, torch.cat(seen).softmax(1).view(30, 2, 4).mean(0))


def test_a_model_of_one_size_works_behind_resize_pad(data):
    fixed = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 4))
    assert bp.defend(fixed, "resize_pad")(data[0]).shape == (24, 4)


@pytest.mark.parametrize("defense", ["bit_depth(2)", "jpeg(30)", "median(3)"])
def test_knowing_the_defense_is_at_least_as_strong_as_not(defense):
    net, data, threat = trained_net(), patterns(48), bp.Threat(0.04)
    knowing, blind = (
        bp.evaluate(net, data, threat, defense=defense, attack="pgd", adaptive=each) for each in (True, False)
    )
    assert knowing.robust_accuracy <= blind.robust_accuracy and knowing.robust_accuracy < knowing.clean_accuracy - 0.2
    assert "grey-box" in blind.verdict and "Robust" not in blind.verdict


def test_a_function_may_declare_itself(net, data):
    def shaky(x):
        return torch.from_numpy(x.numpy() + np.random.normal(0, 0.01, x.shape).astype("float32"))

    shaky.random, shaky.backward = True, "surrogate"
    result = bp.evaluate(net, data, bp.Threat(0.15), defense=shaky, attack="pgd(10)")
    assert result.robust_accuracy == 0 and result.summary["settings"]["judge_draws"] > 1
    assert not any("autograd" in warning or "did not declare" in warning for warning in result.warnings)
