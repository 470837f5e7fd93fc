"""Steppers: how the loop moves from one point to the next. Sizes are multiples of eps."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.attacks.problem import Probe, Walk
from bandprobe.core.rows import choose, per_row


def _advance(walk: Walk, gradient: Tensor, length: float | Tensor) -> Tensor:
    region = walk.problem.region
    return region.project(region.steepest(gradient).mul_(length).add_(walk.point))


@dataclass(frozen=True)
class Fixed:
    """Steps of `size` times eps, or of `pixels` in pixel units when that is given."""

    size: float
    pixels: float | None = None

    def __call__(self, walk: Walk, probe: Probe, steps: int) -> Tensor:
        return _advance(walk, probe.gradient, self.pixels or self.size * walk.problem.region.eps)


@dataclass(frozen=True)
class Cosine:
    """Steps that decay from `size` towards zero."""

    size: float

    def __call__(self, walk: Walk, probe: Probe, steps: int) -> Tensor:
        decay = (1 + math.cos(math.pi * walk.step / steps)) / 2
        return _advance(walk, probe.gradient, self.size * decay * walk.problem.region.eps)


@dataclass(frozen=True)
class Adaptive:
    """APGD's stepper (Croce and Hein, 2020): when progress stalls it halves its step and returns to its best point."""

    def __call__(self, walk: Walk, probe: Probe, steps: int) -> Tensor:
        state, region = walk.state, walk.problem.region
        if walk.step == 0:
            state.update(
                previous=walk.point, best=walk.point, best_gradient=probe.gradient,
                best_loss=probe.loss, last_loss=probe.loss, checked_loss=probe.loss,
                rises=torch.zeros_like(probe.loss), halved=torch.ones_like(probe.loss, dtype=torch.bool),
                length=2 * region.budgets().to(probe.loss),
            )  # fmt: skip
        improved = probe.loss > state["best_loss"]
        state["best"] = choose(improved, walk.point, state["best"])
        state["best_gradient"] = choose(improved, probe.gradient, state["best_gradient"])
        state["best_loss"] = torch.maximum(probe.loss, state["best_loss"])
        state["rises"] = state["rises"] + (probe.loss > state["last_loss"])
        state["last_loss"] = probe.loss

        gradient = probe.gradient
        if window := checkpoints(steps).get(walk.step):
            stuck = ~state["halved"] & (state["best_loss"] <= state["checked_loss"])
            halve = stuck | (state["rises"] <= 0.75 * window)
            walk.point = choose(halve, state["best"], walk.point)
            gradient = choose(halve, state["best_gradient"], gradient)
            state["length"] = torch.where(halve, state["length"] / 2, state["length"])
            state.update(halved=halve, checked_loss=state["best_loss"], rises=torch.zeros_like(probe.loss))

        ahead = _advance(walk, gradient, per_row(state["length"], gradient).to(gradient))
        if walk.step:
            ahead = region.project(torch.lerp(2 * walk.point - state["previous"], ahead, 0.75))
        state["previous"] = walk.point
        return ahead


@functools.cache
def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which APGD reviews its progress, each with the length of the window that it ends."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    windows, step = {}, window
    while step < steps:
        windows[step] = window
        window = max(window - shrink, shortest)
        step += window
    return windows
