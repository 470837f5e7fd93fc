"""Charts, as SVG data URLs."""

import io
import itertools
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import PercentFormatter

from bandprobe.core.specs import show_pixels
from bandprobe.report.pictures import data_url

COLOURS = ("#1f5fbf", "#d9730d", "#2e8b57", "#a23b72", "#6b7280", "#b8a000")
_STYLE = {
    "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "bandprobe", "font.size": 10,
    "font.family": "sans-serif", "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False,
    "axes.prop_cycle": cycler(color=COLOURS), "axes.edgecolor": "#9ca3af",
}  # fmt: skip


def chart(name: str, values: Any) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((8.4, 3.2), layout="constrained")
        _CHARTS[name](figure.add_subplot(), values)
        unsigned = dict.fromkeys(("Date", "Creator", "Type", "Format"))
        figure.savefig(content := io.BytesIO(), format="svg", metadata=unsigned)
    return data_url(content.getvalue(), "svg+xml")


def _as_percentages(axes: Axes) -> None:
    axes.set_ylim(-0.02, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


def accuracy_against_passes(axes: Axes, summary: dict[str, Any]) -> None:
    passes = [0, *itertools.accumulate(stage["passes"] / summary["images"] for stage in summary["stages"])]
    accuracies = [summary["clean_accuracy"], *(stage["accuracy"] for stage in summary["stages"])]
    axes.set(xlabel="Model passes per image", ylabel="Accuracy")
    axes.plot(passes, accuracies, marker="o", markersize=4)
    _as_percentages(axes)


def accuracy_against_eps(axes: Axes, summary: dict[str, Any]) -> None:
    budgets = [point["eps"] for point in summary["curve"]]
    axes.set(xlabel="Budget (eps)", ylabel="Accuracy")
    axes.fill_between(budgets, *np.transpose([point["interval"] for point in summary["curve"]]), alpha=0.15)
    axes.plot(budgets, [point["accuracy"] for point in summary["curve"]], marker="o")
    axes.set_xticks(budgets, [show_pixels(eps) for eps in budgets])
    _as_percentages(axes)


def comparison(axes: Axes, rows: list[dict[str, Any]]) -> None:
    bands, defenses = (list(dict.fromkeys(row[key] for row in rows)) for key in ("band", "defense"))
    axes.set(xlabel="", ylabel="Predictions kept")
    for number, band in enumerate(bands):
        own = [row for row in rows if row["band"] == band]
        places = [defenses.index(row["defense"]) + (number - (len(bands) - 1) / 2) * 0.25 for row in own]
        errors = np.abs([np.subtract(row["interval"], row["accuracy"]) for row in own]).T
        axes.bar(places, [row["accuracy"] for row in own], 0.22, yerr=errors, label=band, ecolor="#374151", capsize=3)
        for place, row in zip(places, own, strict=True):
            axes.text(place, row["interval"][1] + 0.02, f"{row['accuracy']:.0%}", ha="center")
    axes.set_xticks(range(len(defenses)), defenses)
    axes.legend(loc="upper left")
    _as_percentages(axes)


def roc_curves(axes: Axes, summary: dict[str, Any]) -> None:
    axes.set(xlabel="Clean images flagged", ylabel="Attacked images flagged")
    axes.plot([0, 1], [0, 1], color="#d1d5db", linestyle="--")
    for attack in summary["attacks"]:
        axes.plot(*attack["roc"], label=f"{attack['name']} (AUC {attack['auc']:.2f})")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    _as_percentages(axes)


def score_histograms(axes: Axes, summary: dict[str, Any]) -> None:
    edges = summary["histogram_edges"]
    axes.set(xlabel="Score (higher is more suspicious)", ylabel="Images")
    axes.stairs(summary["clean_histogram"], edges, fill=True, color="#d1d5db", label="clean")
    for colour, attack in zip(itertools.cycle(COLOURS), summary["attacks"]):
        axes.stairs(attack["histogram"], edges, label=attack["name"], color=colour, linewidth=1.5)
    axes.axvline(summary["threshold"], color="#111827", linestyle=":", label="threshold")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


_DRAWERS = (accuracy_against_passes, accuracy_against_eps, comparison, roc_curves, score_histograms)
_CHARTS: dict[str, Callable[[Axes, Any], None]] = {draw.__name__: draw for draw in _DRAWERS}
