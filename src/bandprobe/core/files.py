"""Reading bandprobe's files, and writes that never leave half of one."""

import csv
import io
import itertools
import json
import os
import secrets
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bandprobe.core.errors import InputError, brief, quoted

PathLike = str | os.PathLike[str]
FORMAT = 2


def user_path(name: PathLike) -> Path:
    """A path that a user typed, with `~` expanded, which the system is willing to look up."""
    try:
        path = Path(name).expanduser()
        path.exists()
    except (OSError, RuntimeError, TypeError) as error:
        raise InputError(f"Cannot use the path {quoted(name)} ({brief(error)[:80]}). Check it.") from None
    return path


def existing_paths(names: Iterable[object]) -> tuple[Path, ...]:
    """The files and folders that are named among some options, with links resolved."""
    texts = (os.path.expanduser(name) for name in names if isinstance(name, str | os.PathLike))  # noqa: PTH111
    return tuple(Path(text).resolve() for text in texts if os.path.exists(text))  # noqa: PTH110 - takes any text


def write_atomically(path: Path, content: bytes | str | Iterator[bytes | str]) -> None:
    # A new name, opened exclusively, cannot be a user's file or a link to one.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            for part in [content] if isinstance(content, bytes | str) else content:
                file.write(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Fix that, and run the same command again.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    write_atomically(path, content.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Delete it, and run the same command again.") from None


def write_table(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    write_tables(path, lambda: [columns])


def write_tables(path: Path, parts: Callable[[], Iterable[Mapping[str, Sequence[Any]]]]) -> None:
    """One CSV from parts with the same columns. No text can be taken for a formula, and spreadsheets see UTF-8."""

    def texts() -> Iterator[str]:
        for number, columns in enumerate(parts()):
            writer = csv.writer(text := io.StringIO(), lineterminator="\r\n")
            writer.writerows([] if number else [_inert(list(columns))])
            writer.writerows(zip(*map(_inert, columns.values()), strict=True))
            yield text.getvalue()

    # Only a file that is not ASCII gets a byte order mark, which trips up programs that do not expect one.
    try:
        write_atomically(path, (text.encode("ascii") for text in texts()))
    except UnicodeEncodeError:
        write_atomically(path, itertools.chain(["\ufeff"], texts()))


def _inert(cells: Sequence[Any]) -> Sequence[Any]:
    risky = {cell for cell in set(cells) if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))}
    return [f"'{cell}" if cell in risky else cell for cell in cells] if risky else cells


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file that bandprobe wrote, in a format that this version knows."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Name a folder that bandprobe wrote.") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade bandprobe.")
    return content
