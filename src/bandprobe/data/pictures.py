"""Image files, decoded as a viewer shows them."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import png
import tifffile
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.data.depth import Deep, as_file, from_pillow, from_tiff, is_deep_tiff, packing
from bandprobe.data.ranges import Range, Spread, check_plain, levels_of
from bandprobe.models.classifier import ModelInfo

MAX_PIXELS = 150_000_000
# Formats that Pillow cannot open are listed too, so that such a photo is an error and not a gap in the data.
EXTENSIONS = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm",
    ".avif", ".jp2", ".heic", ".heif", ".jxl",
)  # fmt: skip
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# The PNG text key that marks a saved adversarial image, which must not be resized or cropped again.
PREPARED = "bandprobe-prepared"


@contextmanager
def decoded(source: Path | bytes) -> Iterator[Image.Image | Deep]:
    """A deep image's pixels, or any other image opened with only its header read."""
    name = _name(source)
    Image.init()
    try:
        if deep := _deep_tiff(source):
            yield _finite(deep, name)
            return
        with Image.open(as_file(source), formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
            _check_pixels(image.width * image.height, name)
            yield _finite(deep, name) if (deep := from_pillow(image, source)) else image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except (OSError, ValueError, SyntaxError, EOFError, zlib.error, png.Error) as error:
        raise _unreadable(name, error) from None


def _name(source: Path | bytes | None) -> str:
    return str(source) if isinstance(source, Path) else "in the data set"


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot read the image {name} ({brief(error)}). Replace it, or remove it.")


def _too_large(name: str) -> InputError:
    return InputError(f"The image {name} has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down.")


def _check_pixels(count: int, name: str) -> None:
    if count > MAX_PIXELS:
        raise _too_large(name)


def _finite(image: Deep, name: str) -> Deep:
    if not np.isfinite(image.values).all():
        raise InputError(f"The image {name} holds NaN or infinite values. Fill them in, or remove it.")
    return image


def _deep_tiff(source: Path | bytes) -> Deep | None:
    """Pillow opens few of the sample types that a TIFF can have, and misreads others."""
    name = _name(source)
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        if file.read(4) not in _TIFF_MARKS:
            return None
    try:
        with tifffile.TiffFile(as_file(source)) as tiff:
            first = tiff.pages.first
            _check_pixels(first.imagewidth * first.imagelength, name)
            # Smaller pages are previews.
            pages = sum(page.shape == first.shape or not page.aspage().subfiletype for page in tiff.pages)
            if pages > 1:
                raise InputError(f"The image {name} has {pages} pages. Save each page that is wanted as its own file.")
            return from_tiff(first, f"The image {name}") if is_deep_tiff(first) else None
    except InputError:
        raise
    except Exception as error:  # each of tifffile's codecs has errors of its own
        raise _unreadable(name, error) from None


def as_shown(image: Image.Image, channels: int) -> Image.Image:
    """An 8-bit image upright, with transparency over white unless the model takes an alpha channel."""
    transparent = image.info.get("transparency")
    # Pillow scales these PNGs' pixels to 8 bits, but not the value that marks transparency.
    packed = packing(image)
    image = ImageOps.exif_transpose(image)
    if transparent is not None and packed in ("L;2", "L;4"):
        image.info["transparency"] = transparent * 255 // (2 ** int(packed[-1]) - 1)
    elif transparent is not None and packed == "RGB;16B":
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
    range: Range | None = None  # of deep images, if the user gave it
    surveyed: bool = False  # the data as a whole was found to use its type's natural range

    def __call__(self, image: Image.Image) -> Tensor:
        """CHW: uint8, or floats in [0, 1] for a deep image."""
        deep = from_pillow(image, None)
        return self._deep(_finite(deep, _name(None)), None) if deep else self._shallow(image)

    def read(self, source: Path | bytes) -> Tensor:
        with decoded(source) as image:
            return self._deep(image, source) if isinstance(image, Deep) else self._shallow(image)

    def levels(self, image: Deep) -> int:
        return levels_of(self._span(image), image.values.dtype.kind == "f")

    def _span(self, image: Deep) -> Range:
        return (None if image.prepared else self.range) or image.stated or image.natural_range()

    def _channels(self) -> int:
        if (channels := self.info.channels or 3) not in MODES:
            raise InputError(f"Image files cannot give the model's {channels} channels. Use arrays or an .npz.")
        return channels

    def _shallow(self, image: Image.Image) -> Tensor:
        prepared = PREPARED in image.info or image.info.get("comment") == PREPARED.encode()
        return self._sized(as_shown(image, len(image.getbands()) if prepared else self._channels()), prepared)

    def _deep(self, image: Deep, source: Path | bytes | None) -> Tensor:
        if not (self.surveyed or self.range or image.stated):
            spread = Spread.of(f"An image {_name(source)}", image.values)
            check_plain([spread], image.natural_range(), image.values.dtype)
        pixels = image.scaled(self._span(image), image.values.shape[2] if image.prepared else self._channels())
        framed = self._sized_planes(pixels.astype(np.float32), image.prepared)
        if framed is None:  # as in that model's own pipeline
            shallow = np.rint(pixels * 255).astype(np.uint8)
            framed = self._sized(Image.fromarray(shallow[..., 0] if shallow.shape[2] == 1 else shallow), False) / 255
        if image.values.dtype.kind == "f":
            return framed.clamp_(0, 1)
        return framed.clamp_(0, 1).mul_(self.levels(image)).round_().div_(self.levels(image))

    def _sized_planes(self, pixels: np.ndarray, prepared: bool) -> Tensor | None:
        """Pillow resamples floats one channel at a time. None if the model's own crop takes only 8-bit pictures."""
        with suppress(ValueError, TypeError, OSError, RuntimeError, IndexError):
            planes = [self._sized(Image.fromarray(plane), prepared) for plane in pixels.transpose(2, 0, 1)]
            if all(plane.is_floating_point() and len(plane) == 1 for plane in planes):
                return torch.cat(planes)
        return None

    def _sized(self, image: Image.Image, prepared: bool) -> Tensor:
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
