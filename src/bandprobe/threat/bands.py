"""Frequency bands: which perturbations an attacker may use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import Count, Fraction, NonNegative, Positive, Seed, register
from bandprobe.threat.filters import DctFilter, SeparableFilter

ImageMap = Callable[[Tensor], Tensor]
# A blur's band is where it keeps at least this share of the amplitude.
PASSBAND_GAIN = 0.01
Side = Count | Fraction  # in coefficients, or as a share of the image's side


class BandMaps(NamedTuple):
    """A band at one image size."""

    apply: ImageMap
    adjoint: ImageMap
    inside: ImageMap  # the orthogonal projection onto the band


class Band(ABC):
    spec: str

    def __post_init__(self) -> None:
        self._maps: dict[tuple[Any, ...], BandMaps] = {}

    def __repr__(self) -> str:
        return self.spec

    def __call__(self, images: Tensor) -> Tensor:
        """Filter images or perturbations through the band."""
        return self.maps(images).apply(images)

    def maps(self, like: Tensor) -> BandMaps:
        key = (like.shape[-3:], like.dtype, like.device, torch.is_inference_mode_enabled())
        if key not in self._maps:
            self._maps[key] = self._build(like)
        return self._maps[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}

    @abstractmethod
    def _build(self, like: Tensor) -> BandMaps: ...

    def _check_fits(self, n: int, height: int, width: int) -> None:
        if n > min(height, width):
            raise InputError(
                f"{self.spec} is larger than the {height} x {width} image. Use n of {min(height, width)} or less."
            )


@dataclass(repr=False)
class RankedBand(Band):
    """The n² DCT coefficients that come first in an order of preference, less the first `inner`² of them.

    With `relative`, both are shares of the image's side.
    """

    n: float
    order: str
    seed: int = 0
    inner: float = 0
    relative: bool = False

    def ranks(self, height: int, width: int) -> slice:
        if not self.relative:
            self._check_fits(int(self.n), height, width)
            return slice(int(self.inner) ** 2, int(self.n) ** 2)
        start, stop = (round(share * height) * round(share * width) for share in (self.inner, self.n))
        return slice(start, max(1, stop))

    def mask(self, height: int, width: int) -> Tensor:
        i, j = np.indices((height, width)).reshape(2, -1)
        # Shells in cycles per pixel, times height x width, so that both axes of a non-square image count alike.
        shell = np.maximum(i * width, j * height)
        if self.order == "random":
            first = Draws.of(self.seed, torch.zeros(1)).fork("band").uniform(len(i))[0].numpy()
        else:
            lowest = shell if self.relative else np.maximum(i, j)
            first = {"low": lowest, "mid": abs(2 * shell - height * width), "high": -shell}[self.order]
        ties = -1 if self.order == "high" else 1
        kept = np.zeros(len(i), dtype=bool)
        kept[np.lexsort((ties * i, ties * (i + j), ties * shell, first))[self.ranks(height, width)]] = True
        if not kept.any():
            raise InputError(f"{self.spec} holds no frequency of a {height} x {width} image. Make it wider.")
        return torch.from_numpy(kept).view(height, width)

    def _build(self, like: Tensor) -> BandMaps:
        project = DctFilter(self.mask(*like.shape[-2:]), like)
        return BandMaps(project, project, project)


class EqualRing(RankedBand):
    """`inner` and `n` are shares of the coefficients, not of the side."""

    def ranks(self, height: int, width: int) -> slice:
        return slice(round(self.inner * height * width), round(self.n * height * width))


@dataclass(repr=False, eq=False)
class MaskBand(Band):
    kept: Tensor = field(repr=False)

    def _build(self, like: Tensor) -> BandMaps:
        if self.kept.shape not in (like.shape[-2:], like.shape[-3:], (1, *like.shape[-2:])):
            raise InputError(
                f"The mask has shape {tuple(self.kept.shape)} and the images {tuple(like.shape[-3:])}. "
                "Give a mask of shape (H, W) or (C, H, W)."
            )
        project = DctFilter(self.kept, like)
        return BandMaps(project, project, project)


@dataclass(repr=False)
class BlurBand(Band):
    sigma: float

    def _build(self, like: Tensor) -> BandMaps:
        # With mirrored edges a symmetric kernel only scales each cosine.
        height, width = like.shape[-2:]
        gain = self._response(height)[:, None] * self._response(width)
        passband = gain >= PASSBAND_GAIN
        smooth = DctFilter(gain * (gain.abs() > 1e-5), like)
        return BandMaps(smooth, smooth, DctFilter(passband, like))

    def _response(self, size: int) -> Tensor:
        radius = int(6 * self.sigma) + 1
        offsets = torch.arange(-radius, radius + 1, dtype=torch.float64)
        taps = torch.softmax(-0.5 * (offsets / self.sigma) ** 2, 0)
        return torch.cos(torch.pi * torch.arange(size, dtype=torch.float64)[:, None] * offsets / size) @ taps


@dataclass(repr=False)
class ResizeBand(Band):
    n: float

    def _build(self, like: Tensor) -> BandMaps:
        height, width = like.shape[-2:]
        self._check_fits(int(self.n), height, width)
        sides = [
            (size, max(1, round(self.n * size)) if isinstance(self.n, float) else int(self.n))
            for size in (height, width)
        ]
        down = [_bilinear(size, small).to(like) for size, small in sides]
        up = [_bilinear(small, size) for size, small in sides]
        inside = SeparableFilter(*(torch.linalg.qr(matrix).Q.T.to(like) for matrix in up))
        up = [matrix.to(like) for matrix in up]
        return BandMaps(
            lambda x: up[0] @ (down[0] @ (x @ down[1].T)) @ up[1].T,
            lambda x: down[0].T @ (up[0].T @ (x @ up[1])) @ down[1],
            inside,
        )


def _bilinear(before: int, after: int) -> Tensor:
    identity = torch.eye(before, dtype=torch.float64)[None, None]
    return F.interpolate(identity, (after, before), mode="bilinear", antialias=True)[0, 0]


@register("band")
def low(n: Side) -> Band:
    """The n x n lowest DCT frequencies (Sharma et al., 2019). A size such as 0.25 is a share of the side."""
    return RankedBand(n, "low", relative=isinstance(n, float))


@register("band")
def mid(n: Side) -> Band:
    """The n² DCT coefficients nearest to half the highest frequency."""
    return RankedBand(n, "mid", relative=isinstance(n, float))


@register("band")
def high(n: Side) -> Band:
    """The n² highest DCT frequencies: an L-shaped rim."""
    return RankedBand(n, "high", relative=isinstance(n, float))


@register("band")
def random(n: Side, seed: Seed = 0) -> Band:
    """n² DCT coefficients drawn without replacement, the same for every image."""
    return RankedBand(n, "random", seed, relative=isinstance(n, float))


@register("band")
def ring(a: NonNegative, b: Positive) -> Band:
    """What low(b) has and low(a) lacks: ring(8, 16), or in shares of the side ring(0.5, 1)."""
    relative = bool(a % 1 or b % 1)
    if a >= b or (relative and b > 1):
        raise InputError(f"ring({a:g}, {b:g}) needs a below b, and both whole numbers or both shares from 0 to 1.")
    return RankedBand(b, "low", inner=a, relative=relative)


@register("band")
def equal_ring(number: Count, of: Count) -> Band:
    """One of several rings that share the coefficients equally, from 1 for the lowest frequencies."""
    if number > of:
        raise InputError(f"There is no ring {number} of {of}. Give a number from 1 to {of}.")
    return EqualRing(number / of, "low", inner=(number - 1) / of, relative=True)


@register("band")
def blur(sigma: Annotated[float, Field(ge=0.01, le=1000)]) -> Band:
    """Perturbations smoothed by a Gaussian of `sigma` pixels."""
    return BlurBand(sigma)


@register("band")
def resize(n: Side) -> Band:
    """Perturbations resized bilinearly to n x n and back."""
    return ResizeBand(n)


@register("band")
def mask(keep: str | Path | Tensor | np.ndarray) -> Band:
    """Your own DCT mask of zeros and ones, (H, W) or (C, H, W): an array or a `.npy` file."""
    try:
        values = keep if isinstance(keep, Tensor | np.ndarray) else np.load(keep, mmap_mode="r")
        kept = values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"Cannot read the mask ({brief(error)}). Save it with numpy.save.") from None
    if kept.ndim not in (2, 3) or not ((kept == 0) | (kept == 1)).all() or not kept.any():
        raise InputError("That is not a mask. Give zeros and at least one 1, of shape (H, W) or (C, H, W).")
    return MaskBand(kept.bool())
