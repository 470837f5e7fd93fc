"""Random preprocessors. Every image gets its own draw."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.defenses.contract import Preprocessor

MID_GREY = 0.5


class Distortion(Preprocessor):
    random = True

    def __init__(self, draws: int, seed: int | None) -> None:
        super().__init__()
        self.passes, self.seed = draws, seed


def _sample(images: Tensor, rows: Tensor, columns: Tensor, inside: Tensor, fill: float) -> Tensor:
    """Each output pixel from the input pixel at (rows, columns), which broadcast to (N, height, width)."""
    count, channels, height, width = images.shape
    flat = rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)
    picked = images.flatten(2).gather(2, flat.reshape(count, 1, -1).expand(-1, channels, -1))
    return torch.where(inside[:, None], picked.unflatten(2, flat.shape[1:]), fill)


def _along_axes(images: Tensor, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor], fill: float) -> Tensor:
    """`_sample` for maps that treat the axes apart; each is the source positions and whether they exist."""
    return _sample(images, rows[0][:, :, None], columns[0][:, None], rows[1][:, :, None] & columns[1][:, None], fill)


class ResizePad(Distortion):
    def __init__(self, draws: int, mirror: bool | None, seed: int | None) -> None:
        super().__init__(draws, seed)
        self.mirror = mirror

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        growth, top, left, flip = draws.uniform(4, 1).unbind(1)
        rows, (columns, present) = self._axis(images.shape[2], growth, top), self._axis(images.shape[3], growth, left)
        if images.shape[1] >= 3 if self.mirror is None else self.mirror:
            columns = torch.where(flip < 0.5, images.shape[3] - 1 - columns, columns)
        return _along_axes(images, rows, (columns, present), MID_GREY)

    @staticmethod
    def _axis(side: int, growth: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        smallest, canvas = side + max(1, round(side * 11 / 299)), side + max(4, round(side * 32 / 299))
        resized = smallest + (growth * (canvas - smallest)).long()
        position = torch.arange(canvas, device=growth.device) - (offset * (canvas - resized + 1)).long()
        return position * side // resized, (position >= 0) & (position < resized)


class Warp(Distortion):
    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        height, width = images.shape[-2:]
        shear, down, right, tall, wide, turn = (0.95 + draws.integers(11, 6, 1, 1) / 100).unbind(1)
        shear, turn = shear * math.pi / 128, -turn * math.pi / 128
        down, right = ((0.02 * jitter * side).floor().clamp_min(1) for jitter, side in ((down, height), (right, width)))
        # Four nearest-neighbour warps in turn are one lookup: follow each output pixel back through them, last first.
        warps = (
            lambda i, j: (turn.cos() * i - turn.sin() * j, turn.sin() * i + turn.cos() * j),
            lambda i, j: (0.95 * tall * i, 0.95 * wide * j),
            lambda i, j: (i + down, j + right),
            lambda i, j: (i - shear.sin() * j, shear.cos() * j),
        )
        rows = torch.arange(height, device=images.device).view(1, -1, 1)
        columns = torch.arange(width, device=images.device).view(1, 1, -1)
        centre, inside = ((height - 1) / 2, (width - 1) / 2), rows >= 0
        for warp in warps:
            i, j = warp(rows - centre[0], columns - centre[1])
            rows, columns = (i + centre[0]).round(), (j + centre[1]).round()
            inside = inside & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return _sample(images, rows.long(), columns.long(), inside, MID_GREY)


class GaussianNoise(Distortion):
    def __init__(self, sigma: float, draws: int, seed: int | None) -> None:
        super().__init__(draws, seed)
        self.sigma = sigma

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        return images.add(draws.normal(*images.shape[1:]).to(images), alpha=self.sigma)


class Rotation(Distortion):
    def __init__(self, degrees: float, draws: int, seed: int | None) -> None:
        super().__init__(draws, seed)
        self.radians = math.radians(degrees)

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        angle, aspect = (2 * draws.uniform() - 1) * self.radians, images.shape[2] / images.shape[3]
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        return _affine(images, [cos, -sin * aspect, zero, sin / aspect, cos, zero], "zeros")


class Crop(Distortion):
    """A random crop, either put back at a random place on black or stretched to the full size."""

    def __init__(self, smallest: float, stretch: bool, draws: int, seed: int | None) -> None:
        super().__init__(draws, seed)
        self.smallest, self.stretch = smallest, stretch

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        size, *offsets = draws.uniform(5, 1).unbind(1)
        axes, windows = [], []
        for side, cut, paste in zip(images.shape[2:], offsets[:2], offsets[2:], strict=True):
            shortest = max(1, round(self.smallest * side))
            length = shortest + (size * (side - shortest + 1)).long()
            start, place = ((offset * (side - length + 1)).long() for offset in (cut, paste))
            position = torch.arange(side, device=images.device) - place
            axes.append((position + start, (position >= 0) & (position < length)))
            windows.append((length[:, 0] / side, (2 * start + length)[:, 0] / side - 1))
        if not self.stretch:
            return _along_axes(images, axes[0], axes[1], 0.0)
        (tall, middle), (wide, centre) = windows
        return _affine(images, [wide, 0 * wide, centre, 0 * tall, tall, middle], "border")


def _affine(images: Tensor, entries: list[Tensor], padding: str) -> Tensor:
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3).to(images), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
