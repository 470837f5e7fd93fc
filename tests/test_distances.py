"""Each image's least distance, against closed forms and linear programmes."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from torch import nn

import bandprobe as bp
from bandprobe.threat.dct import idct
from bandprobe.threat.threat import NORMS


def linear(count=12, classes=5, side=8, seed=0, margin=0.0):
    """Images that reach to the edges of the pixel range, unless they keep a `margin` from it."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes)).eval().requires_grad_(False)
    model[1].weight.copy_(torch.randn(model[1].weight.shape, generator=generator))
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    x = margin + (1 - 2 * margin) * torch.rand(count, 3, side, side, generator=generator)
    return model, x, model(x).argmax(1)


def planes(model, image, label, rivals=None):
    """For each rival, the gradient of its lead and the gap that it must close."""
    weight, logits = model[1].weight.double().numpy(), model(image[None])[0].double().numpy()
    rivals = [each for each in range(len(weight)) if each != label] if rivals is None else rivals
    return [(weight[rival] - weight[label], logits[label] - logits[rival]) for rival in rivals]


def programme(gradient, gap, image, norm, basis):
    """The least size in the span of `basis` that closes the gap. The variables are its coefficients and the bounds."""
    flat, (values, free) = image.flatten().double().numpy(), basis.shape
    spread = np.ones((values, 1)) if norm == "linf" else np.eye(values)
    rows = [[basis, -spread], [-basis, -spread], [basis, 0 * spread], [-basis, 0 * spread]]
    rows.append([-(gradient @ basis)[None], 0 * spread[:1]])
    limits = np.concatenate([0 * flat, 0 * flat, 1 - flat, flat, [-gap]])
    found = linprog(np.r_[np.zeros(free), np.ones(spread.shape[1])], np.block(rows), limits, bounds=(None, None))
    return found.fun if found.success else math.inf


def exact(gradient, gap, image, norm):
    flat = image.flatten().double().numpy()
    if norm == "l0":
        gains = np.maximum(gradient * (1 - flat), -gradient * flat).reshape(3, -1).sum(0)
        return 1 + np.searchsorted(np.sort(gains)[::-1].cumsum(), gap)
    if norm == "l2":
        crosses = {"type": "ineq", "fun": lambda v: gradient @ v - gap, "jac": lambda v: gradient}
        box = np.stack([-flat, 1 - flat], 1)
        return math.sqrt(minimize(lambda v: (v @ v, 2 * v), 0 * flat, jac=True, bounds=box, constraints=crosses).fun)
    return programme(gradient, gap, image, norm, np.eye(len(flat)))


def expected(model, x, y, solve, rivals=None):
    rivals = rivals or [None] * len(x)
    rows = zip(x, y.tolist(), rivals, strict=True)
    return torch.tensor(
        [min(solve(*each, image) for each in planes(model, image, label, aims)) for image, label, aims in rows]
    ).float()


def assert_proven(result, model, x, y, norm):
    assert (model(result.adversarial).argmax(1) != y).all()
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    torch.testing.assert_close(NORMS[norm].size(result.adversarial - x), result.distance)


@pytest.mark.parametrize("norm", NORMS)
def test_distances_on_a_linear_model_are_the_exact_ones(norm):
    model, x, y = linear(8, 4, side=6)
    result = bp.evaluate(model, (x, y), bp.Threat(norm=norm))
    wanted = expected(model, x, y, lambda *plane: exact(*plane, norm))
    torch.testing.assert_close(result.distance, wanted, rtol=0.005, atol=0)
    assert_proven(result, model, x, y, norm)
    assert not result.findings


@pytest.mark.parametrize("norm", ["linf", "l1"])
@pytest.mark.parametrize(("band", "margin"), [("low(3)", 0.25), ("ring(0.5, 1)", 0.25), ("low(4)", 0.0)])
def test_distances_in_a_band_are_those_of_a_linear_programme(norm, band, margin):
    model, x, y = linear(6, 3, margin=margin)
    threat = bp.Threat(norm=norm, band=band)
    kept = threat.band.mask(8, 8).expand(3, 8, 8).flatten()
    basis = idct(torch.eye(192, dtype=torch.float64)[kept].view(-1, 3, 8, 8)).flatten(1).T.numpy()
    result = bp.evaluate(model, (x, y), threat)
    wanted = expected(model, x, y, lambda *plane: programme(*plane, norm, basis))
    torch.testing.assert_close(result.distance, wanted, rtol=0.01, atol=0)
    assert result.leak.max() < 1e-3


def test_l2_distances_in_a_band_are_the_closed_form():
    model, x, y = linear(margin=0.4)
    band = (threat := bp.Threat(norm="l2", band="high(4)")).band
    wanted = expected(model, x, y, lambda g, gap, image: gap / band(torch.tensor(g).view(1, 3, 8, 8)).norm().item())
    torch.testing.assert_close(bp.evaluate(model, (x, y), threat).distance, wanted, rtol=0.005, atol=0)


def test_a_steep_rival_far_down_the_logits_is_found():
    model, x, y = linear(20, 40, margin=0.4)
    model[1].weight.mul_(torch.linspace(0.6, 1.4, 40)[:, None])
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    y = model(x).argmax(1)
    wanted = expected(model, x, y, lambda gradient, gap, image: gap / np.abs(gradient).sum())
    torch.testing.assert_close(bp.evaluate(model, (x, y)).distance, wanted, rtol=0.005, atol=1e-6)
