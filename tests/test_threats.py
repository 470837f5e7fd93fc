import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.optimize
import torch
import torch.nn.functional as F
from helpers import generator, linear_problem, patterns

import bandprobe as bp
from bandprobe.threat.dct import dct, idct

SHAPES = [(1, 32, 32), (3, 9, 14), (4, 13, 7)]


def noise(shape, seed=0):
    return torch.randn(2, *shape, generator=generator(seed), dtype=torch.float64)


def scipy_dct(x):
    return scipy.fft.dctn(x.numpy(), axes=(-2, -1), norm="ortho")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_dct_equals_scipys(shape):
    x = noise(shape)
    np.testing.assert_allclose(dct(x), scipy_dct(x), atol=1e-12)
    torch.testing.assert_close(idct(dct(x)), x)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["low", "mid", "high", "random"])
@pytest.mark.parametrize("n", [1, 4, 7])
def test_a_band_keeps_exactly_n_squared_coefficients_unchanged(shape, name, n):
    x = noise(shape)
    filtered = scipy_dct(bp.build(f"{name}({n})")(x))
    kept = np.abs(filtered) > 1e-9
    assert (kept.sum((2, 3)) == n * n).all()
    np.testing.assert_allclose(filtered[kept], scipy_dct(x)[kept])


def test_bands_lie_where_the_paper_puts_them():
    shell = np.indices((32, 32)).max(0)
    low, mid, high = (bp.build(f"{name}(16)").mask(32, 32).numpy() for name in ("low", "mid", "high"))
    assert (low == (shell < 16)).all()
    assert high[shell >= 28].all() and not high[shell < 27].any()
    assert mid[(shell >= 13) & (shell < 20)].all() and not mid[(shell < 12) | (shell > 20)].any()
    assert not torch.equal(bp.build("random(8)").mask(32, 32), bp.build("random(8, seed=1)").mask(32, 32))


@pytest.mark.parametrize("shape", SHAPES)
def test_spatial_bands_equal_their_spatial_definitions(shape):
    x = noise(shape)
    blurred = scipy.ndimage.gaussian_filter(x.numpy(), (0, 0, 1.5, 1.5), truncate=7)
    np.testing.assert_allclose(bp.build("blur(1.5)")(x), blurred, atol=1e-4)
    small = F.interpolate(x, (5, 5), mode="bilinear", antialias=True)
    torch.testing.assert_close(bp.build("resize(5)")(x), F.interpolate(small, shape[1:], mode="bilinear"))


@pytest.mark.parametrize("spec", ["blur(1)", "resize(4)", "high(5)"])
def test_adjoints(spec):
    x, y = noise((3, 9, 14)), noise((3, 9, 14), 1)
    maps = bp.build(spec).maps(x)
    torch.testing.assert_close((maps.apply(x) * y).sum(), (x * maps.adjoint(y)).sum())


def test_a_mask_of_ones_own(net, data, tmp_path):
    keep = np.zeros((12, 12), dtype=bool)
    keep[2:5, 6:] = True
    np.save(tmp_path / "mask.npy", keep)
    crafted = [
        bp.craft(net, data, bp.Threat(0.05, band=band, strict=True)) for band in (keep, f"mask('{tmp_path}/mask.npy')")
    ]
    energy = scipy_dct(crafted[0] - data[0]) ** 2
    assert torch.equal(*crafted) and energy[..., keep].sum() > 0.999 * energy.sum() > 0


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_leak_is_recorded_and_strict_holds_it(net, strict, norm):
    x, y = patterns(12)
    x = (3 * x - 1).clamp(0, 1)  # many pixels at the edge of the box
    result = bp.evaluate(
        net, (x, y), bp.Threat(0.1 if norm == "linf" else 1.0, norm, "low(5)", strict), attack="pgd(10)"
    )
    energy = scipy_dct((result.adversarial - x).double()) ** 2
    leak = 1 - energy[..., :5, :5].sum((1, 2, 3)) / energy.sum((1, 2, 3))
    np.testing.assert_allclose(result.leak, leak, atol=1e-5)
    assert (leak.max() < 1e-3) == strict


@pytest.mark.parametrize("band", ["low(4)", "high(5)", "random(5)"])
@pytest.mark.parametrize(("attack", "share"), [("pgd", 0.99), ("mim", 0.93)])
def test_strict_attacks_come_near_the_linear_programs_optimum(band, attack, share):
    model, x, y = linear_problem(4, shape=(1, 8, 8))
    x, eps = (2.4 * x - 0.7).clamp(0, 1), 0.08
    crafted = bp.craft(model, (x, y), bp.Threat(eps, band=band, strict=True), attack=attack)
    outside = scipy_dct(torch.eye(64).double().view(64, 8, 8))[:, ~bp.build(band).mask(8, 8).numpy()].T
    for image, adversarial, label in zip(x.flatten(1), crafted.flatten(1), y, strict=True):
        slope = (model[1].weight[1 - label] - model[1].weight[label]).detach()
        bounds = torch.stack([(-image).clamp_min(-eps), (1 - image).clamp_max(eps)], 1)
        best = -scipy.optimize.linprog(
            -slope.numpy(), A_eq=outside, b_eq=np.zeros(len(outside)), bounds=bounds.numpy()
        ).fun
        assert share * best <= slope @ (adversarial - image) <= 1.08 * best


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "0 or more"),
        ({"eps": float("nan")}, "0 or more"),
        ({"eps": 0.1, "norm": "l3"}, "linf, l2, l1, l0"),
        ({"eps": 0.1, "band": "lo(3)"}, "Did you mean 'low'"),
        ({"eps": 0.1, "band": np.zeros((4, 4))}, "not a mask"),
    ],
)
def test_bad_threats(options, message):
    with pytest.raises(bp.InputError, match=message):
        bp.Threat(**options)


@pytest.mark.parametrize("band", ["low(70)", "high(20)", "high(100)", "mid(60)", "random(30)"])
def test_large_images_are_filtered_as_by_scipy(band):
    x, band = torch.randn(2, 3, 130, 150, generator=generator()), bp.build(band)
    np.testing.assert_allclose(scipy_dct(band(x)), scipy_dct(x) * band.mask(130, 150).numpy(), atol=1e-4)
    np.testing.assert_allclose(scipy_dct(band(x[0, :1])), scipy_dct(band(x))[0, :1], atol=1e-4)
