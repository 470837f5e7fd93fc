"""Which image files a folder holds, and what they are called."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bandprobe.core.errors import InputError
from bandprobe.data.pictures import EXTENSIONS
from bandprobe.data.sheets import TABLE_SUFFIXES
from bandprobe.data.splits import SPLITS

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


class RelativePaths(Sequence[Path]):
    """Kept as text, which takes a fraction of the memory."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self.root, self.names = root, names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return self.root / self.names[index]


class NoColumnsError(InputError):
    """A label column was named for data that has none."""


@dataclass
class Listing:
    """Image files with their labels and targets as written, before they are matched to a model's classes."""

    paths: Sequence[Path]
    names: list[str]
    labels: list[str] | None = None
    targets: list[str] | None = None
    folders: list[str] | None = None  # the class folders, in torchvision's order
    counts_from_one: bool = False
    by_index: bool = False  # the labels are class indices, even if the model's class names are numbers too
    notes: list[str] = field(default_factory=list)
    columns: list[str] | None = None  # the classes of a one-hot table, in its order
    split: str | None = None  # that was chosen, of a table with several


def visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _LITTER


def subfolders(root: Path) -> list[str]:
    return sorted(entry.name for entry in root.iterdir() if entry.is_dir() and visible(entry.name))


def list_folder(root: Path, paths: list[Path], others: list[Path]) -> Listing:
    """A folder of class folders, or of unlabelled images, from what `walk` found in it."""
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
    folders = subfolders(root)
    if {folder.lower() for folder in folders} <= set(SPLITS):
        # A split's folder alone would pass for unlabelled images.
        tables = [path.name for path in others if path.parent == root and path.suffix.lower() in TABLE_SUFFIXES]
        remedy = f"Give the table that labels the images, if it is among {tables}, or else" if tables else "Give"
        raise InputError(f"{root} holds the splits {folders}, not classes. {remedy} one of those folders.")
    return Listing(paths, names, [name.partition("/")[0] for name in names], folders=folders, notes=notes)


def walk(root: Path) -> tuple[list[Path], list[Path]]:
    """The images and the other files, at any depth."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    images: list[Path] = []
    others: list[Path] = []
    for folder, children, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        children[:] = sorted(child for child in children if visible(child) and (here / child).resolve() not in above)
        for name in sorted(filter(visible, files)):
            (images if name.lower().endswith(EXTENSIONS) else others).append(here / name)
    return images, others
