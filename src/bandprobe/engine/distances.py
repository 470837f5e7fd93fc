"""Each image's least distance, on the judge's word."""

from dataclasses import replace

import torch
from torch import Tensor

from bandprobe.attacks.bisection import Bisected
from bandprobe.attacks.problem import Problem
from bandprobe.core.rows import per_row
from bandprobe.engine.attacker import Attacker
from bandprobe.engine.judge import STILL_DISPUTED, Judge, Verdicts, share

# Where the judge does not confirm a win, it is stretched by each of these in turn, and then sought at doubling budgets.
STRETCHES, FIRST_REOPENING = (1.001, 1.01, 1.03, 1.1, 1.2, 1.4, 1.7), 1.3
GRID_STRETCHES = (1.0, 1.03, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0)


def distances(problem: Problem, verdicts: Verdicts) -> Tensor:
    """Infinite where the image does not fool most of the judge's draws."""
    sizes = problem.region.norm.size(verdicts.images - problem.region.clean)
    return sizes.masked_fill(share(problem.criterion.won(verdicts.answers)) <= 0.5, torch.inf)


def nearest_wins(judge: Judge, attackers: list[Attacker], problem: Problem) -> Verdicts:
    """The smallest win of any attacker for each image, or the clean image."""
    problem = judge.watching(replace(problem, region=problem.region.widest()))
    first, *others = (_confirmed(judge, each, problem) for given in attackers for each in _by_view(given))
    for found in others:
        everyone = torch.arange(len(problem), device=found.images.device)
        first.take(everyone, found, distances(problem, found) < distances(problem, first))
    return first


def _by_view(attacker: Attacker) -> list[Attacker]:
    """An attack that runs only once does so on each view of the model."""
    if not (attacker.attack.own_budget and attacker.attack.uses_gradients):
        return [attacker]
    return [replace(attacker, oracle=each, views={}) for each in (attacker.oracle, *attacker.views.values())]


def _confirmed(judge: Judge, attacker: Attacker, problem: Problem) -> Verdicts:
    attack = attacker.attack.for_distances() or Bisected(attacker.attack, not attacker.white_box).named_like(
        attacker.attack
    )
    crafted = replace(attacker, attack=attack).craft(problem)
    verdicts, region = judge.verdicts(crafted, problem.draws), problem.region
    change = crafted.images - region.clean
    sizes = region.norm.size(change)

    def unconfirmed() -> Tensor:
        return (crafted.claimed & distances(problem, verdicts).isinf()).nonzero()[:, 0]

    for factor in () if region.norm.discrete else STRETCHES:
        if len(rows := unconfirmed()):
            images = region[rows].held((region.clean[rows] + factor * change[rows]).clamp(0, 1), region.strict)[0]
            found = Verdicts(images, judge.answers(images, problem.draws[rows]), verdicts.found_by[rows.cpu().numpy()])
            verdicts.take(rows, found, rows >= 0)
    budgets = (sizes * FIRST_REOPENING).clamp_min(region.norm.usual_budget(region.clean.shape[1:]) / 64)
    while not attacker.attack.own_budget and len(rows := unconfirmed()):
        tried = (budgets[rows].ceil() if region.norm.discrete else budgets[rows]).clamp_max(region.diameter())
        part = replace(problem[rows], at_clean=None, region=region[rows].with_budgets(tried))
        verdicts.take(rows, judge.tried(attacker, part.fork("reopened", len(verdicts.crafted))), rows >= 0)
        if (tried == region.diameter()).all():
            break
        budgets *= 2
    if len(unconfirmed()):
        crafted.findings.append(STILL_DISPUTED)
    return verdicts


def on_grid(judge: Judge, problem: Problem, verdicts: Verdicts, levels: int) -> Verdicts:
    """The wins as files can hold them: each is stretched until it survives rounding, by at least one level."""
    clean = problem.region.clean
    change, saved = (
        verdicts.images - clean,
        Verdicts(verdicts.images.clone(), verdicts.answers.clone(), verdicts.found_by),
    )
    least = (0.51 / levels / per_row(change.flatten(1).abs().amax(1), change)).nan_to_num(1.0, 1.0).clamp_min(1)
    rows, wanted = torch.arange(len(clean), device=clean.device), distances(problem, verdicts).isfinite()
    for factor in GRID_STRETCHES:
        saved.images[rows] = ((clean + factor * least * change)[rows].clamp(0, 1) * levels).round() / levels
        saved.answers[:, rows] = judge.answers(saved.images[rows], problem.draws[rows])
        if not len(rows := (wanted & distances(problem, saved).isinf()).nonzero()[:, 0]):
            break
    return saved
