"""The orthonormal two-dimensional DCT-II, as matrix products."""

import functools
import math

import torch
from torch import Tensor


@functools.lru_cache(maxsize=16)
def basis(size: int) -> Tensor:
    """Row k is the k-th cosine, in float64."""
    with torch.inference_mode(False):
        steps = torch.arange(size, dtype=torch.float64)
        cosines = torch.cos(math.pi * (2 * steps + 1) * steps[:, None] / (2 * size)) * math.sqrt(2 / size)
        cosines[0] /= math.sqrt(2)
        return cosines


def dct(x: Tensor) -> Tensor:
    return basis(x.shape[-2]).to(x) @ x @ basis(x.shape[-1]).to(x).T


def idct(coefficients: Tensor) -> Tensor:
    height, width = coefficients.shape[-2:]
    return basis(height).to(coefficients).T @ coefficients @ basis(width).to(coefficients)
