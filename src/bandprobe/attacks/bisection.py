"""Distances from any attack that needs a budget: run it at one after another, each image at its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks.campaign import InEveryView
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.wins import Wins

GROWTH = 4.0  # of the budget, until an image has a win at all
MAX_ROUNDS = 12


def attempt(
    wins: Wins, attack: Attack, views: Mapping[str, Oracle], rows: Tensor, budgets: Tensor
) -> tuple[Outcome, Tensor]:
    """Run the attack at these budgets. Returns its outcome, and the rows' wins on the real model."""
    wins.asked += 1
    part = replace(wins.part(rows, budgets), views=views).fork("budget", wins.asked)
    if views and attack.uses_gradients and not attack.adaptive:
        attack = InEveryView(attack, attack.spec)
    outcome = attack.run(part)
    points, outcome.findings = outcome.as_points(part.region)
    won = wins.test(rows, points, budgets := part.region.budgets())
    if not wins.blind:  # an attacker who cannot ask the model cannot trim a win either
        wins.along_rays(rows[won], points[won], budgets[won], 0.05, 0.005)
    return outcome, won


@dataclass
class Brackets:
    """For each image, the largest budget under its best win at which the attack has failed."""

    wins: Wins
    first_gap: float  # how far under its best win an image is tried first, as a share
    tolerance: float

    def __post_init__(self) -> None:
        self.failed = torch.zeros_like(self.wins.size)
        self.gap = torch.full_like(self.failed, self.first_gap)

    def open(self, rows: Tensor) -> Tensor:
        region, size, failed = self.wins.problem.region, self.wins.size[rows], self.failed[rows]
        settled = (failed >= size * (1 - 1.01 * self.tolerance)) | (failed >= region.diameter() * 0.999)
        return rows[~(settled | (failed >= size - 1) if region.norm.discrete else settled)]

    def budgets(self, rows: Tensor) -> Tensor:
        region, size, failed = self.wins.problem.region, self.wins.size[rows], self.failed[rows]
        below = torch.where(failed > 0, (failed * size).sqrt(), size * (1 - self.gap[rows]))
        usual = region.norm.usual_budget(region.clean.shape[1:])
        budgets = torch.where(size.isinf(), torch.where(failed > 0, GROWTH * failed, usual), below)
        if region.norm.discrete:
            budgets = budgets.round().clamp(failed + 1, size - 1)
        return budgets.clamp_max(region.diameter())

    def update(self, rows: Tensor, budgets: Tensor, won: Tensor) -> None:
        self.failed[rows[~won]] = budgets[~won]
        self.gap[rows[won]] = (2 * self.gap[rows[won]]).clamp_max(1 - 1 / GROWTH)
        self.failed[self.failed >= self.wins.size] = 0  # a trimmed win may lie under an earlier failure


@dataclass(frozen=True, repr=False)
class Bisected(Attack):
    attack: Attack
    blind: bool
    adaptive = True  # it hands the views on itself
    needs_gradients = False

    def run(self, problem: Problem) -> Outcome:
        wins = Wins(problem, self.blind)
        brackets, rows = Brackets(wins, 0.5, 0.03), wins.everyone()
        with wins.charging(self.attack.spec):
            for _ in range(MAX_ROUNDS):
                outcome, won = attempt(wins, self.attack, problem.views, rows, budgets := brackets.budgets(rows))
                wins.findings += outcome.findings
                brackets.update(rows, budgets, won)
                if not len(rows := brackets.open(rows)):
                    break
        return wins.outcome()
