"""The charts of a corruptions run."""

from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bandprobe.report.canvas import TEXT, as_percentages, panels


def by_severity(figure: Figure, run: dict[str, Any]) -> None:
    families = list(dict.fromkeys(each["family"] for each in run["corruptions"]))
    severities = [0, *run["settings"]["severities"]]
    for family, axes in zip(families, panels(figure, len(families), 2, 2.4, sharey=True), strict=True):
        for each in (each for each in run["corruptions"] if each["family"] == family):
            accuracies = [run["clean_accuracy"], *(cell["accuracy"] for cell in each["severities"])]
            axes.plot(severities, accuracies, marker="o", markersize=4, label=each["name"])
        axes.set(title=family.capitalize(), xticks=severities, xlabel="Severity (0 is clean)")
        axes.legend(fontsize="small")
        as_percentages(axes)


def spectra(figure: Figure, spectrum: dict[str, Any]) -> None:
    """The model above and the corruptions below, over the same rings."""
    rows, rings = sorted(spectrum["corruptions"], key=lambda each: each["accuracy"]), range(len(spectrum["budgets"]))
    figure.set_figheight(2.8 + 0.2 * len(rows))
    above, below = figure.subplots(2, sharex=True, height_ratios=[8, len(rows) + 1])
    above.plot(rings, [each or np.nan for each in spectrum["budgets"]], marker="o")
    for ring in (ring for ring in rings if spectrum["budgets"][ring] is None):
        above.text(
            ring, 0.5, "not fooled", rotation=90, ha="center", va="center", transform=above.get_xaxis_transform()
        )
    above.set_ylim(bottom=0)
    above.set_ylabel("L2 budget\nthat fools it")
    edges = [str(Fraction(1, 2**halvings)) for halvings in reversed(rings)]
    levels = np.clip(255 * np.array([each["rms"] for each in rows]), 0.3, 300)
    cells = below.imshow(levels, cmap="Oranges", norm=LogNorm(0.3, 300), aspect="auto", interpolation="nearest")
    below.set_yticks(range(len(rows)), [f"{each['name']} ({each['accuracy']:.0%})" for each in rows])
    below.set(xticks=rings, xticklabels=edges, xlabel="Up to this share of the top frequency")
    below.tick_params("x", labelrotation=0 if figure.get_figwidth() >= TEXT else 90)
    figure.colorbar(cells, ax=below, label="Grey levels", ticks=[1, 10, 100], format="%g")
