"""Recognising an opaque step by what it does, so that the identity or a known step can lend it a gradient."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from bandprobe.core.registry import build
from bandprobe.defenses.squeezing import LUMA
from bandprobe.models.classifier import resized

# The correlation from which a tensor counts as made from another, and from which an image counts as a version of one.
ALIKE, NEAR = 0.5, 0.8
KNOWN = (
    *(f"jpeg(quality={quality})" for quality in range(1, 101)),
    *(f"median(size={size})" for size in (2, 3, 5, 7)),
    *(f"blur({sigma})" for sigma in (0.5, 0.75, 1, 1.5, 2, 3)),
)
# Of the change that a step makes, how much a known one may leave unexplained to be worth a try, and to be taken for it.
LEFT_OVER, LEFT_OVER_IF_SAME = 0.8, 0.4
CORNER = 96  # pixels, which are enough to tell


@functools.cache
def known_step(spec: str) -> Callable[[Tensor], Tensor]:
    return build(spec)


def correlation(source: Tensor, result: Tensor) -> float:
    """Between images, within each channel, so that a normalisation changes nothing."""
    a, b = (_centred(each) for each in (_fitted(source, result), result))
    return float(torch.cosine_similarity(a, b, eps=1e-30).nan_to_num(0.0).mean())


def stand_in(source: Tensor, result: Tensor, like: str | None) -> Tensor:
    """The source, or what the step `like` makes of it, on the scale of the result."""
    source = _fitted(source, result)
    if like and source.ndim == 4 and source.shape[1] <= 4:
        source = known_step(like)(source / pixel_scale(source))
    # A ratio of spreads, since a regression would take the noise that a step adds or removes for a change of scale.
    gain = _centred(result).norm(dim=1) / _centred(source.detach()).norm(dim=1).clamp_min(1e-30)
    return source * (gain.view(-1, 1, 1) if len(gain) > 1 else gain).to(source)


def pixel_scale(images: Tensor) -> float:
    return 255.0 if images.max() > 16 else 1.0


def unexplained(source: Tensor, result: Tensor) -> float:
    """The share of `result`'s variation that no shift and scale of the source gives."""
    return max(0.0, 1 - correlation(source, result) ** 2) ** 0.5


def _fitted(source: Tensor, result: Tensor) -> Tensor:
    source = source.to(result.device)
    return source if source.shape == result.shape else resized(source, result.shape[-2:])


def _centred(values: Tensor) -> Tensor:
    rows = values.transpose(0, 1).flatten(1) if values.ndim == 4 and values.shape[1] <= 4 else values.reshape(1, -1)
    rows = rows.float()
    return rows - rows.mean(1, keepdim=True)


@torch.no_grad()
def likeness(before: Tensor, after: Tensor) -> tuple[str, float]:
    """The known step nearest to turning `before` into `after`, and the share of the change that it misses."""
    before, after = (each[..., :CORNER, :CORNER].float().cpu() / pixel_scale(each) for each in (before, after))
    # Codecs differ most in how they treat colour, while brightness carries most of the gradient.
    wanted = _brightness(after)
    left = {spec: unexplained(_brightness(known_step(spec)(before)), wanted) for spec in KNOWN}
    nearest = min(KNOWN, key=left.__getitem__)
    return nearest, left[nearest] / (unexplained(_brightness(before), wanted) + 1e-12)


def is_pointwise(before: Tensor, after: Tensor) -> bool:
    """Whether each channel's values keep their order, as under rounding or a tone curve. The identity suits those."""
    before, after = (each[0].flatten(1).float().cpu() for each in (before, after))
    ordered = after.gather(1, before.argsort(1))
    return bool((ordered.cummax(1).values - ordered).max() <= 0.01 * (after.max() - after.min()))


def _brightness(images: Tensor) -> Tensor:
    return torch.einsum("c,nchw->nhw", LUMA.to(images), images)[:, None] if images.shape[1] == 3 else images
