"""Which view of a model guides an attack best? Successive halving on a sample, with the real model as the judge."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine

ROUNDS = ((3, 0.7), (10, 0.4))  # steps, and the first step in eps. The worse half of the views leaves after each
# Scores may be built to mislead, so wins decide. A wider budget gives some even where the real one is too small.
BUDGETS = (1.0, 3.0)
COSTLY_IMAGES, SETTLED = 3, 0.5
HEAD_START = 0.1  # of the cheapest view, in shares of the sample
JUDGE_DRAWS = 4


def ranked(sample: Problem, views: Mapping[str, Oracle]) -> list[str]:
    """The views' names, best first. The sample's oracle is the real model, and the first view the cheapest."""
    first = next(iter(views.values()))
    sample = replace(sample, oracle=replace(sample.oracle, draws=JUDGE_DRAWS if first.random else 1))
    if not first.costly:
        return _halved(sample, views, BUDGETS)[0]
    # Views that need no pass of a costly model go first, and stay first if they do well.
    if cheap := {name: view for name, view in views.items() if view.sketch}:
        names, wins = _halved(sample, cheap, BUDGETS[:1])
        if wins >= SETTLED:
            return list(dict.fromkeys([*names, *views]))
    return _halved(sample[:COSTLY_IMAGES], views, BUDGETS[:1])[0]


def _halved(sample: Problem, views: Mapping[str, Oracle], budgets: tuple[float, ...]) -> tuple[list[str], float]:
    """The names, best first, and the share of the sample that the best one broke."""
    first, wins = next(iter(views.values())), dict[str, float]()
    logits, clean = sample.oracle.logits(sample.region.clean, sample.draws), sample.region.clean
    rows = torch.arange(len(sample), device=clean.device).repeat(len(budgets))
    criterion = Criterion(logits.argmax(1))
    if sample.criterion.targeted:  # a view may lead to the nearest class, and to no other
        criterion = replace(criterion, aims=criterion.rivals(logits, 4)[:, -1], targeted=True)
    trial = replace(sample, criterion=criterion)[rows]
    trial = replace(trial, region=trial.region.scaled(clean.new_tensor(budgets).repeat_interleave(len(sample))))
    scale = trial.criterion.margin(logits[rows]).nan_to_num(1.0, 1.0).median() + 1e-12  # scores may be infinite
    points: dict[str, Tensor | None] = dict.fromkeys(views)
    names, out = list(views), list[str]()

    def score(name: str, attack: GradientAttack) -> float:
        view = views[name]
        oracle = replace(view, classify=view.sketch or view.guide or view.classify, draws=min(view.draws, 2))
        points[name] = point = attack.search(replace(trial, oracle=oracle), points[name]).point
        margins = trial.margins(point, "judge") / scale
        bonus = HEAD_START * (view is first and view.guide is None)
        wins[name] = float((margins < 0).float().mean())
        return wins[name] - 0.2 * float(margins.nan_to_num(0.0).tanh().mean()) + bonus

    for steps, size in ROUNDS:
        attack = GradientAttack(steps, Cosine(size), STEADYING)
        scores = {name: score(name, attack) for name in names}
        names.sort(key=lambda name: -scores[name])
        kept = max(2, (len(names) + 1) // 2)
        names, out = names[:kept], names[kept:] + out
    return names + out, wins[names[0]]
