"""The filters and resampling that several corruptions are made of."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Border = Literal["edge", "reflect", "symmetric"]  # as in numpy.pad, which unlike torch's may exceed the image


def filtered(images: Tensor, kernels: Tensor, border: Border, origin: tuple[int, int] | None = None) -> Tensor:
    """Weighted sums of neighbours. `kernels` is one for all or one per image, with the pixel itself at `origin`."""
    from scipy.fft import next_fast_len

    (height, width), (tall, wide) = images.shape[2:], kernels.shape[-2:]
    top, left = origin or (tall // 2, wide // 2)
    size = next_fast_len(height + tall - 1, real=True), next_fast_len(width + wide - 1, real=True)
    images = _padded(images, (top, size[0] - height - top), (left, size[1] - width - left), border)
    response = torch.fft.rfft2(kernels.to(images).view(-1, 1, tall, wide), size).conj().resolve_conj()
    return torch.fft.irfft2(torch.fft.rfft2(images).mul_(response), size)[..., :height, :width]


def _padded(images: Tensor, rows: tuple[int, int], columns: tuple[int, int], border: Border) -> Tensor:
    for dim, margins in ((3, columns), (2, rows)):
        images = picked(images, dim, torch.from_numpy(np.pad(np.arange(images.shape[dim]), margins, border)))
    return images


def picked(images: Tensor, dim: int, places: Tensor) -> Tensor:
    """Some rows (`dim` 2) or columns (3). `index_select` is slow on the last dimension unless there are only two."""
    places = places.to(images.device)
    if dim == 2:
        return images.index_select(2, places)
    return images.flatten(0, 2).index_select(1, places).view(*images.shape[:3], -1)


def as_planes(images: Tensor) -> Tensor:
    """The whole batch as the channels of one image, on which resampling and filters use a CPU's vector units."""
    return images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)


def bell(sigma: float, reach: int) -> Tensor:
    """A Gaussian's weights, from -reach to reach."""
    return (torch.arange(-reach, reach + 1) / sigma).square().mul(-0.5).softmax(0)


def smoothed(images: Tensor, sigmas: tuple[float, float], border: Border = "edge", cut: float = 4) -> Tensor:
    """A Gaussian filter that ends after `cut` standard deviations."""
    tall, wide = (int(cut * sigma + 0.5) for sigma in sigmas)
    planes = as_planes(_padded(images, (tall, tall), (wide, wide), border))
    for weights in (bell(sigmas[0], tall)[:, None], bell(sigmas[1], wide)[None]):
        planes = F.conv2d(planes, weights.to(planes).repeat(planes.shape[1], 1, 1, 1), groups=planes.shape[1])
    return planes.contiguous().view(images.shape)


def streaked(images: Tensor, degrees: Tensor, radius: int, sigma: float) -> Tensor:
    """Each pixel as a fading sum of those along a line from it, in each image's own direction."""
    steps, angles = torch.arange(2 * radius + 1), degrees.cpu().deg2rad()[:, None]
    weights, length = (steps / sigma).square().mul(-0.5).softmax(0), 2 * radius
    down, right = ((steps * along).round().long() + length for along in (angles.sin(), angles.cos()))
    kernels = torch.zeros(len(images), 2 * length + 1, 2 * length + 1)
    kernels.index_put_((torch.arange(len(images))[:, None], down, right), weights, accumulate=True)
    top, left = int(down.min()), int(right.min())
    used = kernels[:, top : int(down.max()) + 1, left : int(right.max()) + 1].contiguous()
    return filtered(images, used, "edge", (length - top, length - left))


def zoomed(images: Tensor, factor: float) -> Tensor:
    """The middle, enlarged to the images' size or a pixel or two more."""
    for dim in (2, 3):
        kept = math.ceil(images.shape[dim] / factor)
        images = images.narrow(dim, (images.shape[dim] - kept) // 2, kept)
    return F.interpolate(
        images, [round(side * factor) for side in images.shape[2:]], mode="bilinear", align_corners=True
    )
