"""Images and labels held in arrays: checked, and brought to one form."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.data.ranges import BYTE_LEVELS, FINEST_LEVELS, RANGE_TOLERANCE, Range, range_remedy

_CHANNELS = (1, 2, 3, 4)


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().int() if values.dtype == torch.uint16 else values.detach()
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        if array.dtype.kind in "US":
            raise ValueError("they are text, not numbers")
        if array.dtype.kind == "u" and array.itemsize > 1:  # torch can do little with these
            array = array.astype(np.int32 if array.itemsize == 2 else np.int64)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the {what} ({brief(error)}). Give a numeric array of one shape.") from None


def as_images(values: Any, count: int | None = None, span: Range | None = None) -> Tensor:
    """NCHW images, uint8 or floats in [0, 1], sharing memory with `values` where possible.

    `count`, the number of labels, tells one colour image from a stack of grey ones. With a `span`, any numbers will do.
    """
    images = as_tensor(np.array(values)[None] if isinstance(values, Image) else values, "images")
    if images.numel() == 0:
        raise InputError("There are no images. Give at least one.")
    if images.ndim == 2 and count == 1:
        images = images[None]
    if images.ndim == 3:
        single = count == 1 and len(images) != 1 if count else 3 in (images.shape[0], images.shape[2])
        if single and not count and images.shape[0] == 3 != images.shape[2]:
            raise InputError(
                f"Shape {tuple(images.shape)} could be one colour image or three grey ones. Give (N, C, H, W)."
            )
        images = images[None] if single else images[:, None]
    elif images.ndim != 4:
        raise InputError(f"The images have shape {tuple(images.shape)}. Give (N, C, H, W).")
    if images.shape[1] not in _CHANNELS and images.shape[3] in _CHANNELS:
        images = images.permute(0, 3, 1, 2)
    return _in_range(images, span)


def _in_range(images: Tensor, span: Range | None) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    if images.dtype == torch.bool:
        return images.float()
    if images.is_complex():
        raise InputError("The images are complex numbers. Give floats in [0, 1], or uint8.")
    lowest, highest = float(images.min()), float(images.max())
    if not np.isfinite([lowest, highest]).all():
        raise InputError("The images hold NaN or infinite values. Repair or remove those images.")
    if span:
        return images
    if not images.is_floating_point():
        if lowest < 0 or not 1 < highest <= 255:
            raise InputError(
                f"The images are integers from {lowest:g} to {highest:g}, not 8-bit values or floats in [0, 1]. "
                + range_remedy(lowest, highest, False)
            )
        return images.to(torch.uint8)
    tolerance = max(RANGE_TOLERANCE, 2 * torch.finfo(images.dtype).eps)
    if lowest < -tolerance or highest > 1 + tolerance:
        remedy = (
            range_remedy(lowest, highest, True)
            if highest > 256 or (lowest > -0.05 and highest < 1.05)
            else "Divide them by 255, or give them as uint8."
            if lowest >= 0 and highest > 16
            else "They look normalised. Give them in [0, 1], and put the normalisation in the model: "
            "bandprobe.load_model(model, mean=..., std=...), or --mean and --std."
        )
        raise InputError(f"Pixel values run from {lowest:.4g} to {highest:.4g}, not from 0 to 1. {remedy}")
    return images


def as_floats(images: Tensor, span: Range | None = None) -> Tensor:
    """A private, contiguous copy in [0, 1], of float32 or wider."""
    floats = images.to(
        torch.promote_types(images.dtype, torch.float32), memory_format=torch.contiguous_format, copy=True
    )
    if span:
        return floats.sub_(span[0]).div_(span[1] - span[0]).clamp_(0, 1)
    return floats.div_(255) if images.dtype == torch.uint8 else floats.clamp_(0, 1)


def grid_of(images: Tensor, levels: int = BYTE_LEVELS) -> int:
    """`levels` if the images lie on that grid, as bytes that were divided by 255 do, and else the finest."""
    if not images.is_floating_point():
        return BYTE_LEVELS
    tolerance = max(1e-6, torch.finfo(images.dtype).eps / 2) * levels
    steps = (as_floats(part).mul_(levels) for part in images.split(max(1, 2**22 // images[0].numel())))
    return levels if all((part - part.round()).abs().max() <= tolerance for part in steps) else FINEST_LEVELS


def on_canvas(images: Tensor, canvas: tuple[int, int]) -> Tensor:
    return F.interpolate(images, canvas, mode="bicubic", antialias=True).clamp_(0, 1)


def as_labels(values: Any, what: str = "labels") -> Tensor:
    """Class numbers from a number, a list, a column or one-hot rows."""
    labels = torch.atleast_1d(as_tensor(values, what)).cpu()
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(
                f"The {what} have shape {tuple(labels.shape)} but are not one-hot. Give a class per image."
            )
        return labels.int().argmax(1)
    if labels.numel() != len(labels) or (labels.is_floating_point() and (labels % 1 != 0).any()):
        raise InputError(f"The {what} are not whole numbers, one per image. Give each image's class number.")
    return labels.reshape(-1).long().clone()
