"""A record of what a real pass computes from its images.

It is made below autograd, so `no_grad`, `detach`, custom backward passes and TorchScript make no difference to it.
"""

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from bandprobe.views import rules
from bandprobe.views.resemblance import ALIKE, NEAR, correlation

RECENT = 3  # how many tensors of each shape an opaque step's result is compared with
Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]


@dataclass(eq=False)
class Constant:
    """A tensor as it was when it was read. It is copied only if something writes to it later."""

    tensor: Tensor


@dataclass(eq=False)
class Value:
    """A tensor that depends on the images."""

    step: "Step"
    shape: torch.Size
    floating: bool
    real: Constant | None = None  # what the pass computed, where a replay cannot or need not compute it again
    near_input: bool = False  # it is an image much like the input, such as a purifier's iterate


@dataclass(eq=False)
class Step:
    name: str  # the operation, without the underscore that marks it as in-place
    op: Any
    args: tuple[Any, ...]  # with a Value or Constant in each tensor's place
    kwargs: dict[str, Any]
    in_place: bool = False
    in_backward: bool = False  # part of a gradient that the model takes itself
    kept: bool = False  # its real result stands, as it cannot be computed again
    outputs: list[Value | None] = field(default_factory=list)

    def inputs(self) -> list[Value]:
        return [each for each in flat((*self.args, *self.kwargs.values())) if isinstance(each, Value)]

    def constants(self) -> list[Tensor]:
        return [each.tensor for each in flat((*self.args, *self.kwargs.values())) if isinstance(each, Constant)]


@dataclass
class _Memory:
    """What one storage holds, as views and in-place writes may share it."""

    before: Tensor | int  # its content before the first write, or its length
    writes: list[tuple[Geometry, Value | Constant]] = field(default_factory=list)
    reads: dict[Geometry, Value] = field(default_factory=dict)


class QuietMode(TorchDispatchMode):
    """Sees each operation. Torch would import its compiler to keep that out of a mode, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Self:
        self.eager = ExitStack()
        if "torch._dynamo" in sys.modules:
            self.eager.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self.eager:
            super().__exit__(*error)


class Tape(QuietMode):
    def __init__(self, images: Tensor, find_iterates: bool) -> None:
        super().__init__()
        self.images, self.find_iterates = images.clone(), find_iterates
        self.steps: list[Step] = []
        self.bridging = self.entering = False  # whether the current operation computes, and whether it is a layer
        self.reorders = False  # whether an opaque step ranks its results otherwise than what they resemble
        self.bytes = 0  # of all the values, which bounds what a backward pass must keep
        self.memories: dict[StorageWeakRef, _Memory] = {}
        self.constants: dict[StorageWeakRef, list[Constant]] = defaultdict(list)
        self.recent: dict[torch.Size, deque[Tensor]] = defaultdict(lambda: deque(maxlen=RECENT))
        self.input = self._add(Step("input", None, (), {}), [self.images])[0]

    def run(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Value | None]:
        """The function's real result on the images, and that as a value if it can be traced to them."""
        # Fused kernels would hide their operations, or have no derivative.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad(), torch.jit.optimized_execution(False), self:
                result = function(self.images.clone())
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
        self.bridging = True
        with torch.no_grad():
            output = self._read(result)
        self.memories, self.constants, self.recent = {}, {}, {}
        return result, output if isinstance(output, Value) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, written, random) = kwargs or {}, about(op)
        if name in rules.UNRELATED and not written:
            return op(*args, **kwargs)
        # A tensor that is only being moved or filled may not be whole yet.
        self.bridging, self.entering = name not in rules.MOVES and not written, name in rules.LAYERS
        noted = tuple(map(self._read, args))
        step = Step(name, op, noted, {key: self._read(each) for key, each in kwargs.items()}, 0 in written)
        targets = [
            each for place in written for each in flat([args[place] if isinstance(place, int) else kwargs[place]])
        ]
        step.in_backward, traced = torch._C._current_graph_task_id() != -1, rules.carries_gradient(step)
        for target in targets:
            self._before_write(target, traced)
        result = op(*args, **kwargs)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if traced:
            values = self._add(step, outputs, keep=random or rules.needs_real(step, outputs), written=bool(targets))
            targets = [
                each
                for each in targets
                if not any(each is out and value for out, value in zip(outputs, values, strict=True))
            ]
        for target in targets:
            if (key := storage(target)) and (memory := self.memories.get(key)):
                memory.reads, memory.writes = {}, [*memory.writes, (_geometry(target), Constant(target.clone()))]
        return result

    def _read(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._read(each) for each in given] if given and not isinstance(given[0], int) else given
        if not isinstance(given, Tensor):
            return given
        return self._value_of(given) or (self._bridged(given) if self.bridging else None) or self._constant(given)

    def _value_of(self, tensor: Tensor) -> Value | None:
        if (key := storage(tensor)) is None or (memory := self.memories.get(key)) is None:
            return None
        if (geometry := _geometry(tensor)) not in memory.reads:
            places, parts = zip(*memory.writes, strict=True)
            if not tensor.is_floating_point() or any(each[3] != tensor.dtype for each in places):
                return None
            if not (
                step := Step("assemble", rules.assembled, (memory.before, places, geometry, list(parts)), {})
            ).inputs():
                return None
            step.outputs = [value := Value(step, tensor.shape, True)]
            self.steps.append(step)
            memory.reads[geometry] = value
        return memory.reads[geometry]

    def _bridged(self, tensor: Tensor) -> Value | None:
        """A tensor that seems to come from nowhere, but resembles an earlier one, came out of an opaque step."""
        if (
            isinstance(tensor, nn.Parameter)
            or not tensor.is_floating_point()
            or tensor.numel() < 2
            or not storage(tensor)
        ):
            return None
        # Single images from a loop are left until they are stacked again, or go into a layer.
        single = tensor.ndim == 3 and sorted(tensor.shape) == sorted(self.images.shape[1:])
        if not self.entering and (single or tensor.shape[0] != len(self.images)):
            return None
        is_image = tensor.ndim == 4 and tensor.shape[:2] == self.images.shape[:2] and min(tensor.shape[2:]) > 3
        candidates = [*[self.images] * is_image, *self.recent.get(tensor.shape, ())]
        best, likeness = None, max(ALIKE, 1 - tensor.numel() / 200)  # a few numbers may agree by chance
        for earlier in candidates:
            if (found := correlation(earlier, tensor)) >= likeness and (value := self._value_of(earlier)):
                best, likeness, source = value, found, earlier
        if best and tensor.ndim == 2:
            self.reorders |= bool((tensor.gather(1, source.argsort(1)).diff() < 0).any())
        return best and self._add(Step("opaque", None, (best,), {}), [tensor], keep=True, written=True)[0]

    def _constant(self, tensor: Tensor) -> Constant:
        constant = Constant(tensor)
        if key := storage(tensor):
            self.constants[key].append(constant)
        return constant

    def _before_write(self, target: Tensor, traced: bool) -> None:
        if (key := storage(target)) is None:
            return
        for constant in self.constants.pop(key, ()):
            constant.tensor = constant.tensor.clone()
        if traced and key not in self.memories:
            self.memories[key] = _Memory(_content(target))

    def _add(self, step: Step, outputs: list[Any], keep: bool = False, written: bool = False) -> list[Value | None]:
        step.kept = keep
        for output in outputs:
            floating = isinstance(output, Tensor) and (
                output.is_floating_point() or output.is_complex() or output.is_quantized
            )
            if (
                not isinstance(output, Tensor)
                or not (key := storage(output))
                or not (floating or step.name in rules.DISCRETE)
            ):
                step.outputs.append(None)
                continue
            value, geometry = Value(step, output.shape, floating), _geometry(output)
            if self.find_iterates and output.shape == self.images.shape and output.is_floating_point():
                value.near_input = not step.in_backward and correlation(self.images, output) >= NEAR
            value.real = self._constant(output) if keep or value.near_input or not floating else None
            if (memory := self.memories.get(key)) is None:
                memory = self.memories[key] = _Memory(_content(output) if written else _length(output))
                self.bytes += output.numel() * output.element_size()
                memory.writes.append((geometry, value))
            elif written:
                memory.reads, memory.writes = (
                    {},
                    [*(each for each in memory.writes if each[0] != geometry), (geometry, value)],
                )
            memory.reads[geometry] = value
            if output.is_floating_point() and not step.in_backward:
                self.recent[output.shape].append(output)
            step.outputs.append(value)
        self.steps.append(step)
        return step.outputs


@functools.cache
def about(op: Any) -> tuple[str, tuple[int | str, ...], bool]:
    """An operation's name, the arguments that it writes to, and whether it draws random numbers."""
    name, arguments = op.overloadpacket.__name__, enumerate(op._schema.arguments)
    written = tuple(
        each.name if each.kwarg_only else place
        for place, each in arguments
        if each.alias_info and each.alias_info.is_write
    )
    name = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    return f"quantized::{name}" if op.namespace == "quantized" else name, written, random


def flat(things: Any) -> list[Any]:
    return [each for thing in things for each in (thing if isinstance(thing, list) else [thing])]


def storage(tensor: Tensor) -> StorageWeakRef | None:
    """A weak reference frees the data, but keeps another storage from being taken for this one."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def _geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _content(tensor: Tensor) -> Tensor | int:
    return tensor.as_strided((_length(tensor),), (1,), 0).clone() if tensor.is_floating_point() else _length(tensor)
