"""Figures as text, the same for the terminal, a notebook and the page."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence

from bandprobe.core.errors import printable
from bandprobe.core.statistics import SIGN, SIGN_FLIP

Rows = list[tuple[str, str]]


def percent(rate: float) -> str:
    return f"{rate:.1%}"


def span(interval: Sequence[float]) -> str:
    return f"{percent(interval[0])} to {percent(interval[1])}"


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def tests_named(methods: Iterable[str]) -> str:
    names, used = {SIGN: "an exact sign test", SIGN_FLIP: "a sign-flip test of the mean"}, set(methods)
    return " or, where scores are shares, ".join(name for method, name in names.items() if method in used)


def listing(names: Sequence[str], last: str = "and") -> str:
    """Names that hold commas of their own, outside brackets, are parted by semicolons."""
    comma = "; " if any(", " in re.sub(r"\(.*\)", "", name) for name in names) else ", "
    return f" {last} ".join(filter(None, (comma.join(names[:-1]), *names[-1:])))


def text_table(sentence: str, rows: Rows, warnings: list[str]) -> str:
    width = max(len(name) for name, _ in rows)
    lines = [*textwrap.wrap(printable(sentence), 100), "", *(f"  {name:<{width}}  {value}" for name, value in rows)]
    for warning in warnings:
        lines += ["", *textwrap.wrap(printable(warning), 100, initial_indent="Note: ", subsequent_indent="      ")]
    return "\n".join(lines)


def html_table(sentence: str, rows: Rows, warnings: list[str]) -> str:
    cells = "".join(f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>" for name, value in rows)
    notes = "".join(f"<p>Note: {html.escape(warning)}</p>" for warning in warnings)
    return f"<p>{html.escape(sentence)}</p><table>{cells}</table>{notes}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
