"""What counts as success, and the per-image losses that attacks raise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Goal:
    """Leave `labels`, or with `targeted` reach `aims`. Without it, `aims` only steers the loss."""

    labels: Tensor
    aims: Tensor | None = None
    targeted: bool = False

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return replace(self, labels=self.labels[rows], aims=None if self.aims is None else self.aims[rows])

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """Per row, the classes worth aiming at: the target, or the `count` likeliest wrong ones."""
        if self.targeted and self.aims is not None:
            return self.aims[:, None]
        return without(logits, self.labels).topk(min(count, logits.shape[1] - 1)).indices

    def margin(self, logits: Tensor) -> Tensor:
        """How far the logits are from success; negative once the goal is met."""
        if self.targeted and self.aims is not None:
            return without(logits, self.aims).amax(1) - pick(logits, self.aims)
        # The judge counts NaN as a wrong answer.
        return (pick(logits, self.labels) - without(logits, self.labels).amax(1)).nan_to_num(-1e30)


Loss = Callable[[Tensor, Goal], Tensor]
LossName = Literal["ce", "margin", "dlr"]


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def log_odds(logits: Tensor, goal: Goal) -> Tensor:
    """An increasing function of the cross-entropy whose gradient, unlike its own, survives a confident model."""
    if goal.aims is not None:
        return pick(logits, goal.aims) - without(logits, goal.aims).logsumexp(1)
    return without(logits, goal.labels).logsumexp(1) - pick(logits, goal.labels)


def margin(logits: Tensor, goal: Goal) -> Tensor:
    if goal.aims is not None and not goal.targeted:
        return pick(logits, goal.aims) - pick(logits, goal.labels)
    return -goal.margin(logits)


def dlr(logits: Tensor, goal: Goal) -> Tensor:
    """The margin over the spread of the top logits (Croce and Hein, 2020); with two classes, the margin."""
    classes = logits.shape[1]
    if classes == 2:
        return margin(logits, goal)
    top = logits.topk(min(classes, 4)).values
    floor = top[:, 2] if goal.aims is None else top[:, 2:].mean(1)
    return margin(logits, goal) / (top[:, 0] - floor + 1e-12)


LOSSES: dict[LossName, Loss] = {"ce": log_odds, "margin": margin, "dlr": dlr}
