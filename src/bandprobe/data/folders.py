"""A folder of images, with the label table that lies in it."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from bandprobe.core.errors import InputError
from bandprobe.data.listing import Listing, NoColumnsError, list_folder, visible
from bandprobe.data.sheets import TABLE_SUFFIXES
from bandprobe.data.tables import read_table

_ABOUT_LABELS = re.compile(r"label|metadata|annotation|truth|solution|^(train|val|valid|validation|test)([_-]list)?$")
_UNREAD_SUFFIXES = (".json", ".xls", ".ods", ".mat", ".npy", ".parquet", ".pkl", ".xml", ".yaml")
_TEXT_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".txt")
_START = 2**20  # bytes of a file that are searched for the images' names


def read_folder(root: Path, images: list[Path], others: list[Path], label_column: str | None, split: str) -> Listing:
    entries = sorted(entry for entry in root.iterdir() if visible(entry.name))
    named = [entry for entry in entries if entry.is_file() and _ABOUT_LABELS.search(entry.stem.lower())]
    tables = [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")] or [
        entry
        for entry in entries
        if entry.suffix.lower() in TABLE_SUFFIXES and (entry in named or entry.suffix.lower() != ".txt")
    ]
    if tables and sum(entry.is_dir() for entry in entries) <= 1:
        if len(tables) > 1:
            raise InputError(f"{root} holds several tables: {[each.name for each in tables]}. Give the one to use.")
        return read_table(tables[0], label_column, split)
    if label_column is not None:
        raise NoColumnsError(f"A label column was named, but {root} is read by its folders. Give the table itself.")
    listing = list_folder(root, images, others)
    if listing.labels is not None:
        for table in (entry for entry in named if entry.suffix.lower() in TABLE_SUFFIXES):
            _check_agrees(table, listing)
    elif unread := [entry for entry in named if entry.suffix.lower() in _UNREAD_SUFFIXES]:
        raise InputError(
            f"{unread[0]} may hold the labels, in a form that cannot be read. Save them as a CSV with the columns file "
            "and label. If the images are unlabelled, move that file out of the folder."
        )
    elif found := _naming_images(root, entries, images):
        remedy = (
            "give it as the data" if found.suffix.lower() in TABLE_SUFFIXES else "save them as a CSV of file and label"
        )
        raise InputError(
            f"{found} names the images, and may hold their labels. If it does, {remedy}. If the images are "
            "unlabelled, move that file away."
        )
    return listing


def _naming_images(root: Path, entries: list[Path], images: list[Path]) -> Path | None:
    """A file that lists several of the images: any text among them, or a table such as test.csv beside test/."""
    names = {image.name for image in images}
    for entry in entries:
        if entry.suffix.lower() in _TEXT_SUFFIXES:
            with suppress(OSError), entry.open(encoding="utf-8", errors="replace") as file:
                if len(names.intersection(re.findall(r"[\w.+-]+", file.read(_START)))) > 1:
                    return entry
    folder = root.absolute()
    for table in sorted(folder.parent.glob(f"{glob.escape(folder.name)}[._-]*")):
        if table.suffix.lower() in TABLE_SUFFIXES:
            with suppress(InputError):
                listed = read_table(table)
                if listed.labels and any(path.parent == folder for path in listed.paths):
                    return table
    return None


def _check_agrees(table: Path, folders: Listing) -> None:
    """Folders may be parts or patients rather than classes, which shows in a table that groups the images otherwise."""
    try:
        listed = read_table(table)
    except InputError:
        return  # it is something else, such as a list of class names
    folder_of = dict(zip(folders.paths, folders.labels or (), strict=True))
    rows = zip(listed.paths, listed.labels or (), strict=False)
    pairs = {(folder_of[path], label) for path, label in rows if path in folder_of}
    if len(pairs) > min(len({folder for folder, _ in pairs}), len({label for _, label in pairs})):
        raise InputError(
            f"{table} sorts the images into other classes than their folders do. Give that table as the data, or "
            "move it away if the folders are right."
        )
