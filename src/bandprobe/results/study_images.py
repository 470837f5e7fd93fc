"""A study's kept images as PNG files: a folder for each set, and a table that says whose it is."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike, read_arrays, write_tables
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import claimed_folder
from bandprobe.core.progress import log
from bandprobe.data.pictures import MODES
from bandprobe.engine.saved_images import safe_name, write_images, write_labels

if TYPE_CHECKING:
    from bandprobe.results.study import Study


def export_images(
    study: "Study", out: PathLike, labels: Mapping[str, Any], bits: int | None = None, overwrite: bool = False
) -> list[Path]:
    """The folders of the cells that `labels` select. Cells that were judged on the same images share one."""
    if bits not in (None, 8, 16):
        raise InputError(f"bits is {quoted(bits)}. Give 8 or 16, or leave it out.")
    store = study.store
    entries = [each for each in study.select(labels) if store.is_finished(each["key"])]
    if not (entries := [each for each in entries if store.shards(each["craft"], "images")]):
        raise InputError("Those cells kept no images. Set keep_images = true, and run the study again.")
    if any(each["settings"]["image_shape"][0] not in MODES for each in entries):
        raise InputError("PNG files hold at most 4 channels. Use Study.adversarial, which returns a tensor.")
    if bits == 8 and any(_enough_bits(each["labels"]) > 8 for each in entries):
        log.warning("Rounding to 8 bits may take some images outside their budget. Leave out bits to keep them inside.")
    sets = {each["craft"]: each for each in reversed(entries)}
    names = {craft: _folder_name(each) for craft, each in sets.items()}
    identity = {"command": "export", "images": fingerprint(sorted(sets)), "bits": bits}
    with claimed_folder(out, identity, overwrite, [study.folder]) as folder:
        for craft, entry in sets.items():
            columns, levels = store.whole(entry["key"]).columns, 2 ** (bits or _enough_bits(entry["labels"])) - 1
            ids, image_names = columns["id"].tolist(), columns["name"].tolist()
            for first, path in store.shards(craft, "images").items():
                images = torch.from_numpy(read_arrays(path)["images"])
                rows = slice(first, first + len(images))
                write_images(folder, images, levels, ids[rows], image_names[rows], names[craft])
            write_labels(folder, ids, image_names, columns["label"].tolist(), names[craft])
        cells = [{"folder": names[each["craft"]], **each["labels"]} for each in entries]
        write_tables(folder.new("cells.csv"), lambda: ({key: [cell[key]] for key in cell} for cell in cells))
    return [folder.root / name for name in sorted(names.values())]


def _folder_name(entry: Mapping[str, Any]) -> str:
    labels = entry["labels"]
    words = [
        labels["model"] if labels["source"].endswith("-box") else labels["source"],
        labels["attack"],
        labels["band"],
    ]
    return f"{safe_name(' '.join(word for word in words if word != 'none'))}_{entry['craft'][:8]}"


def _enough_bits(labels: Mapping[str, Any]) -> int:
    """Rounding to 8 bits keeps an 8-bit image inside an L-inf budget of whole grey levels, and inside no other."""
    levels = 255 * (labels["eps"] or 0)
    return 8 if labels["norm"] == "linf" and levels > 0 and math.isclose(levels, round(levels)) else 16
