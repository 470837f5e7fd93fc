"""Arranging a study's rows into the tables and charts that suit each grid."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.core.specs import parse_spec
from bandprobe.report.study_conclusions import tests_tables
from bandprobe.report.study_curves import against_budget, against_distance, against_options
from bandprobe.report.study_labels import (
    ATTACK,
    LABELS,
    TARGET,
    Chart,
    Row,
    as_standing,
    cell_of,
    grouped,
    name_of,
    rate_name,
    shown,
    titled,
    varying,
)
from bandprobe.report.tables import Inconclusive, Rate, Table

# Past these a page stops being read, and drawing it takes long. The tables always hold everything.
MAX_CHARTS, MAX_PANELS, MAX_COLUMNS, MAX_SIDE, MAX_PRINTED = 24, 12, 8, 16, 40
_BAND_AXES = {
    **dict.fromkeys(("low", "mid", "high", "random", "resize"), "Band size n"),
    "blur": "Blur's sigma (pixels)",
    "ring": "The ring's outer edge",
    "equal_ring": "Ring, from low to high frequencies",
}
_SUBJECTS = {
    "accuracy": "Accuracy, clean and under attack, of",
    "success": "Targeted success on",
    "distance": "Median distance, with wrong images as 0, for",
}


def sections(summary: dict[str, Any]) -> dict[str, list[Chart | Table]]:
    """For each grid, what to show of it."""
    found: dict[str, list[Chart | Table]] = {}
    charts = 0
    for (name,), rows in grouped(summary["rows"], ("grid",)).items():
        standings = [each for each in summary["standings"] if each["grid"] == name]
        baseline = summary["grids"][name]["baseline"]
        budgeted = [row for row in rows if row["eps"] is not None]
        parts = [
            *against_budget(standings, baseline), *against_distance(standings, baseline),
            *against_options(rows, standings), *_sweeps(budgeted), *_matrices(budgeted), *_distributions(rows),
        ][: max(0, MAX_CHARTS - charts)]  # fmt: skip
        charts += len(parts)
        found[name] = [*parts, *_defense_tables(rows, standings), *tests_tables(standings, baseline), _full_table(rows)]
    return found


def study_text(summary: dict[str, Any]) -> str:
    lines = [f"{printable(summary['title'])}: {summary['finished']:,} of {summary['cells']:,} cells are finished."]
    for (name,), rows in grouped(summary["rows"], ("grid",)).items():
        table = _full_table(rows).text() if len(rows) <= MAX_PRINTED else f"  {len(rows):,} rows: see the report."
        concluded = textwrap.wrap(printable(" ".join(summary["conclusions"][name])), 100)
        lines += ["", printable(name), table, *([""] if concluded else []), *concluded]
    notes = [f"Failed: {failure_name(each)}: {each['failure']}" for each in summary["failures"]]
    notes += [f"Note: {warning}" for warning in summary["warnings"]]
    return "\n".join([*lines, *([""] if notes else []), *map(printable, notes[:MAX_PRINTED])])


def failure_name(failure: Row) -> str:
    return ", ".join(filter(None, [failure["grid"], name_of(failure, tuple(LABELS)), f"seed {failure['seed']}"]))


def target_name(row: Row) -> str:
    return name_of(row, TARGET)


def _success(rows: list[Row]) -> Rate:
    return Rate.of(fmean(row["attack_success"] for row in rows), rows[0]["images"])


def _family_and_size(row: Row) -> tuple[str, float] | None:
    if (family := (row["band_spec"] or "").partition("(")[0]) not in _BAND_AXES:
        return None
    return family, parse_spec(row["band_spec"]).args[family == "ring"]


def _sweeps(rows: list[Row]) -> Iterator[Chart]:
    """Success against band size: for each pair of source and target if they are few, and their mean if it has sense."""
    points = set(filter(None, map(_family_and_size, rows)))
    if len(points) == len({family for family, _ in points}):
        return
    pair = (*TARGET, "source")
    pairs = grouped(rows, pair)
    charted = {name_of(own[0], pair): own for own in pairs.values()} if len(pairs) <= 4 else {}
    means = {
        "transfers between different models": [
            row for row in rows if row["source"] not in ("white-box", "black-box") and not row["own_source"]
        ],
        "grey-box targets": [row for row in rows if row["source"] == "grey-box"],
        "white-box targets": [row for row in rows if row["source"] == "white-box"],
    }
    for setting, own in means.items():
        groups = grouped(own, pair)
        if len(groups) == 1:
            charted.setdefault(name_of(own[0], pair), own)
        elif len(set(map(len, groups.values()))) == 1 and (len(pairs) > 4 or setting != "white-box targets"):
            charted[f"the mean over {len(groups)} {setting}"] = own
    for name, own in charted.items():
        panels = [panel for group in grouped(own, ATTACK).values() for panel in _sweep_panels(group)]
        if panels:
            yield Chart(f"Attack success against band size: {name}", "sweep", {"panels": panels[:MAX_PANELS]})


def _sweep_panels(rows: list[Row]) -> Iterator[dict[str, Any]]:
    lines: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    by_point = grouped([row | {"point": _family_and_size(row)} for row in rows if row["band_spec"]], ("point",))
    for (point,), own in by_point.items():
        if point:
            lines[point[0]].append((point[1], *_success(own)))
    free = [row for row in rows if not row["band_spec"]]
    common = {"title": name_of(rows[0], ATTACK), "levels": {"no band": _success(free)} if free else {}}
    for axis in dict.fromkeys(_BAND_AXES.values()):
        if drawn := {family: points for family, points in lines.items() if _BAND_AXES[family] == axis}:
            yield {**common, "lines": drawn, "axis": axis}


def _matrices(rows: list[Row]) -> Iterator[Chart]:
    rows = [row for row in rows if row["source"] not in ("white-box", "black-box")]
    sources, targets = grouped(rows, ("source",)), grouped(rows, TARGET)
    settings = grouped(rows, (*ATTACK, "band"))
    if set(sources) <= {("grey-box",)} or not 1 < len(targets) <= MAX_SIDE or len(sources) > MAX_SIDE:
        return
    if len(settings) > MAX_PANELS:
        return
    plain, relative = [], []
    for own in settings.values():
        found = {((row["source"],), (row["model"], row["defense"])): row["attack_success"] for row in own}
        rates = [[found.get((source, target)) for target in targets] for source in sources]
        changes = [[rate / line[0] - 1 if line[0] and rate is not None else None for rate in line] for line in rates]
        title = name_of(own[0], (*ATTACK, "band"))
        plain.append({"title": title, "rates": rates})
        relative.append({"title": title, "rates": changes})
    columns = [name_of(own[0], TARGET) for own in targets.values()]
    common = {"rows": [source for (source,) in sources], "columns": columns}
    yield Chart(
        "Attack success from each source on each target", "matrices", {**common, "panels": plain, "relative": False}
    )
    title = f"Relative difference from the attack success on {columns[0]}"
    yield Chart(title, "matrices", {**common, "panels": relative, "relative": True})


def _distributions(rows: list[Row]) -> Iterator[Chart]:
    for own in grouped([row for row in rows if "scores" in row], TARGET).values():
        keys, first = varying(own, LABELS) or ["attack"], own[0]["scores"]
        histograms = {"clean": first["clean_score"]} | {name_of(row, keys): row["scores"]["score"] for row in own[:12]}
        values = {"detector": first["detector"], "histograms": histograms}
        yield Chart(f"Scores of the images that {name_of(own[0], TARGET)} gets right", "distributions", values)


def _defense_tables(rows: list[Row], standings: list[Row]) -> Iterator[Table]:
    """A row for each model and defence, and a column for each attack, or for the worst case if those are too many."""
    for (measure,), cells in grouped(map(as_standing, rows), ("measure",)).items():
        worst = [each for each in standings if each["measure"] == measure]
        worst = worst if any(each["attacks"] > 1 for each in worst) else []
        if measure == "distance":  # a cell's own median leaves out the wrong images, which is no way to rank models
            cells = [each | each["of_all_images"] for each in cells]
        keys = varying(cells, ("source", *ATTACK, "band")) or ["source"]
        threat = [key for key in keys if key not in ("source", "attack")]
        attacks = [(name_of(own[0], keys) or "untargeted", own) for own in grouped(cells, keys).values()]
        pooled = [(name_of(own[0], threat), own) for own in grouped(worst, threat).values()]
        columns = attacks + [(f"Worst case{', ' * bool(name)}{name}", own) for name, own in pooled]
        name = _SUBJECTS[measure]
        if len(columns) > MAX_COLUMNS and pooled:
            columns, name = pooled, f"Worst-case {rate_name(worst)} {name.split()[-1]}"
        targets, labels = grouped(cells, TARGET), varying(cells, TARGET)
        if len(targets) < 2 or len(columns) > MAX_COLUMNS:
            continue
        found = [{target: cell_of(each[0]) for target, each in grouped(own, TARGET).items()} for _, own in columns]
        lines = [
            [*(own[0][key] for key in labels), Rate.of(own[0]["clean_accuracy"], own[0]["images"]),
             *(column.get(target, "") for column in found)]
            for target, own in targets.items()
        ]  # fmt: skip
        header = [*(LABELS[key] for key in labels), "Clean accuracy", *(heading for heading, _ in columns)]
        title = titled(f"{name} each {' and '.join(LABELS[key].lower() for key in labels)}", cells, [*labels, *keys])
        note = "The worst case is taken for each image, over all the attacks." * bool(pooled)
        table = Table(title, header, lines, len(labels), note=note).with_best([len(labels)])
        yield table.with_best(range(len(labels) + 1, len(header)), min if measure == "success" else max)


def _accuracy(row: Row) -> Rate | Inconclusive:
    rate = Rate(row["robust_accuracy"], *row["interval"])
    return Inconclusive(rate) if row["inconclusive"] else rate


def _full_table(rows: list[Row]) -> Table:
    keys = varying(rows, LABELS) or ["model"]
    columns: dict[str, Callable[[Row], Any]] = {"Clean accuracy": lambda row: f"{row['clean_accuracy']:.1%}"}

    def add(heading: str, cell: Callable[[Row], Any], distances: bool = False) -> None:
        """A column that only cells with a budget have, or only those with none."""
        if any((row["eps"] is None) == distances for row in rows):
            columns[heading] = lambda row: cell(row) if (row["eps"] is None) == distances else ""

    add("Accuracy under attack", _accuracy)
    add("Attack success", lambda row: _success([row]))
    add("Median distance of those right", lambda row: cell_of(as_standing(row)), distances=True)
    add("Never fooled", lambda row: row["unfooled"], distances=True)
    if any(len(row["seeds"]) > 1 for row in rows):
        add(
            "Success over seeds",
            lambda row: f"{min(row['seeds']):.1%} to {max(row['seeds']):.1%} ({len(row['seeds'])})",
        )
    if any("against_no_band" in row for row in rows):
        columns["Success against no band"] = _difference
    if any("scores" in row for row in rows):
        columns["Median score"] = _median_score
    lines = [[*(shown(row, key) for key in keys), *(cell(row) for cell in columns.values())] for row in rows]
    return Table(titled("Every cell", rows, keys), [*(LABELS[key] for key in keys), *columns], lines, len(keys))


def _difference(row: Row) -> str:
    test = row.get("against_no_band")
    return f"{100 * (test['first'] - test['second']):+.1f} points, p = {test['p']:.2g}" if test else ""


def _median_score(row: Row) -> str:
    before, after = (row["scores"][key]["median"] for key in ("clean_score", "score"))
    return "" if before is None or after is None else f"{before:.2f} to {after:.2f}"
