"""Running a tape again with autograd on, so that the gradient belongs to the very pass that the judge makes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bandprobe.core.rows import slices, straight_through
from bandprobe.views import rules
from bandprobe.views.resemblance import stand_in
from bandprobe.views.tape import Constant, Step, Tape, Value

GRAPH_BYTES = 2**30  # a longer tape is replayed in pieces, each of which is computed again in the backward pass
Values = dict[Value, Tensor | None]  # a whole number or truth value stands here as a float, if it has a gradient


@dataclass(frozen=True)
class Style:
    width: float = 0.0  # of soft steps; see `rules`
    shortcut: bool = False  # an image much like the input gets its gradient straight from the input
    like: str | None = None  # the spec of a step whose gradient opaque steps borrow


@dataclass
class Replay:
    tape: Tape
    style: Style
    softened: Counter[str] = field(default_factory=Counter)  # the operations whose true gradient was replaced

    def __call__(self, images: Tensor, wanted: Sequence[Value]) -> list[Tensor]:
        """The wanted values as functions of `images`. Only the steps that they need are run."""
        self.images, steps, last_use = images, list[Step](), dict.fromkeys(wanted, len(self.tape.steps))
        for step in reversed(self.tape.steps):
            if any(each in last_use for each in step.outputs):
                last_use |= {each: -len(steps) for each in self._needs(step) if each not in last_use}
                steps.append(step)
        steps.reverse()
        numbered = list(enumerate(steps, 1 - len(steps)))

        def run(part: list[tuple[int, Step]], values: Values) -> Values:
            values = dict(values)
            for number, step in part:
                values.update(
                    (value, result)
                    for value, result in zip(step.outputs, self._results(step, values), strict=False)
                    if value in last_use
                )
                for each in self._needs(step):
                    if last_use.get(each) == number:
                        values.pop(each, None)
            return values

        values: Values = {}
        if self.tape.bytes <= GRAPH_BYTES or not images.requires_grad:
            values = run(numbered, values)
        else:
            for part in slices(len(steps), max(16, math.isqrt(len(steps)))):
                values = checkpoint(run, numbered[part], values, use_reentrant=False, preserve_rng_state=False)
        return [result for value in wanted if (result := values[value]) is not None]

    def _needs(self, step: Step) -> list[Value]:
        """The inputs through which a gradient flows."""
        if self._is_shortcut(step) or (rules.is_threshold(step.name) and not self.style.width):
            return []
        choices = (rules.chosen_from(each) for each in step.inputs() if self.style.width and step.name in rules.LOOKUPS)
        scores = [each for choice in choices if choice for each in choice.inputs()]
        return [] if step.name in ("argmax", "argmin") else step.inputs() + scores

    def _is_shortcut(self, step: Step) -> bool:
        return self.style.shortcut and len(step.outputs) == 1 and bool(step.outputs[0] and step.outputs[0].near_input)

    def _results(self, step: Step, values: Values) -> Sequence[Tensor | None]:
        first, width = step.outputs[0], self.style.width
        reals = [_usable(each.real) if each and each.real else None for each in step.outputs]
        real = reals[0]
        if step.name == "input":
            return [self.images]
        if real is not None and (self._is_shortcut(step) or step.name == "opaque"):
            source = self.images if self._is_shortcut(step) else values[step.args[0]]
            assert source is not None
            self.softened["an opaque step" if step.name == "opaque" else "a shortcut"] += 1
            return [straight_through(real, stand_in(source, real, self.style.like if step.name == "opaque" else None))]
        if (rules.is_threshold(step.name) and not width) or step.name in ("argmax", "argmin"):
            return [real if first and first.floating else None]

        def exact(given: Any) -> Any:
            if isinstance(given, list):
                return [exact(each) for each in given]
            if isinstance(given, Value) and given.floating:
                return values[given]
            constant = given.real if isinstance(given, Value) else given
            return _usable(constant) if isinstance(constant, Constant) else given

        def soft(given: Any) -> Any:
            if isinstance(given, list):
                return [soft(each) for each in given]
            if isinstance(given, Value) and values[given] is not None:
                return values[given]
            return (
                result.to(self.images.dtype)
                if isinstance(result := exact(given), Tensor) and not result.is_floating_point()
                else result
            )

        args, kwargs = [exact(each) for each in step.args], {key: exact(each) for key, each in step.kwargs.items()}
        discrete = [each for each in step.inputs() if not each.floating and values[each] is not None]
        if first and not first.floating:
            if not discrete and not any(each.floating for each in step.inputs()):
                return [None] * len(step.outputs)
            slopes = self._through_discrete(step, args, kwargs, soft)
            return [
                None if slope is None or each is None else straight_through(each.to(slope), slope.expand_as(each))
                for each, slope in zip(reals, slopes, strict=False)
            ]
        if real is not None and step.kept:
            return [self._around_real(step, args, real), *reals[1:]]
        results = self._differentiated(step, args, kwargs)
        choice = (
            next(filter(None, map(rules.chosen_from, step.inputs())), None)
            if width and step.name in rules.LOOKUPS
            else None
        )
        if (
            choice
            and (slope := rules.looked_up(args[0], exact(choice.args[0]), choice, width)) is not None
            and slope.numel() == results[0].numel()
        ):
            self.softened["a lookup"] += 1
            return [results[0] + (slope - slope.detach()).reshape(results[0].shape).to(results[0])]
        if discrete and (slope := self._through_discrete(step, args, kwargs, soft)[0]) is not None:
            # A masking keeps the gradients of its other inputs. Any other step was differentiated whole.
            results[0] = (
                results[0] + (slope - slope.detach()).to(results[0])
                if step.name in rules.MASKINGS
                else straight_through(results[0], slope.to(results[0]))
            )
        return [each if value and value.floating else None for each, value in zip(results, step.outputs, strict=True)]

    def _differentiated(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        name, width = step.name, self.style.width

        def call(first: Any) -> Any:
            if "out" in kwargs:  # which autograd refuses
                return step.op.overloadpacket(first, *args[1:], **{key: kwargs[key] for key in kwargs.keys() - {"out"}})
            return step.op(first.clone() if step.in_place else first, *args[1:], **kwargs)

        if name == "dequantize":
            return [args[0]]
        if name in rules.STEEP:
            args[:] = [_without_nan_gradient(each) for each in args]
        if (slope := self._rounding(name, args, kwargs)) is not None:
            self.softened["rounding"] += 1
            return [straight_through(call(args[0].detach()), slope)]
        if width and name in rules.SQUASHINGS and (soft := rules.unsaturated(name, call, args, width)) is not None:
            self.softened["saturation"] += 1
            return [soft]
        if name in ("view", "_unsafe_view") and isinstance(
            args[1], list | tuple
        ):  # a stand-in may lie otherwise in memory
            return [args[0].reshape(args[1])]
        result = call(args[0])
        results = list(result) if isinstance(result, list | tuple) else [result]
        if width and name in rules.SELECTIONS and len(results) == 2:
            place = 2 if name in ("topk", "kthvalue") else 1
            dim = kwargs.get("dim", args[place] if len(args) > place else -1)
            if (mixed := rules.selected(args[0], results[0], dim, width)) is not None:
                self.softened["sorting"] += 1
                results[0] = straight_through(results[0], mixed)
        return results

    def _rounding(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """A smooth stand-in, if the step rounds."""
        x, width = args[0], self.style.width
        if name in rules.ROUNDINGS:
            return rules.rounded(x, name, width, 10.0 ** -kwargs.get("decimals", 0))
        if name == "floor_divide" or (name == "div" and kwargs.get("rounding_mode")):
            return rules.rounded(x / args[1], "floor", width)
        if name in ("remainder", "fmod", "frac"):
            unit = 1 if name == "frac" else args[1]
            return x - unit * rules.rounded(x / unit, "floor", width)
        return None

    def _around_real(self, step: Step, args: list[Any], real: Tensor) -> Tensor:
        """For signs, int8 operations and random draws, whose real result is kept."""
        name, x = step.name, args[0]
        if name in rules.SIGNS:
            self.softened["a threshold"] += 1
            return straight_through(real, rules.SIGNS[name] * rules.stepped(x, self.style.width))
        if name == "native_dropout":
            return straight_through(real, x * (real != 0) / (1 - args[1]))
        assert step.outputs[0] and step.outputs[0].real
        if "quantize" in name or step.outputs[0].real.tensor.is_quantized:
            self.softened["int8"] += 1
            special = "quantize" in name
            slope = rules.dequantised(name, args) if special else step.op(x.clone(), *args[1:], **step.kwargs)
            return straight_through(real, slope)
        follows_input = isinstance(x, Tensor) and x.shape == real.shape and name in ("normal", "bernoulli", "poisson")
        return straight_through(real, x) if follows_input else real

    def _through_discrete(
        self, step: Step, args: list[Any], kwargs: dict[str, Any], soft: Callable[[Any], Any]
    ) -> Sequence[Tensor | None]:
        """A smooth stand-in for a step that takes or gives whole numbers or truth values."""
        name, x = step.name, soft(step.args[0])
        if name in rules.COMPARISONS:
            self.softened["a threshold"] += 1
            return [rules.compared(name, x, soft(step.args[1]), self.style.width)]
        if name in rules.MASKINGS:
            mask = step.args[rules.MASKINGS[name]]
            mask = mask[0] if isinstance(mask, list) and len(mask) == 1 else mask
            return [rules.masked(name, args, soft(mask)) if isinstance(mask, Value) else None]
        if name in rules.CASTS:
            to_whole = step.args[0].floating and step.outputs[0] and not step.outputs[0].floating
            self.softened["rounding"] += bool(to_whole)
            return [rules.rounded(x, "floor", self.style.width) if to_whole else x]
        if name in rules.LOGIC:
            return [rules.LOGIC[name](*map(soft, step.args)) if args[0].dtype == torch.bool else None]
        if name not in rules.ARITHMETIC | rules.MOVES:
            return [None]
        rest = args[1:] if name in rules.MOVES else [soft(each) for each in step.args[1:]]
        if (slope := self._rounding(name, [x, *rest], kwargs)) is not None:
            return [slope]
        op = torch.ops.aten.reshape if name in ("view", "_unsafe_view") else step.op
        result = op(x.clone() if step.in_place else x, *rest, **{key: kwargs[key] for key in kwargs.keys() - {"dtype"}})
        return result if isinstance(result, list | tuple) else [result]


def _usable(constant: Constant) -> Tensor:
    tensor = constant.tensor
    return tensor.dequantize() if tensor.is_quantized else tensor.clone() if tensor.is_inference() else tensor.detach()


def _without_nan_gradient(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.requires_grad or value.is_complex():
        return value
    alias = value.view_as(value)
    alias.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0))
    return alias
