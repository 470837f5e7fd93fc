"""Tables that the page shows, and that can be saved as CSV or LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bandprobe.core.errors import printable
from bandprobe.core.statistics import wilson_interval

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


class Rate(NamedTuple):
    value: float
    lower: float
    upper: float

    @classmethod
    def of(cls, value: float, images: int) -> "Rate":
        return cls(value, *wilson_interval(value, images))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.span()})"

    def span(self) -> str:
        return f"{100 * self.lower:.1f} to {100 * self.upper:.1f}"


@dataclass(frozen=True)
class Table:
    """The first `labels` columns name the row."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    labels: int = 1

    def columns(self) -> dict[str, list[Any]]:
        """For a CSV: each rate as a share, and its interval in two more columns."""
        columns: dict[str, list[Any]] = {}
        for name, *cells in zip(self.header, *self.rows, strict=True):
            if not any(isinstance(cell, Rate) for cell in cells):
                columns[name] = cells
                continue
            for part, suffix in enumerate(("", ", lower", ", upper")):
                columns[name + suffix] = [round(cell[part], 6) if isinstance(cell, Rate) else None for cell in cells]
        return columns

    def latex(self) -> str:
        """A tabular for the booktabs package."""
        head, *body = (" & ".join(map(_escaped, row)) + r" \\" for row in (self.header, *self.rows))
        layout = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def text(self) -> str:
        lines = [[printable(str(cell)) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _escaped(cell: Any) -> str:
    return re.sub(r"[\\~^<>|[*&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), printable(str(cell)))
