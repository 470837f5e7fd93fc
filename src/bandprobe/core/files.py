"""Writes that never leave half a file, and output folders that never lose earlier work."""

import csv
import io
import itertools
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from bandprobe.core.errors import InputError, brief, quoted

PathLike = str | os.PathLike[str]
FORMAT = 1
IDENTITY = "run.json"
# All that any command writes into its output folder. Nothing else there is ever touched.
OUTPUTS = (
    "summary.json", "per_image.csv", "report.html", "gallery.npz", "adversarial", "store", "cells.csv", "exported",
    "model.safetensors", "checkpoint.safetensors", "card.json", "detector.safetensors", IDENTITY,
)  # fmt: skip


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
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            for part in [content] if isinstance(content, bytes | str) else content:
                file.write(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"Cannot write {path} ({error.strerror}). Fix that, and run the same command again.") from None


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

    # Only a file that needs the mark gets it, as it trips up programs that do not expect it.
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


@contextmanager
def claimed_folder(folder: PathLike, identity: dict[str, Any], overwrite: bool) -> Iterator[Path]:
    """Hold `folder` for the run that `identity` describes: the same run resumes, another needs `overwrite`."""
    path = user_path(folder)
    identity = json.loads(json.dumps({"format": FORMAT, **identity}))
    lock = FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path} ({brief(error)}). Choose another folder.") from None
    try:
        _clear_or_refuse(path, identity, overwrite)
        write_json(path / IDENTITY, identity)
        yield path
    finally:
        lock.release()


def _clear_or_refuse(path: Path, identity: dict[str, Any], overwrite: bool) -> None:
    found = [path / name for name in OUTPUTS if name != IDENTITY and (path / name).exists()]
    if not found:
        return
    if not (path / IDENTITY).exists():
        raise InputError(f"{found[0]} exists and belongs to no bandprobe run. Move it, or choose another folder.")
    if overwrite:
        for entry in found:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    elif (earlier := read_json(path / IDENTITY)) != identity:
        changed = ", ".join(key for key in {**earlier, **identity} if earlier.get(key) != identity.get(key))
        raise InputError(
            f"{path} holds a different run (it differs in: {changed}). "
            "Choose another folder, or replace it with --overwrite (overwrite=True in Python)."
        )
