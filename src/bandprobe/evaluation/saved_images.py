"""Adversarial images as 8-bit PNG files that stay inside the budget."""

import io
import re
from pathlib import Path, PurePosixPath

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from bandprobe.core.files import write_atomically
from bandprobe.core.rows import choose, per_row
from bandprobe.data.pictures import PREPARED
from bandprobe.threat.threat import Threat

FOLDER = "adversarial"
_SLACK = 1e-4  # of a grey level, for float32's rounding


def rounded_into_budget(images: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """uint8 images, and which of them had no 8-bit neighbour within the budget."""
    origin, budget = clean * 255, threat.eps * 255 + _SLACK
    change = images * 255 - origin

    def too_far(levels: Tensor) -> Tensor:
        return (
            torch.linalg.vector_norm((levels - origin).flatten(1), torch.inf if threat.norm == "linf" else 2, 1)
            > budget
        )

    if threat.norm == "linf":
        lowest, highest = (origin - budget).ceil(), (origin + budget).floor()
        levels = torch.where(lowest <= highest, (origin + change).round().clamp(lowest, highest), origin.round())
    else:
        # Rounding changes the norm, so bisect for the largest scale of the perturbation that still fits.
        levels, fits, step = origin.round(), torch.zeros_like(change[:, 0, 0, 0]), 1.0
        for _ in range(16):
            scale = (fits + step).clamp_max(1)
            candidate = (origin + change * per_row(scale, change)).round()
            inside = ~too_far(candidate)
            levels, fits, step = choose(inside, candidate, levels), torch.where(inside, scale, fits), step / 2
    return levels.clamp(0, 255).to(torch.uint8), too_far(levels)


def file_name(image_id: int, name: str) -> str:
    """The id keeps names apart, and what is left of the name cannot leave the folder."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(name).stem)[:60].strip("_")
    return f"{image_id:06d}{f'_{stem}' if stem and stem != str(image_id) else ''}.png"


def write_images(folder: Path, images: Tensor, ids: list[int], names: list[str]) -> None:
    mark = PngImagePlugin.PngInfo()
    mark.add_text(PREPARED, "1")
    for image, image_id, name in zip(images.cpu(), ids, names, strict=True):
        picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
        picture.save(content := io.BytesIO(), "PNG", pnginfo=mark, compress_level=1)
        write_atomically(folder / FOLDER / file_name(image_id, name), content.getvalue())


def write_labels(folder: Path, ids: list[int], names: list[str], labels: list[int]) -> None:
    rows = (f"{file_name(image_id, name)},{label}\n" for image_id, name, label in zip(ids, names, labels, strict=True))
    write_atomically(folder / FOLDER / "labels.csv", "file,class_index\n" + "".join(rows))
