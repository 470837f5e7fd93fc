"""Images with more than 8 bits per sample, decoded without loss."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import png
import tifffile
from PIL import ExifTags, Image, ImageOps

from bandprobe.core.errors import InputError
from bandprobe.data.ranges import BYTE_LEVELS, FINEST_LEVELS, Range

# The PNG text key under which a saved image states its own value for white.
LEVELS = "bandprobe-levels"
_LUMA = np.array([0.299, 0.587, 0.114])
_WHITE_IS_ZERO = tifffile.PHOTOMETRIC.MINISWHITE


@dataclass(frozen=True)
class Deep:
    """An upright image, in the numbers that its file holds."""

    values: np.ndarray  # HWC
    alpha: np.ndarray | None = None  # HW1 in [0, 1]
    stated: Range | None = None  # the range, if the file gives one
    prepared: bool = False
    inverted: bool = False  # the lowest value is white, as in many X-rays and scans

    def natural_range(self) -> Range:
        """The range that its type usually has. Wide integers are also what `astype(int)` makes of bytes."""
        if self.values.dtype.kind == "f":
            return 0, 1
        return 0, FINEST_LEVELS if self.values.itemsize == 2 else BYTE_LEVELS

    def scaled(self, span: Range, channels: int) -> np.ndarray:
        """HWC in [0, 1], with transparency over white unless the model takes an alpha channel."""
        pixels = np.clip((self.values.astype(np.float64) - span[0]) / (span[1] - span[0]), 0, 1)
        pixels = 1 - pixels if self.inverted else pixels
        if pixels.shape[2] == channels and self.alpha is None:
            return pixels
        pixels = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., :1]
        if channels < 3 and pixels.shape[2] == 3:
            pixels = (pixels @ _LUMA)[..., None]
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 1 if channels < 3 else 3))
        alpha = np.ones_like(pixels[..., :1]) if self.alpha is None else self.alpha
        return np.dstack([pixels, alpha]) if channels in (2, 4) else pixels * alpha + (1 - alpha)


def from_pillow(image: Image.Image, source: Path | bytes | None) -> Deep | None:
    """The image if it is deep. Pillow cuts colour to 8 bits, so that is read from the `source` instead."""
    if source is not None and _is_deep_png(image):
        width, height, rows, header = png.Reader(bytes=_content(source)).read()
        values = np.array(list(rows), np.uint16).reshape(height, width, -1)
        values = _upright(values, image.getexif().get(ExifTags.Base.Orientation))
        if LEVELS in image.info:
            return Deep(values, None, (0, max(1, int(image.info[LEVELS]))), prepared=True)
        if header["alpha"]:
            return Deep(values[..., :-1], values[..., -1:] / FINEST_LEVELS)
        return Deep(values, _keyed(values, header.get("transparent")))
    if source is not None and _is_deep_pnm(image):
        _, _, offset, (mode, white) = image.tile[0]  # type: ignore[attr-defined]
        values = np.frombuffer(_content(source), ">u2", image.height * image.width * len(mode), offset)
        stated = None if white == FINEST_LEVELS else (0, white)
        return Deep(values.astype(np.uint16).reshape(image.height, image.width, -1), None, stated)
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(ImageOps.exif_transpose(image))[..., None]
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # formats with no more than 16 bits
        values = values.astype(np.uint16)
    if LEVELS in image.info:
        return Deep(values, None, (0, max(1, int(image.info[LEVELS]))), prepared=True)
    # Pillow inverts only images of up to 8 bits.
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Deep(values, _keyed(values, image.info.get("transparency")), inverted=inverted)


def is_deep_tiff(page: tifffile.TiffPage) -> bool:
    kinds = (tifffile.PHOTOMETRIC.MINISBLACK, _WHITE_IS_ZERO, tifffile.PHOTOMETRIC.RGB)
    return page.photometric in kinds and page.dtype is not None and (page.dtype.itemsize > 1 or page.dtype.kind == "i")


def from_tiff(page: tifffile.TiffPage, name: str) -> Deep | None:
    """None for a grey image whose compression only Pillow can undo."""
    codecs = page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS
    if page.samplesperpixel == 1 and (not codecs or page.bitspersample % 8):
        return None
    if not codecs:
        raise InputError(f"{name} is a compressed TIFF of deep colour. Install its decoder: pip install imagecodecs")
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        raise InputError(f"{name} has shape {page.shape}. Give images of more than 4 channels as arrays or an .npz.")
    values = page.asarray()
    values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
    values = _upright(values, page.tags.valueof("Orientation"))
    inverted = page.photometric == _WHITE_IS_ZERO
    if page.extrasamples and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED:
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        return Deep(values[..., :-1], np.clip(values[..., -1:] / opaque, 0, 1), inverted=inverted)
    return Deep(values, inverted=inverted)


def as_file(source: Path | bytes) -> Path | io.BytesIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _content(source: Path | bytes) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


def packing(image: Image.Image) -> str:
    """How a PNG that is not yet decoded stores its samples, such as `RGB;16B`."""
    if image.format != "PNG" or not (tiles := getattr(image, "tile", None)):
        return ""
    return tiles[0][3] if isinstance(tiles[0][3], str) else tiles[0][3][0]


def _is_deep_png(image: Image.Image) -> bool:
    return packing(image) in ("RGB;16B", "RGBA;16B", "LA;16B")


def _is_deep_pnm(image: Image.Image) -> bool:
    """Pillow stretches these to its own range."""
    return any(tile[0] == "ppm" and tile[3][1] > BYTE_LEVELS for tile in getattr(image, "tile", None) or ())


def _keyed(values: np.ndarray, transparent: object) -> np.ndarray | None:
    return None if transparent is None else (values != np.array(transparent)).any(2, keepdims=True).astype(float)


def _upright(values: np.ndarray, orientation: int | None) -> np.ndarray:
    """By the eight orientations of EXIF and TIFF."""
    turned = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return turned[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
