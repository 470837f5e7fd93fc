"""Networks whose gradients are lost to their arithmetic."""

import warnings

import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

from . import attacks
from .case import case
from .materials import shipped, spare_images


@case(attacks.distillation, eps=1 / 255)
def distillation():
    """Defensive distillation (Papernot et al., 2016): a last layer 100 times too large, and half-precision output.

    Tailored: the logits divided by the temperature, as Carlini and Wagner (2016) did.
    """
    net = shipped("mixup")
    for parameter in net.network.head.parameters():
        parameter.mul_(100)
    return nn.Sequential(net, HalfSoftmax())


class HalfSoftmax(nn.Module):
    def forward(self, logits):
        return logits.softmax(1).half().float()


@case(attacks.static_int8, eps=1 / 255)
def static_int8():
    """Static 8-bit quantisation of weights and activations (Jacob et al., 2018), on PyTorch's integer kernels.

    Tailored: the float network's gradient, with the integer network asked after every step.
    """
    net = shipped("standard")
    sample = (spare_images()[0] - net.mean) / net.std
    with warnings.catch_warnings(action="ignore"):
        mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
        observed = quantize_fx.prepare_fx(net.network, mapping, (sample,))
        observed(sample)
        net.network = quantize_fx.convert_fx(observed)
    return net
