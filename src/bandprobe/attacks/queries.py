"""The query attacks that started the low-frequency line. Each forward pass is one query."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.attacks.priors import band_gains
from bandprobe.attacks.problem import Attack, Outcome, Problem, Walk
from bandprobe.core.rows import choose, per_row, row_norm, slices
from bandprobe.threat.dct import idct
from bandprobe.threat.norms import Budget

STARTING_TRIES = 20


@dataclass(frozen=True, repr=False)
class SimBA(Attack):
    """Steps along orthonormal directions in a random order. A step that fails is tried the other way once."""

    queries: int
    step_size: float | None
    needs_gradients = uses_gradients = False

    def run(self, problem: Problem) -> Outcome:
        region, walk = problem.region, Walk(problem, torch.zeros_like(problem.region.clean))
        gains = band_gains(region)
        allowed = (gains.flatten() >= gains.max() / 2).nonzero()[:, 0]
        order = allowed[problem.draws.fork("order").uniform(len(allowed)).argsort(1)[:, : self.queries]]
        walk.state.update(order=order, turn=torch.zeros_like(walk.rows))
        walk.visit(problem.margin(walk.point))

        for step in range(1, self.queries):
            if not len(walk):
                break
            region, turn = walk.problem.region, walk.state["turn"]
            index = walk.state["order"].gather(1, turn[:, None] // 2 % order.shape[1])
            signs = (1 - 2 * (turn[:, None] % 2)).to(region.clean)
            move = torch.zeros_like(walk.point).flatten(1).scatter(1, index, signs).view_as(walk.point)
            move *= self._length(walk.problem, len(allowed))
            if region.band:
                move = idct(move) if region.latent else region.band.inside(idct(move))
            walk.point = region.project(walk.found.point[walk.rows] + move)
            margin = walk.problem.margin(walk.point, step)
            walk.state["turn"] = turn + torch.where(margin < walk.found.margin[walk.rows], 2 - turn % 2, 1)
            walk.visit(margin)
        return walk.found.outcome(problem)

    def _length(self, problem: Problem, directions: int) -> Budget:
        """By default, the step with which the directions that can be tried just spend the budget."""
        region = problem.region
        if self.step_size or (region.norm.latent and not region.band):
            return self.step_size or 2 * region.eps
        whole = region.pixel_budget() * math.sqrt(region.clean.shape[1:].numel())
        return whole / math.sqrt(min(directions, max(1, self.queries // 2)))


@dataclass(frozen=True, repr=False)
class Boundary(Attack):
    """Starts from noise that is misclassified, and takes steps sideways and inwards that keep it so."""

    queries: int
    needs_gradients = uses_gradients = False

    def run(self, problem: Problem) -> Outcome:
        # Each step makes a dozen image-sized tensors, which a batch at a time stay in cache.
        batches = slices(len(problem), problem.oracle.limit.size)
        return Outcome(torch.cat([self._walk(problem[rows]) for rows in batches]))

    def _walk(self, problem: Problem) -> Tensor:
        walk = Walk(problem, torch.zeros_like(problem.region.clean))
        result = torch.zeros_like(walk.point)
        walk.state.update(
            started=torch.zeros_like(walk.rows, dtype=torch.bool), pace=torch.full_like(walk.found.margin, 0.3)
        )
        for step in range(self.queries):
            region, state = walk.problem.region, walk.state
            noise = walk.problem.draws.fork("boundary", step).normal(*walk.point.shape[1:]).to(walk.point)
            noise = region.band.apply(noise) if region.band else noise
            started, pace = state["started"], per_row(state["pace"], noise)
            length = row_norm(walk.point)
            spread = row_norm(noise)
            aside = walk.point.addcmul(noise, pace * length / spread)
            # Far from the image the inward step can be long; a sideways step of p turns the point by about p² / 2.
            inward = aside.mul_(length * (1 - pace**2 / 4) / row_norm(aside))
            fresh = noise.mul_(math.sqrt(noise.shape[1:].numel()) * min(1, (step + 1) / STARTING_TRIES) / spread)
            candidate = choose(started, inward, fresh).add_(region.clean).clamp_(0, 1)
            logits = walk.problem.oracle.logits(candidate, walk.problem.draws.fork("model", step))
            kept = problem.fooled(walk.problem.criterion.margin(logits))

            walk.point = choose(kept | ~started, candidate - region.clean, walk.point)
            # This keeps about a quarter of the steps.
            state["pace"] = (state["pace"] * torch.where(kept, 1.1, 0.97) ** started).clamp(0.02, 1.0)
            state["started"] = started | kept
            result[walk.rows] = walk.point
            if problem.retire and region.band is None:
                walk.drop(state["started"] & (region.norm.size(walk.point) <= region.budgets()))
            if not len(walk):
                break
        return problem.region.admit(result)
