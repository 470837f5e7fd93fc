"""What a query attack expects of a gradient before it has asked anything, and the directions that it tries."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bandprobe.attacks.losses import log_odds
from bandprobe.attacks.problem import Problem, input_gradient
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import build
from bandprobe.core.rows import choose, row_norm
from bandprobe.threat.dct import dct, idct
from bandprobe.threat.region import Region

# The frequency, as a share of the highest, at which the expected energy has halved in an image 32 pixels wide.
# Lower suits robust models, and higher undefended ones.
KNEE = 0.3
RIM = 0.3  # the gradient's size at the image's edge, against 1 + RIM at its centre
FLAT, GREY = 0.5, 0.5  # the shares of patches with no stripes, at first, and with no colour
SIDE = 0.65  # of the first patches, as a share of the image's
LOW, LOW_FIRST = 1.25, 3.0  # how strongly all stripes lean to low frequencies, and how much more the first ones do
SOURCE_NOISE = 1.0  # on the source's input, in budgets per pixel. It brings out what other models share.


def band_gains(region: Region) -> Tensor:
    """How much of each DCT coefficient the band lets through, in the shape of one image."""
    ones = torch.ones_like(region.clean[:1])
    return dct(region.band.apply(idct(ones))).abs() if region.band else ones


class Prior:
    """A Gaussian over gradients, with more energy at low frequencies and near the centre, and none outside the band."""

    def __init__(self, region: Region) -> None:
        self.like = image = region.clean[:1]
        height, width = image.shape[2:]
        self.down = (torch.arange(height).to(image)[:, None] + 0.5) / height
        self.across = (torch.arange(width).to(image) + 0.5) / width
        self.envelope = RIM + torch.sin(math.pi * self.down) * torch.sin(math.pi * self.across)
        self.knee = KNEE * math.sqrt(32 / max(32, height, width))
        self.spectrum = band_gains(region) * (1 + torch.hypot(self.down, self.across) / self.knee).rsqrt()

    def whitened(self, change: Tensor) -> Tensor:
        """A change of the image, in coordinates in which the gradient is expected to be white noise."""
        return dct(change * self.envelope).mul_(self.spectrum)

    def coloured(self, coordinates: Tensor) -> Tensor:
        """The gradient that has these coordinates."""
        return idct(coordinates * self.spectrum).mul_(self.envelope)

    def noise(self, draws: Draws, smoothness: float = 1.0) -> Tensor:
        """A draw of unit length. With more `smoothness`, it keeps to lower frequencies."""
        white = draws.uniform(*self.like.shape[1:]).to(self.like).sub_(0.5)
        noise = self.coloured(white.mul_((self.spectrum / self.spectrum.max()) ** (smoothness - 1)))
        return noise.div_(row_norm(noise))

    def patch(self, draws: Draws, step: int, soft: bool) -> Tensor:
        """A window of one colour, plain or striped. They shrink with the step, and take in higher frequencies."""
        channels, height, width = self.like.shape[1:]
        numbers = draws.uniform(11 + channels, 1, 1).to(self.like)
        size, flat, grey = numbers[:, :3].split(1, 1)
        age = 1 + step / 10
        half = SIDE / 2 * age**-0.25 * (size - 0.5).exp()
        patch = (choose(grey < GREY, numbers[:, 11:12], numbers[:, 11:]) - 0.5).sign()
        for places, pixels, first in ((self.down, height, 3), (self.across, width, 7)):
            left, right, frequency, phase = numbers[:, first : first + 4].split(1, 1)
            offset = (places - (left + right) / 2) / half.clamp_min(0.6 / pixels)
            frequency = frequency ** (LOW + LOW_FIRST / age) * (flat > FLAT * age**-0.2) * (self.knee / KNEE)
            wave = torch.cos(math.pi * (frequency * pixels * places + 2 * phase))
            patch = patch * (wave * ((-(offset**2)).exp() if soft else offset.abs() < 1))
        return patch


def transferred(source: Problem) -> Tensor:
    """The points that `auto` crafts on another model."""
    attack = build("auto", "attack").for_transfer()
    return attack.run(replace(source, retire=False, views={}, starts={}, at_clean=None)).as_points(source.region)[0]


def source_gradient(source: Problem, point: Tensor, step: int = 0, spread: float = 0.0) -> Tensor:
    """The gradient of another model's loss near a point, of unit length.

    With `spread`, the loss is mixed with random weights on the logits, so that each call gives another direction
    that such models respond to (Tashiro et al., 2020).
    """
    region, draws = source.region, source.draws.fork("source", step)
    images = region.render(point)
    scale = SOURCE_NOISE * row_norm(images - region.clean) / math.sqrt(point.shape[1:].numel())
    images = images.addcmul(draws.normal(*point.shape[1:]).to(point), scale).clamp_(0, 1)

    def gradient(rows: slice) -> Tensor:
        inputs = images[rows].detach().requires_grad_()
        with torch.enable_grad():
            logits = source.oracle.classify(inputs, draws[rows])
            weights = draws[rows].fork("weights").normal(logits.shape[1]).to(logits)
            mixed = (logits * weights / row_norm(weights)).nan_to_num(0.0, 0.0, 0.0).sum(1)
            return input_gradient((log_odds(logits, source.criterion[rows]) + spread * mixed).sum(), inputs)

    found = region.pull_back(torch.cat(source.oracle.limit.map(gradient, len(images))))
    return found / row_norm(found)
