"""Each image's least distance, against closed forms and linear programmes."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from helpers import NET, Apply, generator, linear_distances
from scipy.optimize import linprog, minimize
from scipy.stats import quantile_test
from torch import nn

import bandprobe as bp
from bandprobe.core.statistics import median_interval
from bandprobe.threat.dct import idct
from bandprobe.threat.threat import NORMS


def linear(count=12, classes=5, side=8, seed=0, margin=0.0):
    """Images that reach to the edges of the pixel range, unless they keep a `margin` from it."""
    numbers = generator(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes)).eval().requires_grad_(False)
    model[1].weight.copy_(torch.randn(model[1].weight.shape, generator=numbers))
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    x = margin + (1 - 2 * margin) * torch.rand(count, 3, side, side, generator=numbers)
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


def test_targeted_distances_are_those_to_the_target():
    model, x, y = linear(classes=2, margin=0.3)
    targets = 1 - y
    targets[0] = y[0]
    result = bp.evaluate(model, (x, y), bp.Threat(norm="l2"), targets=targets)
    torch.testing.assert_close(result.distance[1:], linear_distances(model, x, y, "l2")[1:], rtol=0.005, atol=0)
    assert result.distance[0].isinf() and result.record.distances.attacked == len(x) - 1

    model, x, y = linear(margin=0.3)
    aimed = bp.evaluate(model, (x, y), targets=(y + 1) % 5)
    assert torch.equal(model(aimed.adversarial).argmax(1), (y + 1) % 5)
    assert (aimed.distance >= linear_distances(model, x, y, "linf") * 0.999).all()


def test_a_rejection_is_no_win_and_a_rejected_image_is_not_right():
    model, x, y = linear(24, 2, margin=0.3)
    guarded = Apply(lambda images: torch.cat([logits := model(images), logits.mean(1, keepdim=True) + 0.5], 1))
    result, right = bp.evaluate(guarded, (x, y), reject=2), guarded(x).argmax(1) == y
    gaps = model(x).diff().abs()[:, 0]
    wanted = (gaps + 1) / model[1].weight.diff(dim=0).abs().sum() * right
    torch.testing.assert_close(result.distance, wanted, rtol=0.005, atol=0)
    assert 0 < right.sum() < len(x) and result.accuracy_at(0) == pytest.approx(right.float().mean())


@pytest.mark.parametrize(
    "hidden",
    [lambda model, x: model((x * 255).round() / 255), lambda model, x: (50 * model(x)).softmax(1)],
    ids=["rounded", "saturated"],
)
def test_hidden_gradients_do_not_lengthen_the_distances(hidden):
    model, x, y = linear(margin=0.2)
    x = (x * 255).round() / 255
    result = bp.evaluate(Apply(lambda images: hidden(model, images)), (x, y := model(x).argmax(1)))
    assert (result.distance <= 1.01 * linear_distances(model, x, y, "linf") + 0.51 / 255).all()


def test_a_model_with_no_gradient_gets_distances_that_are_marked():
    model, x, y = linear(8, 2, side=4, margin=0.3)
    weight, bias = model[1].weight.numpy(), model[1].bias.numpy()
    opaque = Apply(lambda images: torch.from_numpy(np.tanh(images.detach().flatten(1).numpy() @ weight.T + bias)))
    result = bp.evaluate(opaque, (x, y), bp.Threat(norm="l2"))
    ratio = result.distance / linear_distances(model, x, y, "l2")
    assert ratio.min() > 0.999 and ratio.median() < 1.1 and result.inconclusive


def test_a_random_models_distance_is_where_most_draws_are_fooled():
    model, x, y = linear(16, 2, margin=0.3)
    result = bp.evaluate(Apply(lambda images: model(images + 0.02 * torch.randn_like(images))), (x, y))
    far = (wanted := linear_distances(model, x, y, "linf")) > wanted.median()
    assert (result.distance / wanted)[far].median() == pytest.approx(1, abs=0.1)
    assert result.distance.isfinite().all()


@pytest.mark.parametrize("attack", ["pgd(5)", "fmn", "fab(10)", "shortest", "deepfool"])
def test_any_attack_gives_distances(attack):
    model, x, y = linear(classes=2, margin=0.3)
    result = bp.evaluate(model, (x, y), bp.Threat(norm="l2"), attack=attack)
    ratio = result.distance / linear_distances(model, x, y, "l2")
    assert ratio.min() > 0.999 and ratio.median() < 1.07 and not result.record.is_robustness
    assert_proven(result, model, x, y, "l2")


def test_transfer_distances_are_the_budgets_at_which_the_sources_images_start_to_work():
    (model, x, y), source = linear(classes=2, margin=0.3), linear(classes=2)[0]
    source[1].weight.add_(torch.randn(2, 192, generator=generator(5)))
    own, borrowed = (each[1].weight.diff(dim=0)[0] for each in (model, source))
    wanted = linear_distances(model, x, y, "l2") / torch.cosine_similarity(own, borrowed, 0)
    ratio = bp.evaluate(model, (x, y), bp.Threat(norm="l2"), source=source, attack="fgsm").distance / wanted
    assert ratio.min() > 0.999 and ratio.max() < 1.04


@pytest.mark.parametrize(("norm", "eps"), [("l1", 0.8), ("l0", 1)])
def test_a_sparse_budget_gives_the_exact_verdict(norm, eps):
    model, x, y = linear(16, 3, side=6)
    wanted = expected(model, x, y, lambda *plane: exact(*plane, norm)) > eps
    assert torch.equal(bp.evaluate(model, (x, y), bp.Threat(eps, norm)).robust.bool(), wanted)
    assert 0 < wanted.sum() < len(x)


@pytest.mark.parametrize("seed", range(3))
def test_sparse_projections_are_the_nearest_points_of_ball_and_box(seed):
    clean, point = (
        torch.rand(1, 2, 2, 3, generator=generator(seed)).double(),
        torch.randn(1, 2, 2, 3, generator=generator(seed + 9)).double(),
    )
    flat, sizes = clean.flatten().numpy(), point.flatten().abs().numpy()
    limits = np.where(point.flatten() > 0, 1 - flat, flat)
    ball = {"type": "ineq", "fun": lambda v: 1.5 - v.sum()}
    best = minimize(
        lambda v: ((v - sizes) ** 2).sum(),
        0 * flat,
        bounds=np.stack([0 * flat, limits], 1),
        constraints=ball,
        tol=1e-12,
    )
    found = NORMS["l1"].project_in_box(point.clone(), 1.5, clean)
    np.testing.assert_allclose(found.flatten(), best.x * point.sign().flatten().numpy(), atol=1e-5)

    clipped = (clean + point).clamp(0, 1) - clean
    masks = (
        torch.zeros(6).index_fill(0, torch.tensor(pair), 1).view(2, 3) for pair in itertools.combinations(range(6), 2)
    )
    nearest = min((clipped * mask for mask in masks), key=lambda each: (each - point).norm())
    torch.testing.assert_close(NORMS["l0"].project_in_box(point.clone(), 2, clean), nearest)


def test_many_budgets_and_distances_give_one_curve(net, data):
    budgets = [0.01, 0.02, 0.03, 0.05, 0.07, 0.1]
    whole, listed = bp.evaluate(net, data), bp.evaluate(net, data, [bp.Threat(each) for each in budgets])
    assert listed.curve == [(eps, pytest.approx(whole.accuracy_at(eps))) for eps in budgets]
    assert 0 < whole.accuracy_at(0.05) == pytest.approx(bp.evaluate(net, data, bp.Threat(0.05)).robust_accuracy)
    assert (listed.adversarial - data[0]).abs().max() <= 0.1001 and "at 2.55/255" in listed.verdict
    assert whole.curve[0] == (0, whole.clean_accuracy) and whole.curve[-1][1] == 0
    with pytest.raises(bp.InputError, match="accuracy_at"):
        _ = whole.robust_accuracy
    with pytest.raises(bp.InputError, match="not made at"):
        listed.accuracy_at(0.04)


def test_a_run_is_stored_resumed_and_shows_its_most_fragile_images(cli, npz, tmp_path):
    command = ("evaluate", "--model", NET, "--data", npz, "--shard", 5, "--out", tmp_path / "out", "--save-images")
    status, printed, _ = cli(*command, "--title", "Release <7>")
    result, page = bp.load_result(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    assert status == 0 and "Median distance" in printed and "Release &lt;7&gt;" in page
    assert result.record.distances.median == pytest.approx(np.median(result.distance[result.distance > 0]))
    fragile = result.gallery["distance"][~result.gallery["typical"]]
    np.testing.assert_array_equal(fragile, np.sort(result.distance[result.distance > 0])[:4])
    assert result.summary["saved_accuracy"] == 0
    assert cli(*command)[0] == 0 and torch.equal(bp.load_result(tmp_path / "out").distance, result.distance)
    assert cli(*command, "--fail-under", 0.5)[0] == 2


def test_an_image_that_nothing_fools_is_infinitely_far(tmp_path):
    model, x, _ = linear(6, 2)
    model[1].bias.add_(torch.tensor([5.0, 0.0]))
    model[1].weight.copy_(bp.build("low(2)")(model[1].weight.view(2, 3, 8, 8)).flatten(1))
    result = bp.evaluate(
        model,
        (x := 0.5 + (x - 0.5) / 4, model(x).argmax(1)),
        bp.Threat(band="high(1)"),
        attack="shortest(3)",
        out=tmp_path,
    )
    assert result.distance.isinf().all() and torch.equal(result.adversarial, x) and "not fooled" in result.verdict
    json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("count", [1, 5, 6, 30, 101])
def test_the_medians_interval_is_scipys(count):
    values = np.random.default_rng(count).exponential(size=count)
    wanted = quantile_test(values).confidence_interval(0.95)
    assert median_interval(values)[1:] == (
        np.nan_to_num(wanted.low),
        math.inf if np.isnan(wanted.high) else wanted.high,
    )


@pytest.mark.parametrize(
    ("threat", "words"),
    [({"norm": "l0", "band": "low(4)"}, "all frequencies"), ({"norm": "l0", "eps": 0.5}, "counts pixels"),
     ({"band": "ring(0.5, 4)"}, "both shares"), ({"band": "ring(4, 4)"}, "a below b"), ({"band": "low(1.5)"}, "low")],
)  # fmt: skip
def test_a_threat_that_makes_no_sense_is_refused(threat, words):
    with pytest.raises(bp.InputError, match=words):
        bp.Threat(**threat)


def test_rings_and_shares_are_the_bands_that_their_names_say():
    def kept(spec, height=32, width=32):
        return bp.build(spec).mask(height, width)

    assert torch.equal(kept("ring(8, 16)"), kept("low(16)") & ~kept("low(8)"))
    assert torch.equal(kept("ring(0.25, 0.5)"), kept("ring(8, 16)")) and torch.equal(
        kept("high(0.5)"), kept("high(16)")
    )
    assert kept("low(0.25)", 16, 40)[:4, :10].all() and kept("low(0.25)", 16, 40).sum() == 40
    rings = torch.stack([kept(f"equal_ring({number}, 8)", 24, 30) for number in range(1, 9)])
    assert (rings.sum(0) == 1).all() and (rings.sum((1, 2)) == 90).all()


@pytest.mark.parametrize("norm", NORMS)
def test_the_page_is_written_in_every_norm(norm, tmp_path):
    model, x, y = linear(6, 2, side=4)
    result = bp.evaluate(model, (x, y), bp.Threat(norm=norm), attack="shortest", out=tmp_path)
    assert result.record.length(result.record.distances.median) in (tmp_path / "report.html").read_text()


def test_fmn_crosses_the_boundary_where_the_pixel_range_binds():
    model, x, _ = linear(24, 2)
    assert (
        bp.evaluate(model, ((x := x.round()), model(x).argmax(1)), bp.Threat(norm="l2"), attack="fmn")
        .distance.isfinite()
        .all()
    )


def test_an_image_that_a_random_model_hardly_gets_right_is_not_infinitely_far():
    model, x, y = linear(40, 2, margin=0.48)
    result = bp.evaluate(Apply(lambda images: model(images + 0.1 * torch.randn_like(images))), (x, y), attack="pgd(2)")
    assert result.distance.max() < 0.1


def test_a_fixed_budget_finds_the_wins_behind_a_threshold():
    """The first layer ignores dark pixels, so their gradient is zero until they are moved far enough."""
    x, y = torch.zeros(24, 1, 6, 6), torch.zeros(24, dtype=torch.long)
    x[:, :, 0] = 0.5

    def model(images):
        lead = 0.1 * images[:, 0, 0].sum(1) + 0.5 - 10 * (images[:, 0, 1:] - 0.3).relu().sum((1, 2))
        return torch.stack([lead, 0 * lead], 1)

    x += 0.01 * torch.rand(x.shape, generator=generator())
    assert bp.evaluate(Apply(model), (x, y), bp.Threat(0.7, "l2")).robust_accuracy < 0.1


def test_l0_finds_the_one_pixel_whose_colour_the_gradient_gets_wrong():
    """Every pixel helps a little. The first wins alone if it is black, though its gradient points to white."""

    def model(images):
        lead = (
            1
            - 0.3 * (images - 0.5).sum((1, 2, 3))
            - 0.2 * (images[:, 0, 0, 0] - 0.5)
            - 90 * (0.02 - images[:, 0, 0, 0]).relu()
        )
        return torch.stack([lead, 0 * lead], 1)

    x = 0.5 + 0.01 * torch.rand(12, 1, 4, 4, generator=generator())
    result = bp.evaluate(Apply(model), (x, torch.zeros(12, dtype=torch.long)), bp.Threat(norm="l0"))
    assert result.distance.median() == 1
