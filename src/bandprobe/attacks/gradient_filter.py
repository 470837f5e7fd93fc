"""A Kalman filter for a gradient that is only ever measured along one direction at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks.priors import Prior
from bandprobe.core.rows import per_row

HISTORY = 64  # measurements that each new one is weighed against. More save queries, and cost time.
COORDINATES = 12_288  # of each of them that are kept: those in which the prior expects most
NOISE = 0.1  # a measurement's variance, against what the prior expects of it. No model is linear.
KEEP = 0.998  # of the estimate, per measurement. With 1, a stale one pins the search down.


class GradientFilter:
    """Each row's estimate. Its covariance is the prior's, less one term for each measurement in the history."""

    def __init__(self, prior: Prior, like: Tensor) -> None:
        spectrum = prior.spectrum.flatten()
        self.prior, self.count = prior, 0
        self.kept = slice(None) if len(spectrum) <= COORDINATES else spectrum.topk(COORDINATES).indices
        self.gradient = torch.zeros_like(like)
        self.history = like.new_zeros(len(like), 0, len(spectrum[self.kept]))
        self.slope = like.new_zeros(len(like))  # per pixel value, of what recent measurements found that was new

    @staticmethod
    def values_per_row(pixel_values: int) -> int:
        return HISTORY * min(pixel_values, COORDINATES) + pixel_values

    def keep(self, rows: Tensor | slice) -> None:
        self.gradient, self.history, self.slope = self.gradient[rows], self.history[rows], self.slope[rows]

    def learn(self, change: Tensor, rise: Tensor) -> None:
        """Take in that the loss rose by so much over this change of the image."""
        surprise = rise - (self.gradient * change).flatten(1).sum(1)
        whitened = self.prior.whitened(change).flatten(1)
        history, novel = self.history[:, : self.count], whitened.clone()
        novel[:, self.kept] -= (whitened[:, None, self.kept] @ history.mT @ history)[:, 0]
        variance = ((novel * whitened).sum(1).clamp_min(0) + NOISE * whitened.square().sum(1) + 1e-12)[:, None]
        gain = self.prior.coloured((novel / variance).view_as(change))
        self.gradient.mul_(KEEP).addcmul_(gain, per_row(surprise, gain))

        if self.history.shape[1] == self.count < HISTORY:  # it grows late, as most rows leave early
            self.history = F.pad(self.history, (0, 0, 0, min(HISTORY, 4 * self.count + 4) - self.count))
        self.history[:, self.count % HISTORY] = (novel / variance.sqrt())[:, self.kept]
        self.count += 1
        length = change.flatten(1).abs().sum(1)
        slope = torch.where(length > 0, surprise.abs() / length, 0.0)
        self.slope = self.slope.lerp(slope, max(0.05, 1 / self.count))
