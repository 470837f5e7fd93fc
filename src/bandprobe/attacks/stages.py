"""Stages: wrappers around the loop's gradient call."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks.loop import Gradient
from bandprobe.attacks.problem import Probe, Transform, Walk
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row, row_norm, straight_through
from bandprobe.threat.dct import dct, idct

Transforms = tuple[Transform, ...]


@dataclass(frozen=True)
class Momentum:
    """Accumulates L1-normalised gradients (Dong et al., 2018)."""

    decay: float = 1.0

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        probe = inner(walk, transforms)
        velocity = probe.gradient / row_norm(probe.gradient, 1)
        if "velocity" in walk.state:
            velocity.add_(walk.state["velocity"], alpha=self.decay)
        walk.state["velocity"] = velocity
        return probe._replace(gradient=velocity)


# For searches whose gradients are noisy or only a surrogate.
STEADYING = (Momentum(0.7),)


NOISE_UNTIL = 0.6  # the share of a search's steps by which its noise has faded


@dataclass(frozen=True)
class FadingNoise:
    """Takes the early gradients under noise, at first of `share` times a typical changed value.

    Noise wakes the units that are flat at the point itself and evens out ripples, which leads to better optima.
    """

    share: float
    steps: int

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        if (share := self.share * (1 - walk.step / self.steps / NOISE_UNTIL)) <= 0:
            return inner(walk, transforms)
        region, draws = walk.problem.region, walk.problem.draws.fork("noise", walk.step)
        change = region.render(walk.point).sub_(region.clean)
        spread = share * row_norm(change).square() / row_norm(change, 1)

        def noisy(images: Tensor, rows: slice) -> Tensor:
            noise = draws[rows].normal(*images.shape[1:]).to(images).mul_(spread[rows])
            return straight_through(noise.add_(images.detach()).clamp_(0, 1), images)

        return inner(walk, (*transforms, noisy))


@dataclass(frozen=True)
class Lookahead:
    """Takes the gradient where the momentum is heading, `size` times eps ahead."""

    size: float

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        if "velocity" not in walk.state:
            return inner(walk, transforms)
        velocity = walk.state["velocity"]
        ahead = velocity * (self.size * walk.problem.region.pixel_budget() * velocity.shape[1:].numel())
        return inner(walk, (*transforms, lambda images, rows: images + ahead[rows]))


@dataclass(frozen=True)
class Smoothing:
    """Blurs the gradient with a Gaussian whose `size` taps span three standard deviations each way."""

    size: int

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        probe, band = inner(walk, transforms), walk.problem.region.band
        down, across = (
            _blur(side, self.size, probe.gradient.dtype, probe.gradient.device) for side in walk.point.shape[2:]
        )
        smooth = down.T @ (probe.gradient @ across)
        return probe._replace(gradient=band.inside(smooth) if band else smooth)


@functools.lru_cache(maxsize=8)
def _blur(side: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The zero-padded blur of one axis as a matrix, whose product is far quicker than a one-channel convolution."""
    taps = torch.linspace(-3, 3, size, dtype=torch.float64).square().div(-2).softmax(0)
    impulses = F.pad(torch.eye(side, dtype=torch.float64)[:, None], [(size - 1) // 2, size // 2])
    return F.conv1d(impulses, taps.view(1, 1, -1))[:, 0].to(device, dtype)


def _as_cross_entropy(probe: Probe, walk: Walk) -> Tensor:
    """Gradients that are added up need the cross-entropy's scale. The floor keeps it from vanishing."""
    log_odds = -probe.loss if walk.problem.criterion.targeted else probe.loss
    return probe.gradient * per_row(log_odds.clamp_min(-40).sigmoid(), probe.gradient).to(probe.gradient)


def _mean_over(copies: Iterable[Transform], inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
    total, count = torch.zeros_like(walk.point), 0
    for transform in copies:
        probe = inner(walk, (*transforms, transform))
        total, count = total + _as_cross_entropy(probe, walk), count + 1
    # A loss of zero scales evenly, should an outer stage add this up in turn.
    return Probe(torch.zeros_like(probe.loss), probe.margin, total / count)


class _Copies(ABC):
    """Averages the gradient over transformed copies of the image."""

    @abstractmethod
    def copies(self, walk: Walk) -> Iterator[Transform]: ...

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        return _mean_over(self.copies(walk), inner, walk, transforms)


@dataclass(frozen=True)
class Scales(_Copies):
    gradients: int

    def copies(self, walk: Walk) -> Iterator[Transform]:
        def dimmed(halvings: int) -> Transform:
            return lambda images, _: images / 2**halvings

        return map(dimmed, range(self.gradients))


@dataclass(frozen=True)
class Jitter(_Copies):
    """Small noise, over which ripples in the loss cancel out."""

    gradients: int

    def copies(self, walk: Walk) -> Iterator[Transform]:
        return _neighbours(walk, self.gradients, 0.5)


def _neighbours(walk: Walk, count: int, reach: float) -> Iterator[Transform]:
    region = walk.problem.region

    def neighbour(number: int) -> Transform:
        draws = walk.problem.draws.fork("neighbour", walk.step, number)

        def shifted(images: Tensor, rows: slice) -> Tensor:
            return images + (2 * draws[rows].uniform(*images.shape[1:]) - 1) * (reach * region[rows].pixel_budget())

        return shifted

    return map(neighbour, range(count))


@dataclass(frozen=True)
class Diversity(_Copies):
    probability: float
    smallest: float

    def copies(self, walk: Walk) -> Iterator[Transform]:
        def shrunk(images: Tensor, rows: slice) -> Tensor:
            chance, size, down, right = walk.problem.draws[rows].fork("diversity", walk.step).uniform(4).unbind(1)
            zoom = 1 / (self.smallest + size * (1 - self.smallest))
            entries = [zoom, 0 * zoom, (zoom - 1) * (2 * right - 1), 0 * zoom, zoom, (zoom - 1) * (2 * down - 1)]
            grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3).to(images), list(images.shape), False)
            return choose(chance < self.probability, F.grid_sample(images, grid, align_corners=False), images)

        yield shrunk


@dataclass(frozen=True)
class Spectra(_Copies):
    gradients: int
    spread: float

    def copies(self, walk: Walk) -> Iterator[Transform]:
        def rescaled(number: int) -> Transform:
            def transform(images: Tensor, rows: slice) -> Tensor:
                draws, shape = walk.problem.draws[rows].fork("spectrum", walk.step, number), images.shape[1:]
                noisy = images.detach() + draws.normal(*shape) * walk.problem.region[rows].pixel_budget()
                gains = 1 + self.spread * (2 * draws.fork("gain").uniform(*shape) - 1)
                return straight_through(idct(dct(noisy) * gains), images)

            return transform

        return map(rescaled, range(self.gradients))


@dataclass(frozen=True)
class ShuffledBlocks(_Copies):
    """Cuts the image into `blocks` strips each way at random places, shuffles them, and rotates each block."""

    gradients: int
    blocks: int
    degrees: float

    def copies(self, walk: Walk) -> Iterator[Transform]:
        def shuffled(number: int) -> Transform:
            return lambda images, rows: self.apply(images, walk.problem.draws[rows].fork("blocks", walk.step, number))

        return map(shuffled, range(self.gradients))

    def apply(self, images: Tensor, draws: Draws) -> Tensor:
        """One lookup for all blocks: each output pixel is turned back about its block's centre."""
        height, width = images.shape[2:]
        down = [each[:, :, None] for each in self._strips(height, draws.fork("down"))]
        across = [each[:, None] for each in self._strips(width, draws.fork("across"))]
        (row, top, tall, y), (column, left, wide, x) = down, across
        angles = (2 * draws.uniform(self.blocks**2) - 1) * math.radians(self.degrees)
        block = (row * self.blocks + column).flatten(1)
        cos, sin = (each.gather(1, block).view(-1, height, width) for each in (angles.cos(), angles.sin()))
        y, x = cos * y - sin * x, sin * y + cos * x
        inside = (2 * y.abs() < tall) & (2 * x.abs() < wide)
        grid = torch.stack([(2 * (left + x) + wide) / width - 1, (2 * (top + y) + tall) / height - 1], 3)
        return F.grid_sample(images, grid.to(images), "nearest", align_corners=False) * inside[:, None]

    def _strips(self, side: int, draws: Draws) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Per output pixel: its strip, that strip's start and length in the input, and its offset from the middle."""
        sums = draws.uniform(self.blocks).cumsum(1)
        ends = (sums / sums[:, -1:] * side).round()
        lengths = ends.diff(prepend=0 * ends[:, :1])
        order = draws.fork("order").uniform(self.blocks).argsort(1)
        starts, lengths = (ends - lengths).gather(1, order), lengths.gather(1, order)
        pixels = (torch.arange(side, device=ends.device) + 0.5).repeat(len(ends), 1)
        strip = torch.searchsorted(lengths.cumsum(1), pixels)
        middles = lengths.cumsum(1) - lengths / 2
        return strip, starts.gather(1, strip), lengths.gather(1, strip), pixels - middles.gather(1, strip)


@dataclass(frozen=True)
class VarianceTuning:
    """Adds how far the neighbourhood's mean gradient lay from the point's own at the step before."""

    samples: int
    reach: float

    @property
    def gradients(self) -> int:
        return self.samples + 1

    def __call__(self, inner: Gradient, walk: Walk, transforms: Transforms) -> Probe:
        probe = inner(walk, transforms)
        own, earlier = _as_cross_entropy(probe, walk), walk.state.get("variance", 0)
        walk.state["variance"] = (
            _mean_over(_neighbours(walk, self.samples, self.reach), inner, walk, transforms).gradient - own
        )
        return probe._replace(gradient=own + earlier)


# From the outermost stage to the innermost.
NESTING: tuple[type, ...] = (Lookahead, Momentum, Smoothing, VarianceTuning, Spectra, Scales, Diversity, ShuffledBlocks)
