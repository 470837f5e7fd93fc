"""A lower bound on a probability that stays valid wherever the sampling stops."""

import functools
import math
from dataclasses import dataclass

import numpy as np

FIRST_LOOK = 64
GROWTH = 1.25  # of the sample between looks. Less overshoots less, and splits alpha among more looks
# The chance of giving up on a bound that the last look would have reached is about this, times the share of the draws
# that are spent to the power of 3/4. So it is cautious while that is cheap. More saves draws, and loses close proofs.
DESPAIR = 0.4


@dataclass(frozen=True)
class SequentialTest:
    """Clopper and Pearson's bound at sample sizes that are fixed ahead, each with its own part of `alpha`.

    So all the bounds hold together with probability 1 - alpha. On a long run that takes fewer draws than a mixture
    martingale, which pays for being valid after every single draw.
    """

    alpha: float
    draws: int  # at most

    @functools.cached_property
    def looks(self) -> dict[int, float]:
        """Each sample size with its part of alpha. Late looks get more, since draws are dearest there."""
        earlier = max(0, round(math.log(self.draws / FIRST_LOOK, GROWTH)))
        sizes = [round(self.draws / GROWTH**number) for number in range(earlier, -1, -1)]
        return {size: self.alpha * size**0.5 / sum(each**0.5 for each in sizes) for size in sizes}

    def lower_bound(self, hits: np.ndarray, count: int) -> np.ndarray:
        return _lower(hits, count, self.looks[count])

    def outnumbers(self, hits: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
        """Whether the first of two outcomes is shown to be the likelier."""
        return _lower(hits, hits + others, self.looks[count]) > 0.5

    def best_hope(self, hits: np.ndarray, count: int) -> np.ndarray:
        """The bound at the last look, if the remaining draws go as well as these leave plausible.

        Giving up can lose a proof, but never makes a false one.
        """
        highest = 1 - _lower(count - hits, count, DESPAIR * (count / self.draws) ** 0.75)
        return self.lower_bound(hits + highest * (self.draws - count), self.draws)


def _lower(hits: np.ndarray, count: int | np.ndarray, alpha: float) -> np.ndarray:
    from scipy.special import betaincinv

    return np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), count - hits + 1, alpha), 0.0)
