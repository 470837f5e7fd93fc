"""The default classifier and the guided denoiser's U-Net."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _unit(before: int, after: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.unit = _unit(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.unit(x)


class ConvNet(nn.Module):
    """Three stages of `depth` residual layers. It halves the image at once, so it is cheap to train on a CPU."""

    def __init__(self, channels: int, classes: int, width: int, depth: int = 1) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for before, after, kernel in ((channels, width, 4), (width, 2 * width, 3), (2 * width, 4 * width, 3)):
            self.features.extend([_unit(before, after, 2, kernel), *(Residual(after) for _ in range(depth))])
        self.head = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean((2, 3)))


class UNet(nn.Module):
    """The denoiser of Liao et al. (2018), whose width is 64. It predicts a correction that is added to the image."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        widths = [width * factor for factor in (1, 2, 4, 4, 4)]
        for level, (before, after) in enumerate(zip([channels, *widths], widths, strict=False)):
            self.encoder.append(_stage(before, after, level, stride=2 if level else 1))
        for level in (3, 2, 1, 0):
            self.decoder.append(_stage(widths[level + 1] + widths[level], widths[level], level))
        self.head = nn.Conv2d(width, channels, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor) -> Tensor:
        skips, features = [], (4 * x - 2).contiguous(memory_format=torch.channels_last)
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        for stage, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = stage(torch.cat([F.interpolate(features, skip.shape[-2:], mode="bilinear"), skip], 1))
        # The scale puts corrections of a few grey levels within reach of ordinary weights.
        return x + self.head(features) / 32


def _stage(before: int, after: int, level: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(_unit(before, after, stride), *(_unit(after, after) for _ in range(2 if level else 1)))
