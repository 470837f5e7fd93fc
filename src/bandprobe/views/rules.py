"""Gradients for the operations that have none, or a useless one.

A `width` of 0 asks for the true gradient, except that rounding passes it straight through. A larger one gives every
hard step the slope of a sigmoid, that wide in grid steps for rounding, and in median distances for a threshold.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.rows import straight_through

if TYPE_CHECKING:
    from bandprobe.views.tape import Geometry, Step, Value

SATURATED = 4.0  # a typical input beyond this leaves a sigmoid, tanh or softmax with next to no slope
MAX_PAIRS = 1024  # of candidates and chosen values, in a selection that is softened

# These take only a tensor's shape or memory.
UNRELATED = {
    "detach", "alias", "lift_fresh", "_local_scalar_dense", "empty_like", "zeros_like", "ones_like", "full_like",
    "rand_like", "randn_like", "randint_like", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full",
}  # fmt: skip
ROUNDINGS = {"round": 0.5, "floor": 0.0, "ceil": 0.0, "trunc": 0.0}  # with where they jump, between whole numbers
SIGNS = {"sign": 2.0, "sgn": 2.0, "heaviside": 1.0}  # with the height of their jump
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "eq": 0}
SELECTIONS = {"sort", "topk", "median", "kthvalue", "max", "min"}
SQUASHINGS = {"sigmoid", "tanh", "_softmax", "softmax", "clamp", "hardtanh"}
LAYERS = {"convolution", "_convolution", "conv2d", "linear", "addmm", "mm"}
CASTS = {"_to_copy", "to"}
_LOGIC: dict[str, Callable[..., Tensor]] = {"and": torch.mul, "or": lambda a, b: a + b - a * b, "not": lambda a: 1 - a}
LOGIC = {f"{kind}_{name}": rule for name, rule in _LOGIC.items() for kind in ("logical", "bitwise")}
# Through these, whole numbers and truth values keep the gradient of whatever they were made from.
ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "floor_divide",
    "neg",
    "sum",
    "cumsum",
    "clamp",
    "cat",
    "stack",
    "copy",
}
MOVES = {
    "view", "_unsafe_view", "reshape", "flatten", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze",
    "select", "slice", "unbind", "split", "clone", "contiguous", "flip", "repeat", "index", "index_select", "gather",
}  # fmt: skip
CHOICES = {"argmax": 1, "argmin": -1, "max": 1, "min": -1}  # whose index may go on into a lookup
LOOKUPS = {"index": 1, "embedding": 1, "index_select": 2}  # with the place of that index
RESHAPINGS = {"view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "clone", "contiguous"}
DISCRETE = {*COMPARISONS, *CASTS, *LOGIC, *ARITHMETIC, *MOVES, *CHOICES, "scatter"}
MASKINGS = {"where": 0, "masked_fill": 1, "index_put": 1, "scatter": 2}  # with the place of their mask
STEEP = {"sqrt", "rsqrt", "pow", "log", "div", "reciprocal", "acos", "asin", "atan2", "linalg_vector_norm", "std"}


def carries_gradient(step: "Step") -> bool:
    inputs = step.inputs()
    if not inputs or (step.name in ("zero", "fill", "normal", "uniform", "bernoulli") and step.in_place):
        return False
    if any(each.floating for each in inputs):
        return True
    if step.name in LOOKUPS and any(chosen_from(each) for each in inputs):
        return True
    return step.args[0] in inputs if step.name in MOVES else step.name in DISCRETE or step.name in MASKINGS


def chosen_from(index: "Value") -> "Step | None":
    """The step that chose this index among scores, if it is such a one."""
    while index.step.name in RESHAPINGS and (inputs := index.step.inputs()):
        index = inputs[0]
    return index.step if index.step.name in CHOICES and not index.floating and len(index.step.args) > 1 else None


def looked_up(table: Tensor, scores: Tensor, choice: "Step", width: float) -> Tensor | None:
    """The table's rows, mixed by how near each came to being chosen."""
    scores = (
        (scores * CHOICES[choice.name]).movedim(choice.args[1], -1).flatten(0, -2)
        if scores.ndim > 1
        else scores[None] * CHOICES[choice.name]
    )
    if len(table) != scores.shape[1]:
        return None
    best = scores.detach().topk(min(8, len(table))).values
    return (scores / (2 * width * (best[:, 0] - best[:, -1]).median() + 1e-30)).softmax(1) @ table.detach().reshape(
        len(table), -1
    ).to(scores)


def needs_real(step: "Step", outputs: list[Any]) -> bool:
    return step.name in SIGNS or step.name.startswith("quantized::") or getattr(outputs[0], "is_quantized", False)


def may_be_hard(step: "Step") -> bool:
    name = step.name
    discrete = any(each and not each.floating for each in step.outputs)
    rounds = name in (*ROUNDINGS, "floor_divide", "remainder", "fmod", "frac") or bool(step.kwargs.get("rounding_mode"))
    return step.kept or discrete or rounds or name in SELECTIONS or name in SQUASHINGS


def is_threshold(name: str) -> bool:
    return name in SIGNS or name in COMPARISONS


def assembled(before: Tensor | int, places: tuple["Geometry", ...], wanted: "Geometry", parts: list[Tensor]) -> Tensor:
    """A view of a storage, from the writes that went into it."""
    flat = parts[0].new_zeros(before) if isinstance(before, int) else before.to(parts[0], copy=True)
    for place, part in zip(places, parts, strict=True):
        flat.as_strided(*place[:3]).copy_(part)
    return flat.as_strided(*wanted[:3])


def rounded(x: Tensor, name: str, width: float, unit: float = 1.0) -> Tensor:
    """A smooth staircase that rises as the rounding of `x` does."""
    if not 0 < width < 0.5:
        return x
    offset = x / unit - ROUNDINGS[name]
    return torch.sigmoid((offset - offset.detach().round()) / width) * (unit / math.tanh(0.25 / width))


def stepped(distance: Tensor, width: float) -> Tensor:
    """A smooth step from 0 to 1 where the distance is zero."""
    return torch.sigmoid(distance / (width * _typical(distance)))


def compared(name: str, a: Tensor, b: Any, width: float) -> Tensor:
    return torch.exp(-((a - b) ** 2) / 2) if name == "eq" else stepped((a - b) * COMPARISONS[name], width)


def selected(x: Tensor, chosen: Tensor, dim: int, width: float) -> Tensor | None:
    """Each chosen value shares its gradient with the candidates near it, which could take its place."""
    x, kept = x.movedim(dim, -1), chosen.ndim == x.ndim
    values = (chosen.movedim(dim, -1) if kept else chosen[..., None]).detach()
    if x.shape[-1] * values.shape[-1] > MAX_PAIRS:
        return None
    gaps = (x.detach()[..., None, :] - values[..., None]).abs()
    mixed = ((-gaps / (width * gaps.mean(-1, keepdim=True) + 1e-30)).softmax(-1) * x[..., None, :]).sum(-1)
    return mixed.movedim(-1, dim) if kept else mixed[..., 0]


def unsaturated(name: str, call: Callable[[Tensor], Tensor], args: list[Any], width: float) -> Tensor | None:
    """The operation on an input that is scaled down until it has a slope again, if it had none."""
    x = args[0]
    if name in ("clamp", "hardtanh"):
        clipped = call(x)
        if (clipped == x).float().mean() > 0.25 or clipped.max() == x.max() or clipped.min() == x.min():
            return None
        low, high = clipped.detach().min(), clipped.detach().max()
        return straight_through(clipped, (high - low) * stepped(x - (low + high) / 2, width))
    spread = x.detach().topk(2, args[1]).values.diff(dim=args[1]) if "softmax" in name and x.shape[args[1]] > 1 else x
    if (typical := _typical(spread)).median() < SATURATED:
        return None
    soft = call(x / (2 * width * typical.median()).clamp_min(1))
    # Scores may go on into a logarithm, which needs their soft values too. Anything else keeps its real ones.
    return soft if "softmax" in name or x.ndim <= 2 else straight_through(call(x.detach()), soft)


def masked(name: str, args: list[Any], mask: Tensor) -> Tensor | None:
    """The gradient that reaches a soft mask: what its entries would change by switching."""
    if name == "where":
        return mask * _plain(args[1] - args[2])
    if name == "scatter":  # a one-hot code of whole numbers
        size, dim = args[0].shape[args[1]], args[1] % args[0].ndim
        places = torch.arange(size, device=mask.device).view(-1, *[1] * (mask.ndim - dim - 1))
        return compared("eq", mask, places, 0) * _plain(args[3]) if mask.shape[dim] == 1 else None
    fits = name == "masked_fill" or (
        mask.shape == args[0].shape and args[1][0].dtype == torch.bool and args[2].numel() == 1
    )
    return mask * _plain(args[2] - args[0]).nan_to_num(0.0, 0.0, 0.0) if fits else None


def dequantised(name: str, args: list[Any]) -> Tensor:
    """An int8 operation in floating point."""
    kind, x = name.removeprefix("quantized::"), args[0]
    if kind.startswith(("linear", "conv2d")):
        weight, bias = (
            torch.ops.quantized.linear_unpack(args[1])
            if kind.startswith("linear") and "fp16" not in kind
            else (torch.ops.quantized.linear_unpack_fp16(args[1]) if kind.startswith("linear") else args[1].unpack())
        )
        weight, bias = weight.dequantize().to(x), None if bias is None else bias.detach().to(x)
        shape = (
            []
            if kind.startswith("linear")
            else [getattr(args[1], key)() for key in ("stride", "padding", "dilation", "groups")]
        )
        result = F.conv2d(x, weight, bias, *shape) if shape else F.linear(x, weight, bias)
    elif kind.startswith(("add", "mul")):
        result = x + args[1] if kind.startswith("add") else x * args[1]
    elif kind.startswith("cat"):
        result = torch.cat(x, args[1])
    elif kind.startswith("batch_norm"):
        result = F.batch_norm(x, args[3], args[4], args[1], args[2], eps=args[5])
    elif kind == "quantized_max_pool2d":
        result = F.max_pool2d(x, *args[1:])
    elif hasattr(F, kind):  # an activation, followed by the scale of its output
        result = getattr(F, kind)(x)
    else:
        result = x
    return result.relu() if "_relu" in kind else result


def _typical(distance: Tensor) -> Tensor:
    """The median size in each row, or over all of them if rows are short."""
    sizes = distance.detach().abs().nan_to_num(0.0, 0.0, 0.0)
    rows = sizes.reshape(len(sizes), -1) if sizes.ndim > 1 and sizes[0].numel() >= 16 else sizes.reshape(1, -1)
    rows = rows[:, :: 1 + 2 * (rows.shape[1] // 2048)]
    typical = torch.maximum(rows.median(1).values, 0.1 * rows.mean(1)) + 1e-30
    return typical.view(-1, *[1] * (sizes.ndim - 1)) if sizes.ndim else typical[0]


def _plain(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
