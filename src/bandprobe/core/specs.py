"""Spec strings such as `mim(steps=10)`. They are parsed, never evaluated."""

import ast
import math
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bandprobe.core.errors import InputError, quoted

MAX_LENGTH = 4096
MAX_DEPTH = 16
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Spec:
    name: str
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [_literal(value) for value in self.args] + [
            f"{key}={_literal(value)}" for key, value in self.options.items()
        ]
        return f"{self.name}({', '.join(parts)})" if parts else self.name

    __repr__ = __str__


def _literal(value: Any) -> str:
    return repr(value).replace("\\\\", "\\")


def parse_spec(text: str) -> Spec:
    """`name` or `name(value, key=value)`; values are numbers, fractions, strings, bare words, lists or specs."""
    with _parsed(text, "Write it like mim(steps=10) or pixeldefend(eps=16/255), with paths in quotes.") as tree:
        value = Spec(tree.id.lower()) if isinstance(tree, ast.Name) else _value(tree, 0)
        if not isinstance(value, Spec):
            raise ValueError("it does not start with a name")
        return value


def parse_number(text: str) -> float:
    """A decimal or a fraction such as `8/255`."""
    with _parsed(text, "Write a number like 0.03 or 8/255.") as tree:
        return float(_number(tree, 0))


def show_pixels(value: float) -> str:
    """A length in pixel units, as a fraction of 255 when that is the simpler way to write it."""
    levels = round(value * 255, 2)
    simpler = 0 < levels < 255 and math.isclose(levels, value * 255, abs_tol=1e-9) and value != round(value, 4)
    return f"{levels:g}/255" if simpler else f"{value:.6g}"


def recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as JSON values."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        return value if isinstance(value, int | float) else str(value)

    return {name: plain(value) for name, value in options.items() if value is not None}


def command_line(words: list[str], options: Mapping[str, Any]) -> str:
    """The command with these options as flags. A tuple repeats its flag, and a list is joined by commas."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return (
            show_pixels(value) if isinstance(value, float) and parse_number(show_pixels(value)) == value else str(value)
        )

    for name, given in options.items():
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and value is not False:
                words = [*words, f"--{name.replace('_', '-')}", *([] if value is True else [text(value)])]
    return shlex.join(["bandprobe", *words, "--out", "DIR"])


@contextmanager
def _parsed(text: str, remedy: str) -> Iterator[ast.expr]:
    """The syntax tree. An error in reading values from it becomes a message too."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The spec has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Shorten it.")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Backslashes are literal, so that a Windows path means what it says.
            tree = ast.parse(text.strip().replace("\\", "\\\\"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"Cannot read {quoted(text)}. {remedy}") from None
    try:
        yield tree
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"Cannot read {quoted(text)}: {error}. {remedy}") from None


def _value(node: ast.expr, depth: int) -> Any:
    _check_depth(depth)
    match node:
        case ast.Constant(value=str() | bool() | None):
            return node.value
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(_value(item, depth + 1) for item in items)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            options = {item.arg: _value(item.value, depth + 1) for item in keywords if item.arg}
            if len(options) < len(keywords):
                raise ValueError("each option needs a name of its own")
            return Spec(name.lower(), tuple(_value(item, depth + 1) for item in args), options)
    return _number(node, depth)


def _number(node: ast.expr, depth: int) -> int | float:
    _check_depth(depth)
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            number = value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            number = -_number(operand, depth + 1)
        case ast.BinOp(op=ast.Div(), left=left, right=right):
            number = _number(left, depth + 1) / _number(right, depth + 1)
        case _:
            raise ValueError("it holds an expression that is not a plain value")
    if not math.isfinite(number):
        raise ValueError("a number is too large")
    return number


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
