"""From shards to the figures and sentences of `summary.json`."""

import importlib.metadata
import platform
from contextlib import suppress
from typing import Any

import numpy as np

from bandprobe.core.files import FORMAT
from bandprobe.core.statistics import wilson_interval
from bandprobe.core.version import VERSION
from bandprobe.evaluation.shards import Shard
from bandprobe.report.wording import verdict
from bandprobe.threat.threat import Threat

Columns = dict[str, np.ndarray]


def summarise(whole: Shard, threats: list[Threat], settings: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    columns, facts = whole.columns, whole.facts
    summary = {
        "format": FORMAT,
        "kind": "evaluation",
        **rates(columns),
        "inconclusive": bool(facts["doubts"]),
        "labelled": facts["labelled"],
        "threat": str(threats[-1]),
        "warnings": warnings_of(whole, notes),
        "settings": settings,
        "versions": versions(),
        "passes": {kind: facts["passes"].get(kind, 0) for kind in ("forward", "backward")},
        "seconds": round(facts["seconds"], 3),
        "stages": _stages(columns, facts["stages"]),
    }
    if len(threats) > 1:
        summary["curve"] = [
            {"eps": each.eps, **_rate(shares)} for each, shares in zip(threats, columns["curve"].T, strict=True)
        ]
    if threats[-1].band and (moved := columns["distance"] > 0).any():
        summary["leak"] = {"mean": _mean(columns["leak"][moved]), "max": float(columns["leak"].max())}
    if baselines := {
        name: _rate(columns[name]) for name in ("undefended_clean", "undefended", "oblivious") if name in columns
    }:
        summary["baselines"] = baselines
    if "saved" in columns:
        summary["saved_accuracy"] = _mean(columns["saved"])
    return {"verdict": verdict(summary), **summary}


def rates(columns: Columns) -> dict[str, Any]:
    return {
        "images": len(columns["clean"]),
        "clean_accuracy": _mean(columns["clean"]),
        "robust_accuracy": _mean(columns["robust"]),
        "success_rate": _success_rate(columns),
        "interval": _rate(columns["robust"])["interval"],
    }


def warnings_of(whole: Shard, notes: list[str]) -> list[str]:
    return [
        *(f"Inconclusive: {doubt}" for doubt in whole.facts["doubts"]),
        *dict.fromkeys(notes),
        *whole.facts["findings"][:1],
        *_remarks(whole.columns, whole.facts["labelled"], whole.facts["unreadable"]),
    ]


def versions() -> dict[str, str]:
    found = {"bandprobe": VERSION, "python": platform.python_version()}
    for package in ("torch", "torchvision", "timm", "transformers", "numpy", "pillow"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64))


def _rate(shares: np.ndarray) -> dict[str, Any]:
    return {"accuracy": _mean(shares), "interval": list(wilson_interval(_mean(shares), len(shares)))}


def _success_rate(columns: Columns) -> float:
    eligible = columns["eligible"]
    if not eligible.any():
        return 0.0
    if "reached" in columns:
        return float(np.average(columns["reached"][eligible].astype(float), weights=columns["clean"][eligible]))
    return max(0.0, 1 - _mean(columns["robust"]) / _mean(columns["clean"]))


def _stages(columns: Columns, passes: dict[str, int]) -> list[dict[str, Any]]:
    """What each stage cost, how many images the judge says it broke, and the accuracy left after it."""
    lost, left, stages = (columns["clean"] - columns["robust"]).astype(float), _mean(columns["clean"]), []
    for name, spent in passes.items():
        broke = float(lost[columns["found_by"] == name].sum())
        left -= broke / len(lost)
        stages.append({"name": name, "passes": spent, "broke": broke, "accuracy": max(0.0, left)})
    return stages


def _remarks(columns: Columns, labelled: bool, unreadable: int) -> list[str]:
    same_target = int((columns["target"] == columns["label"]).sum()) if "target" in columns else 0
    outside = int(columns["outside_budget"].sum()) if "outside_budget" in columns else 0
    bare_is_broken = (
        "undefended_clean" in columns and columns["undefended_clean"].mean() < columns["clean"].mean() * 0.8
    )
    remarks = {
        "The data has no labels, so the model's own predictions on the clean images stand in for them.": not labelled,
        "No clean image was classified correctly, so there was nothing to attack.": not columns["clean"].any(),
        f"{same_target} images had their own label as the target. They were left out of the success rate.": same_target,
        f"The model returned NaN for {unreadable} images, which count as wrong.": unreadable,
        f"{outside} saved images exceed the budget: it is smaller than their distance to any 8-bit image.": outside,
        "The bare classifier is much less accurate than the whole model, so the undefended figure means little. "
        "Does it take [0, 1] images itself?": bare_is_broken,
    }
    return [remark for remark, applies in remarks.items() if applies]
