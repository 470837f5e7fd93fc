"""Recognising an opaque step by what it does to images, so that a known one can lend it a gradient."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from bandprobe.core.registry import build
from bandprobe.defenses.squeezing import LUMA
from bandprobe.views.repairs import unexplained

KNOWN = (
    *(f"jpeg(quality={quality})" for quality in range(1, 101)),
    *(f"median(size={size})" for size in (2, 3, 5, 7)),
    *(f"blur({sigma})" for sigma in (0.5, 0.75, 1, 1.5, 2, 3)),
)
LEFT_OVER = 0.8  # of the change that the step makes, how much a likeness may leave unexplained
CORNER = 96  # pixels, which are enough to tell


@functools.cache
def known_step(spec: str) -> Callable[[Tensor], Tensor]:
    """As a plain function, since the repairs watch every call of a module."""
    step = build(spec)
    return getattr(step, "forward", step)


@torch.no_grad()
def likeness(before: Tensor, after: Tensor) -> str | None:
    """The spec of the known step that comes nearest to turning `before` into `after`, if any comes near."""
    before, after = (each[..., :CORNER, :CORNER].float().cpu() for each in (before, after))
    # Codecs differ most in how they treat colour, while brightness carries most of the gradient.
    wanted = _brightness(after)
    left = {spec: unexplained(_brightness(known_step(spec)(before)), wanted) for spec in KNOWN}
    nearest = min(KNOWN, key=left.__getitem__)
    return nearest if left[nearest] < LEFT_OVER * unexplained(_brightness(before), wanted) else None


def is_pointwise(before: Tensor, after: Tensor) -> bool:
    """Whether each channel's values keep their order, as under rounding or a tone curve. The identity suits those."""
    before, after = (each[0].flatten(1).float() for each in (before, after))
    ordered = after.gather(1, before.argsort(1))
    return bool((ordered.cummax(1).values - ordered).max() <= 0.01 * (after.max() - after.min()))


def _brightness(images: Tensor) -> Tensor:
    return torch.einsum("c,nchw->nhw", LUMA.to(images), images)[:, None] if images.shape[1] == 3 else images
