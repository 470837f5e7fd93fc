"""The error that blames the input rather than bandprobe, and helpers to word it."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with status 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(known)
    lowered = {each.lower(): each for each in names}
    if near := difflib.get_close_matches(name.lower()[:100], lowered, n=1):
        return f"Did you mean {lowered[near[0]]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def brief(error: BaseException) -> str:
    """Another library's error, cut to one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200].rstrip('.')}" if lines else type(error).__name__


def located(error: BaseException) -> str:
    """An error in one line, with the place where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [each for each in frames if not {"torch", "bandprobe"} & set(Path(each.filename).parts[-4:-1])]
    frame = (outside or frames)[-1]
    return f"{brief(error)}, at {Path(frame.filename).name}:{frame.lineno}"


def quoted(value: object, limit: int = 80) -> str:
    """A user's value for a message: escaped and of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 20]}...{text[-17:]}"


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
