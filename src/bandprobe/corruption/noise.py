"""Sensor and transmission noise."""

import functools

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.randomness import Draws

# The size of the table of Poisson quantiles. More of either follows the distribution more closely, and takes longer
# to build: these cut its tails at 3.7 standard deviations.
BRIGHTNESSES, QUANTILES = 256, 4096


def gaussian_noise(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    """Noise of one strength everywhere, as from a sensor in low light."""
    return images.add(draws.normal(*images.shape[1:]), alpha=sigma)


def speckle_noise(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    """Noise in proportion to the brightness."""
    return images.addcmul(images, draws.normal(*images.shape[1:]), value=sigma)


def shot_noise(images: Tensor, draws: Draws, photons: float) -> Tensor:
    """The noise of counting few photons."""
    # torch.poisson draws from the global generator, and a look-up is several times as fast.
    rows = (images * (BRIGHTNESSES - 1)).round_().mul_(QUANTILES)
    places = rows.add_(draws.uniform(*images.shape[1:]).mul_(QUANTILES).floor_()).int()
    return _poisson_quantiles(photons).to(images).index_select(0, places.flatten()).view(images.shape)


@functools.lru_cache(maxsize=10)
def _poisson_quantiles(photons: float) -> Tensor:
    from scipy.special import pdtr

    below = pdtr(np.arange(photons), np.linspace(0, photons, BRIGHTNESSES)[:, None])  # any more photons saturate
    middles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return torch.from_numpy(np.concatenate([row.searchsorted(middles) for row in below]) / photons).float()


def impulse_noise(images: Tensor, draws: Draws, share: float) -> Tensor:
    """Values stuck at black or white, as after bit errors."""
    chance = draws.uniform(*images.shape[1:])
    # Past either end by at least the whole range, for the clipping that follows.
    return images + (chance + share / 2).floor_() + chance.sub_(share / 2).floor_()
