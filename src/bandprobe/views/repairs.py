"""Gradient repairs for models that nobody described. They change the backward pass only."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bandprobe.core.rows import straight_through
from bandprobe.models.classifier import Model, resized, scores_in

_STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside"}
_DIVISIONS = {"floor_divide", "floordiv", "ifloordiv", "div", "divide"}
_CASTS = {"to", "type", "type_as", "byte", "char", "short", "int", "long", "float", "double", "half"}
_RANKINGS = {"argmax", "max", "amax", "topk", "sort", "argsort", "detach"}
RESHAPED = 0.02
FRONT = "all that precedes the classifier"
_ABOVE, _BELOW = {"gt", "ge", "greater"}, {"lt", "le", "less"}


@dataclass(frozen=True)
class Repair:
    """Which repairs are on."""

    steps: bool = False  # pass the gradient straight through rounding, signs, thresholds and integer casts
    bridge: bool = False  # where a tensor has left autograd, join it to the last one of its shape that had not
    bypass: bool = False  # treat each image-to-image submodule as the identity
    unsquash: bool = False  # read the logits from before a final softmax or sigmoid
    peel: bool = False  # read the logits that decide the prediction, whatever is done to them afterwards
    finite: bool = False  # zero each operation's NaN gradients before they spread
    wake: bool = False  # turn autograd back on for the layers that run under no_grad
    classifier: nn.Module | None = None  # with `bypass`, everything in front of this submodule is the identity
    likenesses: dict[str, str] = field(default_factory=dict)  # by step, the spec of one whose gradient it borrows


@dataclass
class Evidence:
    """What the repairs found to do, in words."""

    steps: set[str] = field(default_factory=set)
    bridge: set[str] = field(default_factory=set)
    bypass: set[str] = field(default_factory=set)
    unsquash: set[str] = field(default_factory=set)
    steps_over: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # images before and after each such step
    reshaped_scores: bool = False  # the scores keep the prediction of some inner logits, but not their margins


class Repaired(nn.Module):
    """A model or a preprocessing function with repairs applied around each call."""

    def __init__(self, function: Model, repair: Repair, evidence: Evidence, step_of: Callable[[str], Model]) -> None:
        super().__init__()
        self.function, self.repair, self.evidence = function, repair, evidence
        self.stand_ins = {name: step_of(spec) for name, spec in repair.likenesses.items()}

    def forward(self, images: Tensor) -> Any:
        operations, boundaries = (
            _Operations(self.repair, self.evidence),
            _Boundaries(self.repair, self.evidence, images, self.stand_ins),
        )
        with ExitStack() as stack:
            if images.requires_grad and (self.repair.bridge or self.repair.bypass or self.repair.wake):
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(boundaries.before))  # type: ignore[arg-type]
                stack.enter_context(nn.modules.module.register_module_forward_hook(boundaries.after))
                stack.enter_context(torch.enable_grad())
            stack.enter_context(operations)
            if isinstance(self.function, nn.Module):
                output = scores_in(self.function(images), self.function)
            else:
                output = scores_in(self.function(*boundaries.before(self.function, (images,))))
                output = boundaries.after(self.function, (images,), output)
        return operations.peeled(operations.unsquashed(output))


def _live(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Operations(TorchFunctionMode):
    """Sees every torch call in a forward pass, so it also finds the ones that are no submodule."""

    def __init__(self, repair: Repair, evidence: Evidence) -> None:
        super().__init__()
        self.repair, self.evidence = repair, evidence
        self.integers: dict[int, tuple[Tensor, Tensor]] = {}  # integer and boolean results, with what they came from
        self.last_linear: Tensor | None = None
        self.ranked: list[Tensor] = []  # scores that a prediction may have been read from
        self.squashed: list[tuple[str, Tensor, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        name, first = full_name.strip("_"), args[0] if args else None
        in_place = (full_name.endswith("_") and not full_name.startswith("_")) or name == "ifloordiv"
        if self.repair.bridge and name in ("numpy", "array") and _live(first):
            return func(args[0].detach(), *args[1:], **kwargs)
        if self.repair.steps and _live(first) and (smooth := _smooth_version(name, args, kwargs)) is not None:
            self.evidence.steps.add(name)
            repaired = straight_through(func(args[0].detach().clone(), *args[1:], **kwargs), smooth)
            return args[0].copy_(repaired) if in_place else repaired
        if self.repair.finite and not in_place and not full_name.startswith("__get") and name != "setitem":
            args = tuple(_finite_backward(arg) if _live(arg) else arg for arg in args)

        if name in _RANKINGS and isinstance(first, Tensor) and first.ndim == 2 and first.is_floating_point():
            with torch.enable_grad():
                self.ranked.append(first.clone())

        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not isinstance(first, Tensor):
            return result
        if name == "linear":
            self.last_linear = result.clone() if result.ndim == 2 else None
        if self.repair.unsquash and name in ("softmax", "sigmoid", "expit") and first.ndim <= 2 and not in_place:
            self.squashed.append((name, result, first))
        return self._through_integers(name, args, result) if self.repair.steps else result

    def _through_integers(self, name: str, args: Any, result: Tensor) -> Tensor:
        first = args[0]
        if _live(first) and not result.is_floating_point() and name in _CASTS | _ABOVE | _BELOW:
            self.integers[id(result)] = result, -first if name in _BELOW else first
        elif id(first) in self.integers and result.shape == (source := self.integers[id(first)][1]).shape:
            if not result.is_floating_point():
                self.integers[id(result)] = result, source
            elif not result.requires_grad:
                self.evidence.steps.add("a threshold" if first.dtype == torch.bool else "an integer cast")
                return straight_through(result, source.to(result) / (args[1] if name in ("div", "truediv") else 1))
        return result

    def peeled(self, output: Tensor) -> Tensor:
        """The scores that the prediction was read from: the first that agree with it most, and yet differ."""
        candidates = [
            each for each in (*self.ranked, self.last_linear) if each is not None and each.shape == output.shape
        ]
        candidates = list(filter(_live, candidates)) or candidates
        if not candidates or output.ndim != 2 or output.shape[1] == 1:
            return output

        def shape_of(scores: Tensor) -> Tensor:
            scores = scores.detach().double().cpu()
            return F.normalize(scores - scores.amax(1, keepdim=True))

        def likeness(inner: Tensor) -> tuple[float, float]:
            agreement = (inner.argmax(1).cpu() == output.argmax(1).cpu()).float().mean()
            return float(agreement), float((shape_of(inner) - shape_of(output)).norm(dim=1).max())

        found = [likeness(each) for each in candidates]
        best = max(range(len(found)), key=lambda index: (found[index][0], found[index][1] > RESHAPED, -index))
        self.evidence.reshaped_scores |= found[best][0] == 1 and found[best][1] > RESHAPED
        return candidates[best] if self.repair.peel else output

    def unsquashed(self, output: Tensor) -> Tensor:
        for name, result, logits in reversed(self.squashed):
            if result.numel() == output.numel() and output.ndim <= 2:
                same = result.reshape(output.shape).to(output)
                if torch.equal(same, output) or torch.allclose(same, output.exp(), atol=1e-4):
                    self.evidence.unsquash.add(name)
                    return logits.reshape(output.shape)
        return output


def _smooth_version(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if name in _STEPS:
        return args[0] * 1
    if name in ("remainder", "mod", "fmod"):  # as in x - x % step
        return args[0] * 0
    if name in _DIVISIONS and (not name.startswith("div") or kwargs.get("rounding_mode")):
        return args[0] / (args[1] if len(args) > 1 else kwargs["other"])
    return None


def _finite_backward(value: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return value
    alias = value.clone()
    alias.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0))
    return alias


class _Boundaries:
    """Watches tensors enter and leave submodules during one call."""

    def __init__(self, repair: Repair, evidence: Evidence, images: Tensor, stand_ins: dict[str, Model]) -> None:
        self.repair, self.evidence, self.images, self.stand_ins = repair, evidence, images.clone(), stand_ins
        self.thread = threading.get_ident()
        self.latest: dict[torch.Size, Tensor] = {images.shape: self.images}
        self.latest_image = self.images
        self.entered: list[Tensor | None] = []  # per open call: its input, if that was a live image

    def before(self, module: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if threading.get_ident() != self.thread:
            return args
        first = args[0] if args else None
        if isinstance(first, Tensor):
            if self.repair.wake:
                torch.set_grad_enabled(True)
            if self.repair.bypass and module is self.repair.classifier and self._is_image(first):
                self.evidence.bypass.add(FRONT)
                first = self._joined(first, self.images, FRONT)
            first = self._rejoined(first, f"the code before {_name(module)}")
        self.entered.append(first.clone() if first is not None and _live(first) and self._is_image(first) else None)
        return (first, *args[1:]) if args else args

    def after(self, module: object, args: tuple[Any, ...], output: Any) -> Any:
        if threading.get_ident() != self.thread or not self.entered:
            return output
        source = self.entered.pop()
        if not isinstance(output, Tensor):
            return output
        bypass = self.repair.bypass and source is not None and self._is_image(output)
        if bypass and source is not None and _reaches(output, self.images) and not _is_affine(source, output):
            self.evidence.bypass.add(_name(module))
            output = self._joined(output, source, _name(module))
        return self._rejoined(output, _name(module))

    def _is_image(self, value: Tensor) -> bool:
        return value.ndim == 4 and value.shape[:2] == self.images.shape[:2] and value.is_floating_point()

    def _rejoined(self, value: Tensor, culprit: str) -> Tensor:
        if not torch.is_grad_enabled() or not value.is_floating_point():
            return value
        # A tensor that a purifier made into a leaf of its own requires a gradient, but not one that reaches the image.
        if self.repair.bridge and not _reaches(value, self.images):
            source = self.latest_image if self._is_image(value) else self.latest.get(value.shape)
            if source is not None and not (value.requires_grad and value.is_leaf):
                self.evidence.bridge.add(culprit)
                value = self._joined(value, source, culprit)
        if _reaches(value, self.images):
            self.latest[value.shape] = value
            self.latest_image = value if self._is_image(value) else self.latest_image
        return value

    def _joined(self, value: Tensor, source: Tensor, step: str) -> Tensor:
        if source.shape != value.shape:
            source = resized(source, value.shape[-2:])
        elif self._is_image(value):
            if step not in self.evidence.steps_over:
                self.evidence.steps_over[step] = source.detach().clone(), value.detach().clone()
            source = self.stand_ins[step](source) if step in self.stand_ins else source
        return straight_through(value, source.to(value))


def _reaches(value: Tensor, images: Tensor) -> bool:
    """Whether autograd leads from `value` back to the input. Nodes remember the answer, so a pass stays linear."""
    assert images.grad_fn is not None
    origin = images.grad_fn.next_functions[0][0]
    waiting, seen = [value.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if node is origin or cast(Any, node).metadata.get("reaches") is origin:
            cast(Any, value.grad_fn).metadata["reaches"] = origin
            return True
        seen.add(node)
        waiting.extend(following for following, _ in node.next_functions)
    return False


def _is_affine(source: Tensor, output: Tensor) -> bool:
    """Whether a step only shifts and scales each channel, as a normalisation does."""
    return source.shape == output.shape and unexplained(source, output) <= 1e-5


def unexplained(source: Tensor, output: Tensor) -> float:
    """The share of `output`'s variation that no shift and scale of each of `source`'s channels gives."""
    a, b = (part.detach().float().transpose(0, 1).flatten(1) for part in (source, output))
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    fitted = a * (a * b).sum(1, keepdim=True) / a.square().sum(1, keepdim=True).clamp_min(1e-20)
    return float((b - fitted).norm() / b.norm().clamp_min(1e-20))


def _name(module: object) -> str:
    return getattr(module, "__name__", type(module).__name__)
