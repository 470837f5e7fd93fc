"""Graphs from torch.export, which hold for the batch sizes and the mode that they were exported with."""

import io
import warnings
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError
from bandprobe.models.classifier import scores_in
from bandprobe.models.export_archives import has_guards, reduced
from bandprobe.models.opaque import InputShape, Runtime

_UNBOUNDED = 2**20


def example_input(module: Any) -> Tensor | None:
    """The stand-in for the one input of a module from `ExportedProgram.module()`, and None for anything else."""
    if not isinstance(module, torch.fx.GraphModule) or not hasattr(module, "range_constraints"):
        return None
    inputs = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4 else None


class Exported(nn.Module):
    """An exported module that takes any number of NCHW images."""

    def __init__(self, module: Any, as_exported: bool = False) -> None:
        """With `as_exported`, even the sizes that may vary are held to those of the example."""
        super().__init__()
        if (example := example_input(module)) is None:
            raise InputError("The exported model must take one batch of images, NCHW or NHWC. Export it so.")
        self.graph, self.dtype, self.training = module, example.dtype, False
        sides: list[Any] = list(example.shape)
        self.shape = InputShape.of([s if isinstance(s, int) else s.node.hint if as_exported else None for s in sides])
        if self.shape.most is None and (bounds := module.range_constraints.get(sides[0].node.expr)):
            self.shape = replace(self.shape, fewest=max(1, int(bounds.lower)), most=int(min(bounds.upper, _UNBOUNDED)))
        self._code = module.code  # a model's fingerprint reads this, as it cannot read the graph

    def forward(self, images: Tensor) -> Tensor:
        return self.shape.call(lambda part: scores_in(self.graph(part)), images.to(self.dtype))

    def train(self, mode: bool = True) -> Self:
        return self  # the graph has no modes, and raises an error if asked for one


class Export(Runtime):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.modules: dict[torch.device, Exported] = {}
        self.shape = self._on(torch.device("cpu")).shape

    def _on(self, device: torch.device) -> Exported:
        from torch.export.passes import move_to_device_pass

        if device not in self.modules:
            with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
                program = torch.export.load(io.BytesIO(reduced(self.content)))
                if any(_uses_batch_statistics(node) for node in program.graph.nodes):
                    raise InputError("The model was exported in training mode. Call model.eval(), and export it again.")
                module = (program if device.type == "cpu" else move_to_device_pass(program, device)).module()
            self.modules[device] = Exported(module.requires_grad_(False), has_guards(self.content))
        return self.modules[device]

    def run(self, images: Tensor, training: bool) -> Tensor:
        return self._on(images.device)(images)


def _uses_batch_statistics(node: torch.fx.Node) -> bool:
    """A batch norm that has running statistics, its fourth argument, and is told to train by its sixth."""
    return "batch_norm" in str(node.target) and len(node.args) > 5 and node.args[3] is not None and node.args[5] is True
