"""A study's overlaid curves: against the budget, and against an option that is swept."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from bandprobe.core.errors import InputError
from bandprobe.core.specs import parse_number
from bandprobe.report.study_labels import (
    LABELS,
    TARGET,
    Chart,
    Row,
    as_standing,
    estimate_of,
    grouped,
    name_of,
    norm_name,
    rate_name,
    subject_keys,
    titled,
    varying,
)
from bandprobe.report.tables import Rate

MAX_LINES, MAX_PANELS = 12, 6  # past these a chart stops being read
_OPTION = re.compile(r"\b(\w+)=(-?[\d.]+(?:e-?\d+)?(?:/[\d.]+)?)(?=[,)])")
_SIZE = re.compile(r"^(low|mid|high|random|resize|blur|equal_ring)\((?=[\d.]+[,)])")


def against_budget(standings: list[Row], baseline: Mapping[str, str]) -> Iterator[Chart]:
    """A line for each model or defence, or whatever else the grid compares."""
    for own in grouped([each for each in standings if each["measure"] != "distance"], ("measure",)).values():
        keys = subject_keys(standings, baseline)
        others = varying(own, [key for key in LABELS if key not in (*keys, "eps")])
        panels = []
        for rows in grouped(own, others).values():
            lines = {
                name_of(each[0], keys): _line(each, [row["eps"] for row in each])
                for each in grouped(rows, keys).values()
            }
            if varying(rows, ["eps"]) and len(lines) <= MAX_LINES:
                for each in grouped(rows, keys).values() if own[0]["measure"] == "accuracy" else ():
                    if min(row["eps"] for row in each) > 0:
                        clean = Rate.of(each[0]["clean_accuracy"], each[0]["images"])
                        lines[name_of(each[0], keys)].append([0.0, *clean, False])
                axis = f"Budget \N{GREEK SMALL LETTER EPSILON} ({norm_name(rows[0]['norm'])})"
                panels.append({"title": name_of(rows[0], others), "lines": lines, "axis": axis})
        if 0 < len(panels) <= MAX_PANELS:
            title = titled(f"{rate_name(own).capitalize()} against the budget", own, [*keys, *others, "eps", "norm"])
            yield Chart(title, "curves", {"panels": panels, "rate": rate_name(own), "pixels": True}, _note(own))


def against_distance(standings: list[Row], baseline: Mapping[str, str]) -> Iterator[Chart]:
    """The same from distances, which give the accuracy at every budget."""
    for (norm,), own in grouped([each for each in standings if each["measure"] == "distance"], ("norm",)).items():
        keys = subject_keys(standings, baseline)
        others = varying(own, [key for key in LABELS if key not in keys])
        panels = [
            {
                "title": name_of(rows[0], others),
                "lines": {
                    name_of(each, keys) + " (inconclusive)" * each["inconclusive"]: each["curve"] for each in rows
                },
            }
            for rows in grouped(own, others).values()
        ]
        rate = "robust accuracy" if all(each["robustness"] for each in own) else "accuracy under attack"
        rate = rate if {each["targets"] for each in own} == {"none"} else "right and not sent to the target"
        if len(panels) <= MAX_PANELS and len(own) <= MAX_LINES * len(panels):
            title = titled(f"{rate.capitalize()} at every budget", own, [*keys, *others])
            yield Chart(title, "steps", {"panels": panels, "rate": rate, "norm": norm}, _note(own, points=False))


def against_options(rows: list[Row], standings: list[Row]) -> Iterator[Chart]:
    """For the defences, attacks or bands whose labels differ in one number."""
    for axis in ("defense", "attack", "band"):
        every = (
            standings
            if standings and axis in standings[0]
            else [as_standing(row) | row.get("of_all_images", {}) for row in rows]
        )
        if axis == "band":  # at a budget, bands have a chart of their own
            every = [each | {"band": _SIZE.sub(_named_size, each["band"])} for each in every if each["eps"] is None]
        for same in grouped(every, ("measure", "norm")).values():
            for (stem, option), own in _sweeps(same, axis).items():
                keys = varying(own, LABELS)
                lines = {
                    name_of(each[0], keys) or "under attack": _line(each, [row["x"] for row in each])
                    for each in grouped(own, keys).values()
                }
                if len(lines) > MAX_LINES:
                    continue
                panel = {
                    "title": "",
                    "lines": lines,
                    "axis": option,
                    "dashed": _clean(own, keys) if axis == "defense" else {},
                }
                title = titled(f"{rate_name(own).capitalize()} against {option} of {stem}", own, [*keys, axis])
                values = {"panels": [panel], "rate": "accuracy" if panel["dashed"] else rate_name(own)}
                values |= {"norm": own[0]["norm"]} if own[0]["measure"] == "distance" else {}
                yield Chart(title, "curves", values | {"pixels": any(row["fraction"] for row in own)}, _note(own))


def _named_size(band: re.Match[str]) -> str:
    return band[0] + {"blur": "sigma=", "equal_ring": "number="}.get(band[1], "n=")


def _sweeps(rows: list[Row], axis: str) -> dict[tuple[str, str], list[Row]]:
    """By part and option, the rows with that option's value as `x`, and taken out of their label."""
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        for match in _OPTION.finditer(label := row[axis]):
            try:
                swept = {"x": parse_number(match[2]), "fraction": "/" in match[2]}
            except InputError:
                continue
            rest = (label[: match.start()] + label[match.end() :]).replace("(, ", "(").replace(", )", ")")
            # Bands of different families share a chart, since they are there to be compared.
            stem = "the band" if axis == "band" and match[1] == "n" else re.sub(r"\([^()]*\)", "", label)
            found[stem, match[1]].append(row | swept | {axis: rest.replace(", ,", ",").replace("()", "")})
    # Of several swept options, the one with most values is the axis, and the others make the lines.
    counts = {key: len({row["x"] for row in own}) for key, own in found.items()}
    best = {stem: (stem, option) for stem, option in sorted(counts, key=counts.__getitem__)}
    return {key: found[key] for key in best.values() if counts[key] > 1}


def _line(rows: list[Row], places: list[float]) -> list[list[Any]]:
    return [[place, *estimate_of(row), row["inconclusive"]] for place, row in zip(places, rows, strict=True)]


def _clean(rows: list[Row], keys: list[str]) -> dict[str, list[tuple[float, float]]]:
    """What the defence costs with no attack."""
    targets = [key for key in keys if key in TARGET]
    if rows[0]["measure"] != "accuracy":
        return {}
    return {
        ", ".join(filter(None, ("clean", name_of(own[0], targets)))): list(
            {row["x"]: row["clean_accuracy"] for row in own}.items()
        )
        for own in grouped(rows, targets).values()
    }


def _note(rows: list[Row], points: bool = True) -> str:
    """`points` says that each row is one point of the chart."""
    said = {
        "Shading is the 95% interval.": True,
        "Each image counts by its worst case over the attacks.": any(row.get("attacks", 1) > 1 for row in rows),
        "A cross marks a figure that is inconclusive.": points and any(row["inconclusive"] for row in rows),
        "Infinite medians are not drawn.": points and any(row["value"] is None for row in rows),
    }
    return " ".join(sentence for sentence, applies in said.items() if applies)
