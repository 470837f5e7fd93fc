"""Adversarial images as 8-bit PNG files that stay inside the budget."""

import io
import re
from pathlib import PurePosixPath

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from bandprobe.core.files import write_atomically
from bandprobe.core.folders import Folder
from bandprobe.data.pictures import PREPARED
from bandprobe.threat.threat import Threat

FOLDER = "adversarial"
_SLACK = 1e-4  # of a grey level, for float32's rounding


def rounded_into_budget(images: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """uint8 images, and which of them had no 8-bit neighbour within the budget."""
    origin, budget = clean * 255, threat.eps * 255 + _SLACK
    levels = threat.constraint.rounded(origin, images * 255 - origin, budget)
    return levels.clamp(0, 255).to(torch.uint8), threat.constraint.size(levels - origin) > budget


def file_name(image_id: int, name: str) -> str:
    """The id keeps names apart, and what is left of the name cannot leave the folder."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(name).stem)[:60].strip("_")
    return f"{image_id:06d}{f'_{stem}' if stem and stem != str(image_id) else ''}.png"


def write_images(folder: Folder, images: Tensor, ids: list[int], names: list[str]) -> None:
    mark = PngImagePlugin.PngInfo()
    mark.add_text(PREPARED, "1")
    for image, image_id, name in zip(images.cpu(), ids, names, strict=True):
        picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
        picture.save(content := io.BytesIO(), "PNG", pnginfo=mark, compress_level=1)
        write_atomically(folder.new(f"{FOLDER}/{file_name(image_id, name)}"), content.getvalue())


def write_labels(folder: Folder, ids: list[int], names: list[str], labels: list[int]) -> None:
    rows = (f"{file_name(image_id, name)},{label}\n" for image_id, name, label in zip(ids, names, labels, strict=True))
    write_atomically(folder.new(f"{FOLDER}/labels.csv"), "file,class_index\n" + "".join(rows))
