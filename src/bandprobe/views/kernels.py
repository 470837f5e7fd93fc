"""Faster forms of frozen layers on a CPU. They compute the same function and only the input's gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bandprobe.core.products import CONVOLUTIONS_LEAD, DILATION, over_last_axis

# Winograd's F(4 x 4, 3 x 3) with the points 0, ±1, ±2 and infinity (Lavin and Gray, 2016).
_INPUT = [
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
]  # fmt: skip
_FILTER = [
    [1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1],
]  # fmt: skip
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# Below these, the transforms and the padding of tiles cost more than Winograd's fewer products save.
WIDE_CHANNELS, WINOGRAD_SIDE = 128, 7


def faster_layer(layer: nn.Module, shape: torch.Size) -> nn.Module:
    """The layer in the form that is fastest for inputs of this shape."""
    if isinstance(layer, nn.Linear) and _is_cpu_float(layer.weight):
        on_tokens = len(shape) > 2 and min(layer.weight.shape) >= WIDE_CHANNELS
        return Pointwise(layer) if on_tokens and CONVOLUTIONS_LEAD else layer
    if not isinstance(layer, nn.Conv2d):
        return layer
    layer.to(memory_format=torch.channels_last)
    if not is_dense(layer):
        return layer
    wide = min(layer.in_channels, layer.out_channels) >= WIDE_CHANNELS and min(shape[-2:]) >= WINOGRAD_SIDE
    if wide and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1)) and not CONVOLUTIONS_LEAD:
        return Winograd(layer)
    if layer.in_channels <= 4 and layer.stride[0] == layer.stride[1] > 1:
        return Stem(layer)
    return layer


def is_dense(layer: nn.Conv2d) -> bool:
    """Whether it is the ordinary kind of convolution, which the forms here can replace."""
    plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return plain and _is_cpu_float(layer.weight) and not isinstance(layer.padding, str)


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


class Winograd(StandIn):
    """A 3 x 3 convolution as three matrix products, with a quarter of the multiplications."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self.into, filters, self.out_of = (
            torch.kron(*[torch.tensor(rows, dtype=torch.float32)] * 2) for rows in (_INPUT, _FILTER, _OUTPUT)
        )
        taps = layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.filters = (filters @ taps).view(36, layer.in_channels, layer.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self._apply_filters, self._transposed)

    def _apply_filters(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        down, across = -(-height // 4), -(-width // 4)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(0, 1, 2, 4, 5, 3).reshape(-1, 36, channels)
        products = torch.bmm(_each(self.into, tiles).transpose(0, 1), self.filters)
        if self.bias is not None:
            products[7] += self.bias  # the output transform passes this one product to every pixel unchanged
        blocks = _each(self.out_of, products.transpose(0, 1)).view(count, down, across, 4, 4, -1)
        image = blocks.transpose(2, 3).reshape(count, 4 * down, 4 * across, -1)
        return image[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _transposed(self, gradient: Tensor, size: torch.Size) -> Tensor:
        """Each step of the forward pass, transposed, which needs no second set of filters."""
        count, channels, height, width = gradient.shape
        down, across = -(-height // 4), -(-width // 4)
        image = gradient.permute(0, 2, 3, 1)
        if height % 4 or width % 4:
            image = F.pad(image, (0, 0, 0, -width % 4, 0, -height % 4))
        blocks = image.reshape(count, down, 4, across, 4, channels).transpose(2, 3).reshape(-1, 16, channels)
        products = torch.bmm(_each(self.out_of.T, blocks).transpose(0, 1), self.filters.mT)
        tiles = _each(self.into.T, products.transpose(0, 1)).view(count, down, across, 6, 6, -1).transpose(2, 3)
        total = gradient.new_zeros(count, down + 1, 4, across + 1, 4, tiles.shape[-1])
        total[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
        total[:, 1:, :2, :-1] += tiles[:, :, 4:, :, :4]
        total[:, :-1, :, 1:, :2] += tiles[:, :, :4, :, 4:]
        total[:, 1:, :2, 1:, :2] += tiles[:, :, 4:, :, 4:]
        return total.view(count, 4 * down + 4, 4 * across + 4, -1)[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2)


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """One small product per tile stays in cache, and is twice as fast as a single long one."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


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
        padded = F.pixel_shuffle(F.conv2d(gradient, self.phases, padding=reach).contiguous(), self.factor)
        top, left = map(int, self.layer.padding)
        return F.pad(padded, (-left, size[1] + left - padded.shape[3], -top, size[0] + top - padded.shape[2]))


class Pointwise(StandIn):
    """A linear layer over tokens, as a 1 x 1 convolution over a column of pixels."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.convolution = nn.Conv2d(layer.in_features, layer.out_features, 1, dilation=DILATION, device="meta")
        taps = layer.weight[:, None, None].permute(0, 3, 1, 2)
        self.convolution.weight, self.convolution.bias = nn.Parameter(taps, requires_grad=False), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return over_last_axis(self.convolution, x)


class CoarseBackward(StandIn):
    """A convolution whose backward pass runs in bfloat16.

    That pass is linear, so the rounding stays small. In the forward pass it would flip ReLUs and turn the gradient.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer)
        self.taps = layer.weight.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self.layer, self._transposed)

    def _transposed(self, gradient: Tensor, size: torch.Size) -> Tensor:
        stride, padding = self.layer.stride, self.layer.padding
        unread = [(a + 2 * b - c) % d for a, b, c, d in zip(size, padding, self.taps.shape[2:], stride, strict=True)]
        return F.conv_transpose2d(gradient.bfloat16(), self.taps, None, stride, padding, unread).float()
