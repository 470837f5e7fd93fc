"""From per-image columns to figures, remarks and tables."""

import importlib.metadata
import platform
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from bandprobe.attacks.escalation import BY_SCORES
from bandprobe.attacks.evidence import BLACK_BOX
from bandprobe.core.files import FORMAT
from bandprobe.core.findings import Finding
from bandprobe.core.statistics import rate_interval
from bandprobe.core.version import VERSION
from bandprobe.engine.shard import Columns, Shard
from bandprobe.results.distances import distance_figures
from bandprobe.results.queries import query_figures
from bandprobe.results.summary import Summary
from bandprobe.results.verdict import verdict_of
from bandprobe.results.weak_spots import weak_spots
from bandprobe.threat.threat import Threat

_SHOWN = (
    "id", "name", "label", "target", "clean_prediction", "prediction", "clean", "robust", "reached", "clean_rejected",
    "rejected", "clean_accepted_wrong", "accepted_wrong", "distance", "leak", "found_by", "undefended", "oblivious",
    "queries", "saved", "saved_distance", "clean_score", "score",
)  # fmt: skip
_REMARKS = {
    "no_labels": "The data has no labels, so the model's own predictions on the clean images stand in for them.",
    "nothing_right": "No clean image was classified correctly, so there was nothing to attack.",
    "target_is_label": "{} images had their own label as the target. They were left out of the success rate.",
    "repeated_images": "{} images repeat earlier ones. The intervals also cover the rates with each counted once.",
    "nan_scores": "The model returned NaN for {} images, which count as wrong.",
    "saved_outside_budget": "{} saved images exceed the budget: it is smaller than their distance to the file's grid.",
    "weak_bare_model": "The bare classifier is much less accurate than the whole model, so the undefended figure means "
    "little. Does it take [0, 1] images itself?",
}


def summarise(whole: Shard, threats: tuple[Threat, ...], described: dict[str, Any]) -> Summary:
    """`described` holds the run's settings and command."""
    columns, first = whole.columns, distinct(whole.columns)
    baselines = [name for name in ("undefended_clean", "undefended", "oblivious") if name in columns]
    parts: dict[str, Any] = {"baselines": {name: rate_of(columns[name], first) for name in baselines}}
    if len(threats) > 1:
        parts["curve"] = [
            {"eps": each.eps, **rate_of(row, first)} for each, row in zip(threats, columns["curve"].T, strict=True)
        ]
    if threats[-1].eps is None:
        parts["distances"] = distance_figures(columns, first, threats[-1].norm)
    if cap := described["settings"]["queries"]:
        parts["queries"] = query_figures(columns, cap, None if threats[-1].eps is None else rates)
    median = parts.get("distances", {}).get("median")
    held = columns["robust"] if median is None else (columns["distance"] > median).astype(float)
    parts["weak_spots"] = weak_spots(columns, held) | {"overall": _mean(held)}
    if threats[-1].band and (moved := (columns["distance"] > 0) & (columns["distance"] < np.inf)).any():
        parts["leak"] = {"mean": _mean(columns["leak"][moved]), "max": float(columns["leak"].max())}
    if described["settings"]["reject"] is not None:
        parts["answers"] = {"clean": _answers(columns, "clean_"), "attacked": _answers(columns, "")}
    random = described["settings"]["judge_draws"] > 1 or any(each.code == "random" for each in whole.findings)
    if random and threats[-1].eps is not None:
        parts["every_draw"] = rate_of(columns["every_draw"], first)
    if len(first) < len(columns["id"]):
        parts["distinct"] = {"images": len(first), **rate_of(columns["robust"][first], np.arange(len(first)))}
    parts["gradient_free_search"] = searched_blindly(whole)
    checks = dict.fromkeys(name for name, _ in whole.evidence)
    counts = {name: (whole.evidence[name, True], whole.evidence[name, False]) for name in checks}
    parts["evidence"] = [
        {"name": name, "images": yes, "of": yes + no} for name, (yes, no) in counts.items() if yes + no
    ]
    if described["settings"]["save_images"]:
        parts["saved_accuracy"] = _mean(columns["saved"])
    summary = Summary(
        kind="evaluation", **rates(columns), labelled=whole.labelled, threat=str(threats[-1]), **parts, **described,
        stages=_stages(columns, whole.stages), **common(whole, findings_of(whole, threats[-1].eps is not None)),
    )  # fmt: skip
    summary.verdict = verdict_of(summary)
    return summary


def common(whole: Shard, findings: list[Finding]) -> dict[str, Any]:
    """What the summary of every kind of run holds."""
    return {
        "format": FORMAT, "inconclusive": any(each.inconclusive for each in findings),
        "findings": list(map(asdict, findings)), "warnings": list(map(str, findings)), "versions": versions(),
        "passes": {kind: whole.passes[kind] for kind in ("forward", "backward")}, "seconds": round(whole.seconds, 3),
    }  # fmt: skip


def searched_blindly(whole: Shard) -> bool:
    """Whether auto got as far as a search that needs no gradient."""
    by_scores = any(BY_SCORES in name and spent for name, spent in whole.stages.items())
    return by_scores or bool(whole.evidence[BLACK_BOX, True] + whole.evidence[BLACK_BOX, False])


def rates(columns: Columns) -> dict[str, Any]:
    return {
        "images": len(columns["clean"]),
        "clean_accuracy": _mean(columns["clean"]),
        "robust_accuracy": _mean(columns["robust"]),
        "success_rate": _success_rate(columns),
        "interval": list(rate_interval(columns["robust"], distinct(columns))),
    }


def findings_of(whole: Shard, one_rate: bool = False) -> list[Finding]:
    """With `one_rate`, the run's figure is the mean of its column `robust`."""
    columns, clean = whole.columns, whole.columns["clean"]
    same = int(np.sum(columns.get("target", -1) == columns["label"]))
    outside, unreadable = (int(np.sum(columns.get(name, 0))) for name in ("outside_budget", "unreadable"))
    applies = {
        "no_labels": not whole.labelled, "nothing_right": not clean.any(), "target_is_label": same,
        "repeated_images": len(clean) - len(distinct(columns)), "nan_scores": unreadable,
        "saved_outside_budget": outside,
        "weak_bare_model": columns.get("undefended_clean", clean).mean() < 0.8 * clean.mean(),
    }  # fmt: skip
    texts = {code: _REMARKS[code].format(count) for code, count in applies.items() if count}
    if one_rate and "repeated_images" in texts:
        once = columns["robust"][distinct(columns)]
        texts["repeated_images"] += f" On the {len(once):,} distinct images, the figure is {_mean(once):.1%}."
    return [*whole.findings, *(Finding(*each) for each in texts.items())]


def image_rows(columns: Columns) -> dict[str, list[Any]]:
    table = {name: columns[name] for name in _SHOWN if name in columns}
    table["found_by"] = np.where(table["robust"] < table["clean"], table["found_by"], "")
    return {name: short(values) for name, values in table.items()}


def short(values: np.ndarray) -> list[Any]:
    """Floats to the seven digits that they have, and whole ones without a point."""
    if values.dtype.kind != "f":
        return list(values.tolist())
    return [int(value) if value.is_integer() else float(f"{value:.7g}") for value in values.tolist()]


def versions() -> dict[str, str]:
    found = {"bandprobe": VERSION, "python": platform.python_version()}
    for package in ("torch", "torchvision", "timm", "transformers", "numpy", "pillow"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def distinct(columns: Columns) -> np.ndarray:
    """The first row of each image. A repeated image tells nothing new, so it must not narrow an interval."""
    return np.unique(columns.get("digest", np.arange(len(columns["clean"]))), return_index=True)[1]


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64))


def rate_of(scores: np.ndarray, distinct: np.ndarray) -> dict[str, Any]:
    """Over all rows, with an interval that repeated images neither narrow nor move away from the `distinct` ones'."""
    return {"accuracy": _mean(scores), "interval": list(rate_interval(scores, distinct))}


def _answers(columns: Columns, prefix: str) -> dict[str, float]:
    shares = {name: _mean(columns[prefix + name]) for name in ("rejected", "accepted_wrong")}
    return {"right": max(0.0, 1 - sum(shares.values())), **shares}


def _success_rate(columns: Columns) -> float:
    eligible = columns["eligible"]
    if not eligible.any():
        return 0.0
    if "reached" in columns:
        return float(np.average(columns["reached"][eligible].astype(float), weights=columns["clean"][eligible]))
    return max(0.0, 1 - _mean(columns["robust"]) / _mean(columns["clean"]))


def _stages(columns: Columns, passes: dict[str, int]) -> list[Any]:
    """What each stage cost, how many images the judge says it broke, and the accuracy left after it."""
    lost, left, stages = (columns["clean"] - columns["robust"]).astype(float), _mean(columns["clean"]), []
    for name, spent in passes.items():
        broke = float(lost[columns["found_by"] == name].sum())
        left -= broke / len(lost)
        stages.append({"name": name, "passes": spent, "broke": broke, "accuracy": max(0.0, left)})
    return stages
