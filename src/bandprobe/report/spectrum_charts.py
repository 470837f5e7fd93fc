"""The charts of a robustness spectrum."""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bandprobe.report.canvas import COLOURS, as_percentages, legend_below, panels
from bandprobe.report.lengths import axis_unit
from bandprobe.report.spectrum_tables import estimate


def spectrum(figure: Figure, summary: dict[str, Any]) -> None:
    """A ring that never fools most images is drawn as a triangle at the top."""
    (factor, unit), edges = axis_unit(summary["settings"]["norm"]), np.array(summary["edges"]) / 2
    figure.set_figheight(1.25 * figure.get_figheight())
    axes = figure.add_subplot(xlabel="Frequency (cycles per pixel)", ylabel=f"Budget needed\n({unit})", yscale="log")
    medians = np.array(
        [[estimate(ring, factor) for ring in (*each["rings"], each["no_band"])] for each in summary["subjects"]]
    )
    known = medians[np.isfinite(medians) & (medians > 0)]
    bottom, top = (known.min() / 1.3, known.max() * 1.5) if len(known) else (0.1, 1)
    middles = (edges[1:] + edges[:-1]) / 2
    for subject, values, colour in zip(summary["subjects"], medians, itertools.cycle(COLOURS)):
        median, lower, upper = values[:-1].clip(bottom, top).T
        axes.stairs(upper, edges, baseline=lower, fill=True, color=colour, alpha=0.15, linewidth=0)
        axes.plot(middles, median, marker="o", markersize=4, color=colour, label=subject["name"])
        axes.plot(middles[median == top], median[median == top], "^", color=colour, markersize=9, clip_on=False)
        axes.axhline(values[-1, 0].clip(bottom, top), color=colour, linestyle="--", linewidth=1)
    axes.set(xlim=(0, 0.5), ylim=(bottom, top))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 1000 * bottom else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y", color="#e5e7eb")
    legend_below(figure, 2)


def filtering(figure: Figure, subjects: list[dict[str, Any]]) -> None:
    titles = {"low_pass": "Only frequencies below the cut-off", "high_pass": "Only frequencies above it"}
    for axes, (key, title) in zip(grid := panels(figure, 2, 2, 2.6, sharey=True), titles.items(), strict=True):
        for subject, colour in zip(subjects, itertools.cycle(COLOURS)):
            cut_offs, (rate, lower, upper) = (
                np.array(subject["filtering"]["cut_offs"]) / 2,
                np.transpose(subject["filtering"][key]),
            )
            axes.fill_between(cut_offs, lower, upper, color=colour, alpha=0.13, linewidth=0)
            axes.plot(cut_offs, rate, marker="o", markersize=4, color=colour, label=subject["name"])
            axes.axhline(subject["clean_accuracy"], color=colour, linestyle="--", linewidth=1)
        axes.set(title=title, xlabel="Cut-off (cycles per pixel)", xlim=(0, None))
        as_percentages(axes)
    grid[0].set_ylabel("Accuracy")
    legend_below(figure, 2)
