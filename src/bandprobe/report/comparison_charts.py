"""The charts of a comparison."""

from typing import Any

from matplotlib.figure import Figure

from bandprobe.report.canvas import COLOURS, as_percentages, legend_below
from bandprobe.report.lengths import axis_unit

MARKED_POINTS = 20  # a curve with more is drawn as a bare line
_SIDES = (("First", COLOURS[4]), ("Second", COLOURS[0]))


def curves(figure: Figure, run: dict[str, Any]) -> None:
    scale, label = 1.0, "Severity (0 is clean)"
    if run["axis"] == "eps":
        scale, unit = axis_unit(run["runs"][0]["settings"]["norm"])
        label = f"Budget ({unit})"
    axes = figure.add_subplot(xlabel=label, ylabel="Accuracy")
    for (name, colour), curve in zip(_SIDES, run["curves"], strict=True):
        marker = "o" if len(curve["x"]) <= MARKED_POINTS else ""
        axes.plot([scale * x for x in curve["x"]], curve["accuracy"], label=name, color=colour, marker=marker)
    if run["axis"] == "severity":
        axes.set_xticks(run["curves"][0]["x"])
    else:
        axes.axvline(scale * run["eps"], color="#9ca3af", linestyle=":", label="Compared here")
    as_percentages(axes)
    legend_below(figure)
