"""The tables of a robustness spectrum."""

import math
import textwrap
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.report.lengths import axis_unit
from bandprobe.report.tables import Estimate, Rate, Table

Summary = dict[str, Any]
_BEYOND = 1e6  # a ratio with a budget that was never enough


def estimate(median: list[float | None], factor: float) -> Estimate:
    return Estimate(*(math.inf if each is None else factor * each for each in median))


def spectrum_table(summary: Summary) -> Table:
    (factor, unit), edges, subjects = axis_unit(summary["settings"]["norm"]), summary["edges"], summary["subjects"]
    rows = [
        [
            ring + 1,
            f"{edges[ring] / 2:.3f} to {edges[ring + 1] / 2:.3f}",
            *(estimate(each["rings"][ring], factor) for each in subjects),
        ]
        for ring in range(len(edges) - 1)
    ]
    rows.append(["all", "no band", *(estimate(each["no_band"], factor) for each in subjects)])
    header = ["Ring", "Cycles per pixel", *(each["name"] for each in subjects)]
    return Table(f"The median budget needed in each ring ({unit})", header, rows, 2)


def comparison_table(summary: Summary) -> Table:
    def ratio(test: dict[str, Any]) -> Estimate:
        return Estimate(*(math.inf if each > _BEYOND else each for each in (test["ratio"], *test["interval"])))

    rows = [
        [each["name"], each["against"], zone, ratio(test), f"{test['p']:.2g}", test["images"]]
        for each in summary["comparisons"]
        for zone, test in each["zones"].items()
    ]
    return Table(
        "Budgets compared on the same images", ["Model", "Against", "Frequencies", "Ratio", "p", "Images"], rows, 3
    )


def filtering_table(summary: Summary) -> Table:
    cut_offs = summary["subjects"][0]["filtering"]["cut_offs"]
    rows = [
        [each["name"], kept, *(Rate(*rate) for rate in each["filtering"][key])]
        for each in summary["subjects"]
        for key, kept in (("low_pass", "below"), ("high_pass", "above"))
    ]
    header = ["Model", "Kept", *(f"{each / 2:.3g}" for each in cut_offs)]
    return Table("Accuracy with only the frequencies below or above a cut-off, in cycles per pixel", header, rows, 2)


def spectrum_text(summary: Summary) -> str:
    table = spectrum_table(summary)
    lines = [f"{table.title}, {summary['settings']['setting']}, on {summary['images']:,} images.", table.text()]
    rest = [each for each in summary["conclusions"] if each != summary["verdict"]]
    for text in (*(f"Note: {warning}" for warning in summary["warnings"]), *rest, summary["verdict"]):
        lines += ["", *textwrap.wrap(printable(text), 100)]
    return "\n".join(lines)
