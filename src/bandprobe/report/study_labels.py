"""Grouping a study's rows by their labels, and naming them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bandprobe.core.specs import show_pixels
from bandprobe.report.tables import Estimate, Inconclusive, Length, Rate

Row = dict[str, Any]
LABELS = {
    "model": "Model", "defense": "Defence", "source": "Source", "attack": "Attack", "eps": "eps", "norm": "Norm",
    "targets": "Targets", "band": "Band",
}  # fmt: skip
TARGET, ATTACK = ("model", "defense"), ("attack", "eps", "norm", "targets")


@dataclass(frozen=True)
class Chart:
    title: str
    drawer: str
    values: dict[str, Any]
    note: str = ""


def grouped(rows: Iterable[Row], keys: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def varying(rows: list[Row], keys: Iterable[str]) -> list[str]:
    """Those of the keys that the rows have, and differ in."""
    return [key for key in keys if key in rows[0] and len({row[key] for row in rows}) > 1]


def pooled_keys(baseline: Mapping[str, str]) -> tuple[str, ...]:
    """The labels over which the worst case is taken: none, unless models or defences are what is compared."""
    return ("source", "attack") if set(baseline) <= set(TARGET) else ()


def subject_keys(standings: list[Row], baseline: Mapping[str, str]) -> list[str]:
    """The labels that name what is compared."""
    compared = [key for key in LABELS if key in (TARGET if pooled_keys(baseline) else baseline)]
    return varying(standings, compared) or list(baseline) or ["model", "defense"]


def shown(row: Row, key: str) -> str:
    return "none" if row[key] is None else show_pixels(row[key]) if key == "eps" else str(row[key])


def norm_name(norm: str) -> str:
    return "L-inf" if norm == "linf" else norm.upper()


def name_of(row: Row, keys: Sequence[str]) -> str:
    forms: dict[str, Callable[[str], str]] = {
        "eps": lambda eps: "" if eps == "none" else f"eps {eps}",
        "norm": lambda norm: "" if norm == "linf" and row.get("eps") is not None else norm_name(norm),
        "targets": lambda kind: "" if kind == "none" else f"{kind} targets".replace("data targets", "targeted"),
        "defense": lambda name: "" if name == "none" else f"behind {name}",
        "band": lambda name: "no band" if name == "none" else name,
        "source": lambda name: name if name.endswith("-box") else f"from {name}",
    }
    if list(keys) == ["defense"]:
        return "no defence" if row["defense"] == "none" else str(row["defense"])
    text = ", ".join(filter(None, (forms.get(key, str)(shown(row, key)) for key in keys if key in row)))
    return text.replace(", behind", " behind")


def titled(title: str, rows: list[Row], named: Iterable[str]) -> str:
    """With the labels that all rows share."""
    free = rows[0]["band"] == "none"
    fixed = name_of(rows[0], [key for key in LABELS if key not in {*named, *["band"] * free}])
    return f"{title}: {fixed}{', ' if fixed else ''}{rows[0]['images']:,} images"


def rate_name(standings: list[Row]) -> str:
    """Of standings with one measure."""
    if standings[0]["measure"] != "accuracy":
        return "targeted success" if standings[0]["measure"] == "success" else "median distance"
    return "robust accuracy" if all(each["robustness"] for each in standings) else "accuracy under attack"


def estimate_of(standing: Row) -> Estimate:
    if standing["measure"] == "distance":
        return Length.of(standing["value"], standing["interval"], standing["norm"])
    return Rate(standing["value"], *standing["interval"])


def cell_of(standing: Row) -> Estimate | Inconclusive:
    return Inconclusive(estimate_of(standing)) if standing["inconclusive"] else estimate_of(standing)


def as_standing(row: Row) -> Row:
    """A single cell's row, with the keys that a standing has."""
    if row["eps"] is None:
        median = {"value": row["median_distance"], "interval": row["distance_interval"]}
        return row | median | {"measure": "distance", "robustness": False}
    if row["targets"] == "none":
        return row | {"measure": "accuracy", "value": row["robust_accuracy"], "robustness": False}
    value, *interval = Rate.of(row["attack_success"], row["images"])
    return row | {"measure": "success", "value": value, "interval": interval, "robustness": False}
