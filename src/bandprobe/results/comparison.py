"""What `compare` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bandprobe.core.errors import InputError, printable, quoted
from bandprobe.core.files import write_table
from bandprobe.core.findings import Finding
from bandprobe.core.folders import Folder
from bandprobe.core.statistics import LEVEL, holm, images_needed, mean_method, mean_test, paired_interval, paired_test
from bandprobe.engine.shard import Columns, Shard
from bandprobe.report.comparison_tables import points, points_span, short_condition
from bandprobe.report.wording import Rows, counted, listing, p_value, percent
from bandprobe.results.figures import common, short
from bandprobe.results.measures import Measure, Scores, Side
from bandprobe.results.stored import Saveable

SMALLEST_OF_INTEREST = 0.01  # the images needed are worked out for no smaller difference, as they grow with its square
SHOWN_IMAGES, PRINTED_CLASSES = 12, 3
ORDINALS = ("first", "second")
# What a reader of the comparison must know about either run, besides what makes it inconclusive.
_PASSED_ON = ("training_images", "attacked_images", "no_labels", "nan_scores")


@dataclass(repr=False)
class Comparison(Saveable):
    """Two runs on the same images. Rates lie in [0, 1], and every difference is the second minus the first."""

    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    folders: Sequence[Path] = ()  # that the runs were read from
    command = "compare"

    @property
    def difference(self) -> float:
        return float(self.summary["difference"])

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the difference."""
        lower, upper = self.summary["interval"]
        return lower, upper

    @property
    def p(self) -> float:
        """Of the exact, two-sided sign test."""
        return float(self.summary["p"])

    @property
    def p_mean(self) -> float:
        """Of the difference itself, which decides. It is `p` unless an image's score is a share."""
        return float(self.summary["p_mean"])

    @property
    def outcome(self) -> str:
        """What the second run is shown to be: "better", "worse", "undecided" or "inconclusive"."""
        return str(self.summary["outcome"])

    @property
    def images_needed(self) -> int | None:
        """If undecided: how many images in all would show a difference of this size, or of 1 point if it is less."""
        return self.summary["images_needed"]

    @property
    def classes(self) -> list[dict[str, Any]]:
        """Each class's figures, with the one that lost the most images first."""
        return list(self.summary["classes"])

    def failure(self, allowed: float) -> str | None:
        """Why the second run does not pass a gate that allows a drop of `allowed` percentage points, if it does not."""
        check_allowed(allowed)
        if not self.summary["labelled"]:
            raise InputError("The gate needs real labels, and the runs have none. Give class folders or a CSV.")
        if self.inconclusive:
            return "the comparison is inconclusive"
        fallen = [row for row in _gated(self.summary) if _outcome(row) == "worse"]
        worst = min(fallen, key=lambda row: row["difference"], default=None)
        if worst and round((drop := -100 * worst["difference"]) - allowed, 4) > 0:
            return f"the second run is lower by {drop:.1f} points {_where(worst)}, and {allowed:g} are allowed"
        return None

    def doubt(self, allowed: float) -> str | None:
        """What passing that gate leaves open, if anything."""
        rows = _gated(self.summary)
        if not any(row["first"] or row["second"] for row in rows):
            return "neither model keeps any image, so no drop could show"
        drop = -100 * min(row["interval"][0] for row in rows)
        return f"these images cannot rule out a drop of {drop:.1f} points" if drop > allowed else None

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        return {name: short(values) for name, values in self.columns.items()}

    def figures(self) -> Rows:
        def line(row: dict[str, Any]) -> str:
            change = f"{points(row['difference'])} points, {p_value(row['p_mean'])}"
            return f"{percent(row['first']):>6} to {percent(row['second']):>6}  ({change})"

        summary = self.summary
        rows = [
            (each.capitalize(), printable(run["name"])) for each, run in zip(ORDINALS, summary["runs"], strict=True)
        ]
        rows += [(row["name"], line(row)) for row in ({**summary, "name": summary["figure"]}, *summary["parts"])]
        rows.append(("Images", f"{summary['gained']:,} gained, {summary['lost']:,} lost"))
        if far := summary["distances"]:
            moved = f"{far['gained']:,} farther from being fooled, {far['lost']:,} nearer ({p_value(far['p'])})"
            rows.append(("Distances", moved))
        fallen = [row for row in self.classes[:PRINTED_CLASSES] if row["difference"] < 0]
        return rows + [(f"Class {printable(row['name'][:30])}", line(row)) for row in fallen]

    def inputs(self) -> Sequence[Path]:
        return self.folders

    def write(self, folder: Folder) -> None:
        write_table(folder.new("classes.csv"), {key: [row[key] for row in self.classes] for key in self.classes[0]})
        super().write(folder)


def _gated(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows that can fail the gate: the main figure, and then the other budgets, whose p is adjusted.

    Only drops count, so each of the two groups adds 2.5% of false alarms.
    """
    return [summary, *(row for row in summary["parts"] if row.get("gated"))]


def _where(row: dict[str, Any]) -> str:
    """The budget of the main figure, or of a part such as "At eps 4/255", for the middle of a sentence."""
    return short_condition(row) if "condition" in row else f"a{row['name'][1:]}"


def check_allowed(allowed: float) -> None:
    if isinstance(allowed, bool) or not isinstance(allowed, int | float) or not 0 <= allowed <= 100:
        raise InputError(f"The drop allowed is {quoted(allowed)}. Give percentage points from 0 to 100, such as 2.")


def compared(
    sides: list[Side], measure: Measure, findings: list[Finding], names: Sequence[str], command: str | None
) -> tuple[dict[str, Any], Columns]:
    """The summary and the rows of a comparison."""
    columns, labelled = _columns(sides, measure), sides[0].run.summary["labelled"]
    whole = _change(measure.scores) | {"interval": list(paired_interval(*measure.scores))}
    parts = ({"Clean accuracy": [side["clean"] for side in sides]} if labelled else {}) | measure.parts
    others = _adjusted([{"name": name, **_change(scores)} for name, scores in parts.items()])
    for row, scores in zip(others, parts.values(), strict=True):
        row |= {"interval": list(paired_interval(*scores)), "gated": measure.gated and row["name"] in measure.parts}
    classes = _classes(columns)
    findings = [*_of_runs(sides), *measure.findings, *findings, *_remarks(whole, others, classes)]
    outcome = "inconclusive" if any(each.inconclusive for each in findings) else _outcome(whole)
    runs = [{"name": name, **{key: side.run.summary[key] for key in ("verdict", "settings")}}
            for name, side in zip(names, sides, strict=True)]  # fmt: skip
    summary = {
        "kind": "comparison", "figure": measure.figure, "condition": measure.condition, "eps": measure.eps,
        "labelled": labelled, **whole, "outcome": outcome,
        "images_needed": _needed(measure.scores) if outcome == "undecided" else None, "parts": others,
        "distances": measure.distances and _moved(measure.distances), "classes": classes, "flipped": _flipped(columns),
        "axis": measure.axis, "curves": measure.curves, "runs": runs,
        "gradient_free_search": all(side.run.summary.get("gradient_free_search") for side in sides),
        "settings": dict(zip(ORDINALS, names, strict=True)), "command": command,
        **common(Shard(columns, labelled), sorted(findings, key=lambda each: not each.inconclusive)),
    }  # fmt: skip
    return {"verdict": _sentence(summary), **summary}, columns


def _columns(sides: list[Side], measure: Measure) -> Columns:
    columns = {name: sides[0][name] for name in ("id", "name", "label")}
    if named := [side for side in sides if "label_name" in side.run.columns]:
        columns["label_name"] = named[0]["label_name"]
    columns |= dict(zip(ORDINALS, measure.scores, strict=True)) | {"change": measure.scores[1] - measure.scores[0]}
    for which, side in zip(ORDINALS, sides, strict=True):
        columns[f"{which}_clean"] = side["clean"]
        columns |= {f"{which}_distance": side["distance"]} if measure.distances else {}
    return columns


def _change(scores: Scores) -> dict[str, Any]:
    test = paired_test(*scores)
    return {
        "images": len(scores[0]), "first": test.first, "second": test.second, "difference": test.second - test.first,
        "gained": test.losses, "lost": test.wins, "p": test.p, "p_mean": mean_test(*scores),
        "method": mean_method(*scores),
    }  # fmt: skip


def _moved(distances: Scores) -> dict[str, Any]:
    """By rank, as distances may be infinite, or finer than the test's tolerance."""
    ranks = np.unique(np.concatenate(distances), return_inverse=True)[1]
    return {key: value for key, value in _change(np.split(ranks, 2)).items() if key in ("gained", "lost", "p")}


def _adjusted(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = zip(rows, *(holm([row[key] for row in rows]) for key in ("p", "p_mean")), strict=True)
    return [row | {"p": p, "p_mean": p_mean} for row, p, p_mean in adjusted]


def _classes(columns: Columns) -> list[dict[str, Any]]:
    order = columns["label"].argsort(kind="stable")
    rows = [
        {"label": int(columns["label"][own[0]]), "name": _class_name(columns, own[0])}
        | _change([columns[which][own] for which in ORDINALS])
        for own in np.split(order, np.unique(columns["label"][order], return_index=True)[1][1:])
    ]
    return sorted(_adjusted(rows), key=lambda row: round(row["difference"] * row["images"], 4))


def _class_name(columns: Columns, row: int) -> str:
    return str(columns.get("label_name", columns["label"])[row]).split(",")[0]


def _flipped(columns: Columns) -> dict[str, list[dict[str, Any]]]:
    """The images that lost the most, and those that gained the most."""
    shown = {}
    for name, size in (("lost", -columns["change"]), ("gained", columns["change"])):
        shown[name] = [
            {"name": str(columns["name"][row]), "class": _class_name(columns, row)}
            | {key: float(columns[key][row]) for key in ("first", "second", "first_clean", "second_clean")}
            for row in (-size).argsort(kind="stable")[:SHOWN_IMAGES]
            if size[row] > 1e-6
        ]
    return shown


def _outcome(change: dict[str, Any]) -> str:
    return "undecided" if change["p_mean"] >= LEVEL else "better" if change["difference"] > 0 else "worse"


def _needed(scores: Scores) -> int | None:
    """How many images would show the difference, or None if there are that many already."""
    gaps = scores[1].astype(np.float64) - scores[0]
    size = np.square(gaps).sum() / np.abs(gaps).sum() if gaps.any() else 1.0  # of a flip: 1 unless scores are shares
    difference = min(1.0, max(abs(gaps.mean()), SMALLEST_OF_INTEREST) / size)
    needed = images_needed(difference, np.square(gaps / size).mean())
    return needed if needed > len(gaps) else None


def _of_runs(sides: list[Side]) -> list[Finding]:
    findings = []
    for which, side in zip(ORDINALS, sides, strict=True):
        if side.run.inconclusive:
            reason = next((each.text for each in side.run.findings if each.inconclusive), "")
            findings.append(
                Finding("inconclusive_run", f"The {which} run's figure may be far too high. {reason}", True)
            )
        passed_on = [each for each in side.run.findings if each.code in _PASSED_ON]
        findings += [Finding(each.code, f"In the {which} run: {each.text}") for each in passed_on]
    return findings


def _remarks(whole: dict[str, Any], parts: list[dict[str, Any]], classes: list[dict[str, Any]]) -> list[Finding]:
    findings = []
    if not whole["first"] and not whole["second"]:
        text = "Both score 0 by the main figure, so it cannot tell them apart. Compare them under a milder threat."
        findings.append(Finding("both_at_zero", text))
    fallen = [
        f"{row['name'].lower()} ({points(row['difference'])} points)" for row in parts if _outcome(row) == "worse"
    ]
    fallen += [f"class {row['name']} ({points(row['difference'])})" for row in classes if _outcome(row) == "worse"]
    if fallen and _outcome(whole) != "worse":
        rest = f", and {len(fallen) - 5} more" if len(fallen) > 5 else ""
        findings.append(Finding("worse_in_part", f"The second run is worse in part: {', '.join(fallen[:5])}{rest}."))
    return findings


def _sentence(summary: dict[str, Any]) -> str:
    outcome, count = summary["outcome"], summary["images"]
    openings = {"undecided": "These images show no clear difference.", "inconclusive": "Inconclusive: see the notes."}
    opening = openings.get(outcome, f"The second run is {outcome}.")
    fallen = [_where(row) for row in _gated(summary)[1:] if _outcome(row) == "worse"]
    if fallen and outcome in ("better", "undecided"):
        opening = (
            f"The second run is {'better by the main figure, but ' * (outcome == 'better')}worse {listing(fallen)}."
        )
    sentence = (
        f"{opening} {summary['figure']} "
        f"{summary['condition']} went from {percent(summary['first'])} to {percent(summary['second'])} on "
        f"{counted(count, 'image')}: {points(summary['difference'])} points "
        f"(95% interval {points_span(summary['interval'])}, {p_value(summary['p_mean'])})."
    )
    if (needed := summary["images_needed"]) and not fallen:
        size = "this size" if abs(summary["difference"]) > SMALLEST_OF_INTEREST else "1 point"
        sentence += f" It would take about {needed:,} images to show a difference of {size}."
    return sentence
