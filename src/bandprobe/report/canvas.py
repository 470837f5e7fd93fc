"""What all charts share: their look, and saving them for the page or at the size of a paper's column."""

import contextlib
import io
import itertools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import PercentFormatter

from bandprobe.core.errors import printable
from bandprobe.report.privacy import with_text_changed

COLOURS = ("#1f5fbf", "#d9730d", "#2e8b57", "#a23b72", "#6b7280", "#b8a000")
MARKERS = "os^Dv"  # one fewer than the colours, so that 30 lines all differ, and a few do so in grey print
WIDTH, PHONE = 8.4, 4.2  # inches, on the page
COLUMN, TEXT = 3.25, 6.75  # in one of a paper's two columns, and across both
NARROWEST_AXES = 1.9  # inches. A chart that would leave its axes less in one column takes both
_STYLE = {
    "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bandprobe", "pdf.fonttype": 42, "font.size": 10,
    "font.family": "sans-serif", "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False,
    "axes.prop_cycle": cycler(color=COLOURS), "axes.edgecolor": "#9ca3af", "axes.titlesize": "medium",
    "figure.labelsize": "medium",
}  # fmt: skip
_PRINT = {"font.size": 8, "lines.linewidth": 1.2, "legend.columnspacing": 1.2}
_UNSIGNED = {"svg": ("Date", "Creator", "Type", "Format"), "pdf": ("CreationDate", "Creator", "Producer")}

Drawer = Callable[[Figure, Any], None]


def for_page(draw: Drawer, values: Any, width: float = WIDTH) -> bytes:
    """The chart as an SVG."""
    with _styled({}):
        return _saved(_drawn(draw, values, width, 3.2), "svg")


def for_paper(draw: Drawer, values: Any, kinds: set[str]) -> tuple[dict[str, bytes], float]:
    """The chart in each of these file formats, and its width: one column if it fits there, and else two."""
    with _styled(_PRINT):
        if not _fits(figure := _drawn(draw, values, COLUMN, 2.3)):
            figure = _drawn(draw, values, TEXT, 2.6)
        return {kind: _saved(figure, kind) for kind in kinds}, float(figure.get_figwidth())


def panels(figure: Figure, count: int, across: int, height: float, **shared: Any) -> list[Axes]:
    """`count` axes in rows of at most `across`. On the page each row is `height` inches high."""
    across = 1 if figure.get_figwidth() == PHONE else min(across, count)
    rows = -(-count // across)
    figure.set_figheight((height * rows + 0.4) * (0.72 if figure.get_figwidth() in (COLUMN, TEXT) else 1))
    grid = list(figure.subplots(rows, across, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.set_visible(False)
    return grid[:count]


def as_percentages(axes: Axes) -> None:
    axes.set_ylim(-0.02, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


def letters_in(axes: Axes) -> float:
    """Roughly how many letters fit across one of some panels."""
    figure, grid = axes.figure, axes.get_gridspec()
    assert isinstance(figure, Figure) and grid
    return _letters_across(figure) / grid.ncols


def _letters_across(figure: Figure) -> int:
    return int(figure.get_figwidth() * 72 / (0.58 * matplotlib.rcParams["font.size"]))


def legend_below(figure: Figure, across: int = 5) -> None:
    """One legend for all the panels, in as many columns as fit, up to `across`."""
    handles = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    # Matplotlib leaves out a label that starts with _, though a user's name may.
    named = (line for axes in figure.axes for line in axes.lines if not str(line.get_label()).startswith("_child"))
    handles |= {
        f" {line.get_label()}": line
        for line in named
        if str(line.get_label()).startswith("_") and line.get_label() != "_nolegend_"
    }
    _legend(figure, list(handles.values()), list(map(str, handles)), across)


def _legend(figure: Figure, handles: list[Any], names: list[str], across: int) -> None:
    if not names:
        return
    room = _letters_across(figure)
    names = [textwrap.fill(name, room - 8, max_lines=3, placeholder="…") for name in names]
    across = max(1, min(across, room // (max(map(len, names)) + 7)))
    lines = sum(1 + name.count("\n") for name in names) / across
    figure.set_figheight(figure.get_figheight() + max(0, lines - 1) * 1.6 * matplotlib.rcParams["font.size"] / 72)
    figure.legend(handles, names, loc="outside lower center", ncols=across)


@contextlib.contextmanager
def _styled(changes: dict[str, Any]) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | changes), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _drawn(draw: Drawer, values: Any, width: float, height: float) -> Figure:
    def shown(text: str) -> str:
        text = (
            text
            if width in (WIDTH, PHONE)
            else re.sub(r"(?<![^\s(])eps (?=\d)", "\N{GREEK SMALL LETTER EPSILON} = ", text)
        )
        return "\n".join(map(printable, text.split("\n")))

    draw(figure := Figure((width, height), layout="constrained"), with_text_changed(values, shown))
    beside = [legend for axes in figure.axes if (legend := axes.get_legend())]
    # A narrow chart has no room for its legend in or beside the axes.
    if width in (COLUMN, PHONE) and len(beside) == 1 and not figure.legends:
        beside[0].remove()
        _legend(figure, beside[0].legend_handles, [text.get_text() for text in beside[0].texts], 5)
    return figure


def _fits(figure: Figure) -> bool:
    grids = [spec.get_topmost_subplotspec().get_gridspec() for axes in figure.axes if (spec := axes.get_subplotspec())]
    if any(grid.ncols > 1 for grid in grids):
        return False
    with warnings.catch_warnings(action="ignore"):  # that the axes collapsed, which is what is being asked
        figure.draw_without_rendering()
    box, main = figure.get_tightbbox(), figure.axes[0]
    level = [each for each in main.get_xticklabels() if each.get_text() and not each.get_rotation()]
    crowded = any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in itertools.pairwise(level))
    roomy = main.get_position(original=True).width * COLUMN >= NARROWEST_AXES
    return box.x0 > -0.01 and box.x1 < COLUMN + 0.01 and roomy and not crowded


def _saved(figure: Figure, kind: str) -> bytes:
    figure.savefig(content := io.BytesIO(), format=kind, metadata=dict.fromkeys(_UNSIGNED[kind]))
    # XML allows no control character, and text may have reached the figure inside an object.
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"?", content.getvalue()) if kind == "svg" else content.getvalue()
