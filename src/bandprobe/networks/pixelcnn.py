"""A single-resolution PixelCNN with a discretised logistic mixture, whose likelihood is exact."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Grey level v is the bin around v / 127.5 - 1. The end bins take the tails.
HALF_BIN = 1 / 255
# Where each tap of a masked convolution lies, as (rows up, columns left).
TAPS = ((1, 1), (1, 0), (1, -1), (0, 1), (0, 0))


class MaskedConv(nn.Module):
    """A 3 x 3 convolution over earlier pixels only, and with `centre` over the pixel itself."""

    def __init__(self, before: int, after: int, centre: bool) -> None:
        super().__init__()
        self.taps = TAPS if centre else TAPS[:-1]
        self.weight = nn.Parameter(torch.randn(after, len(self.taps), before) / math.sqrt(len(self.taps) * before))
        self.bias = nn.Parameter(torch.zeros(after))

    def forward(self, x: Tensor) -> Tensor:
        kernel = F.pad(self.weight, (0, 0, 0, 6 - len(self.taps))).unflatten(1, (2, 3)).permute(0, 3, 1, 2)
        # Rows are cut with channels last, so that the backward pass keeps that layout too.
        return F.conv2d(x, kernel, self.bias, padding=1).permute(0, 2, 3, 1)[:, :-1].permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.masked = MaskedConv(width, width, centre=True)
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        change = self.mix(F.silu(self.masked(x)))
        return x.to(change) + change


class Mixture(NamedTuple):
    """Each pixel's distribution. The fields are (batch, channels or channel pairs, components, ...)."""

    log_weights: Tensor  # without the channel axis: the channels share them
    means: Tensor
    inverse_scales: Tensor
    couplings: Tensor

    def mean(self, channel: int, earlier: list[Tensor]) -> Tensor:
        """A channel's means, moved by how far each earlier channel of the pixel fell from its own."""
        mean, first = self.means[:, channel], channel * (channel - 1) // 2
        for other, values in enumerate(earlier[:channel]):
            mean = torch.addcmul(mean, self.couplings[:, first + other], values - self.means[:, other])
        return mean


class PixelCNN(nn.Module):
    reference: Tensor

    def __init__(self, channels: int, width: int, depth: int, components: int, references: int = 0) -> None:
        super().__init__()
        self.channels, self.components = channels, components
        # An extra input channel of ones tells the image's edge from mid-grey.
        self.first = MaskedConv(channels + 1, width + channels, centre=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.splits = [1, channels, channels, channels * (channels - 1) // 2]
        self.head = nn.Conv2d(width, components * sum(self.splits), 1)
        self.register_buffer("reference", torch.zeros(references))  # sorted bits per dimension of held-out images
        with torch.no_grad():
            # Features start as local differences, and the last outputs as a guess of the pixel from its neighbours.
            self.first.weight.sub_(self.first.weight.mean(1, keepdim=True)).mul_(1.5)
            guess = torch.tensor([-0.6, 0.7, 0.1, 0.8])[:, None] * torch.eye(channels, channels + 1)[:, None]
            self.first.weight[width:] = guess
            self.head.weight.mul_(0.1)

    def forward(self, images: Tensor) -> Tensor:
        """The log-probability of each sub-pixel given all earlier ones. Values off the 8-bit grid are not rounded."""
        x = 2 * images - 1
        inputs = F.pad(x, (0, 0, 0, 0, 0, 1), value=1.0).contiguous(memory_format=torch.channels_last)
        # Grey levels need all their digits, also in a training that runs the rest in bfloat16.
        with torch.autocast("cpu", enabled=False):
            features, guess = self.split_first(self.first(inputs))
        for block in self.blocks:
            features = block(features)
        mixture = self.mixture(self.head(features).to(guess, memory_format=torch.contiguous_format), guess.contiguous())

        values = list(x[:, :, None].unbind(1))
        joint, totals = mixture.log_weights, [torch.zeros_like(x[:, 0])]
        for channel, value in enumerate(values):
            joint = joint + log_bin_mass(value, mixture.mean(channel, values), mixture.inverse_scales[:, channel])
            totals.append(joint.logsumexp(1))
        return torch.stack(totals, 1).diff(dim=1)

    def split_first(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return 4 * outputs[:, : -self.channels], outputs[:, -self.channels :]

    def mixture(self, outputs: Tensor, guess: Tensor) -> Mixture:
        weights, offsets, log_scales, couplings = outputs.unflatten(1, (-1, self.components)).split(self.splits, 1)
        # Components start at different widths, from a fraction of a grey level to a few dozen.
        widths = torch.linspace(-5, -2, self.components).to(outputs).view(-1, *[1] * (outputs.ndim - 2))
        inverse_scales = (log_scales + widths).clamp(-7, 4).neg().exp()
        return Mixture(weights[:, 0].log_softmax(1), guess[:, :, None] + offsets / 16, inverse_scales, 0.5 + couplings)

    def bits_per_dim(self, images: Tensor) -> Tensor:
        return self(images).flatten(1).mean(1) / -math.log(2)


def log_bin_mass(values: Tensor, means: Tensor, inverse_scales: Tensor) -> Tensor:
    """The log-mass of a logistic in each value's bin: s(b) - s(a) = s(b) s(-a) (1 - exp(a - b)) never cancels."""
    centred, half = (values - means) * inverse_scales, HALF_BIN * inverse_scales
    has_top, has_bottom = values < 1 - HALF_BIN, values > HALF_BIN - 1
    width = torch.log(-torch.expm1(-2 * half)) * (has_top & has_bottom)
    return F.logsigmoid(centred + half) * has_top + F.logsigmoid(half - centred) * has_bottom + width
