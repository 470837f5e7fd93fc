"""What cameras, codecs and editors do to an image."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.corruption.filtering import picked, smoothed
from bandprobe.defenses.squeezing import Jpeg


def contrast(images: Tensor, draws: Draws, kept: float) -> Tensor:
    """Each channel drawn towards its mean."""
    return images.mean((2, 3), keepdim=True).lerp(images, kept)


def saturate(images: Tensor, draws: Draws, factor: float, offset: float) -> Tensor:
    """Paler colours at severities 1 and 2, and stronger ones after that."""
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    saturation = (chroma / value.clamp_min(1e-12) * factor + offset).clamp_(0, 1)
    lacking = (value - images).div_(chroma.clamp_min(1e-12))
    lacking[:, 1:] += chroma == 0  # grey has the hue of red, by the convention of HSV
    return value.addcmul(lacking, value * saturation, value=-1)


def elastic_transform(images: Tensor, draws: Draws, strength: float, smoothness: float) -> Tensor:
    """Small regions stretched and squeezed, as by hot air."""
    height, width = images.shape[2:]
    pulls = (2 * draws.uniform(2, height, width) - 1) * (0.005 * height * strength)
    shifts = smoothed(pulls, (smoothness * height, smoothness * width), "symmetric", cut=3)
    rows, columns = (torch.arange(side, device=images.device) + 0.5 for side in (height, width))
    grid = torch.stack([(columns + shifts[:, 0]) * (2 / width), (rows[:, None] + shifts[:, 1]) * (2 / height)], 3)
    return F.grid_sample(images, grid.sub_(1), padding_mode="reflection", align_corners=False)


def pixelate(images: Tensor, draws: Draws, scale: float, boxed: bool = False) -> Tensor:
    """A lower resolution, enlarged again."""
    (shrink_rows, grow_rows), (shrink_columns, grow_columns) = (
        _resizing(side, scale, boxed) for side in images.shape[2:]
    )
    for dim, taps in ((2, shrink_rows), (3, shrink_columns), (3, grow_columns), (2, grow_rows)):
        first, *others = (
            picked(images, dim, places).mul_(weights.to(images).view(-1, *[1] * (3 - dim))) for weights, places in taps
        )
        images = sum(others, first)
    return images


@functools.lru_cache(maxsize=20)
def _resizing(side: int, scale: float, boxed: bool) -> list[list[tuple[Tensor, Tensor]]]:
    """Pillow's way down and its way back up, each as the weights and places of the few pixels that make a new one."""
    small, up = max(1, int(side * scale)), Image.Resampling.BOX if boxed else Image.Resampling.NEAREST
    ways = []
    for old, new, method in ((side, small, Image.Resampling.BOX), (small, side, up)):
        matrix = torch.tensor(np.asarray(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), method)))
        weights, places = matrix.topk(int(matrix.count_nonzero(1).max()))
        ways.append(list(zip(weights.T.contiguous(), places.T.contiguous(), strict=True)))
    return ways


def jpeg_compression(images: Tensor, draws: Draws, quality: int) -> Tensor:
    """JPEG at a low quality."""
    return Jpeg(quality).transform(images, draws)
