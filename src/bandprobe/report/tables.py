"""Tables that the page shows, and that can be saved as CSV or LaTeX."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bandprobe.core.errors import printable
from bandprobe.core.statistics import wilson_interval
from bandprobe.report.lengths import show_length


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    lower: float
    upper: float

    def figure(self) -> str:
        return f"{self.value:.3g}"

    def span(self) -> str:
        return f"{self.lower:.3g} to {self.upper:.3g}"

    def __str__(self) -> str:
        return f"{self.figure()} ({self.span()})"


class Rate(Estimate):
    @classmethod
    def of(cls, value: float, images: int) -> "Rate":
        return cls(value, *wilson_interval(value, images))

    def figure(self) -> str:
        return f"{self.value:.1%}"

    def span(self) -> str:
        return f"{100 * self.lower:.1f} to {100 * self.upper:.1f}"


class Difference(Estimate):
    """Of two rates. It is shown in percentage points."""

    def figure(self) -> str:
        return f"{100 * self.value:+.1f}"

    def span(self) -> str:
        return f"{100 * self.lower:+.1f} to {100 * self.upper:+.1f}"


class Length(Estimate):
    """The size of a perturbation."""

    @staticmethod
    def of(value: float | None, interval: Sequence[float | None], norm: str) -> "Length":
        """None stands for infinity."""
        return (Levels if norm == "linf" else Length)(
            *(math.inf if each is None else each for each in (value, *interval))
        )

    def shown(self, size: float) -> str:
        return show_length(size, "l2")

    def figure(self) -> str:
        return self.shown(self.value)

    def span(self) -> str:
        return f"{self.shown(self.lower)} to {self.shown(self.upper)}"


class Levels(Length):
    """In L-inf, where it is shown in 255ths."""

    def shown(self, size: float) -> str:
        return show_length(size, "linf")


@dataclass(frozen=True)
class Inconclusive:
    """A figure that may be far too kind to the model. It is never the best, and a CSV keeps it apart from the sound."""

    estimate: Estimate

    def __str__(self) -> str:
        return f"inconclusive: {self.estimate}"


@dataclass(frozen=True)
class Table:
    """The first `labels` columns name the row. `note` completes the title in a paper's caption."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    labels: int = 1
    best: frozenset[tuple[int, int]] = frozenset()  # the row and column of each cell that is set in bold
    note: str = ""

    def with_best(self, columns: Sequence[int], pick: Callable[[list[float]], float] = max) -> "Table":
        """Marks the best estimates in each of these columns, unless all of a column are equal."""
        best = set(self.best)
        for column in columns:
            cells = {place: row[column] for place, row in enumerate(self.rows) if isinstance(row[column], Estimate)}
            if len({cell.figure() for cell in cells.values()}) > 1:
                top = pick([cell.value for cell in cells.values()])
                shown = {cell.figure() for cell in cells.values() if cell.value == top}
                best |= {(place, column) for place, cell in cells.items() if cell.figure() in shown}
        return replace(self, best=frozenset(best))

    def columns(self) -> dict[str, list[Any]]:
        """For a CSV: each rate as a share, and each interval in two more columns."""
        columns: dict[str, list[Any]] = {}
        for name, *cells in zip(self.header, *self.rows, strict=True):
            if not any(isinstance(cell, Estimate | Inconclusive) for cell in cells):
                columns[name] = cells
                continue
            for part, suffix in enumerate(("", ", lower", ", upper")):
                columns[name + suffix] = [round(c[part], 6) if isinstance(c, Estimate) else None for c in cells]
            doubtful = [round(cell.estimate.value, 6) if isinstance(cell, Inconclusive) else None for cell in cells]
            if set(doubtful) != {None}:
                columns[f"{name}, inconclusive"] = doubtful
        return columns

    def text(self) -> str:
        lines = [[printable(str(cell)) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
