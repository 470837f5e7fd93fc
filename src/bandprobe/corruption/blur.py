"""Blur from the lens, from motion and from what lies in between."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.corruption.filtering import as_planes, bell, filtered, smoothed, streaked, zoomed


def gaussian_blur(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    """A Gaussian filter."""
    return smoothed(images, (sigma, sigma))


def defocus_blur(images: Tensor, draws: Draws, radius: float, softness: float) -> Tensor:
    """A lens that is out of focus, which spreads each point over a disc."""
    # ImageNet-C draws the disc on at least 17 pixels and softens it in place, so the largest discs brighten a little.
    reach, rim = max(8, math.ceil(radius)), 1 if radius <= 8 else 2
    squares = torch.arange(-reach, reach + 1).square()
    disc = (squares[:, None] + squares <= radius**2).float()
    soft = filtered((disc / disc.sum())[None, None], bell(softness, rim).outer(bell(softness, rim)), "reflect")
    return filtered(images, soft.contiguous(), "reflect")


def motion_blur(images: Tensor, draws: Draws, radius: int, sigma: float) -> Tensor:
    """A camera that moves, within 45 degrees of sideways."""
    return streaked(images, draws.uniform() * 90 - 45, radius, sigma)


def zoom_blur(images: Tensor, draws: Draws, step: float, count: int) -> Tensor:
    """A camera that moves towards the scene."""
    planes, (height, width) = as_planes(images), images.shape[2:]
    total = 2 * planes  # the image, and its zoom by a factor of 1
    stride = (1 + step) - 1  # as numpy.arange rounds it, which decides a crop's size in a tie
    for number in range(1, count):
        total += zoomed(planes, 1 + number * stride)[..., :height, :width]
    return total.div_(count + 1).contiguous().view(images.shape)


def glass_blur(images: Tensor, draws: Draws, sigma: float, reach: int, rounds: int) -> Tensor:
    """Frosted glass, which scatters pixels among their neighbours."""
    images = smoothed(images, (sigma, sigma))
    count, channels, height, width = images.shape
    flat = images.flatten(2)
    for number in range(rounds):
        offsets = draws.fork(number).integers(2 * reach, 2, height, width) - reach
        flat = flat.gather(2, scattered(offsets, reach)[:, None].expand(count, channels, -1))
    return smoothed(flat.view(images.shape), (sigma, sigma))


def scattered(offsets: Tensor, reach: int) -> Tensor:
    """Where each pixel comes from if, from the last to the first, each inner one copies the neighbour at its offset.

    A later neighbour has had its turn by then, so the copies form chains. Each look-up below doubles the length that
    has been followed, which takes a few tensor operations in place of a loop over the pixels.
    """
    height, width = offsets.shape[2:]
    own = torch.arange(height * width, device=offsets.device)
    moves = (offsets[:, 0] * width + offsets[:, 1])[:, reach + 1 : height - reach + 1, reach + 1 : width - reach + 1]
    if not moves.numel():
        return own.expand(len(offsets), -1)
    moves = F.pad(moves, (reach + 1, reach - 1) * 2).flatten(1)
    ends = own + moves.clamp_min(0)
    while not torch.equal(ends, further := ends.gather(1, ends)):
        ends = further
    return (own + moves).gather(1, ends)
