"""Intervals for rates."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval. For a mean of shares, as a random model gives, it errs on the wide side."""
    weight = _Z**2 / count
    half = math.sqrt(weight * (rate * (1 - rate) + weight / 4))
    lower, upper = ((rate + weight / 2 + sign * half) / (1 + weight) for sign in (-1, 1))
    return (0.0 if rate == 0 else lower), (1.0 if rate == 1 else upper)
