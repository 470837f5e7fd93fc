"""The one gradient loop. Named attacks are recipes of stages and a stepper on it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from bandprobe.attacks.losses import Loss, log_odds
from bandprobe.attacks.problem import Attack, Found, Outcome, Probe, Problem, Transform, Walk
from bandprobe.core.registry import is_ours
from bandprobe.core.rows import slices

Gradient = Callable[[Walk, tuple[Transform, ...]], Probe]


class Stage(Protocol):
    def __call__(self, inner: Gradient, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        """Wrap the gradient call: a stage may change where it is taken, how often, and what comes back."""


class Stepper(Protocol):
    def __call__(self, walk: Walk, probe: Probe, steps: int) -> Tensor:
        """The next allowed point."""


@dataclass(frozen=True, repr=False)
class GradientAttack(Attack):
    steps: int
    stepper: Stepper
    stages: tuple[Stage, ...] = ()
    loss: Loss = log_odds
    random_start: bool = False
    restarts: int = 1
    rivals: int | None = None  # aim at each of this many likeliest wrong classes in turn

    def run(self, problem: Problem) -> Outcome:
        if self.restarts == 1 and not self.rivals:
            # One step from the clean image leaves one candidate, which only the judge need look at.
            alone = self.steps == 1 and not self.random_start
            return self.search(replace(problem, retire=False) if alone else problem).outcome(problem)
        found = Found.nothing(problem)
        rows = torch.arange(len(problem), device=found.point.device)
        variants = [problem]
        if self.rivals:
            logits = problem.oracle.logits(problem.region.clean, problem.draws.fork("rivals"))
            variants = [problem.aimed(aims) for aims in problem.criterion.rivals(logits, self.rivals).unbind(1)]
        for number, variant in enumerate(variants * self.restarts):
            part = variant[rows].fork("restart", number) if number else variant
            attempt = self.search(part)
            margin = attempt.margin if problem.retire else part.margin(attempt.point, "choice")
            found.record(rows, attempt.point, margin)
            if problem.retire and not len(rows := rows[~problem.fooled(margin)]):
                break
        return found.outcome(problem)

    def cost(self) -> int:
        gradients = self.steps * math.prod(getattr(stage, "gradients", 1) for stage in self.all_stages())
        return gradients * (2 + sum(getattr(stage, "forwards", 0) for stage in self.all_stages())) + 1

    def all_stages(self) -> tuple[Stage, ...]:
        """A loss may bring stages of its own, which go innermost."""
        return (*self.stages, *getattr(self.loss, "stages", ()))

    def estimate(self) -> int:
        return (self.cost() - 1) * self.restarts * (self.rivals or 1)

    def is_users(self) -> bool:
        return not is_ours(self.loss)

    def shared_loss(self) -> Loss | None:
        return None if self.random_start or self.rivals or hasattr(self.loss, "stages") else self.loss

    def search(self, problem: Problem, start: Tensor | None = None, **state: Tensor) -> Found:
        """With `problem.retire` each row's best point; otherwise its last, whose margin is not measured.

        `state` is what the stages know of each row from the outset.
        """
        # Small blocks keep the loop's own tensors in cache. Retiring thins a block, so it starts with a few batches.
        size = problem.oracle.limit.size * (4 if problem.retire else 1)
        blocks = [
            self._search_block(
                problem[rows], None if start is None else start[rows], {key: each[rows] for key, each in state.items()}
            )
            for rows in slices(len(problem), size)
        ]
        if len(blocks) == 1:
            return blocks[0]
        return Found(torch.cat([block.point for block in blocks]), torch.cat([block.margin for block in blocks]))

    def _search_block(self, problem: Problem, start: Tensor | None, state: dict[str, Tensor]) -> Found:
        if start is None and self.random_start:
            start = problem.region.random_point(problem.draws.fork("start"))
        walk = Walk(problem, torch.zeros_like(problem.region.clean) if start is None else start)
        walk.state.update(state)
        gradient: Gradient = self._probe
        for stage in reversed(self.all_stages()):
            gradient = functools.partial(stage, gradient)

        for walk.step in range(self.steps):
            probe = gradient(walk, ())
            if problem.retire:
                going_on = walk.visit(probe.margin)
                if not len(walk):
                    return walk.found
                probe = probe.rows(going_on)
            walk.point = self.stepper(walk, probe, self.steps)

        if not problem.retire:
            return Found(walk.point, walk.found.margin)
        walk.visit(walk.problem.margin(walk.point))
        return walk.found

    def _probe(self, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        problem = walk.problem
        if problem.at_clean and not walk.step and not transforms:
            return problem.at_clean._replace(gradient=problem.region.pull_back(problem.at_clean.gradient))
        return problem.probe(walk.point, self.loss, walk.step, transforms)
