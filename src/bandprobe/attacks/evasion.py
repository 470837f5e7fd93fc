"""An attack that knows the detector. Its oracle returns the logits and, as one more column, the detector's excess.

The excess is the score less the threshold, in standard deviations of clean scores: an image passes at or below zero.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.losses import Goal
from bandprobe.attacks.problem import Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine

# Each try: the weight of the detector's term, the steps, and the first step in eps.
TRIES = ((1.0, 20, 0.3), (5.0, 40, 0.15), (0.2, 40, 0.4))
# How far past both boundaries the loss keeps pushing. A random detector needs room for its next draw.
ROOM, ROOM_IF_RANDOM = 0.1, 1.0


@dataclass(frozen=True)
class Evade(Goal):
    """Be wrong and pass the detector."""

    scale: float = 1.0  # a typical clean margin

    def class_margin(self, outputs: Tensor) -> Tensor:
        return super().margin(outputs[:, :-1]) / self.scale

    def margin(self, logits: Tensor) -> Tensor:
        return torch.maximum(self.class_margin(logits), logits[:, -1])


def _joint_loss(outputs: Tensor, goal: Goal, weight: float, room: float) -> Tensor:
    assert isinstance(goal, Evade)
    return -(goal.class_margin(outputs) + room).relu() - weight * (outputs[:, -1] + room).relu()


def evade(problem: Problem, candidates: list[Tensor]) -> Tensor:
    """The best point per image, out of the joint attack's and the `candidates` that other attacks found."""
    outputs = problem.oracle.logits(problem.region.clean, problem.draws)
    scale = float(problem.goal.margin(outputs[:, :-1]).abs().median()) + 1e-12
    campaign = Campaign(replace(problem, goal=Evade(problem.goal.labels, scale=scale)))
    for point in (torch.zeros_like(problem.region.clean), *candidates):
        campaign.offer("candidates", rows := campaign.survivors(), point[rows])
    room = ROOM_IF_RANDOM if problem.oracle.random else ROOM
    for weight, steps, size in TRIES:
        loss = functools.partial(_joint_loss, weight=weight, room=room)
        campaign.attempt("joint loss", GradientAttack(steps, Cosine(size), STEADYING, loss), campaign.survivors())
    return campaign.found.point
