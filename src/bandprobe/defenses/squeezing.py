"""Deterministic preprocessors that discard detail."""

import io

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import straight_through
from bandprobe.defenses.contract import Preprocessor
from bandprobe.threat.bands import Band, low
from bandprobe.threat.dct import basis

# ITU-R BT.601, as JFIF uses it.
_RED, _BLUE = 0.299, 0.114
LUMA = torch.tensor([_RED, 1 - _RED - _BLUE, _BLUE], dtype=torch.float64)
_TO_YCBCR = torch.stack([LUMA, (torch.eye(3)[2] - LUMA) / (2 - 2 * _BLUE), (torch.eye(3)[0] - LUMA) / (2 - 2 * _RED)])
_TO_RGB = _TO_YCBCR.inverse()


class Median(Preprocessor):
    """An even window pads with mid-grey and takes the lower middle value. An odd one repeats the edge."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        sides = [(self.size - 1) // 2, self.size // 2] * 2
        padded = F.pad(images, sides, mode="replicate") if self.size % 2 else F.pad(images, sides, value=0.5)
        # Sorting each column of the window once, by comparisons, is many times faster than a general median.
        if self.size == 2:
            lower, upper = _ordered(padded[:, :, :-1], padded[:, :, 1:])
            return lower[..., :-1].maximum(lower[..., 1:]).minimum(upper[..., :-1].minimum(upper[..., 1:]))
        if self.size == 3:
            lower, upper = _ordered(padded[:, :, :-2], padded[:, :, 1:-1])
            lowest, rest = _ordered(lower, padded[:, :, 2:])
            columns = [(part[..., :-2], part[..., 1:-1], part[..., 2:]) for part in (lowest, *_ordered(rest, upper))]
            (a, b, c), middles, (d, e, f) = columns
            return _middle(a.maximum(b).maximum(c), _middle(*middles), d.minimum(e).minimum(f))
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1)
        return torch.stack([each.flatten(3).median(3).values for each in windows])


def _ordered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.minimum(b), a.maximum(b)


def _middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    lower, upper = _ordered(a, b)
    return lower.maximum(upper.minimum(c))


class BitDepth(Preprocessor):
    backward = "surrogate"

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.top = 2**bits - 1

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        return (images * self.top).round() / self.top


class Lowpass(Preprocessor):
    def __init__(self, n: int | None) -> None:
        super().__init__()
        self.n = n
        self.bands: dict[int, Band] = {}

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        n = self.n or max(1, round(min(images.shape[-2:]) * 128 / 299))
        return self.bands.setdefault(n, low(n))(images).clamp(0, 1)


class Jpeg(Preprocessor):
    """Baseline JPEG with 4:2:0 chroma, as batched tensor operations. Only the lossless entropy coding is left out."""

    backward = "surrogate"
    tables: Tensor

    def __init__(self, quality: int) -> None:
        super().__init__()
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        tables = Image.open(file).quantization  # type: ignore[attr-defined]
        self.register_buffer("tables", torch.tensor([tables[0], tables[1]]).view(2, 8, 8))

    def process(self, images: Tensor, draws: Draws) -> Tensor:
        # The codec carries its own surrogate, so one pass gives both the value and the gradient.
        return self.transform(images, draws)

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        height, width = images.shape[-2:]
        pixels = F.pad(_rounded(images * 255), (0, -width % 16, 0, -height % 16), mode="replicate") - 128
        if images.shape[1] == 3:
            planes = _rounded(torch.einsum("kc,nchw->nkhw", _TO_YCBCR.to(pixels), pixels))
            chroma = self._quantised(F.avg_pool2d(planes[:, 1:], 2), 1)
            chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
            planes = torch.cat([self._quantised(planes[:, :1], 0), chroma], 1)
            pixels = torch.einsum("ck,nkhw->nchw", _TO_RGB.to(pixels), planes)
        else:
            pixels = self._quantised(pixels, 0)
        return _rounded(pixels[..., :height, :width] + 128).clamp(0, 255).contiguous() / 255

    def _quantised(self, planes: Tensor, table: int) -> Tensor:
        cosines = basis(8).to(planes)
        both_axes, steps = torch.kron(cosines, cosines), self.tables[table].flatten().to(planes)
        blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
        levels = blocks.flatten(4) @ both_axes.T / steps
        if levels.requires_grad:
            # A coefficient matters most when it is about to jump a step (after Shin and Song, 2017).
            levels = straight_through(levels.round(), levels / 4 + (levels - levels.detach().round()) ** 3 * 3)
        else:
            levels = levels.round()
        restored = (levels * steps @ both_axes).view(blocks.shape).transpose(3, 4).reshape(planes.shape)
        return restored.clamp(-128, 127)


def _rounded(values: Tensor) -> Tensor:
    return straight_through(values.round(), values) if values.requires_grad else values.round()
