"""The search by labels, against a linear model's closed form."""

from dataclasses import replace

import pytest
import torch
from helpers import linear_distances, linear_problem, size_of

import bandprobe as bp
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.label_search import LabelSearch, nearest
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.core.batching import BatchLimit
from bandprobe.core.randomness import Draws
from bandprobe.threat.region import Region


def by_labels(model, x, criterion, threat):
    """The problem, and a list of the sizes of the model's calls."""
    calls = []

    def classify(images, draws):
        assert images.min() >= 0 and images.max() <= 1
        calls.append(len(images))
        logits = model(images)
        return (logits == logits.amax(1, keepdim=True)).to(images)

    return Problem(
        Region(threat, x), criterion, Oracle(classify, BatchLimit(64)), Draws.of(0, torch.arange(len(x)))
    ), calls


@pytest.mark.parametrize(("norm", "within"), [("l2", 1.12), ("linf", 1.12)])
def test_it_comes_near_the_least_distance(norm, within):
    model, x, y = linear_problem()
    problem, calls = by_labels(model, x, Criterion(y), bp.Threat(0, norm))
    found = nearest(problem, 600)
    ratio = found.distance / linear_distances(model, x, y, norm)
    assert ratio.min() >= 1 - 1e-9 and ratio.median() < within and (model(found.images).argmax(1) != y).all()
    torch.testing.assert_close(size_of(found.images - x, norm), found.distance)
    assert sum(calls) == found.queries.sum() and found.queries.max() == 600


def test_a_source_saves_queries():
    model, x, y = linear_problem()
    problem, _ = by_labels(model, x, Criterion(y), bp.Threat(0, "l2"))
    source, least = Oracle(lambda images, draws: model(images), BatchLimit(64)), linear_distances(model, x, y, "l2")
    alone, helped = ((nearest(problem, 40, each).distance / least).median() for each in (None, source))
    assert helped < 1.1 < alone


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("strict", [False, True])
def test_it_reaches_a_target_in_a_band(norm, strict):
    model, x, y = linear_problem(classes=3)
    criterion, threat = Criterion(y, (y + 1) % 3, True), bp.Threat(0, norm, "low(4)", strict)
    problem, _ = by_labels(model, x, criterion, threat)
    found = nearest(problem, 100)
    reached = model(found.images).argmax(1) == criterion.aims
    assert torch.equal(reached, found.distance.isfinite()) and reached.sum() >= len(x) - 1
    assert problem.region.leak(found.images).max() < (1e-3 if strict else 0.5)


def test_a_row_stops_inside_the_budget_and_one_with_no_win_is_left_alone():
    model, x, y = linear_problem()
    least = linear_distances(model, x, y, "l2")
    problem, calls = by_labels(model, x, Criterion(y), bp.Threat(float(least.max()) * 2, "l2"))
    found = LabelSearch(500).search(problem)
    assert (found.margin < 0).all() and sum(calls) < 100 * len(x)
    assert (model(problem.region.render(found.point)).argmax(1) != y).all()
    hopeless = nearest(replace(problem, criterion=Criterion(y, y * 0 + 5, True)), 30)
    assert hopeless.distance.isinf().all() and torch.equal(hopeless.images, x)
