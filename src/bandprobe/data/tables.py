"""Label tables as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from bandprobe.core.errors import InputError, quoted
from bandprobe.data.listing import Listing
from bandprobe.data.pictures import EXTENSIONS

# Column names in order of preference, in lower case and without spaces or punctuation.
_FILE = (
    "file", "filename", "filepath", "path", "imagepath", "imagefile", "imagename", "image", "img", "imageid",
    "id", "name",
)  # fmt: skip
_LABEL = (
    "truelabel", "label", "labels", "class", "classid", "labelid", "classindex", "classname", "labelname",
    "category", "y", "target",
)  # fmt: skip
_TARGET = ("targetclass", "targetlabel", "target")
_HEADER_WITHIN = 30

Row = tuple[int, list[str]]  # the line number, and the cells


def read_table(path: Path) -> Listing:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    finder = _Finder(path.parent)
    header, rows = _header_and_rows(text, path, finder)
    file_column, label_column, target_column = _columns(header)
    assert file_column is not None and label_column is not None
    if not rows:
        raise InputError(f"{path} lists no images. Add a row for each.")

    def cells(column: int, what: str) -> list[str]:
        for line, row in rows:
            if column >= len(row) or not row[column]:
                raise InputError(f"{path}, line {line}, has no {what}. Fill it in, or remove the row.")
        return [row[column] for _, row in rows]

    names = [name.replace("\\", "/") for name in cells(file_column, "file name")]
    paths = [finder.find(name, f"{path}, line {line}") for name, (line, _) in zip(names, rows, strict=True)]
    labels = cells(label_column, "label")
    notes = _check_repeats(path, paths, labels)
    targets = None if target_column is None else [(row + [""] * len(header))[target_column] for _, row in rows]
    from_one = {"imageid", "truelabel", "targetclass"} <= set(header)  # the NeurIPS 2017 table
    targets = targets if targets and all(targets) else None
    return Listing(paths, names, labels, targets, None, from_one, header[label_column] == "classindex", notes)


def _header_and_rows(text: str, path: Path, finder: "_Finder") -> tuple[list[str], list[Row]]:
    """Split on whichever separator reveals a header, or else rows of a file and a label."""
    readings = [_rows(text, separator, path) for separator in ",;\t|"]
    for rows in readings:
        for position, (_, cells) in enumerate(rows[:_HEADER_WITHIN]):
            header = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
            if None not in _columns(header)[:2]:
                return header, [row for row in rows[position + 1 :] if row[1] != cells]
    for rows in readings:
        if rows and len(filled := [cell for cell in rows[0][1] if cell]) == 2 and finder.matches(filled[0]):
            return ["file", "label"], [(line, [cell for cell in cells if cell]) for line, cells in rows]
    raise InputError(
        f"{path} has no header that names a file column and a label column; it starts with "
        f"{quoted(text.strip().partition(chr(10))[0])}. Call those two columns file and label."
    )


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"Cannot read {path}, line {reader.line_num} ({error}). Check its quotes.") from None
    return [row for row in rows if any(row[1])]


def _columns(header: list[str]) -> tuple[int | None, int | None, int | None]:
    file, label, target = (
        next((header.index(name) for name in names if name in header), None) for names in (_FILE, _LABEL, _TARGET)
    )
    return file, label, None if target == label else target


def _check_repeats(table: Path, paths: list[Path], labels: list[str]) -> list[str]:
    first: dict[Path, str] = {}
    for path, label in zip(paths, labels, strict=True):
        if first.setdefault(path, label) != label:
            raise InputError(f"{table} labels {path.name!r} both {first[path]!r} and {label!r}. Keep one of the rows.")
    repeats = len(paths) - len(first)
    return [f"{repeats} rows of {table.name} repeat an image, which then counts more than once."] if repeats else []


class _Finder:
    """Finds the file that a cell means: beside the table or in a folder there, with or without its extension."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.indexes: dict[Path, dict[str, list[Path]]] = {}
        self.folders = [root / "images", *sorted(path for path in root.iterdir() if path.is_dir())]

    def find(self, name: str, where: str) -> Path:
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{where}: {quoted(name)} could be {found[0]} or {found[1]}. Write its full path.")
        raise InputError(f"{where}: there is no image {quoted(name)}. Give paths relative to {self.root.resolve()}.")

    def matches(self, name: str) -> list[Path]:
        relative = Path(name.replace("\\", "/"))
        for bases in ([self.root], self.folders[:1], self.folders[1:]):
            if found := [path for base in bases for path in self._in(base / relative)]:
                return found
        # An absolute path from another computer: its end may still name a file here.
        if relative.is_absolute() or re.match(r"[A-Za-z]:", name):
            for start in range(1, len(relative.parts)):
                if found := self._in(self.root.joinpath(*relative.parts[start:])):
                    return found
        return []

    def _in(self, path: Path) -> list[Path]:
        if path.parent not in self.indexes:
            self.indexes[path.parent] = defaultdict(list)
            try:
                entries = sorted(path.parent.iterdir())
            except (OSError, ValueError):
                entries = []
            for entry in entries:
                if entry.name.lower().endswith(EXTENSIONS):
                    for key in {entry.name, entry.stem, _loosely(entry.name), _loosely(entry.stem)}:
                        self.indexes[path.parent][key].append(entry)
        index = self.indexes[path.parent]
        return index.get(path.name) or index.get(_loosely(path.name), [])


def _loosely(name: str) -> str:
    """Without letter case, and without the zeros that a spreadsheet drops from, or adds to, a number."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return f"/{number[1] if number else unicodedata.normalize('NFC', name).lower()}"
