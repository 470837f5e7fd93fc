"""The chart and the table of a certification."""

from typing import Any

from matplotlib.figure import Figure

from bandprobe.report.canvas import as_percentages
from bandprobe.report.tables import Rate, Table

SIDES = {"proven": "At least, proven", "attacked": "At most, attacked"}


def both_sides(figure: Figure, run: dict[str, Any]) -> None:
    axes, entries = figure.subplots(), run["radii"]
    radii = [each["radius"] for each in entries]
    rates = {side: [each[side]["accuracy"] for each in entries] for side in _sides(run)}
    for (side, values), marker in zip(rates.items(), "^v", strict=False):
        axes.plot(radii, values, marker=marker, label=SIDES[side])
    if len(rates) > 1:
        axes.vlines(radii, rates["proven"], rates["attacked"], color="#9ca3af", linewidth=5, alpha=0.4, label="The gap")
    axes.plot([0], [run["clean_accuracy"]], "o", color="#6b7280", label="Clean")
    axes.set(xlabel="L2 radius", ylabel="Accuracy" if run["labelled"] else "Predictions kept")
    axes.legend(fontsize="small")
    as_percentages(axes)


def accuracies(run: dict[str, Any]) -> Table:
    sides = _sides(run)
    rows = [
        [f"{each['radius']:g}", *(Rate(each[side]["accuracy"], *each[side]["interval"]) for side in sides)]
        for each in run["radii"]
    ]
    return Table("Accuracy of the smoothed model by radius", ["L2 radius", *(SIDES[side] for side in sides)], rows)


def _sides(run: dict[str, Any]) -> list[str]:
    return [side for side in SIDES if run["radii"][0][side]]
