"""Random changes to training images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import row_norm
from bandprobe.threat.dct import idct

NOISY_SHARE = 0.5  # of the images. More would cost clean accuracy, as batch norm then never sees clean statistics


def shifted(images: Tensor, draws: Draws) -> Tensor:
    """By up to a sixteenth of the shorter side."""
    count, _, height, width = images.shape
    if not (reach := round(min(height, width) / 16)):
        return images
    top, left = draws.integers(2 * reach + 1, 2).unbind(1)
    windows = F.pad(images, [reach] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def mirrored(images: Tensor, draws: Draws) -> Tensor:
    return torch.where(draws.uniform(1, 1, 1) < 0.5, images, images.flip(3))


def with_fourier_noise(images: Tensor, draws: Draws, strongest: float) -> Tensor:
    """Gaussian noise in one random octave of frequencies per image, with a root mean square of up to `strongest`.

    White noise has nearly all its energy in the top octaves, and hardens a model only there (Yin et al., 2019).
    """
    channels, height, width = images.shape[1:]
    chance, place, strength = draws.fork("octave").uniform(3, 1, 1, 1).unbind(1)
    side = max(height, width, 2)
    rows, columns = (torch.arange(each, device=images.device) * side / each for each in (height, width))
    frequency, lowest = rows[:, None].maximum(columns), (side / 2) ** place
    noise = idct(draws.normal(channels, height, width) * ((frequency >= lowest) & (frequency < 2 * lowest)))
    scale = (chance < NOISY_SHARE) * strength * strongest * (channels * height * width) ** 0.5
    return (images + (noise / row_norm(noise) * scale).to(images)).clamp(0, 1)
