"""A transformers image processor, split into framing, which precedes an attack, and arithmetic, which it passes."""

import functools
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from bandprobe.core.errors import InputError
from bandprobe.models.classifier import Classifier, ModelInfo

_PROBE = (200, 120, 40)


def with_processor(network: nn.Module, info: ModelInfo, location: str) -> Classifier:
    """Read off what the processor does to plain colours, which covers every way of configuring it."""
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    mode, colour = ("RGB", _PROBE) if info.channels == 3 else ("L", _PROBE[:1])
    plain = [_values(processor, Image.new(mode, (64, 64), each)) for each in ("black", "white", colour)]
    _, height, width = plain[0].shape
    black, white, probe = (each[:, height // 2, width // 2] for each in plain)
    mean, std = -black / (white - black), 1 / (white - black)
    levels = tuple(((probe * std + mean) * 255).round().tolist())
    if levels not in (colour, colour[::-1]):
        raise InputError(
            f"The processor of {info.name} does more than shift, scale and reorder channels. "
            "Apply it in a function of your own: --model FILE.py:FUNCTION."
        )
    bgr = levels != colour
    prepare = functools.partial(_pixels, processor, mean[:, None, None], std[:, None, None], bgr)
    return Classifier(
        network, replace(info, size=(height, width), prepare=prepare, bgr=bgr), mean.tolist(), std.tolist()
    )


def _values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].double()


def _pixels(processor: Any, mean: Tensor, std: Tensor, bgr: bool, image: Image.Image) -> Tensor:
    """The arithmetic is undone, not turned off, as some processors have steps that their switches do not reach."""
    pixels = ((_values(processor, image) * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)
    return pixels.flip(0) if bgr else pixels
