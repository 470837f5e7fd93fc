"""The charts of a corruptions run."""

from typing import Any

from matplotlib.figure import Figure

from bandprobe.report.canvas import as_percentages, panels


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
