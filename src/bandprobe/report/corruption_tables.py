"""The tables and pictures of a corruptions run."""

from typing import Any

import numpy as np

from bandprobe.report.pictures import panels
from bandprobe.report.tables import Rate, Table
from bandprobe.report.wording import percent


def accuracies(run: dict[str, Any]) -> Table:
    """The most harmful first."""
    whole = {**run, "name": "All", "accuracy": run["corrupted_accuracy"]}
    entries = [*sorted(run["corruptions"], key=lambda each: each["accuracy"]), whole]
    return Table(
        "Accuracy by corruption and severity",
        ["Corruption", "Mean", *map(str, run["settings"]["severities"])],
        [
            [each["name"], Rate(each["accuracy"], *each["interval"])]
            + [percent(cell["accuracy"]) for cell in each["severities"]]
            for each in entries
        ],
    )


def sensitivities(spectrum: dict[str, Any]) -> Table:
    def row(each: dict[str, Any]) -> list[Any]:
        energy = np.square(each["rms"]) * spectrum["coefficients"] / sum(spectrum["coefficients"])
        highest = f"{energy[-1] / energy.sum():.0%}" if energy.any() else ""
        return [
            each["name"],
            f"{255 * energy.sum() ** 0.5:.1f}",
            highest,
            f"{each['sensitivity']:.2f}",
            percent(each["accuracy"]),
        ]

    return Table(
        f"The corruptions' spectra at severity {spectrum['severity']}",
        ["Corruption", "Size, grey levels", "Energy in the top octave", "Sensitivity", "Accuracy"],
        list(map(row, sorted(spectrum["corruptions"], key=lambda each: -each["sensitivity"]))),
    )


def pictures(run: dict[str, Any], gallery: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [
        {"name": each["name"], **panels(gallery["clean"], image.astype(np.float32), energy)}
        for each, image, energy in zip(run["corruptions"], gallery["corrupted"], gallery["spectra"], strict=True)
    ]
