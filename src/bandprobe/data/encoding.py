"""One image as a PNG file that loads back to the same values."""

import io

import png
from PIL import Image, PngImagePlugin
from torch import Tensor

from bandprobe.data.depth import LEVELS
from bandprobe.data.pictures import PREPARED
from bandprobe.data.ranges import BYTE_LEVELS


def encode_png(image: Tensor, levels: int) -> bytes:
    """A CHW image of 1 to 4 channels: floats in [0, 1], which are rounded to the grid, or integer steps on it."""
    image = image.detach().cpu()
    steps = (image.double() * levels).round().clamp(0, levels) if image.is_floating_point() else image
    pixels, content = steps.permute(1, 2, 0).numpy(), io.BytesIO()
    if levels == BYTE_LEVELS:
        (mark := PngImagePlugin.PngInfo()).add_text(PREPARED, "1")
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
        Image.fromarray(pixels.astype("uint8")).save(content, "PNG", pnginfo=mark, compress_level=1)
        return content.getvalue()
    # Pillow cannot write 16-bit colour.
    height, width, channels = pixels.shape
    writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels in (2, 4), bitdepth=16, compression=1)
    writer.write_packed(content, (row.astype(">u2").tobytes() for row in pixels))
    header, *rest = png.Reader(bytes=content.getvalue()).chunks()
    marks = [(b"tEXt", f"{key}\0{value}".encode()) for key, value in ((PREPARED, 1), (LEVELS, levels))]
    png.write_chunks(content := io.BytesIO(), [header, *marks, *rest])
    return content.getvalue()
