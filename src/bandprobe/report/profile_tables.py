"""Arranging a profile's figures into its tables and its main chart."""

import textwrap
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.report.tables import Rate, Table

Summary = dict[str, Any]


def sweep(summary: Summary) -> dict[str, Any]:
    """One model gets a line per band. Several are overlaid, in a panel per band."""
    subjects, sizes = summary["subjects"], summary["sizes"]

    def line(subject: Summary, family: str) -> list[list[float]]:
        return [[size, *rate] for size, rate in zip(sizes, subject["bands"][family], strict=True)]

    families = list(subjects[0]["bands"])
    if len(subjects) == 1:
        lines = {family: line(subjects[0], family) for family in families}
        panels = [{"title": subjects[0]["name"], "lines": lines, "levels": {"no band": subjects[0]["no_band"]}}]
    else:
        levels = {each["name"]: each["no_band"] for each in subjects}
        panels = [
            {"title": family, "lines": {each["name"]: line(each, family) for each in subjects}, "levels": levels}
            for family in families
        ]
    return {"panels": [panel | {"axis": "Band size n"} for panel in panels], "across": 4}


def success_table(summary: Summary, subject: Summary) -> Table:
    rows = [[family, *(Rate(*rate) for rate in rates)] for family, rates in subject["bands"].items()]
    title = (
        f"{subject['name']}: success on the {subject['right']:,} images that it gets right. "
        f"With no band it is {Rate(*subject['no_band'])}"
    )
    return Table(title, ["Band", *(f"n = {size}" for size in summary["sizes"])], rows)


def visibility_table(summary: Summary) -> Table:
    rows = [[each["band"], round(each["psnr"], 1), round(each["ssim"], 3)] for each in summary["visibility"]]
    return Table("Visibility", ["Band", "PSNR (dB)", "SSIM"], rows)


def heat_table(summary: Summary) -> Table:
    rows = [
        [each["name"], down, across, error]
        for each in summary["subjects"]
        for down, errors in zip(each["heat_map"]["frequencies"][0], each["heat_map"]["errors"], strict=True)
        for across, error in zip(each["heat_map"]["frequencies"][1], errors, strict=True)
    ]
    return Table("Sensitivity to single frequencies", ["Model", "Down", "Across", "Error rate"], rows)


def gradient_table(subjects: list[Summary]) -> Table:
    rows = [[each["name"], *point] for each in subjects for point in zip(*each["gradient_spectrum"], strict=True)]
    return Table("Spectrum of the input gradient", ["Model", "Cycles per pixel", "Energy"], rows)


def profile_text(summary: Summary) -> str:
    lines = [f"Attack success at {summary['threat']}, {summary['settings']['setting']}, by band and size n."]
    for subject in summary["subjects"]:
        table = success_table(summary, subject)
        lines += ["", *textwrap.wrap(printable(table.title) + ".", 100), table.text()]
    for text in (*(f"Note: {warning}" for warning in summary["warnings"]), summary["verdict"]):
        lines += ["", *textwrap.wrap(printable(text), 100)]
    return "\n".join(lines)
