"""Faster forms of frozen layers on a CPU. They compute the same function and only the input's gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Torch's convolutions use AVX-512 on any CPU that has it. On AMD's, its matrix products run at half their rate.
CONVOLUTIONS_LEAD = torch.backends.cpu.get_cpu_capability() == "AVX512"
WIDE_CHANNELS = 128  # with fewer, setting up a convolution costs more than it saves


def faster_layer(layer: nn.Module, shape: torch.Size) -> nn.Module:
    """The layer in the form that is fastest for inputs of this shape."""
    if isinstance(layer, nn.Linear) and _is_cpu_float(layer.weight):
        on_tokens = len(shape) > 2 and min(layer.weight.shape) >= WIDE_CHANNELS
        return Pointwise(layer) if on_tokens and CONVOLUTIONS_LEAD else layer
    if not isinstance(layer, nn.Conv2d):
        return layer
    layer.to(memory_format=torch.channels_last)
    plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    strided = layer.in_channels <= 4 and layer.stride[0] == layer.stride[1] > 1 and not isinstance(layer.padding, str)
    return Stem(layer) if plain and strided and _is_cpu_float(layer.weight) else layer


def _is_cpu_float(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


class StandIn(nn.Module):
    """Models read their layers' attributes, such as the weight's type, so the replaced layer answers for those."""

    layer: Any

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("layer")
        return self._modules[name] if name in self._modules else getattr(layer, name)


class _Linear(torch.autograd.Function):
    """An affine map given with its transpose. It saves nothing for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, apply: Callable[..., Tensor], transpose: Callable[..., Tensor]) -> Tensor:
        context.transpose, context.size = transpose, x.shape[-2:]
        return apply(x).detach()  # not a view in autograd's eyes, so that an in-place ReLU may follow

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transpose(gradient, context.size), None, None


class Stem(StandIn):
    """A strided first layer. Its backward pass writes too few channels to vectorise, so we give each phase its own."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self.factor = layer.stride[0]
        height, width = layer.kernel_size
        whole_strides = F.pad(layer.weight.contiguous(), (0, -width % self.factor, 0, -height % self.factor))
        phases = F.pixel_unshuffle(whole_strides, self.factor).transpose(0, 1).flip(2, 3)
        self.phases = phases.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self.layer, self._transposed)

    def _transposed(self, gradient: Tensor, size: torch.Size) -> Tensor:
        reach = [side - 1 for side in self.phases.shape[-2:]]
        phases = F.conv2d(gradient.to(self.phases), self.phases, padding=reach)  # autocast may have rounded it
        padded = F.pixel_shuffle(phases.contiguous(), self.factor)
        top, left = map(int, self.layer.padding)
        return F.pad(padded, (-left, size[1] + left - padded.shape[3], -top, size[0] + top - padded.shape[2]))


class Pointwise(StandIn):
    """A linear layer over tokens, as a 1 x 1 convolution over a column of pixels."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        # The dilation changes nothing, but without it torch falls back on a matrix product when it has one thread.
        self.convolution = nn.Conv2d(layer.in_features, layer.out_features, 1, dilation=2, device="meta")
        taps = layer.weight[:, None, None].permute(0, 3, 1, 2)
        self.convolution.weight, self.convolution.bias = nn.Parameter(taps, requires_grad=False), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        return self.convolution(pixels).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
