"""A table as LaTeX that fits the page. It needs the packages booktabs and graphicx."""

import math
import re
from dataclasses import dataclass
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.report.latex import escaped, pieces, typeset
from bandprobe.report.tables import Difference, Estimate, Inconclusive, Length, Levels, Rate, Table

# In points: one of two columns, a narrow one-column page, and both of two columns. A table is laid out for the first
# of these that can hold it, and LaTeX shrinks it if the paper's own line is shorter.
COLUMN, NARROW_PAGE, PAGE = 234, 397, 469
GAP = 8  # between columns
LINE_LENGTHS = (44, 30, 22, 16)  # in letters. Text is wrapped ever tighter until the table fits
MOST_LINES = 30  # in one tabular, which cannot be broken over pages
LONGEST_CELL, LONGEST_WORD = 160, 24  # letters. A longer cell loses its middle, and a longer word may be broken


@dataclass(frozen=True)
class Layout:
    blocks: list[str]  # a table that is too wide or too long for one tabular has several
    wide: bool  # whether it needs both columns of a two-column page

    def __str__(self) -> str:
        return "\\par\\medskip\n".join(self.blocks)


@dataclass(frozen=True)
class _Cell:
    lines: list[str]  # as LaTeX
    width: float

    def latex(self, align: str, anchor: str) -> str:
        if len(self.lines) < 2:
            return "".join(self.lines)
        return rf"\begin{{tabular}}[{anchor}]{{@{{}}{align}@{{}}}}" + r"\\".join(self.lines) + r"\end{tabular}"


def layout(table: Table) -> Layout:
    count = len(table.header)
    attempts = [[_column(table, place, length) for place in range(count)] for length in LINE_LENGTHS]
    fitting = ((each, room) for room in (COLUMN, NARROW_PAGE, PAGE) for each in attempts if _width(each) <= room)
    columns, room = next(fitting, (attempts[-1], PAGE))
    labels, figures = columns[: table.labels], columns[table.labels :]
    # Labels that fill the page alone would leave one column to each block. Shrinking reads better than that.
    parts = math.ceil(_width(figures) / max(room - _width(labels) - GAP, PAGE / 2)) if _width(columns) > room else 1
    size = max(1, math.ceil(len(figures) / max(1, parts)))
    groups = [figures[first : first + size] for first in range(0, len(figures) or 1, size)]
    return Layout([block for group in groups for block in _blocks(labels + group, table.labels)], room > COLUMN)


def legend(table: Table) -> str:
    """What the caption must say for the table to be read."""
    cells = [cell for row in table.rows for cell in row]
    said = {
        "Small figures lead to the ends of the 95% interval.": any(_estimate(cell) for cell in cells),
        "The best of each column is in bold, whether or not its lead is significant.": table.best,
        "† Inconclusive: the true figure may be far worse.": any(isinstance(cell, Inconclusive) for cell in cells),
    }
    return " ".join(sentence for sentence, applies in said.items() if applies)


def _estimate(cell: Any) -> Estimate | None:
    return cell.estimate if isinstance(cell, Inconclusive) else cell if isinstance(cell, Estimate) else None


def _column(table: Table, place: int, length: int) -> list[_Cell]:
    """Its heading and then its cells."""
    values = [row[place] for row in table.rows]
    rates = {isinstance(each, Rate) for each in map(_estimate, values) if each}
    cells = [_cell(value, (row, place) in table.best, length, len(rates) > 1) for row, value in enumerate(values)]
    unit = " (%)" if rates == {True} else ""
    room = int(max((cell.width for cell in cells), default=0) / 4.7)
    return [_text(table.header[place] + unit, min(length, max(room, length // 2 + 2))), *cells]


def _cell(value: Any, bold: bool, length: int, mixed: bool) -> _Cell:
    """In a `mixed` column, whose heading can give no unit, a rate has its own."""
    if (estimate := _estimate(value)) is None:
        text = "" if value is None else str(value)
        if small := re.fullmatch(r"(\d(?:\.\d+)?)e-0*(\d+)", text):
            return _Cell([rf"${small[1]}{{\times}}10^{{-{small[2]}}}$"], 32 + 4.6 * len(small[1]))
        return _text(text, length)
    figure = estimate.figure().removesuffix("%").removesuffix("/255")
    ends = [_offset(estimate, end) for end in (estimate.upper, estimate.lower)]
    shown = rf"\mathbf{{{figure}}}" if bold else figure
    latex = r"$\infty$" if math.isinf(estimate.value) else f"${shown}^{{+{ends[0]}}}_{{-{ends[1]}}}$"
    unit = "/255" if isinstance(estimate, Levels) and estimate.value < math.inf else ""
    unit += "%" * (mixed and isinstance(estimate, Rate))
    mark = r"$^\dagger$" if isinstance(value, Inconclusive) else ""
    return _Cell(
        [mark + latex + escaped(unit)], _measured(figure + unit) + 6 + 3.2 * max(map(len, ends)) + 4 * bool(mark)
    )


def _offset(estimate: Estimate, end: float) -> str:
    """How far one end of the interval lies from the figure, in the figure's unit."""
    if not math.isfinite(gap := abs(end - estimate.value)):
        return r"\infty"
    if isinstance(estimate, Rate | Difference):
        return f"{100 * gap:.1f}"
    return Length(gap * (255 if isinstance(estimate, Levels) else 1), 0, 0).figure()


def _text(text: str, length: int) -> _Cell:
    if len(text := printable(text)) > LONGEST_CELL:
        text = f"{text[: LONGEST_CELL // 2]}…{text[-LONGEST_CELL // 2 :]}"
    lines = [""]
    for word in re.findall(r"eps \d\S*|\S+", text):
        for place, piece in enumerate(pieces(word) if len(word) > max(length, LONGEST_WORD) else [word]):
            joined = lines[-1] + (" " if lines[-1] and not place else "") + piece
            lines[-1:] = [joined] if len(joined) <= length or not lines[-1] else [lines[-1], piece]
    return _Cell(
        [re.sub(r"(\\varepsilon\$) (?=\d)", r"\1\\,=\\,", typeset(line)) for line in lines], max(map(_measured, lines))
    )


def _measured(text: str) -> float:
    """Roughly its width in points, in Computer Modern at 9 points."""
    shown = "".join(letter if "U+" not in escaped(letter) else "[U+0000]" for letter in text)
    return sum(
        2.9 if each in " .,:;()[]'!iljft" else 7.0 if each.isupper() or each in "mw%+=" else 4.7 for each in shown
    )


def _width(columns: list[list[_Cell]]) -> float:
    return sum(max(cell.width for cell in column) + GAP for column in columns) - GAP


def _blocks(columns: list[list[_Cell]], labels: int) -> list[str]:
    aligns = "l" * labels + "r" * (len(columns) - labels)
    head, *body = zip(*columns, strict=True)

    def line(row: tuple[_Cell, ...], anchor: str) -> str:
        return " & ".join(cell.latex(align, anchor) for cell, align in zip(row, aligns, strict=True)) + r" \\"

    parts, used = list[list[str]]([[]]), 0
    for row in body:
        height = max(len(cell.lines) for cell in row)
        if parts[-1] and used + height > MOST_LINES - max(len(cell.lines) for cell in head):
            parts, used = [*parts, []], 0
        parts[-1].append(line(row, "t"))
        used += height
    opening = [
        rf"{{\small\setlength{{\tabcolsep}}{{{GAP // 2}pt}}\renewcommand{{\arraystretch}}{{1.25}}\noindent",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{aligns}@{{}}}}", r"\toprule", line(head, "b"), r"\midrule",
    ]  # fmt: skip
    return ["\n".join([*opening, *rows, r"\bottomrule", r"\end{tabular}}}%", ""]) for rows in parts]
