"""Image files, decoded as a viewer shows them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.models.classifier import ModelInfo

MAX_PIXELS = 150_000_000
# Formats that Pillow cannot open are listed too, so that such a photo is an error and not a gap in the data.
EXTENSIONS = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm",
    ".avif", ".jp2", ".heic", ".heif", ".jxl",
)  # fmt: skip
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# The PNG text key that marks a saved adversarial image, which must not be resized or cropped again.
PREPARED = "bandprobe-prepared"


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down."
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"Cannot read the image {path} ({brief(error)}). Replace it, or remove it.") from None


def check_headers(paths: list[Path]) -> None:
    """Find missing, foreign and oversized files before any work is done."""
    with warnings.catch_warnings(action="ignore"):
        for path in paths:
            with opened(path):
                pass


def as_shown(image: Image.Image, channels: int) -> Image.Image:
    """Upright and 8-bit, with transparency over white unless the model takes an alpha channel."""
    transparent, is_tiff = image.info.get("transparency"), image.format == "TIFF"
    # Pillow scales these PNGs' pixels to 8 bits, but not the value that marks transparency.
    packing = str(image.tile[0][3]) if getattr(image, "tile", None) and image.format == "PNG" else ""  # type: ignore[attr-defined]
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Floats and 32-bit TIFFs state no range, so they get the smallest usual one that holds them.
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535) if is_tiff and image.mode == "I" else (65535,)
        full = next((top for top in ranges if values.max() <= top), values.max())
        grey = np.rint(np.clip(values / full, 0, 1) * 255).astype(np.uint8)
        image = Image.fromarray(np.dstack([grey, np.where(values == transparent, 0, 255).astype(np.uint8)]))
    elif transparent is not None and packing in ("L;2", "L;4"):
        image.info["transparency"] = transparent * 255 // (2 ** int(packing[-1]) - 1)
    elif transparent is not None and packing == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    if channels in (1, 3) and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(MODES[channels])


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


@dataclass(frozen=True)
class Framing:
    """How a picture becomes a model's input: on an uncropped `canvas` if one is given, else as the model does it."""

    info: ModelInfo
    canvas: tuple[int, int] | None = None

    def __call__(self, image: Image.Image) -> Tensor:
        prepared = PREPARED in image.info
        channels = len(image.getbands()) if prepared else self.info.channels or 3
        if channels not in MODES:
            raise InputError(f"Image files cannot give the model's {channels} channels. Use arrays or an .npz.")
        image = as_shown(image, channels)
        if self.canvas:
            return to_tensor(image.resize(self.canvas[::-1], Image.Resampling.BICUBIC))
        if prepared or not self.info.size:
            return to_tensor(image)
        # Resizing the short side first would blow a sliver of an image up to gigabytes.
        if max(image.size) > 50 * min(image.size):
            image = ImageOps.fit(image, tuple(min(side, 50 * min(image.size)) for side in image.size))  # type: ignore[arg-type]
        if self.info.prepare:
            return self.info.prepare(image)
        return to_tensor(ImageOps.fit(image, self.info.size[::-1], Image.Resampling.BICUBIC))

    def read(self, path: Path) -> Tensor:
        with opened(path) as image:
            return self(image)
