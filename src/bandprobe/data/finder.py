"""Finding the image file that a table's cell means."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

from bandprobe.core.errors import InputError, quoted
from bandprobe.data.listing import visible
from bandprobe.data.pictures import EXTENSIONS

_KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC/val/"


class Finder:
    """Looks beside the table or in a folder there, with or without the extension.

    Paths are text, relative to the table, as a `Path` for each of millions of rows takes gigabytes.
    """

    def __init__(self, table: Path) -> None:
        self.table, self.root = table, table.parent
        self.indexes: dict[str, _Index] = {}
        self.places = [[""], ["images/"], [f"{path.name}/" for path in sorted(self.root.iterdir()) if path.is_dir()]]
        self.places.append([_KAGGLE_IMAGENET])

    def find(self, name: str, line: int) -> str:
        found = self.matches(name)
        if len(found) > 1:  # val.txt goes with val/
            words = re.split(r"[^a-z0-9]+", self.table.stem.lower())
            found = [path for path in found if path.partition("/")[0].lower() in words] or found
        if len(found) == 1:
            return name if found[0] == name else found[0]  # one string for both, if it can be
        where = f"{self.table}, line {line}"
        if found:
            first, second = self.root / found[0], self.root / found[1]
            raise InputError(f"{where}: {quoted(name)} could be {first} or {second}. Write its full path.")
        raise InputError(f"{where}: there is no image {quoted(name)}. Give paths relative to {self.root.resolve()}.")

    def matches(self, name: str) -> list[str]:
        name = name.replace("\\", "/")
        absolute = name.startswith("/") or name[1:2] == ":"
        for bases in self.places[:1] if absolute else self.places:
            if found := [path for base in bases for path in self._in(base + name)]:
                return found
        # An absolute path from another computer: its end may still name a file here.
        parts = PurePosixPath(name).parts if absolute else ()
        return next(filter(None, (self._in("/".join(parts[start:])) for start in range(1, len(parts)))), [])

    def look_deeper(self) -> None:
        """Also search every folder below the table, for one whose first image is in none of the usual places."""
        below = []
        for folder, children, _ in os.walk(self.root):
            children[:] = sorted(filter(visible, children))
            parts = Path(folder).relative_to(self.root).parts
            below += ["/".join(parts) + "/"] * (len(parts) > 1)
            if len(parts) == 4 or len(below) > 200:  # each row is looked up in each of them
                children.clear()
        self.places.append(below)

    def _in(self, path: str) -> list[str]:
        folder, slash, name = path.rpartition("/")
        if (folder := folder + slash) not in self.indexes:
            self.indexes[folder] = _Index(self.root / folder)
        return [folder + entry for entry in self.indexes[folder].matches(name)]


class _Index:
    """The images of one folder. The looser indexes are built only if a table needs them."""

    def __init__(self, folder: Path) -> None:
        try:
            with os.scandir(folder) as entries:
                self.names = {entry.name for entry in entries if entry.name.lower().endswith(EXTENSIONS)}
        except (OSError, ValueError):
            self.names = set()
        self.extensions = sorted({name[name.rindex(".") :] for name in self.names})

    def matches(self, name: str) -> list[str]:
        if name in self.names:
            return [name]
        completed = [name + extension for extension in self.extensions if name + extension in self.names]
        return completed or (self.loose.get(_loosely(name), []) if self.names else [])

    @cached_property
    def loose(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in sorted(self.names):
            for key in {_loosely(name), _loosely(name.rpartition(".")[0])}:
                index[key].append(name)
        return index


def _loosely(name: str) -> str:
    """Without letter case, and without the zeros that a spreadsheet drops from, or adds to, a number."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else unicodedata.normalize("NFC", name).lower()
