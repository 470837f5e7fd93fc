"""The tables of a comparison, and its figures as text."""

from collections.abc import Sequence
from typing import Any

from bandprobe.report.tables import Difference, Table
from bandprobe.report.wording import p_value, percent

SHOWN_CLASSES = 20
# Two runs always differ in some of these, and no reader needs to be told.
_INCIDENTAL = ("batch_size", "device", "shard_size", "data_fingerprint", "files_fingerprint", "folder_classes")


def points(share: float) -> str:
    return f"{100 * share:+.1f}" if round(100 * share, 1) else "0.0"


def points_span(interval: Sequence[float]) -> str:
    return f"{points(interval[0])} to {points(interval[1])}"


def short_condition(run: dict[str, Any]) -> str:
    """Such as "at L-inf 8/255", without the remark that this budget is the median distance."""
    return str(run["condition"]).partition(", the median")[0]


def _cells(row: dict[str, Any]) -> list[str]:
    return [percent(row["first"]), percent(row["second"])]


def _p(row: dict[str, Any]) -> str:
    return p_value(row["p_mean"]).removeprefix("p").replace(" ", "").removeprefix("=")


def figures(run: dict[str, Any]) -> Table:
    rows = [{**run, "name": f"{run['figure']} {short_condition(run)}"}, *run["parts"]]
    return Table(
        "Differences",
        ["Figure", "First", "Second", "Change, points", "p"],
        [[row["name"], *_cells(row), Difference(row["difference"], *row["interval"]), _p(row)] for row in rows],
        note="The comparison is inconclusive, so these differences show nothing." * run["inconclusive"],
    )


def classes(run: dict[str, Any]) -> Table:
    """With many classes, those that lost the most and those that gained the most."""
    rows = run["classes"]
    if len(rows) > SHOWN_CLASSES:
        rows = [row for row in rows[: SHOWN_CLASSES // 2] + rows[-SHOWN_CLASSES // 2 :] if row["difference"]]
    return Table(
        "Classes",
        ["Class", "Images", "First", "Second", "Change, points", "p"],
        [[row["name"], row["images"], *_cells(row), points(row["difference"]), _p(row)] for row in rows],
    )


def flipped(run: dict[str, Any], which: str) -> Table:
    def state(image: dict[str, Any], side: str) -> str:
        if run["axis"] == "severity" or image[side] % 1:
            return f"{image[side]:.0%} right"
        return "holds" if image[side] else "fooled" if image[f"{side}_clean"] else "wrong when clean"

    rows = [
        [each["name"], each["class"], state(each, "first"), state(each, "second")] for each in run["flipped"][which]
    ]
    return Table(f"Images {which}", ["Image", "Class", "First", "Second"], rows, 2)


def changed_settings(run: dict[str, Any]) -> list[tuple[str, ...]]:
    def text(value: Any) -> str:
        return (
            ", ".join(map(str, value)) or "none" if isinstance(value, list) else "none" if value is None else str(value)
        )

    first, second = (each["settings"] for each in run["runs"])
    rows = [(key, text(first.get(key)), text(second.get(key))) for key in first if key in second]
    return [(key.replace("_", " "), *pair) for key, *pair in rows if pair[0] != pair[1] and key not in _INCIDENTAL]
