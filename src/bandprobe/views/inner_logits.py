"""The sets of logits inside a pass: of each member of an ensemble, each vote, and each iterate of a purifier."""

import math

import torch
from torch import Tensor

from bandprobe.views.tape import Tape, Value

# A prediction is read from what goes into these.
_RANKINGS = {"argmax", "max", "amax", "topk", "sort", "_softmax", "_log_softmax", "softmax", "sigmoid", "logsumexp"}


def logit_sets(tape: Tape, classes: int) -> tuple[list[Value], list[Value]]:
    """The values that first have the shape of logits, and the later ones that are ranked."""
    count = len(tape.images)

    def has_shape(value: Value | None) -> bool:
        if value is None or not value.floating or value.step.in_backward:
            return False
        sides = list(value.shape)
        while len(sides) > 2 and sides[-1] == 1:
            sides.pop()
        widths = (classes, 1) if classes == 2 else (classes,)
        return len(sides) in (2, 3) and sides[-1] in widths and math.prod(sides[:-1]) % count == 0

    firsts = [
        value for step in tape.steps for value in step.outputs
        if value and has_shape(value) and all(each.floating and not has_shape(each) for each in step.inputs())
        and step.inputs() and not any(len(each.shape) == 1 for each in step.inputs())
    ]  # fmt: skip
    ranked = (each for step in tape.steps if step.name in _RANKINGS for each in step.inputs()[:1] if has_shape(each))
    return firsts, [each for each in dict.fromkeys(ranked) if each not in firsts]


def by_image(logits: Tensor, count: int) -> Tensor:
    """As (sets, images, classes). Copies of an image give more similar logits than other images do."""
    logits = logits.flatten(1) if logits.ndim == 4 else logits.flatten(0, -2)
    logits = torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    layouts = logits.unflatten(0, (-1, count)), logits.unflatten(0, (count, -1)).transpose(0, 1)
    return layouts[0] if len(logits) == count else min(layouts, key=lambda each: float(each.detach().var(0).mean()))


def combined(sets: Tensor, by_probability: bool) -> Tensor:
    """The mean of the logits, or of the probabilities, whose gradient goes to the sets that are not yet fooled."""
    if len(sets) == 1 or not by_probability:
        return sets.mean(0)
    spread = sets.detach().std(2, keepdim=True).clamp_min(1e-12)
    return (2 * sets / spread).log_softmax(2).logsumexp(0)
