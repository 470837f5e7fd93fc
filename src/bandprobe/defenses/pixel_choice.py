"""PixelDefend's choice of each pixel's new value, from its distribution given the pixels before it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.networks.pixelcnn import Mixture

# Where the end bins' outer edges stand: far enough to take the whole tail, and finite so that no product is NaN.
_FAR = 1e4
NOISE = 0.5  # the spread that `PosteriorMean` supposes, in shares of its reach. More removes more, and blurs more


class Likeliest:
    """The likeliest grey level in a window, channel after channel."""

    def __init__(self, reach: int, like: Tensor) -> None:
        self.reach = reach
        edges = (torch.arange(-reach, 257 + reach).to(like) - 0.5) / 127.5 - 1
        edges[: reach + 1], edges[256 + reach :] = -_FAR, _FAR
        self.windows = edges.unfold(0, 2 * reach + 2, 1).contiguous()  # per level: the edges of its window's bins

    def __call__(self, mixture: Mixture, levels: Tensor) -> Tensor:
        weights, chosen = mixture.log_weights[0].exp(), []
        values: list[Tensor] = []
        for channel, level in enumerate(levels):
            means, edges = mixture.mean(channel, values)[0], self.windows[level].T.contiguous()
            # Each logistic is mirrored so that the window lies in its lower tail, where differences keep their digits.
            sides = torch.where(level / 127.5 - 1 > means, -1.0, 1.0).to(means)
            slopes = sides * mixture.inverse_scales[0, channel]
            tails = (
                torch.addcmul((-slopes * means)[:, None], slopes[:, None], edges).clamp_(min=_floor(edges)).sigmoid_()
            )
            weights = weights * sides
            total = tails[0] * weights[0]
            for tail, weight in zip(tails[1:], weights[1:], strict=True):
                total.addcmul_(tail, weight)
            best = total.diff(dim=0).max(0).indices
            chosen.append((level - self.reach + best).clamp_(0, 255))
            values.append(chosen[-1].to(means) / 127.5 - 1)
            # The later channels weigh each component by how well it explained this one.
            ends = tails.gather(1, torch.stack([best, best + 1]).expand(len(tails), -1, -1))
            weights = (ends[:, 1] - ends[:, 0]) * weights
            weights = weights / weights.sum(0).clamp_min(torch.finfo(means.dtype).tiny)
        return torch.stack(chosen)


def _floor(like: Tensor) -> float:
    """Sigmoids of less than this would make products subnormal, which a CPU computes very slowly."""
    return -600.0 if like.dtype == torch.float64 else -60.0


@dataclass(frozen=True)
class PosteriorMean:
    """The expected pixel, if the given one is that plus Gaussian noise. All its channels inform each other.

    Each component stands as the Gaussian of its own mean and covariance, so a Kalman update is exact for it.
    """

    reach: int

    def __call__(self, mixture: Mixture, levels: Tensor) -> Tensor:
        means, log_weights, channels = mixture.means[0], mixture.log_weights[0], len(levels)
        spreads = math.pi / math.sqrt(3) / mixture.inverse_scales[0]
        # How each channel follows from independent noises: its own, and by their couplings the earlier channels'.
        mixing = torch.eye(channels).to(means)[:, :, None, None] * spreads
        for number, (later, earlier) in enumerate(torch.tril_indices(channels, channels, -1).T.tolist()):
            mixing[later].addcmul_(mixing[earlier], mixture.couplings[0, number])
        covariance = (mixing[:, None] * mixing).sum(2)
        for channel, seen in enumerate(levels.to(means) / 127.5 - 1):
            variance = covariance[channel, channel] + (NOISE * max(self.reach, 1) / 127.5) ** 2
            surprise, gain = seen - means[channel], covariance[channel] / variance
            log_weights = log_weights - (surprise.square() / variance + variance.log()) / 2
            means, covariance = means.addcmul(gain, surprise), covariance - gain[:, None] * covariance[channel]
        expected = ((means * log_weights.softmax(0)).sum(1) + 1) * 127.5
        return expected.round().long().clamp(levels - self.reach, levels + self.reach).clamp(0, 255)
