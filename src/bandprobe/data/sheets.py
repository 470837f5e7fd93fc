"""The rows of a table file, one at a time: delimited text, a workbook or JSON lines."""

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from bandprobe.core.errors import InputError, brief
from bandprobe.data.archives import check_unpacked
from bandprobe.data.pictures import EXTENSIONS

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".xlsx", ".jsonl")
Row = tuple[int, list[str]]  # the line number, and the cells
Reading = Callable[[], Iterator[Row]]  # starts again at each call


def readings(path: Path) -> dict[str, Reading]:
    """Each way to read the file: a text's separators, or a workbook's sheets by their names."""
    if path.suffix.lower() == ".xlsx":
        return {name: functools.partial(iter, rows) for name, rows in _sheets(path).items()}
    from bs4 import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from None
    content = (UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"]).unicode_markup or "").encode()
    if path.suffix.lower() == ".jsonl":
        return {"": functools.partial(_records, content, path)}
    return {separator: functools.partial(_separated, content, separator, path) for separator in ",;\t| "}


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def _separated(content: bytes, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(_lines(content), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, _rejoined(cells) if separator == " " else cells
    except csv.Error as error:
        raise InputError(f"Cannot read {path}, line {reader.line_num} ({error}). Check its quotes.") from None


def _rejoined(words: list[str]) -> list[str]:
    """In `my cat.jpg sea lion`, only the space after the extension separates."""
    words = [word for word in words if word]
    end = next((place + 1 for place, word in enumerate(words) if word.lower().endswith(EXTENSIONS)), 0)
    if len(words) <= 2 or not end or end == len(words):
        return words
    numbers = any(re.fullmatch(r"[-+\d.]+", word) for word in words[end:])
    return [" ".join(words[:end]), *(words[end:] if numbers else [" ".join(words[end:])])]


def _records(content: bytes, path: Path) -> Iterator[Row]:
    """A header of the first record's keys, and then every record."""
    keys: list[str] = []
    for number, line in enumerate(_lines(content), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}, line {number} ({brief(error)}). Write one object a line.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}, is no JSON object. Write one object a line.")
        if not keys:
            yield number, (keys := list(record))
        yield number, [_text(record.get(key)) for key in keys]


def _sheets(path: Path) -> dict[str, list[Row]]:
    import pandas as pd

    try:
        check_unpacked(path, "Save it as CSV.")
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # a damaged workbook fails in the zip, the XML or the cell reader
        raise InputError(f"Cannot read {path} ({brief(error)}). Save it again as .xlsx, or as CSV.") from None
    return {
        name: [(line, cells) for line, row in enumerate(sheet.to_numpy(), 1) if any(cells := list(map(_text, row)))]
        for name, sheet in sheets.items()
    }


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
