"""Adversarial images as PNG files, of the data's own depth."""

import re
from pathlib import PurePosixPath

from torch import Tensor

from bandprobe.core.files import write_atomically
from bandprobe.core.folders import Folder
from bandprobe.data.encoding import encode_png

FOLDER = "adversarial"


def file_name(image_id: int, name: str) -> str:
    """The id keeps names apart, and what is left of the name cannot leave the folder."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(name).stem)[:60].strip("_")
    return f"{image_id:06d}{f'_{stem}' if stem and stem != str(image_id) else ''}.png"


def write_images(folder: Folder, images: Tensor, levels: int, ids: list[int], names: list[str]) -> None:
    for image, image_id, name in zip(images, ids, names, strict=True):
        write_atomically(folder.new(f"{FOLDER}/{file_name(image_id, name)}"), encode_png(image, levels))


def write_labels(folder: Folder, ids: list[int], names: list[str], labels: list[int]) -> None:
    rows = (f"{file_name(image_id, name)},{label}\n" for image_id, name, label in zip(ids, names, labels, strict=True))
    write_atomically(folder.new(f"{FOLDER}/labels.csv"), "file,class_index\n" + "".join(rows))
