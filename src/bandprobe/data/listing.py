"""Which image files a folder holds, and what they are called."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from bandprobe.core.errors import InputError
from bandprobe.data.pictures import EXTENSIONS

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass
class Listing:
    """Image files with their labels and targets as written, before they are matched to a model's classes."""

    paths: list[Path]
    names: list[str]
    labels: list[str] | None = None
    targets: list[str] | None = None
    folders: list[str] | None = None  # the class folders, in torchvision's order
    counts_from_one: bool = False
    by_index: bool = False  # the labels are class indices, even if the model's class names are numbers too
    notes: list[str] = field(default_factory=list)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def list_folder(root: Path) -> Listing:
    """A folder of class folders, or of unlabelled images."""
    paths, others = _walk(root)
    if not paths:
        raise InputError(f"{root} holds no images. Give a folder of class folders, or of PNG, JPEG or similar files.")
    names = [path.relative_to(root).as_posix() for path in paths]
    notes = [f"Passed over {len(others)} files that are not images, such as {others[0].name!r}."] if others else []
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return Listing(paths, names, notes=notes)
    if loose:
        raise InputError(
            f"{root} has class folders, and {loose[0]!r} lies outside them. Move it into its class's folder."
        )
    folders = sorted(entry.name for entry in root.iterdir() if entry.is_dir() and _visible(entry.name))
    if {folder.lower() for folder in folders} <= _SPLITS:
        raise InputError(f"{root} holds the splits {folders}, not classes. Give one of those folders.")
    return Listing(paths, names, [name.partition("/")[0] for name in names], folders=folders, notes=notes)


def label_table_in(root: Path) -> Path | None:
    """The one CSV in a folder that is not sorted into class folders."""
    entries = [entry for entry in root.iterdir() if _visible(entry.name)]
    tables = [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")]
    if not tables or sum(entry.is_dir() for entry in entries) > 1:
        return None
    if len(tables) > 1:
        raise InputError(f"{root} holds several tables: {sorted(each.name for each in tables)}. Give the one to use.")
    return tables[0]


def _walk(root: Path) -> tuple[list[Path], list[Path]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    images: list[Path] = []
    others: list[Path] = []
    for folder, children, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        children[:] = sorted(child for child in children if _visible(child) and (here / child).resolve() not in above)
        for name in sorted(filter(_visible, files)):
            (images if name.lower().endswith(EXTENSIONS) else others).append(here / name)
    return images, others
