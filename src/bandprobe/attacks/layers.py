"""Watching a network's pass call by call, to find its inner layers and to change how gradients cross them.

It needs no layer names, and so works on any network that is written in torch calls, and on ensembles.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bandprobe.core.rows import per_row

_RELUS = frozenset({"relu"})
_NONLINEAR = _RELUS | {
    "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "hardswish", "hardtanh", "softplus",
    "tanh", "sigmoid", "softmax", "scaled_dot_product_attention", "multi_head_attention_forward",
}  # fmt: skip
_SUMS = frozenset({"add", "iadd", "radd"})
_INPUT = -1


@dataclass(frozen=True)
class Call:
    """A torch call whose result depends on the images."""

    parents: frozenset[int]  # the places of the calls whose results it reads
    depth: int  # the most nonlinear calls on any path from the images
    spatial: bool  # its result is a feature map or a sequence of tokens


class Watcher(TorchFunctionMode):
    """Numbers the calls that descend from the images, in one pass."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.places: dict[object, int] = {}

    def run(self, classify: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """`images` must require a gradient."""
        images = images.view_as(images)  # which gives even a leaf a node in the graph
        self.places[images.grad_fn] = _INPUT
        with _uncompiled(), self:
            try:
                return classify(images)
            finally:
                self.places.clear()  # they hold on to the graph

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        result = self.call(name, lambda: func(*args, **kwargs or {}), args)
        if not isinstance(result, Tensor) or result.grad_fn is None or result.grad_fn in self.places:
            return result
        if not (parents := self.parents(result)):
            return result
        self.calls.append(Call(parents, self.depth(parents) + (name in _NONLINEAR), result.ndim > 2))
        result = self.passed_on(len(self.calls) - 1, result)
        self.places[result.grad_fn] = len(self.calls) - 1
        return result

    def call(self, name: str, function: Callable[[], Any], args: Sequence[Any]) -> Any:
        return function()

    def passed_on(self, place: int, result: Tensor) -> Tensor:
        return result

    def parents(self, result: Tensor) -> frozenset[int]:
        """Autograd's graph also shows the steps that are no torch call, such as custom functions."""
        found, seen, waiting = set(), set(), [result.grad_fn]
        while waiting:
            if (node := waiting.pop()) in self.places:
                found.add(self.places[node])
            elif node is not None and node not in seen:
                seen.add(node)
                waiting += [each for each, _ in node.next_functions]
        return frozenset(found)

    def depth(self, places: frozenset[int]) -> int:
        return max((self.calls[each].depth for each in places if each != _INPUT), default=0)


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """A compiled network would be compiled again around the watcher. Importing the compiler takes seconds."""
    stance = getattr(torch.compiler, "set_stance", None) if "torch._dynamo" in sys.modules else None
    with stance("force_eager") if stance else contextlib.nullcontext():
        yield


class Recorder(Watcher):
    """Finds the layers that all of a network's signal passes through, and keeps what they put out."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[int, tuple[Tensor, int]] = {}

    def passed_on(self, place: int, result: Tensor) -> Tensor:
        self.results[place] = result.detach(), result._version
        return result

    def features(self, classify: Callable[[Tensor], Tensor], images: Tensor, share: float) -> dict[int, Tensor]:
        """By its place, the output of the layer nearest to this share of the depth, for each network in the pass."""
        with torch.enable_grad():
            self.run(classify, images.detach().requires_grad_())
        chosen = []
        for deepest, cuts in self._networks():
            # A result that a later call overwrote is lost.
            intact = [each for each in cuts if self.results[each][0]._version == self.results[each][1]]
            if distances := {
                each: abs(depth - share * deepest) for each in intact if (depth := self.calls[each].depth)
            }:
                chosen.append(min(distances, key=distances.__getitem__))
        return {place: self.results[place][0] for place in chosen}

    def _networks(self) -> Iterator[tuple[int, list[int]]]:
        """Each one's depth, and the calls that no skip connection leaps over. A new one starts from the images."""
        last_read = {parent: place for place, call in enumerate(self.calls) for parent in call.parents}
        groups: list[list[tuple[int, bool]]] = []
        reach = 0  # the last call that reads any features so far
        for place, call in enumerate(self.calls):
            if not groups or (call.parents == {_INPUT} and reach <= place):
                groups.append([])
            if call.spatial:
                groups[-1].append((place, reach <= place < last_read.get(place, 0)))
                reach = max(reach, last_read.get(place, 0))
        for group in filter(None, groups):
            places, cut = zip(*group, strict=True)
            yield max(self.calls[each].depth for each in places), list(itertools.compress(places, cut))


class Bender(Watcher):
    """Changes a pass so that its gradient depends less on this very network. Each setting has one value per image.

    `softness`: a ReLU's slope is a sigmoid of this width, in units of its input's RMS (after Wang et al., 2023).
    `skip`: gradients into a residual branch are multiplied by this (Wu et al., 2020).
    `keep`: at the `anchors`, only this share of the features' distance from them goes on (Li et al., 2023).
    """

    def __init__(self, anchors: Mapping[int, Tensor], keep: Tensor, softness: Tensor, skip: Tensor) -> None:
        super().__init__()
        self.anchors, self.keep, self.softness, self.skip = anchors, keep, softness, skip
        self.softens, self.skips = bool(softness.any()), bool((skip != 1).any())

    def call(self, name: str, function: Callable[[], Any], args: Sequence[Any]) -> Any:
        # Hooks leave what autograd saves as it is, which a checkpointed pass insists on.
        if self.softens and name in _RELUS and args and self._by_image(args[0]):
            slope, result = self._slope(args[0].detach()), function()
            if result.grad_fn.name() == "ReluBackward0":
                result.grad_fn.register_hook(lambda _, above: None if above[0] is None else (above[0] * slope,))
            return result
        if self.skips and name in _SUMS and len(args) == 2 and all(map(self._by_image, args)):
            first, second = (self.parents(each) for each in args)
            if first and second and args[0].shape == args[1].shape and self.depth(first) != self.depth(second):
                branch = args[self.depth(second) > self.depth(first)]
                factor = per_row(self.skip, branch).to(branch)
                branch.register_hook(lambda gradient: None if gradient is None else gradient * factor)
        return function()

    def passed_on(self, place: int, result: Tensor) -> Tensor:
        if (anchor := self.anchors.get(place)) is None or anchor.shape != result.shape or not self._by_image(result):
            return result
        return result + (anchor - result.detach()) * per_row(1 - self.keep, result).to(result)

    def _by_image(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and value.ndim > 1 and len(value) == len(self.keep)

    def _slope(self, inputs: Tensor) -> Tensor:
        sample = inputs[:, :, ::2, ::2] if inputs.ndim == 4 else inputs  # a quarter of a map tells its size
        wide = torch.promote_types(inputs.dtype, torch.float32)
        size = sample.to(wide).square().mean(tuple(range(1, inputs.ndim)), keepdim=True).sqrt()
        gain = (size * per_row(self.softness, size).to(size)).reciprocal().clamp_max(torch.finfo(inputs.dtype).max)
        return (inputs * gain.to(inputs.dtype)).sigmoid_()
