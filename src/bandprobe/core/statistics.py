"""Intervals for rates, and paired tests."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

LEVEL = 0.05  # of every test, and the share of the time that an interval may miss
POWER = 0.8  # the chance of showing a real difference, for which the number of images is worked out
SIGN, SIGN_FLIP = "sign", "sign-flip"  # the tests of a difference in means
_TIE = 1e-6  # scores are float32, so nearer ones are equal
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval. For a mean of shares, as a random model gives, it errs on the wide side."""
    weight = _Z**2 / count
    half = math.sqrt(weight * (rate * (1 - rate) + weight / 4))
    lower, upper = ((rate + weight / 2 + sign * half) / (1 + weight) for sign in (-1, 1))
    return (0.0 if rate == 0 else lower), (1.0 if rate == 1 else upper)


def rate_interval(scores: np.ndarray, distinct: np.ndarray) -> tuple[float, float]:
    """Covers Wilson's interval of the mean of all rows, and of the `distinct` ones. Repeats narrow neither."""
    means = (float(each.mean(dtype=np.float64)) for each in (scores, scores[distinct]))
    lower, upper = zip(*(wilson_interval(mean, len(distinct)) for mean in means), strict=True)
    return min(lower), max(upper)


def median_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The median of values from 0 to infinity, and two of them between which the true one lies with 95% or more."""
    from scipy.special import bdtr

    ordered, count = np.concatenate([[0], np.sort(values), [np.inf]]), len(values)
    rank = int((bdtr(np.arange(count), count, 0.5) <= LEVEL / 2).sum())
    return float(np.median(values)), float(ordered[rank]), float(ordered[count + 1 - rank])


class Paired(NamedTuple):
    """Two rates on the same images, the images on which each is higher, and the two-sided p-value."""

    first: float
    second: float
    wins: int
    losses: int
    p: float


def sign_test(wins: int, losses: int) -> float:
    """Exact and two-sided."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))


def paired_test(first: np.ndarray, second: np.ndarray) -> Paired:
    """The sign test, which on zeros and ones is McNemar's."""
    wins, losses = (int((gap > _TIE).sum()) for gap in (first - second, second - first))
    means = float(first.mean(dtype=np.float64)), float(second.mean(dtype=np.float64))
    return Paired(*means, wins, losses, sign_test(wins, losses))


def mean_method(first: np.ndarray, second: np.ndarray) -> str:
    """The test for a difference in means. On shares, the sign test would take a small gain to cancel a large loss."""
    gaps = second.astype(np.float64) - first
    return SIGN if (np.abs(gaps - gaps.round()) <= _TIE).all() else SIGN_FLIP


def mean_test(first: np.ndarray, second: np.ndarray) -> float:
    """The two-sided p-value of the difference in means, by flipping the sign of each image's difference.

    On zeros and ones that is the exact sign test, and on shares the normal approximation, corrected for continuity.
    """
    if mean_method(first, second) == SIGN:
        return paired_test(first, second).p
    gaps = second.astype(np.float64) - first
    return math.erfc(max(0.0, abs(gaps.sum()) - _continuity(gaps)) / math.sqrt(2 * np.square(gaps).sum()))


def paired_interval(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the mean of `second - first`, which leaves out 0 exactly when `mean_test` rejects.

    On zeros and ones it is the melded interval (Fay and Lumbard, 2021). On shares it holds each difference that the
    test does not reject once that is taken off every image's.
    """
    gaps, count = second.astype(np.float64) - first, len(first)
    if mean_method(first, second) == SIGN:
        gained, lost = int((gaps > _TIE).sum()), int((gaps < -_TIE).sum())
        return _melded_lower(gained, lost, count), -_melded_lower(lost, gained, count)
    if count <= _Z**2:  # so few images reject nothing
        return -1.0, 1.0
    # The root of count * half - step = z * sqrt(count * (variance + half ** 2)).
    step, room = _continuity(gaps), count - _Z**2
    half = (step + _Z * math.sqrt(step**2 / count + room * gaps.var())) / room
    return max(-1.0, float(gaps.mean() - half)), min(1.0, float(gaps.mean() + half))


def _continuity(gaps: np.ndarray) -> float:
    """Half of what a typical flip changes the sum by."""
    return float(np.abs(gaps[np.abs(gaps) > _TIE]).mean())


def _melded_lower(gained: int, lost: int, count: int) -> float:
    """The difference is T (2B - 1), with T the share of images that flip, and B the share of those that are gains."""
    from scipy.optimize import brentq
    from scipy.special import betainc, betaincinv

    flips = gained + lost
    if not gained:  # B's lower limit is 0, which leaves Clopper and Pearson's upper limit of T
        return -1.0 if flips == count else -float(betaincinv(flips + 1, count - flips, 1 - LEVEL / 2))
    # Fewer flips are the cautious guess if the limit is above 0, and more if it is below.
    more = int(betainc(gained, lost + 1, 0.5) >= LEVEL / 2)
    middles = (np.arange(2000) + 0.5) / 2000
    shares = np.ones(1) if more and flips == count else betaincinv(flips + more, count - flips + 1 - more, middles)

    def excess(difference: float) -> float:
        return float(betainc(gained, lost + 1, np.clip((1 + difference / shares) / 2, 0, 1)).mean()) - LEVEL / 2

    return float(brentq(excess, -1, 0) if more else brentq(excess, 0, 1))


def images_needed(difference: float, flipping: float) -> int:
    """For the sign test to show a net share `difference` of gains or losses, when a share `flipping` are either.

    Connor's formula (1987), with a term for the exact test's being discrete, rounded up to two digits.
    """
    difference = abs(difference)
    flipping = max(flipping, difference)
    spread = _Z * math.sqrt(flipping) + NormalDist().inv_cdf(POWER) * math.sqrt(flipping - difference**2)
    count = (spread / difference) ** 2 + 2 / difference
    step = 10 ** max(0, int(math.log10(count)) - 1)
    return math.ceil(count / step) * step


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment, after which the chance of any false alarm among the tests is that of one test."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return list(np.minimum(adjusted, 1).tolist())
