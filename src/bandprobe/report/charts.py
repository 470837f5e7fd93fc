"""The charts of an evaluation and of a detection run."""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bandprobe.report.canvas import COLOURS, as_percentages


def accuracy_against_passes(figure: Figure, summary: dict[str, Any]) -> None:
    passes = [0, *itertools.accumulate(stage["passes"] / summary["images"] for stage in summary["stages"])]
    accuracies = [summary["clean_accuracy"], *(stage["accuracy"] for stage in summary["stages"])]
    axes = figure.add_subplot(xlabel="Model passes per image", ylabel="Accuracy")
    axes.plot(passes, accuracies, marker="o", markersize=4)
    as_percentages(axes)


def comparison(figure: Figure, rows: list[dict[str, Any]]) -> None:
    bands, defenses = (list(dict.fromkeys(row[key] for row in rows)) for key in ("band", "defense"))
    axes = figure.add_subplot(xlabel="", ylabel="Predictions kept")
    for number, band in enumerate(bands):
        own = [row for row in rows if row["band"] == band]
        places = [defenses.index(row["defense"]) + (number - (len(bands) - 1) / 2) * 0.25 for row in own]
        errors = np.abs([np.subtract(row["interval"], row["accuracy"]) for row in own]).T
        axes.bar(places, [row["accuracy"] for row in own], 0.22, yerr=errors, label=band, ecolor="#374151", capsize=3)
        for place, row in zip(places, own, strict=True):
            axes.text(place, row["interval"][1] + 0.02, f"{row['accuracy']:.0%}", ha="center")
    axes.set_xticks(range(len(defenses)), defenses)
    axes.legend(loc="upper left")
    as_percentages(axes)


def roc_curves(figure: Figure, summary: dict[str, Any]) -> None:
    axes = figure.add_subplot(xlabel="Clean images flagged", ylabel="Attacked images flagged")
    axes.plot([0, 1], [0, 1], color="#d1d5db", linestyle="--")
    for attack in summary["attacks"]:
        axes.plot(*attack["roc"], label=f"{attack['name']} (AUC {attack['auc']:.2f})")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    as_percentages(axes)


def score_histograms(figure: Figure, summary: dict[str, Any]) -> None:
    edges = summary["histogram_edges"]
    axes = figure.add_subplot(xlabel="Score (higher is more suspicious)", ylabel="Images")
    axes.stairs(summary["clean_histogram"], edges, fill=True, color="#d1d5db", label="clean")
    for colour, attack in zip(itertools.cycle(COLOURS), summary["attacks"]):
        axes.stairs(attack["histogram"], edges, label=attack["name"], color=colour, linewidth=1.5)
    axes.axvline(summary["threshold"], color="#111827", linestyle=":", label="threshold")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
