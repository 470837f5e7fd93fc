"""A copy of a model that runs in bfloat16 on a CPU, for the early rounds of a search."""

from typing import Any

import torch
from torch import Tensor, nn

from bandprobe.core.devices import cpu_has_bfloat16
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import scores_in
from bandprobe.models.copying import mirrored
from bandprobe.views.accelerated import agreeing
from bandprobe.views.kernels import StandIn

NARROW = 8  # a layer with fewer inputs reads the pixels, whose steps are finer than bfloat16's
MAX_ERROR, MIN_COSINE = 0.02, 0.9  # in shares of the logits' spread, and between gradients


def in_bfloat16(exact: Adapter, probe: Tensor) -> tuple[Adapter, float] | None:
    """The copy, and how far its margins may be off. None if this CPU or this model does not suit."""
    model, like = exact.model, exact.like
    if not isinstance(model, nn.Module) or like is None or not like.is_cpu or like.dtype != torch.float32:
        return None
    return agreeing(exact, probe, [lambda: InBfloat16(model)] * cpu_has_bfloat16(), MAX_ERROR, MIN_COSINE)


class InBfloat16(nn.Module):
    """The first and the last layer stay exact."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = nn.Sequential(mirrored(model))
        *hidden, last = _layers(self.model)
        for parent, name, layer in hidden:
            if layer.weight.shape[1] < NARROW:
                parent._modules[name] = _Exact(layer, torch.bfloat16)
                continue
            # Autocast would convert these in every call.
            for part in layer.modules():
                for key, value in part.named_parameters(recurse=False):
                    setattr(part, key, nn.Parameter(value.bfloat16(), requires_grad=False))
        last[0]._modules[last[1]] = _Exact(last[2], torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return scores_in(self.model(images), self.model[0]).float()


def _layers(parent: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    found: list[tuple[nn.Module, str, Any]] = []
    for name, child in parent.named_children():
        found += [(parent, name, child)] if isinstance(child, nn.Conv2d | nn.Linear | StandIn) else _layers(child)
    return found


class _Exact(StandIn):
    def __init__(self, layer: nn.Module, output: torch.dtype) -> None:
        super().__init__(layer)
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.layer(x.float()).to(self.output)
