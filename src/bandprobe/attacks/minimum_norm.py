"""Two published attacks that find a distance, for those who must cite them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Attack, Outcome, Probe, Problem, Walk
from bandprobe.attacks.tracking import OVERSHOOT, steepest_slope
from bandprobe.attacks.wins import Wins
from bandprobe.core.errors import InputError
from bandprobe.core.registry import Count, Fraction, Positive, register
from bandprobe.core.rows import choose, per_row, row_norm

# FAB's most weight on the clean image, its step past the boundary, and its step back after a win.
MOST_BIAS, EXTRAPOLATION, RETREAT = 0.1, 1.05, 0.9


def _record(wins: Wins, rows: Tensor, point: Tensor, budgets: Tensor, margin: Tensor) -> Tensor:
    """Which points fool the attacked model. They are recorded if the judge is known to agree, or does."""
    won = wins.problem.fooled(margin)
    if wins.problem.retire:
        wins.record(rows[won], point[won], budgets[won])
    elif won.any():
        wins.test(rows[won], point[won], budgets[won])
    return won


@dataclass(frozen=True, repr=False)
class FastMinimumNorm(Attack):
    steps: int
    step_size: float | None
    gamma: float
    own_budget = True

    def estimate(self) -> int:
        return 2 * self.steps

    def run(self, problem: Problem) -> Outcome:
        wins = Wins(problem)
        first = self.step_size or (10.0 if problem.region.diameter() == 1 else 1.0)

        def stepper(walk: Walk, probe: Probe, steps: int) -> Tensor:
            region, rows = walk.problem.region, walk.problem.ids
            assert rows is not None
            decay, budget = (1 + math.cos(math.pi * walk.step / steps)) / 2, region.budgets()
            gamma, length = 0.001 + (self.gamma - 0.001) * decay, first * (0.01 + 0.99 * decay)
            won, best = _record(wins, rows, walk.point, budget, probe.margin), wins.size[rows]
            size = budget if walk.step else 0  # not the point's own, which clipping to the pixel range holds back
            reach = probe.margin.abs() / steepest_slope(region, probe.gradient / walk.problem.oracle.draws)
            lower, higher = budget * (1 - gamma), budget * (1 + gamma)
            if region.norm.discrete:
                lower, higher, reach = (
                    lower.minimum(budget - 1).floor(),
                    higher.maximum(budget + 1).floor(),
                    reach.ceil(),
                )
            budget = torch.where(
                won, lower.minimum(best), torch.where(best.isfinite(), higher, (size + reach) * OVERSHOOT)
            )
            region = region.with_budgets(budget.nan_to_num(0.0).clamp(0, region.diameter()))
            walk.problem = replace(walk.problem, region=region)
            return region.project(walk.point + probe.gradient * (length / row_norm(probe.gradient)))

        with wins.charging(self.spec):
            attack = GradientAttack(self.steps, stepper, loss=losses.margin)
            attack.search(replace(wins.problem, ids=wins.everyone(), retire=False))
        return wins.outcome()


@dataclass(frozen=True, repr=False)
class FastAdaptiveBoundary(Attack):
    steps: int
    rivals: int
    own_budget = True

    def estimate(self) -> int:
        return 3 * self.steps * self.rivals

    def run(self, problem: Problem) -> Outcome:
        if problem.region.band or problem.region.norm.discrete:
            raise InputError("fab mixes projections onto a plane, which keep neither a band nor few pixels. Use fmn.")
        wins, whole = Wins(problem), replace(problem, region=problem.region.widest())
        clean, norm, budgets = whole.region.clean, whole.region.norm, whole.region.budgets()

        def onto_plane(gradient: Tensor, gain: Tensor, origin: Tensor) -> Tensor:
            return norm.least(gradient * per_row(gain.sign(), gradient), gain.abs(), origin)

        with wins.charging(self.spec):
            logits = whole.oracle.logits(clean, whole.draws.fork("rivals"))
            for aims in whole.criterion.rivals(logits, self.rivals).unbind(1):
                point = torch.zeros_like(clean)
                for step in range(self.steps):
                    probe = whole.aimed(aims).probe(point, losses.margin, step)
                    gradient = probe.gradient / whole.oracle.draws
                    from_here = onto_plane(gradient, -probe.loss, clean + point)
                    from_clean = onto_plane(gradient, (gradient * point).flatten(1).sum(1) - probe.loss, clean)
                    here, there = norm.size(from_here), norm.size(from_clean)
                    bias = per_row((here / (here + there)).nan_to_num(0.0).clamp_max(MOST_BIAS), point)
                    point = torch.lerp(point + EXTRAPOLATION * from_here, EXTRAPOLATION * from_clean, bias)
                    point = whole.region.project(point)
                    won = _record(wins, wins.everyone(), point, budgets, whole.margin(point, step))
                    point = choose(won, RETREAT * point, point)
        return wins.outcome()


@register("attack")
def fmn(steps: Count = 100, step_size: Positive | None = None, gamma: Fraction = 0.05) -> Attack:
    """Fast minimum-norm attack (Pintor et al., 2021). The first step has L2 length 1, or 10 in L-inf, unless given."""
    return FastMinimumNorm(steps, step_size, gamma)


@register("attack")
def fab(steps: Count = 100, rivals: Count = 9) -> Attack:
    """Fast adaptive boundary attack (Croce and Hein, 2020), aimed at each of the likeliest classes in turn."""
    return FastAdaptiveBoundary(steps, rivals)
