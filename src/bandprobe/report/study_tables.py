"""Arranging a study's rows into the tables and charts that suit each grid."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.core.specs import parse_spec, show_pixels
from bandprobe.report.tables import Rate, Table

Row = dict[str, Any]
_LABELS = {
    "model": "Model", "defense": "Defence", "source": "Source", "attack": "Attack", "eps": "eps", "norm": "Norm",
    "targets": "Targets", "band": "Band",
}  # fmt: skip
_TARGET, _ATTACK = ("model", "defense"), ("attack", "eps", "norm", "targets")
# Past these a page stops being read, and drawing it takes long. The tables always hold everything.
MAX_CHARTS, MAX_PANELS, MAX_COLUMNS, MAX_SIDE, MAX_PRINTED = 24, 12, 6, 16, 40


@dataclass(frozen=True)
class Chart:
    title: str
    drawer: str
    values: dict[str, Any]


def sections(summary: dict[str, Any]) -> dict[str, list[Chart | Table]]:
    """For each grid, what to show of it."""
    found: dict[str, list[Chart | Table]] = {}
    charts = 0
    for (name,), rows in _grouped(summary["rows"], ("grid",)).items():
        parts = [*_sweeps(rows), *_matrices(rows), *_distributions(rows)][: max(0, MAX_CHARTS - charts)]
        charts += len(parts)
        found[name] = [*parts, *_defense_table(rows), _full_table(rows)]
    return found


def study_text(summary: dict[str, Any]) -> str:
    lines = [f"{printable(summary['title'])}: {summary['finished']:,} of {summary['cells']:,} cells are finished."]
    for (name,), rows in _grouped(summary["rows"], ("grid",)).items():
        table = _full_table(rows).text() if len(rows) <= MAX_PRINTED else f"  {len(rows):,} rows: see the report."
        lines += ["", printable(name), table]
    notes = [f"Failed: {failure_name(each)}: {each['failure']}" for each in summary["failures"]]
    notes += [f"Note: {warning}" for warning in summary["warnings"]]
    return "\n".join([*lines, *([""] if notes else []), *map(printable, notes[:MAX_PRINTED])])


def failure_name(failure: Row) -> str:
    return ", ".join(filter(None, [failure["grid"], _name(failure, tuple(_LABELS)), f"seed {failure['seed']}"]))


def target_name(row: Row) -> str:
    return _name(row, _TARGET)


def _grouped(rows: Iterable[Row], keys: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def _varying(rows: list[Row], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows}) > 1]


def _shown(row: Row, key: str) -> str:
    return show_pixels(row[key]) if key == "eps" else str(row[key])


def _name(row: Row, keys: Sequence[str]) -> str:
    forms: dict[str, Callable[[str], str]] = {
        "eps": "eps {}".format,
        "norm": lambda norm: "L2" if norm == "l2" else "",
        "targets": lambda kind: "" if kind == "none" else f"{kind} targets".replace("data targets", "targeted"),
        "defense": lambda name: "" if name == "none" else f"behind {name}",
        "band": lambda name: "no band" if name == "none" else name,
        "source": lambda name: name if name.endswith("-box") else f"from {name}",
    }
    text = ", ".join(filter(None, (forms.get(key, str)(_shown(row, key)) for key in keys)))
    return text.replace(", behind", " behind")


def _success(rows: list[Row]) -> Rate:
    return Rate.of(fmean(row["attack_success"] for row in rows), rows[0]["images"])


def _family_and_size(row: Row) -> tuple[str, float] | None:
    spec = parse_spec(row["band_spec"]) if row["band_spec"] and not row["band_spec"].startswith("mask") else None
    return (spec.name, spec.args[0]) if spec else None


def _sweeps(rows: list[Row]) -> Iterator[Chart]:
    """Success against band size: for each pair of source and target if they are few, and their mean if it has sense."""
    points = set(filter(None, map(_family_and_size, rows)))
    if len(points) == len({family for family, _ in points}):
        return
    pair = (*_TARGET, "source")
    pairs = _grouped(rows, pair)
    shown = {_name(own[0], pair): own for own in pairs.values()} if len(pairs) <= 4 else {}
    means = {
        "transfers between different models": [
            row for row in rows if row["source"] != "white-box" and not row["own_source"]
        ],
        "grey-box targets": [row for row in rows if row["source"] == "grey-box"],
        "white-box targets": [row for row in rows if row["source"] == "white-box"],
    }
    for setting, own in means.items():
        groups = _grouped(own, pair)
        if len(groups) == 1:
            shown.setdefault(_name(own[0], pair), own)
        elif len(set(map(len, groups.values()))) == 1 and (len(pairs) > 4 or setting != "white-box targets"):
            shown[f"the mean over {len(groups)} {setting}"] = own
    for name, own in shown.items():
        panels = [panel for group in _grouped(own, _ATTACK).values() for panel in _sweep_panels(group)]
        if panels:
            yield Chart(f"Success against band size: {name}", "sweep", {"panels": panels[:MAX_PANELS]})


def _sweep_panels(rows: list[Row]) -> Iterator[dict[str, Any]]:
    lines: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    by_point = _grouped([row | {"point": _family_and_size(row)} for row in rows if row["band_spec"]], ("point",))
    for (point,), own in by_point.items():
        if point:
            lines[point[0]].append((point[1], *_success(own)))
    free = [row for row in rows if not row["band_spec"]]
    common = {"title": _name(rows[0], _ATTACK), "levels": {"no band": _success(free)} if free else {}}
    blur = lines.pop("blur", None)
    if lines:
        yield {**common, "lines": lines, "axis": "Band size n"}
    if blur:
        yield {**common, "lines": {"blur": blur}, "axis": "Blur's sigma (pixels)"}


def _matrices(rows: list[Row]) -> Iterator[Chart]:
    rows = [row for row in rows if row["source"] != "white-box"]
    sources, targets = _grouped(rows, ("source",)), _grouped(rows, _TARGET)
    settings = _grouped(rows, (*_ATTACK, "band"))
    if set(sources) <= {("grey-box",)} or not 1 < len(targets) <= MAX_SIDE or len(sources) > MAX_SIDE:
        return
    if len(settings) > MAX_PANELS:
        return
    plain, relative = [], []
    for own in settings.values():
        found = {((row["source"],), (row["model"], row["defense"])): row["attack_success"] for row in own}
        rates = [[found.get((source, target)) for target in targets] for source in sources]
        changes = [[rate / line[0] - 1 if line[0] and rate is not None else None for rate in line] for line in rates]
        title = _name(own[0], (*_ATTACK, "band"))
        plain.append({"title": title, "rates": rates})
        relative.append({"title": title, "rates": changes})
    columns = [_name(own[0], _TARGET) for own in targets.values()]
    common = {"rows": [source for (source,) in sources], "columns": columns}
    yield Chart("Success from each source on each target", "matrices", {**common, "panels": plain, "relative": False})
    title = f"Relative difference from the success on {columns[0]}"
    yield Chart(title, "matrices", {**common, "panels": relative, "relative": True})


def _distributions(rows: list[Row]) -> Iterator[Chart]:
    for own in _grouped([row for row in rows if "scores" in row], _TARGET).values():
        keys, first = _varying(own, _LABELS) or ["attack"], own[0]["scores"]
        histograms = {"clean": first["clean_score"]} | {_name(row, keys): row["scores"]["score"] for row in own[:12]}
        values = {"detector": first["detector"], "histograms": histograms}
        yield Chart(f"Scores of the images that {_name(own[0], _TARGET)} gets right", "distributions", values)


def _defense_table(rows: list[Row]) -> Iterator[Table]:
    keys = _varying(rows, ("source", *_ATTACK, "band")) or ["source"]
    targets, settings = _grouped(rows, _TARGET), _grouped(rows, keys)
    if len(targets) < 2 or len(settings) > MAX_COLUMNS:
        return
    lines = []
    for target, own in targets.items():
        found = {tuple(row[key] for key in keys): row for row in own}
        rates = [_accuracy(found[setting]) if setting in found else "" for setting in settings]
        lines.append([*target, Rate.of(own[0]["clean_accuracy"], own[0]["images"]), *rates])
    header = ["Model", "Defence", "Clean", *(_name(own[0], keys) or "untargeted" for own in settings.values())]
    yield Table(_titled("Accuracy of each model and defence", rows, [*_TARGET, *keys]), header, lines, 2)


def _accuracy(row: Row) -> Rate | str:
    rate = Rate(row["robust_accuracy"], *row["interval"])
    return f"inconclusive: {rate}" if row["inconclusive"] else rate


def _full_table(rows: list[Row]) -> Table:
    keys = _varying(rows, _LABELS) or ["model"]
    columns: dict[str, Callable[[Row], Any]] = {
        "Clean": lambda row: f"{row['clean_accuracy']:.1%}",
        "Accuracy under attack": _accuracy,
        "Success": lambda row: _success([row]),
    }
    if any(len(row["seeds"]) > 1 for row in rows):
        columns["Over seeds"] = lambda row: f"{min(row['seeds']):.1%} to {max(row['seeds']):.1%} ({len(row['seeds'])})"
    if any("against_no_band" in row for row in rows):
        columns["Against no band"] = _difference
    if any("scores" in row for row in rows):
        columns["Median score"] = _median_score
    lines = [[*(_shown(row, key) for key in keys), *(cell(row) for cell in columns.values())] for row in rows]
    return Table(_titled("Every cell", rows, keys), [*(_LABELS[key] for key in keys), *columns], lines, len(keys))


def _titled(title: str, rows: list[Row], shown: list[str]) -> str:
    """With the labels that all rows share."""
    fixed = _name(rows[0], [key for key in _LABELS if key not in shown])
    return f"{title}: {fixed}{', ' if fixed else ''}{rows[0]['images']:,} images"


def _difference(row: Row) -> str:
    test = row.get("against_no_band")
    return f"{100 * (test['first'] - test['second']):+.1f} points, p = {test['p']:.2g}" if test else ""


def _median_score(row: Row) -> str:
    before, after = (row["scores"][key]["median"] for key in ("clean_score", "score"))
    return "" if before is None or after is None else f"{before:.2f} to {after:.2f}"
