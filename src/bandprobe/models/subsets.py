"""Scoring among some of a model's classes, while every class keeps its number."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from bandprobe.core.errors import InputError

GAP = 30.0  # e ** -30 vanishes in float32 beside any allowed class, even when summed over thousands
_DEFERRED: ContextVar[tuple[int, ...] | None] = ContextVar("deferred", default=None)


def restricted(logits: Tensor, among: tuple[int, ...]) -> Tensor:
    """Logits with every other class far below the lowest of `among`. They stay finite, so that every loss does."""
    if among[-1] >= logits.shape[1]:
        raise InputError(f"--among names class {among[-1]}, but the model has {logits.shape[1]}. Number them from 0.")
    allowed = torch.zeros(logits.shape[1], dtype=torch.bool, device=logits.device)
    allowed[list(among)] = True
    lowest = logits[:, allowed].amin(1, keepdim=True)
    return torch.where(allowed, logits, lowest - GAP - lowest.abs() / 64)  # the last term outlasts any rounding


@contextmanager
def deferred(among: tuple[int, ...] | None) -> Iterator[None]:
    """Inside, a model leaves this restriction to its caller, so that gradient repairs see the network's own scores."""
    token = _DEFERRED.set(among)
    try:
        yield
    finally:
        _DEFERRED.reset(token)


def is_deferred(among: tuple[int, ...]) -> bool:
    return _DEFERRED.get() == among


def check_among(classes: Tensor | None, among: tuple[int, ...] | None, what: str = "labels") -> None:
    """A label outside the subset could never be right, and a target there could never be reached."""
    if classes is None or among is None:
        return
    if outside := sorted(set(classes.tolist()) - set(among)):
        raise InputError(
            f"The {what} hold {len(outside)} classes that --among leaves out, such as {outside[0]}. "
            "Add them to it, and number classes as the whole model does."
        )
