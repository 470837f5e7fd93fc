"""PixelCNN decoding, one wavefront at a time.

Pixel (i, j) depends on (i, j-1), (i-1, j-1), (i-1, j) and (i-1, j+1), all of which have a smaller 2i + j. So the pixels
with equal 2i + j are independent, and each layer needs only its inputs on the last three wavefronts.
"""

from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.defenses.pixel_choice import Likeliest, PosteriorMean
from bandprobe.networks.pixelcnn import Block, MaskedConv, PixelCNN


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


def purify(network: PixelCNN, levels: Tensor, reach: int, greedy: bool = True) -> Tensor:
    """Move each pixel of NCHW grey levels, in raster order, by up to `reach`: to its likeliest value, or its mean."""
    count, channels, height, width = levels.shape
    pixels = levels.permute(2, 3, 0, 1).contiguous()
    first = _CachedLayer(network.first, height, count)
    blocks = [block for block in network.blocks if isinstance(block, Block)]
    layers = [_CachedLayer(block.masked, height, count) for block in blocks]
    mixes = [(block.mix.weight.flatten(1).T, block.mix.get_parameter("bias")) for block in blocks]
    chooser = Likeliest(reach, first.bias) if greedy else PosteriorMean(reach)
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
