"""Weather and light."""

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.corruption.filtering import streaked, zoomed
from bandprobe.defenses.squeezing import LUMA


def brightness(images: Tensor, draws: Draws, gain: float) -> Tensor:
    """More light, with the same hue and saturation."""
    value = images.amax(1, keepdim=True)
    raised = (value + gain).clamp_max_(1)
    return raised.addcmul(images - value, raised / value.clamp_min(1e-12))


def fog(images: Tensor, draws: Draws, density: float, smoothness: float) -> Tensor:
    """Patchy haze."""
    height, width = images.shape[2:]
    haze = _clouds(draws, max(height, width, 2), smoothness)[:, None, :height, :width]
    peak = images.amax((1, 2, 3), keepdim=True)
    return images.add(haze, alpha=density).mul_(peak / (peak + density))


def _clouds(draws: Draws, side: int, smoothness: float) -> Tensor:
    """A diamond-square fractal from 0 to 1 that wraps around. Each level halves the grid's spacing."""
    grid = torch.zeros(len(draws.keys), 1, 1, device=draws.keys.device)
    for level in range((side - 1).bit_length()):
        jitter = (2 * draws.fork(level).uniform(3, *grid.shape[1:]) - 1) / smoothness ** (2 * level)
        across, down = grid + grid.roll(-1, 2), grid + grid.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + jitter[:, 0]
        tops = (across + centres + centres.roll(1, 1)) / 4 + jitter[:, 1]
        sides = (down + centres + centres.roll(1, 2)) / 4 + jitter[:, 2]
        rows = [torch.stack(pair, 3).flatten(2) for pair in ((grid, tops), (sides, centres))]
        grid = torch.stack(rows, 2).flatten(1, 2)
    grid = grid - grid.amin((1, 2), keepdim=True)
    return grid / grid.amax((1, 2), keepdim=True)


def snow(
    images: Tensor, draws: Draws, mean: float, spread: float, size: float, threshold: float, radius: int, sigma: float,
    visibility: float,
) -> Tensor:  # fmt: skip
    """Streaks of falling flakes before a whitened scene."""
    height, width = images.shape[2:]
    field = zoomed(mean + spread * draws.normal(1, height, width), size)
    flakes = (field * (field >= threshold)).clamp_(0, 1)
    streaks = streaked(flakes, draws.fork("wind").uniform() * 90 - 135, radius, sigma)[..., :height, :width]
    weights = LUMA if images.shape[1] == 3 else torch.full(images.shape[1:2], 1 / images.shape[1])
    glare = (images * weights.float().to(images).view(-1, 1, 1)).sum(1, keepdim=True) * 1.5 + 0.5
    return images.maximum(glare).lerp_(images, visibility).add_(streaks + streaks.flip(2, 3))
