"""Intervals for rates, and a paired test."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval. For a mean of shares, as a random model gives, it errs on the wide side."""
    weight = _Z**2 / count
    half = math.sqrt(weight * (rate * (1 - rate) + weight / 4))
    lower, upper = ((rate + weight / 2 + sign * half) / (1 + weight) for sign in (-1, 1))
    return (0.0 if rate == 0 else lower), (1.0 if rate == 1 else upper)


class Paired(NamedTuple):
    """Two rates on the same images, the images on which each is higher, and the two-sided p-value."""

    first: float
    second: float
    wins: int
    losses: int
    p: float


def paired_test(first: np.ndarray, second: np.ndarray) -> Paired:
    """The exact sign test, which on zeros and ones is McNemar's."""
    from scipy.special import bdtr

    wins, losses = (int((gap > 1e-6).sum()) for gap in (first - second, second - first))
    p = min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))
    return Paired(float(first.mean(dtype=np.float64)), float(second.mean(dtype=np.float64)), wins, losses, p)
