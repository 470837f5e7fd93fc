"""What all charts share: their look, and saving them."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import PercentFormatter

COLOURS = ("#1f5fbf", "#d9730d", "#2e8b57", "#a23b72", "#6b7280", "#b8a000")
WIDTH = 8.4  # inches
_STYLE = {
    "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bandprobe", "pdf.fonttype": 42, "font.size": 10,
    "font.family": "sans-serif", "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False,
    "axes.prop_cycle": cycler(color=COLOURS), "axes.edgecolor": "#9ca3af", "axes.titlesize": 10,
}  # fmt: skip
_UNSIGNED = {"svg": ("Date", "Creator", "Type", "Format"), "pdf": ("CreationDate", "Creator", "Producer")}

Drawer = Callable[[Figure, Any], None]


def render(draw: Drawer, values: Any, kinds: tuple[str, ...]) -> dict[str, bytes]:
    """The chart in each of these file formats."""
    files = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        draw(figure := Figure((WIDTH, 3.2), layout="constrained"), values)
        for kind in kinds:
            figure.savefig(content := io.BytesIO(), format=kind, metadata=dict.fromkeys(_UNSIGNED[kind]))
            files[kind] = content.getvalue()
    return files


def panels(figure: Figure, count: int, across: int, height: float, **shared: Any) -> list[Axes]:
    """`count` axes in rows of at most `across`, each row `height` inches high."""
    across, rows = min(across, count), -(-count // across)
    figure.set_figheight(height * rows + 0.4)
    grid = list(figure.subplots(rows, across, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.set_visible(False)
    return grid[:count]


def as_percentages(axes: Axes) -> None:
    axes.set_ylim(-0.02, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


def legend_below(figure: Figure, across: int = 5) -> None:
    """One legend for all the panels."""
    handles = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(list(handles.values()), list(map(str, handles)), loc="outside lower center", ncols=across)
