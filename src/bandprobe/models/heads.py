"""The layers that give a network's class scores."""

import torch
from torch import Tensor, nn

Layer = nn.Linear | nn.Conv2d


def layers_of(network: nn.Module) -> list[tuple[str, Layer]]:
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and "weight" in layer._parameters
    ]


def last_layer(network: nn.Module) -> tuple[str, Layer] | None:
    return layers[-1] if (layers := layers_of(network)) else None


def last_weight(network: nn.Module) -> Tensor | None:
    """The last layer's weight. TorchScript's layers have no types, and a frozen program's weights are constants."""
    if not isinstance(network, torch.jit.ScriptModule):
        return head[1].weight if (head := last_layer(network)) else None
    tensors = list(network.parameters()) or network.code_with_constants[1].const_mapping.values()
    weights = [each for each in tensors if isinstance(each, Tensor) and each.ndim > 1]
    return weights[-1] if weights else None


def resize_layer(layer: Layer, outputs: int) -> None:
    layer.weight = nn.Parameter(layer.weight.new_zeros(outputs, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_zeros(outputs))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)


def heads_of(network: nn.Module) -> list[Layer]:
    """The last layer. A distilled network averages two heads, of which the second is named for it."""
    layers = layers_of(network)
    name, last = layers[-1]
    return [layer for _, layer in layers[-2:] if "dist" in name and layer.weight.shape == last.weight.shape] or [last]


def resize_head(network: nn.Module, classes: int) -> None:
    for layer in heads_of(network):
        resize_layer(layer, classes)
