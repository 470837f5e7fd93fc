"""Products of a stack of images with one matrix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Torch's convolutions use AVX-512 on any CPU that has it. On AMD's, its matrix products run at half their rate.
CONVOLUTIONS_LEAD = torch.backends.cpu.get_cpu_capability() == "AVX512"
# It changes nothing in a 1 x 1 kernel, but without it torch falls back on a matrix product when it has one thread.
DILATION = 2
_LARGE = 64 * 128  # entries of a matrix. With fewer, setting up a convolution costs more than it saves.


def left(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x`."""
    if not _as_convolution(matrix):
        return matrix @ x
    product = F.conv1d(x.reshape(-1, *x.shape[-2:]), matrix[:, :, None], dilation=DILATION)
    return product.reshape(*x.shape[:-2], len(matrix), -1)


def right(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`."""
    if not _as_convolution(matrix):
        return x @ matrix
    return over_last_axis(lambda pixels: F.conv2d(pixels, matrix.T[:, :, None, None], dilation=DILATION), x)


def over_last_axis(convolution: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies a 1 x 1 convolution to each vector along the last axis, as one pixel of a channels-last image."""
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return convolution(pixels).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _as_convolution(matrix: Tensor) -> bool:
    return CONVOLUTIONS_LEAD and matrix.numel() >= _LARGE and matrix.is_cpu and matrix.dtype == torch.float32
