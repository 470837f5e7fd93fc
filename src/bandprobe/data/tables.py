"""Label tables, as spreadsheets and the field's data sets write them."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.data.finder import Finder
from bandprobe.data.layouts import COLUMN_OPTION, Layout, find_layout, is_on
from bandprobe.data.listing import Listing, RelativePaths, subfolders, walk
from bandprobe.data.sheets import Row, readings
from bandprobe.data.splits import SPLITS, Split, choose_split, no_splits

_SPLIT_COLUMN = re.compile(r"split|set$|partition|phase|stage|usage|fold$|group|mode|type|traintest")
_SPLIT_FLAG = re.compile(rf"is({'|'.join(SPLITS)})(set|image|img)?")


def read_table(path: Path, label_column: str | None = None, split: str | None = None) -> Listing:
    """The rows of `split`, or all if it is None. A split that the user named may also be a workbook's sheet."""
    ways, finder = readings(path), Finder(path)
    sheets = list(ways) if path.suffix.lower() == ".xlsx" else []
    if isinstance(split, Split) and split in sheets:
        ways, split = {split: ways[split]}, None
    elif isinstance(split, Split) and len(sheets) > 1 and split.lower() not in SPLITS:
        raise _no_part(path, split, sheets)
    layout = find_layout(path, ways, finder, label_column)
    rows, chosen = _of_split(path, layout, split)
    if isinstance(split, Split) and chosen is None:
        raise _no_part(path, split, sheets)
    if layout.file is None:
        return _labels_alone(path, [_cell(path, *row, layout.label, "label") for row in rows])
    columns = layout.columns()
    boxes = layout.label is not None and columns[layout.label : layout.label + 1] == ["predictionstring"]
    names: list[str] = []
    found, labels, targets = [], [], []
    for line, cells in rows:
        name = _cell(path, line, cells, layout.file, "file name").replace("\\", "/")
        if not names and not finder.matches(name):
            finder.look_deeper()
        names.append(name)
        found.append(finder.find(name, line))
        if layout.one_hot:
            labels.append(_hot_class(path, line, cells, layout))
        elif layout.label is not None:
            label = _cell(path, line, cells, layout.label, "label")
            labels.append(sys.intern(_class_of_boxes(path, line, label) if boxes else label))
        if layout.target is not None:
            targets.append(sys.intern(cells[layout.target]) if layout.target < len(cells) else "")
    if not names:
        raise InputError(f"{path} lists no images. Add a row for each.")
    del finder, ways

    notes = layout.notes + _check_repeats(path, found, labels or [""] * len(found))
    listing = Listing(RelativePaths(path.parent, found), names, notes=notes, split=chosen)
    if not labels:
        return _labelled_by_folder(listing, path.parent, found)
    listing.labels, listing.targets = labels, targets if targets and all(targets) else None
    listing.columns = list(layout.one_hot.values()) or None
    listing.counts_from_one = {"imageid", "truelabel", "targetclass"} <= set(columns)  # the NeurIPS 2017 table
    listing.by_index = layout.label is not None and columns[layout.label : layout.label + 1] == ["classindex"]
    return listing


def _no_part(path: Path, name: str, sheets: list[str]) -> InputError:
    if sheets:
        return InputError(f"{path} has no sheet {quoted(str(name))}. {suggest(name, sheets)}")
    return no_splits(path, name)


def _of_split(path: Path, layout: Layout, wanted: str | None) -> tuple[Iterator[Row], str | None]:
    """The rows of one split and its name, if a column tells training images from test images."""
    for place, title in enumerate(layout.columns() if wanted else ()):
        flag = _SPLIT_FLAG.fullmatch(title)
        if place in (layout.file, layout.label) or not (flag or _SPLIT_COLUMN.search(title)):
            continue
        parts = {cell: cell.lower() for cell in {"".join(cells[place : place + 1]) for _, cells in layout.rows()}}
        if flag and all(is_on(cell) is not None for cell in parts):
            other = "test" if flag[1].startswith("train") else "train"
            parts = {cell: flag[1] if is_on(cell) else other for cell in parts}
        present = set(filter(None, parts.values()))
        # A lone `train` among cars and buses, or `valid` beside `invalid`, is no split.
        if wanted and present and (present <= set(SPLITS) or len(present.intersection(SPLITS)) > 1):
            chosen = choose_split(wanted, present, str(path))
            if len(present) > 1 and not isinstance(wanted, Split):
                layout.notes.append(f"Of the splits {sorted(present)} in {path.name}, only {chosen!r} was used.")
            return (row for row in layout.rows() if parts["".join(row[1][place : place + 1])] == chosen), chosen
    return layout.rows(), None


def _cell(path: Path, line: int, cells: list[str], column: int | None, what: str) -> str:
    if column is None or column >= len(cells) or not cells[column]:
        raise InputError(f"{path}, line {line}, has no {what}. Fill it in, or remove the row.")
    return cells[column]


def _hot_class(path: Path, line: int, cells: list[str], layout: Layout) -> str:
    marked = {name: cells[place] for place, name in layout.one_hot.items() if place < len(cells)}
    marked = {name: cell for name, cell in marked.items() if is_on(cell) is not False}
    if len(marked) != 1 or not is_on(*marked.values()):
        raise InputError(
            f"{path}, line {line}, marks {quoted(marked) if marked else 'no class'}, but a one-hot row has a single 1. "
            f"Correct the row, or name one column as the label with {COLUMN_OPTION}."
        )
    return next(iter(marked))


def _class_of_boxes(path: Path, line: int, cell: str) -> str:
    """Kaggle's ImageNet table gives a class and four corners for each object."""
    if len(classes := set(cell.split()[::5])) > 1:
        raise InputError(f"{path}, line {line}, has boxes of the classes {sorted(classes)}. Give one class per image.")
    return classes.pop()


def _labelled_by_folder(listing: Listing, root: Path, found: list[str]) -> Listing:
    """A list of files alone, such as RobustBench's: if they lie in several folders, those are their classes."""
    folders = {root / folder for folder in {name.rpartition("/")[0] for name in found}}
    if len(folders) == 1:
        return listing
    if len(parents := {folder.parent for folder in folders}) > 1:
        raise InputError(f"The listed images are not in class folders of one level of {root}. Add a column of labels.")
    listing.labels = [sys.intern(name.split("/")[-2]) for name in found]
    listing.folders = subfolders(parents.pop())
    return listing


def _labels_alone(path: Path, labels: list[str]) -> Listing:
    """One label a line, for the images beside the table in the order of their names."""
    remedy = "Put each image's file name before its label."
    if "validation_ground_truth" in path.name.lower():
        raise InputError(
            f"{path} numbers ImageNet's classes in the devkit's own order, which models do not use. Give Kaggle's "
            "LOC_val_solution.csv, Caffe's val.txt, or the images in folders named by WordNet id."
        )
    images = walk(path.parent)[0]
    if len(images) != len(labels) or len({image.parent for image in images}) != 1:
        raise InputError(
            f"{path} is one column of {len(labels):,} labels with no file names, and {len(images):,} images lie beside "
            f"and below it. They are paired only if one folder holds an image for each. {remedy}"
        )
    names = [image.relative_to(path.parent).as_posix() for image in images]
    if names != sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(30), name.lower())):
        raise InputError(f"{path} has no file names, and the images sort differently as text and by number. {remedy}")
    note = f"{path.name} has no file names, so its labels were paired with the images in the order of their names."
    return Listing(images, names, labels, notes=[note])


def _check_repeats(table: Path, paths: list[str], labels: list[str]) -> list[str]:
    first: dict[str, str] = {}
    for path, label in zip(paths, labels, strict=True):
        if first.setdefault(path, label) != label:
            name = path.rpartition("/")[2]
            raise InputError(f"{table} labels {name!r} both {first[path]!r} and {label!r}. Keep one of the rows.")
    repeats = len(paths) - len(first)
    return [f"{repeats} rows of {table.name} repeat an image, which then counts more than once."] if repeats else []
