"""Attacks that look for the smallest perturbation that works. The budget only caps them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.problem import Attack, Found, Outcome, Problem, Walk
from bandprobe.core.rows import choose, per_row, row_norm


@dataclass(frozen=True, repr=False)
class DeepFool(Attack):
    steps: int
    overshoot: float
    rivals: int

    def estimate(self) -> int:
        return 2 * self.steps * self.rivals

    def run(self, problem: Problem) -> Outcome:
        walk = Walk(problem, torch.zeros_like(problem.region.clean))
        logits = problem.oracle.logits(problem.region.clean, problem.draws.fork("rivals"))
        walk.state["rivals"] = problem.criterion.rivals(logits, self.rivals)
        for step in range(self.steps + 1):
            margin = walk.problem.margin(walk.point, step)
            walk.found.record(walk.rows, walk.point, margin)
            walk.drop(problem.fooled(margin))
            if not len(walk) or step == self.steps:
                break
            walk.point = walk.problem.region.project(walk.point + self._to_nearest_boundary(walk, step))
        return walk.found.outcome(problem)

    def _to_nearest_boundary(self, walk: Walk, step: int) -> Tensor:
        region, nearest = walk.problem.region, Found.nothing(walk.problem)
        everyone = torch.arange(len(walk), device=walk.rows.device)
        for aims in walk.state["rivals"].unbind(1):
            probe = walk.problem.aimed(aims).probe(walk.point, losses.margin, step)
            direction = region.steepest(probe.gradient)
            slope = (probe.gradient * direction).flatten(1).sum(1) / walk.problem.oracle.draws
            length = (2 * walk.problem.oracle.slack - probe.loss).abs() / slope.clamp_min(1e-20)
            move = per_row(length * (1 + self.overshoot) + 1e-4 * region.budgets(), direction).to(direction)
            nearest.record(everyone, direction * move.clamp_max(2 * region.eps), length)
        return nearest.point


@dataclass(frozen=True, repr=False)
class CarliniWagner(Attack):
    """Adam on |δ|² + c x margin, with a search over c. A projection holds the box, in place of the paper's tanh."""

    steps: int
    searches: int
    confidence: float

    def estimate(self) -> int:
        return 2 * self.steps * self.searches

    def run(self, problem: Problem) -> Outcome:
        found, clean = Found.nothing(problem), problem.region.clean
        lower, upper = clean.new_zeros(len(clean)), clean.new_full((len(clean),), torch.inf)
        weight = torch.ones_like(lower)
        for search in range(self.searches):
            succeeded = self._descend(problem.fork("search", search), weight, found)
            lower, upper = torch.where(succeeded, lower, weight), torch.where(succeeded, weight, upper)
            weight = torch.where(
                upper.isinf(), 10 * weight, torch.where(lower > 0, (lower * upper).sqrt(), weight / 10)
            )
        return Outcome(found.point, claimed=found.margin < 0 if problem.retire else None)

    def _descend(self, problem: Problem, weight: Tensor, found: Found) -> Tensor:
        region, rows = problem.region, torch.arange(len(problem), device=weight.device)
        point, mean, square = (torch.zeros_like(region.clean) for _ in range(3))
        rate = region.pixel_budget() / 5
        succeeded = torch.zeros_like(weight, dtype=torch.bool)
        for step in range(1, self.steps + 1):
            probe = problem.probe(point, losses.margin, step)
            change, margin = region.render(point) - region.clean, probe.margin + self.confidence
            fooled = problem.fooled(margin)
            succeeded |= fooled
            # Any success ranks ahead of any failure, and a smaller success ahead of a larger one.
            found.record(rows, point, torch.where(fooled, -1 / row_norm(change).flatten(), margin.clamp_min(0)))
            push = probe.gradient * per_row(weight / problem.oracle.draws, point)
            gradient = region.pull_back(2 * change) - choose(fooled, torch.zeros_like(push), push)
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square(), 0.001)
            move = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-12)
            move = move if region.latent or region.band is None else region.band.apply(move)
            point = region.project(point - move * rate * (1 - (step - 1) / self.steps))
        return succeeded
