"""The tables on an evaluation's page."""

from typing import Any

from bandprobe.core.specs import show_pixels
from bandprobe.report.tables import Rate, Table

SHOWN_CLASSES = 20


def curve_table(record: Any, whole: bool = False) -> Table:
    """At the run's budgets or, for distances, at round ones. `whole` gives every point of the chart, as numbers."""
    points = record.curve or (record.distances.curve if whole else record.distances.marks)
    rows = [[each.eps if whole else show_pixels(each.eps), Rate(each.accuracy, *each.interval)] for each in points]
    return Table("Points of the curve" if whole else "Accuracy against the budget", ["eps", record.curve_name], rows)


def class_table(record: Any) -> Table:
    spots = record.weak_spots
    rows = [
        [each.name, each.images, Rate.of(each.clean_accuracy, each.images), Rate(each.accuracy, *each.interval)]
        for each in spots.classes[:SHOWN_CLASSES]
    ]
    title = (
        "Accuracy per class"
        if len(rows) == len(spots.classes)
        else f"The {len(rows)} weakest of {len(spots.classes):,} classes"
    )
    attacked = f"At {record.length(record.distances.median)}" if record.distances else "Under attack"
    return Table(title, ["Class", "Images", "Clean", attacked], rows)


def confusion_table(record: Any) -> Table:
    spots = record.weak_spots
    rows = [
        [each.label, each.prediction, each.images, f"{each.images / spots.fooled:.0%}"] for each in spots.confusions
    ]
    return Table("Where the errors go", ["Class", "Taken for", "Images", "Of all fooled"], rows, 2)


def answer_table(record: Any) -> Table:
    rows = [
        [
            state.capitalize(),
            *(Rate.of(share, record.images) for share in (each.right, each.rejected, each.accepted_wrong)),
        ]
        for state, each in record.answers.items()
    ]
    return Table("The model's answers", ["Answers", "Right", "Rejected", "Wrong but accepted"], rows)


def band_table(comparison: list[dict[str, Any]]) -> Table:
    rows = [[each["defense"], each["band"], Rate(each["accuracy"], *each["interval"])] for each in comparison]
    return Table("Bands compared", ["Defence", "Band", "Predictions kept"], rows, 2)


def evidence_table(record: Any) -> Table:
    rows = [[each.name, each.images, each.of, f"{each.images / each.of:.1%}"] for each in record.evidence]
    return Table("The evidence", ["Check", "Images", "Of", "Share"], rows)


def effort_table(record: Any) -> Table:
    """With distances every image falls in the end, so what counts is which stage came nearest."""
    header = ["Stage", "Nearest wins" if record.distances else "Images broken", "Passes per image", "Accuracy after"]
    rows = [
        [each.name, f"{round(each.broke, 1):g}", round(each.passes / record.images, 1), f"{each.accuracy:.1%}"]
        for each in record.stages
    ]
    shown = 3 if record.distances else 4
    return Table("Where the effort went", header[:shown], [row[:shown] for row in rows])
