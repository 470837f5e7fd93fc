"""Tensor helpers that treat each row of a batch alone."""

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per row, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def choose(mask: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return torch.where(per_row(mask, yes), yes, no)


def row_norm(x: Tensor, order: float = 2) -> Tensor:
    """Each row's norm, shaped to broadcast and never zero."""
    dims = tuple(range(1, x.ndim))
    norm = x.abs().sum(dims, keepdim=True) if order == 1 else torch.linalg.vector_norm(x, order, dims, keepdim=True)
    return norm.clamp_min(torch.finfo(x.dtype).tiny ** 0.75)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def spread_out(rows: Tensor, count: int) -> Tensor:
    """At most `count` of them, evenly spaced."""
    return rows[:: max(1, len(rows) // count)][:count]


def fitting(values: int, each: int, most: int, fewest: int = 1) -> int:
    """How many rows of `each` values to hold at once, so that they make about `values` in all."""
    return min(most, max(fewest, values // each))


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Exactly `value` in the forward pass, with the gradient of `source` in the backward pass."""
    return value.detach() + (source - source.detach())
