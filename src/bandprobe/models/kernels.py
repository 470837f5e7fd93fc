import torch
from torch import nn


def faster_layer(layer, shape):
    if isinstance(layer, nn.Conv2d):
        layer.to(memory_format=torch.channels_last)
    return None
