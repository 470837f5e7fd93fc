"""Randomised smoothing, against a linear model whose smoothed boundary is its own."""

import shlex

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import Wrapped, generator, linear_distances, linear_problem, patterns, snapshot, trained_net

import bandprobe as bp
from bandprobe.core.sequential import SequentialTest

SIGMA = 0.05


def at_distances(distances):
    """A two-class linear model, and distinct images of class 0 at these distances from its boundary."""
    model, x, _ = linear_problem(len(distances))
    normal = (model[1].weight[0] - model[1].weight[1]).detach().view(1, 1, 6, 6)
    normal = normal / normal.norm()
    shift = torch.as_tensor(distances).view(-1, 1, 1, 1) - (x * normal).sum((1, 2, 3), keepdim=True)
    return model, (x + shift * normal, torch.zeros(len(x), dtype=torch.long))


def test_the_bound_is_clopper_and_pearsons_at_each_look():
    test = SequentialTest(0.01, 1000)
    assert max(test.looks) == 1000 and sum(test.looks.values()) == pytest.approx(0.01)
    for count, part in test.looks.items():
        for hits in (0, 1, count * 3 // 4, count):
            wanted = scipy.stats.binomtest(hits, count).proportion_ci(1 - 2 * part, "exact").low
            assert test.lower_bound(np.array(hits), count) == pytest.approx(wanted)


@pytest.mark.parametrize("alpha", [0.2, 0.02])
def test_false_certificates_are_no_commoner_than_alpha(alpha):
    model, data = at_distances([SIGMA * 0.9999] * 600)
    result = bp.certify(model, data, SIGMA, [SIGMA, 2 * SIGMA], alpha=alpha, draws=1000, attack=None, shard=600)
    false = int((result.radius > 0).sum())
    assert false <= alpha * 600 and (alpha < 0.1 or false > 0)


def test_votes_that_share_a_draw_prove_nothing_false():
    model, data = at_distances([SIGMA / 2] * 12)
    shared = Wrapped(model, after=lambda z: z + 1e3 * torch.randn(2))  # a coin, thrown once for a whole batch
    for seed in range(3):
        result = bp.certify(shared, data, SIGMA, SIGMA / 2, draws=128, attack=None, seed=seed, checks=False)
        assert not result.radius.any() and result.columns["share"].max() < 0.5


def test_both_sides_enclose_the_closed_form_tightly():
    model, x, y = linear_problem(40, seed=3)
    truth = linear_distances(model, x, y, "l2")
    sigma = float(truth.median())
    radii = [sigma / 2, sigma, 1.5 * sigma]
    result = bp.certify(model, (x, y), sigma, radii, draws=20_000)
    assert (result.radius <= truth).all() and result.summary["votes_per_image"] < 5000
    for place, radius in enumerate(radii):
        assert result.columns["proven"][truth > radius + 0.15 * sigma, place].all()
        assert not result.columns["unbroken"][truth < radius - 0.4 * sigma, place].any()
        assert result.columns["unbroken"][truth > radius, place].all()
        lower, upper = result.bounds_at(radius)
        assert result.accuracy_at(radius) == lower <= float((truth > radius).double().mean()) <= upper + 1e-6


def test_auto_breaks_no_proven_image_and_breaks_others():
    net, data = trained_net(), patterns(24)
    proven = bp.certify(net, data, 0.25, 0.5, draws=4000, attack=None).radius > 0
    attacked = bp.evaluate(net, data, bp.Threat(0.5, "l2"), defense="smoothing(0.25)", reject=4)
    assert 4 < proven.sum() < 20 and (attacked.columns["accepted_wrong"][proven] == 0).all()
    assert attacked.columns["accepted_wrong"][~proven].sum() >= 2 and not attacked.inconclusive


def test_a_narrow_majority_is_not_broken_by_chance():
    model, data = at_distances([1.04 * SIGMA] * 30)
    assert bp.certify(model, data, SIGMA, SIGMA, draws=500).bounds_at(SIGMA) == (0, 1)


def test_a_model_that_reads_its_batch_is_refused_unless_it_gets_one_image():
    def centred(x):
        level = x.mean((1, 2, 3))
        return torch.stack([level.mean() - level, level - level.mean()], 1)

    y = torch.arange(4) % 2
    data = torch.rand(4, 3, 8, 8, generator=generator()) / 2 + 0.3 * y.view(-1, 1, 1, 1), y
    with pytest.raises(bp.InputError, match="others in its batch"):
        bp.certify(centred, data, 0.25, draws=100, attack=None)
    assert not bp.certify(centred, data, 0.25, draws=100, attack=None, batch_size=1).radius[y == 1].any()


def test_a_study_sets_an_abstaining_defence_beside_none(net, tmp_path):
    study = {"data": patterns(8), "eps": 0.05, "names": {"net": net}, "models": "net", "attacks": "pgd(3)"}
    cells = bp.run(study | {"defenses": ["none", "smoothing(0.1, draws=12)"], "reject": 4}, tmp_path).cells()
    plain = bp.evaluate(net, patterns(8), bp.Threat(0.05), attack="pgd(3)")
    assert len(cells) == 2 and cells["robust_accuracy"][0] == plain.robust_accuracy


def test_a_wrong_label_is_never_proven_and_no_label_is_needed():
    model, (x, y) = at_distances([3 * SIGMA] * 4)
    assert not bp.certify(model, (x, 1 - y), SIGMA, attack=None, checks=False).radius.any()
    assert bp.certify(model, x, SIGMA, [SIGMA, 2 * SIGMA], attack=None).radius.tolist() == pytest.approx([0.1] * 4)


def test_the_proof_ignores_batches_and_leaves_the_model_alone():
    net, data = trained_net().double().train(), patterns(6)
    before = snapshot(net)
    one, other = (
        bp.certify(net, data, 0.25, [0.1, 0.8], draws=300, attack=None, **how) for how in ({}, {"batch_size": 7})
    )
    assert one.per_image() == other.per_image() and snapshot(net) == before
    smoothed = bp.certify(bp.defend(net, "smoothing(0.25)"), data, 0.25, [0.1, 0.8], draws=300, attack=None)
    assert smoothed.per_image() == one.per_image()
    assert "beyond_reach" in [each.code for each in one.findings]


def test_smoothing_abstains_by_the_binomial_test():
    def voting(count):
        votes = torch.eye(3)[(torch.arange(100) >= count).long()]
        return bp.defend(lambda x: votes[: len(x)] * 9, "smoothing(0.1, draws=100, alpha=0.01)")

    for count in range(0, 101):
        sure = scipy.stats.binomtest(count, 100).pvalue <= 0.01
        assert voting(count)(torch.rand(1, 1, 4, 4)).argmax(1).item() == (int(count < 50) if sure else 3)


def test_smoothing_gives_the_share_of_the_closed_form():
    model, (x, _) = at_distances([0.0, SIGMA / 2, SIGMA])
    shares = bp.defend(model, f"smoothing({SIGMA}, draws=4000)", seed=0)(x)[:, 0].exp()
    assert shares.tolist() == pytest.approx(scipy.stats.norm.cdf([0, 0.5, 1]), abs=0.025)


def test_the_gaussian_recipe_trains_under_noise(tmp_path):
    data, (x, y) = patterns(256, 1), patterns(200)
    noisy = x + 0.6 * torch.randn(x.shape, generator=generator())
    plain, hardened = (
        (bp.load_model(bp.train(recipe, data, tmp_path / recipe[0], epochs=6, flip=False))(noisy).argmax(1) == y).sum()
        for recipe in ("standard(width=8)", "gaussian(0.6, width=8)")
    )
    assert hardened > plain + 20


def test_the_command_resumes_reloads_and_refuses_another_proof(cli, npz, tmp_path):
    words = ["certify", "--model", "helpers:trained_net", "--data", npz, "--limit", 6, "--sigma", "1/4"]
    words += ["--radii", "0.25,0.5", "--draws", 500, "--out", tmp_path / "run"]
    status, out, _ = cli(*words)
    assert status == 0 and "proven, and at most" in out and "probability of at most 0.001" in " ".join(out.split())
    result = bp.load_result(tmp_path / "run")
    assert str(result) in out and len(result.radius) == 6 and "L2 perturbations" in result.verdict
    assert cli(*words)[1] == out and cli("report", tmp_path / "run", "--save", "csv")[0] == 0
    assert "alpha or draws" in cli(*words, "--alpha", 0.01)[2]
    again = [tmp_path / "again" if each == "DIR" else each for each in shlex.split(result.summary["command"])[1:]]
    assert cli(*again)[0] == 0
    assert bp.load_result(tmp_path / "again").per_image() == result.per_image()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma is 0"),
        ({"sigma": float("nan")}, "sigma is nan"),
        ({"alpha": 0.95}, "below 0.5"),
        ({"draws": 0.5}, "whole number"),
        ({"radii": []}, "radii are"),
        ({"radii": [-1]}, "radii are"),
        ({"defense": "smoothing(0.5)"}, "adds the smoothing itself"),
    ],
)
def test_bad_options_are_refused(net, data, options, message):
    with pytest.raises(bp.InputError, match=message):
        bp.certify(net, data, **{"sigma": 0.25, **options})
