"""Adversarial images as files: PNG of the data's own depth, or JPEG."""

import io
import re
from pathlib import PurePosixPath

from PIL import Image
from torch import Tensor

from bandprobe.core.files import write_atomically
from bandprobe.core.folders import Folder
from bandprobe.data.encoding import encode_png
from bandprobe.data.pictures import PREPARED
from bandprobe.data.ranges import BYTE_LEVELS

FOLDER = "adversarial"


def file_name(image_id: int, name: str, suffix: str = "png") -> str:
    """The id keeps names apart, and what is left of the name cannot leave the folder."""
    stem = safe_name(PurePosixPath(name).stem)
    return f"{image_id:06d}{f'_{stem}' if stem and stem != str(image_id) else ''}.{suffix}"


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:60].strip("_")


def encode_jpeg(image: Tensor, quality: int) -> bytes:
    """A CHW image of 1 or 3 channels as baseline JPEG with 4:2:0 chroma, which the `jpeg` defence imitates."""
    pixels = (image.detach().cpu() * BYTE_LEVELS).round().clamp(0, BYTE_LEVELS).byte().permute(1, 2, 0).numpy()
    picture = Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)
    picture.save(content := io.BytesIO(), "JPEG", quality=quality, subsampling="4:2:0", comment=PREPARED)
    return content.getvalue()


def write_images(
    folder: Folder, images: Tensor, levels: int, ids: list[int], names: list[str], under: str = FOLDER
) -> None:
    for image, image_id, name in zip(images, ids, names, strict=True):
        write_atomically(folder.new(f"{under}/{file_name(image_id, name)}"), encode_png(image, levels))


def write_labels(
    folder: Folder, ids: list[int], names: list[str], labels: list[int], under: str = FOLDER, suffix: str = "png"
) -> None:
    files = (file_name(image_id, name, suffix) for image_id, name in zip(ids, names, strict=True))
    rows = (f"{file},{label}\n" for file, label in zip(files, labels, strict=True))
    write_atomically(folder.new(f"{under}/labels.csv"), "file,class_index\n" + "".join(rows))
