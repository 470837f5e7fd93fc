"""Which columns of a label table hold the file, the label and the target."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.data.finder import Finder
from bandprobe.data.pictures import EXTENSIONS
from bandprobe.data.sheets import Reading, Row

# Column names in order of preference, in lower case and without spaces or punctuation.
_FILE = (
    "file", "filename", "filepath", "path", "imagepath", "imagefile", "imagename", "image", "img", "imageid",
    "id", "name",
)  # fmt: skip
_LABEL = (
    "truelabel", "label", "labels", "class", "classid", "labelid", "classindex", "classname", "labelname",
    "category", "y", "target", "finelabel", "predictionstring",
)  # fmt: skip
_TARGET = ("targetclass", "targetlabel", "target")
_HEADER_WITHIN = 30
_ROWS_SEEN = 200
COLUMN_OPTION = "--label-column (label_column= in load_data)"


@dataclass
class Layout:
    """A table with no `file` lists labels alone, and one with neither `label` nor `one_hot` lists files alone."""

    reading: Reading
    skipped: int  # rows above the first image
    file: int | None
    label: int | None = None
    target: int | None = None
    one_hot: dict[int, str] = field(default_factory=dict)  # each class's column and name
    header: list[str] | None = None
    notes: list[str] = field(default_factory=list)

    def rows(self) -> Iterator[Row]:
        for line, cells in itertools.islice(self.reading(), self.skipped, None):
            if cells != self.header:
                yield line, cells

    def columns(self) -> list[str]:
        return list(map(plain, self.header or ()))


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(64)
def is_on(cell: str) -> bool | None:
    """A cell of a one-hot row, or None if it cannot be one."""
    try:
        number = float({"": "0", "false": "0", "true": "1"}.get(cell.lower(), cell).replace(",", "."))
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None


def find_layout(path: Path, readings: dict[str, Reading], finder: Finder, label_column: str | None) -> Layout:
    """By a header if any reading has one, and else by where the rows name images."""
    readings = {name: functools.partial(_without_column_numbers, reading) for name, reading in readings.items()}
    heads = {name: list(itertools.islice(reading(), _ROWS_SEEN)) for name, reading in readings.items()}

    def first(layouts: Mapping[str, Layout | None]) -> Layout | None:
        found = {name: layout for name, layout in layouts.items() if layout}
        if len(found) > 1 and path.suffix.lower() == ".xlsx":
            raise InputError(f"{path} has labels on the sheets {list(found)}. Name one: {path}:{next(iter(found))}")
        return next(iter(found.values()), None)

    if layout := first({name: _headed(readings[name], head, label_column) for name, head in heads.items()}):
        return layout
    for deeper in (False, True):
        if deeper:
            finder.look_deeper()
        # The right separator leaves an image's name in a cell of its own.
        starts = {name: start for name, head in heads.items() if (start := _first_image(head, finder))}
        if path.suffix.lower() != ".xlsx":
            best = sorted(starts, key=lambda name: (starts[name][0], -len(heads[name][starts[name][0]][1])))
            starts = {name: starts[name] for name in best[:1]}
        layouts = {n: _by_content(path, readings[n], heads[n], *start, label_column) for n, start in starts.items()}
        if layout := first(layouts):
            return layout
    name, head = next(iter(heads.items()))
    widths = {len(list(filter(None, cells))) for key, rows in heads.items() for _, cells in rows if key != " "}
    if widths == {1}:
        column, title = next((place, cell) for place, cell in enumerate(head[0][1]) if cell)
        files = plain(title) in _FILE or any(e in " ".join(head[-1][1]).lower() for e in EXTENSIONS)
        skipped = int(plain(title) in (*_FILE, *_LABEL))
        if files and " " in heads and heads[" "][-1][1][0].lower().endswith(EXTENSIONS):
            name = " "  # so that the error names the missing file, without its label
        return Layout(readings[name], skipped, column if files else None, None if files else column)
    raise InputError(
        f"{path} has no header that names a file column and a label column, and its rows name no image beside it; it "
        f"starts with {quoted(','.join(head[0][1]) if head else '')}. Call those two columns file and label."
    )


def _without_column_numbers(reading: Reading) -> Iterator[Row]:
    """pandas heads unnamed columns 0, 1 and so on, which would read as the image 0 with the label 1."""
    rows = reading()
    start = list(itertools.islice(rows, 2))
    if len(start) == 2 and any(cell.lower().endswith(EXTENSIONS) for cell in start[1][1]):
        titles = list(filter(None, start[0][1]))
        start = start[1:] if titles == list(map(str, range(len(titles)))) else start
    return itertools.chain(start, rows)


def _headed(reading: Reading, head: list[Row], label_column: str | None) -> Layout | None:
    for position, (_, cells) in enumerate(head[:_HEADER_WITHIN]):
        header = list(map(plain, cells))
        labels = _LABEL if label_column is None else (plain(label_column),)
        file, label, target = (
            next((header.index(name) for name in names if name in header), None) for names in (_FILE, labels, _TARGET)
        )
        if file is None or label is None:
            continue
        below = [row for _, row in head[position + 1 :] if row != cells]
        one_hot = _one_hot(cells, below, file)
        if label_column is None and label in one_hot and header[label] == "y" and len(one_hot) > 2:  # the letter Y
            return Layout(reading, position + 1, file, one_hot=one_hot, header=cells)
        return Layout(reading, position + 1, file, label, None if target == label else target, header=cells)
    return None


def _first_image(head: list[Row], finder: Finder) -> tuple[int, int] | None:
    """The first row that names an image, and the column. A bare number may be a label, so it counts last."""
    for position, (_, cells) in enumerate(head[:_HEADER_WITHIN]):
        columns = [place for place, cell in enumerate(cells) if cell and finder.matches(cell)]
        columns.sort(key=lambda place: (not cells[place].lower().endswith(EXTENSIONS), cells[place].isdigit()))
        if not columns:
            continue
        column = [cell for _, row in head for cell in row[columns[0] : columns[0] + 1]]
        lone_numbers = len(list(filter(None, cells))) == 1 and cells[columns[0]].isdigit()
        if not (lone_numbers and len(set(column)) < len(column)):  # labels repeat, and files do not
            return position, columns[0]
    return None


def _by_content(path: Path, reading: Reading, head: list[Row], start: int, file: int, wanted: str | None) -> Layout:
    rows = [cells for _, cells in head[start:]]
    others = sorted({place for cells in rows for place, cell in enumerate(cells) if cell} - {file})
    above = head[start - 1][1] if start else []
    if _is_data(above, rows[0], file):
        return Layout(reading, start - 1, file)  # no header, but a row whose image is missing, which is reported
    if above and all(place < len(above) and above[place] for place in others if place > file):
        return _under_own_header(path, Layout(reading, start, file, header=above), rows, others, wanted)
    if wanted is not None:
        if not wanted.isdigit() or int(wanted) - 1 not in others:
            numbers = ", ".join(str(place + 1) for place in others) or "none"
            raise InputError(f"{path} has no header, so give the label column by its number. It has: {numbers}.")
        return Layout(reading, start, file, int(wanted) - 1)
    if len(others) <= 1:
        return Layout(reading, start, file, others[0] if others else None)
    if all(is_on(cell) is not None for cells in rows for place, cell in enumerate(cells) if place != file):
        one_hot = _one_hot([str(place - (place > file)) for place in range(others[-1] + 1)], rows, file)
        if len(one_hot) > 2:
            return Layout(reading, start, file, one_hot={place: str(index) for index, place in enumerate(one_hot)})
        raise InputError(
            f"{path} has no header, and several columns of 0 and 1. Give the label's number: {COLUMN_OPTION}."
        )
    label = next((place for place in others if place > file), others[-1])
    note = f"{path.name} has no header, so column {label + 1} was taken for the label. --label-column N names another."
    return Layout(reading, start, file, label, notes=[note])


def _is_data(above: list[str], row: list[str], file: int) -> bool:
    """Whether the row above the first image that was found is like it, as a header or a title is not."""
    if list(map(bool, above)) != list(map(bool, row)):
        return file < len(above) and above[file].lower().endswith(EXTENSIONS)
    rest = [cell for place, cell in enumerate(above) if cell and place != file]
    numbers = all(re.fullmatch(r"[-+\d.,]+", cell) for cell in rest) and (len(rest) == 1 or len(set(rest)) < len(rest))
    return numbers or above[file].lower().endswith(EXTENSIONS) or any(map(str.isdigit, above[file]))


def _under_own_header(
    path: Path, layout: Layout, rows: list[list[str]], others: list[int], wanted: str | None
) -> Layout:
    """A header with names other than the usual ones."""
    assert layout.header is not None and layout.file is not None
    names = {layout.header[place]: place for place in others if place < len(layout.header) and layout.header[place]}
    places = {plain(name): place for name, place in names.items()}
    layout.label = next((places[name] for name in ([plain(wanted)] if wanted else _LABEL) if name in places), None)
    if wanted is not None and layout.label is None:
        raise InputError(f"{path} has no column {quoted(wanted)}. {suggest(wanted, names)}")
    if layout.label is None and others:
        layout.one_hot = _one_hot(layout.header, rows, layout.file, strict=False)
        if not layout.one_hot:
            raise InputError(
                f"{path} has no column that is known to hold labels, only {quoted(list(names), 200)}. Name one with "
                f"{COLUMN_OPTION}. If the images are unlabelled, give their folder, with the table moved out of it."
            )
    return layout


def _one_hot(header: list[str], rows: list[list[str]], file: int, strict: bool = True) -> dict[int, str]:
    """The columns of 0 and 1, if there are several and, when `strict`, each row has a single 1 in them."""
    bits = {
        place: [is_on(cells[place]) if place < len(cells) else False for cells in rows]
        for place, name in enumerate(header)
        if name and place != file and plain(name) not in _FILE
    }
    # A stray cell must be reported with its row, rather than remove a class and shift those after it.
    bits = {place: column for place, column in bits.items() if 2 * column.count(None) < len(column)}
    filled = {place: [place < len(cells) and bool(cells[place]) for cells in rows] for place in bits}
    if any(map(all, filled.values())):  # zeros are written out, so a blank column is no class
        bits = {place: column for place, column in bits.items() if any(filled[place])}
    single = all(sum(map(bool, row)) == 1 for row in zip(*bits.values(), strict=True))
    return {place: header[place] for place in bits} if len(bits) > 1 and (single or not strict) else {}
