"""Greedy PixelCNN decoding, one wavefront at a time.

Pixel (i, j) depends on (i, j-1), (i-1, j-1), (i-1, j) and (i-1, j+1), all of which have a smaller 2i + j. So the pixels
with equal 2i + j are independent, and each layer needs only its inputs on the last three wavefronts.
"""

from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.networks.pixelcnn import Block, MaskedConv, Mixture, PixelCNN

# Where the end bins' outer edges stand: far enough to take the whole tail, and finite so that no product is NaN.
_FAR = 1e4


class _CachedLayer:
    """A masked convolution with its recent inputs, each wavefront as (image row + 1, batch, channels)."""

    def __init__(self, layer: MaskedConv, height: int, count: int) -> None:
        self.taps, self.bias = layer.taps, layer.bias
        self.weights = layer.weight.permute(1, 2, 0).contiguous()
        self.fronts = deque(layer.weight.new_zeros(4, height + 2, count, layer.weight.shape[2]))

    def begin(self, rows: slice) -> Tensor:
        """Start a wavefront and return the place for its inputs. Its neighbours outside the image are zero."""
        self.fronts.rotate()
        front = self.fronts[0]
        front[rows.start].zero_()
        front[rows.stop + 1].zero_()
        return front[rows.start + 1 : rows.stop + 1].flatten(0, 1)

    def output(self, rows: slice) -> Tensor:
        total = self.bias.repeat((rows.stop - rows.start) * self.fronts[0].shape[1], 1)
        for (up, left), weight in zip(self.taps, self.weights, strict=True):
            total.addmm_(self.fronts[2 * up + left][rows.start + 1 - up : rows.stop + 1 - up].flatten(0, 1), weight)
        return total


def purify(network: PixelCNN, levels: Tensor, reach: int) -> Tensor:
    """Move each sub-pixel of NCHW grey levels, in raster order, to its likeliest value within `reach`."""
    count, channels, height, width = levels.shape
    pixels = levels.permute(2, 3, 0, 1).contiguous()
    first = _CachedLayer(network.first, height, count)
    blocks = [block for block in network.blocks if isinstance(block, Block)]
    layers = [_CachedLayer(block.masked, height, count) for block in blocks]
    mixes = [(block.mix.weight.flatten(1).T, block.mix.get_parameter("bias")) for block in blocks]
    chooser = _Chooser(reach, first.bias)
    head, head_bias = network.head.weight.flatten(1), network.head.get_parameter("bias")

    for front in range(2 * height + width - 2):
        rows = slice(max(0, (front - width + 2) // 2), min(height, front // 2 + 1))
        inputs = first.begin(rows)
        features, guess = network.split_first(first.output(rows))
        for layer, (weight, bias) in zip(layers, mixes, strict=True):
            layer.begin(rows).copy_(features)
            features.addmm_(F.silu(layer.output(rows), inplace=True), weight).add_(bias)
        # Pixels run along the last axis from here on, where the mixture's arithmetic vectorises.
        mixture = network.mixture(torch.addmm(head_bias[:, None], head, features.T)[None], guess.T[None])
        i = torch.arange(rows.start, rows.stop, device=levels.device)
        chosen = chooser(mixture, pixels[i, front - 2 * i].flatten(0, 1).T).T
        pixels[i, front - 2 * i] = chosen.reshape(len(i), count, channels)
        inputs[:, :channels] = chosen.to(inputs) / 127.5 - 1
        inputs[:, channels] = 1
    return pixels.permute(2, 3, 0, 1).contiguous()


class _Chooser:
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
