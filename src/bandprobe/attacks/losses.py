"""The per-image losses that attacks raise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion, pick, without
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.registry import Fraction, is_ours, register, resolved
from bandprobe.core.usercode import blamed

Loss = Callable[[Tensor, Criterion], Tensor]
# The depth of the layer that `features` attacks. Earlier ones are alike in more models, and say less of the class.
DEPTH = 0.7
# The share of the features' change that the later layers see. With less, they go on naming the class's own features
# long after the source is fooled, but they are slower to settle on a wrong class.
KEEP = 0.3


def log_odds(logits: Tensor, criterion: Criterion) -> Tensor:
    """An increasing function of the cross-entropy whose gradient, unlike its own, survives a confident model."""
    if criterion.aims is not None:
        return pick(logits, criterion.aims) - without(logits, criterion.aims).logsumexp(1)
    safe = criterion.safe(logits)
    return criterion.wrong(logits).logsumexp(1) - (safe.squeeze(1) if safe.shape[1] == 1 else safe.logsumexp(1))


def margin(logits: Tensor, criterion: Criterion) -> Tensor:
    if criterion.aims is not None and not criterion.targeted:
        return pick(logits, criterion.aims) - criterion.safe(logits).amax(1)
    return -criterion.margin(logits)


def dlr(logits: Tensor, criterion: Criterion) -> Tensor:
    classes = logits.shape[1]
    if classes == 2:
        return margin(logits, criterion)
    top = logits.topk(min(classes, 4)).values
    floor = top[:, 2] if criterion.aims is None else top[:, 2:].mean(1)
    return margin(logits, criterion) / (top[:, 0] - floor + 1e-12)


def bounded(logits: Tensor, criterion: Criterion, width: float) -> Tensor:
    """The margin, levelling off beyond `width` on either side. Its tails are heavy, so its gradient never vanishes."""
    return torch.atan(margin(logits, criterion) / (2 * width))


def wrong_and_accepted(logits: Tensor, criterion: Criterion, weight: float, room: float) -> Tensor:
    """One hinge for being wrong and one for not being rejected, each until it is `room` past its boundary."""
    assert criterion.reject is not None
    label, rejection = criterion.safe(logits).unbind(1)
    rival = criterion.wrong(logits).amax(1)
    return -(label - rival + room).relu() - weight * (rejection - label.maximum(rival) + room).relu()


@dataclass(frozen=True)
class NamedLoss:
    function: Loss

    def __call__(self, logits: Tensor, criterion: Criterion) -> Tensor:
        return self.function(logits, criterion)


@register("loss")
def ce() -> Loss:
    """The log-odds of being wrong, which rise with the cross-entropy but never saturate."""
    return NamedLoss(log_odds)


@register("loss", "margin")
def _margin() -> Loss:
    """The best wrong logit less the label's (Carlini and Wagner, 2017)."""
    return NamedLoss(margin)


@register("loss", "dlr")
def _dlr() -> Loss:
    """The margin over the spread of the top logits (Croce and Hein, 2020); with two classes, the margin."""
    return NamedLoss(dlr)


@register("loss")
def features(depth: Fraction = DEPTH, keep: Fraction = KEEP) -> Loss:
    """A loss on the features at this share of the network's depth, which transfers better (Li et al., 2023)."""
    from bandprobe.attacks.features import FeatureLoss, InnerFeatures  # which builds on the loop, as that does on this

    return FeatureLoss((InnerFeatures(depth, keep),))


def as_loss(given: Any) -> Loss:
    """A name, or a user's function of logits and labels."""
    loss, name = resolved(given, "loss")
    if not callable(loss):
        raise InputError(
            f"{quoted(given)} is not a loss. Give ce, margin, dlr, features, or a function of logits and labels."
        )
    return loss if is_ours(loss) else functools.partial(_users_loss, loss, name)


def _users_loss(loss: Callable[[Tensor, Tensor], Tensor], name: str, logits: Tensor, criterion: Criterion) -> Tensor:
    """Raised for the label, or lowered for a class that is aimed at, as the cross-entropy would be."""
    with blamed(f"The loss {name}"):
        values = loss(logits, criterion.labels if criterion.aims is None else criterion.aims)
    if getattr(values, "shape", None) != logits.shape[:1]:
        raise InputError(f"The loss {name} must return one value per image. Use reduction='none'.")
    return values if criterion.aims is None else -values
