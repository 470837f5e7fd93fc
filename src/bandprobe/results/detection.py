"""What `detect` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bandprobe.core.files import write_atomically
from bandprobe.core.folders import Folder
from bandprobe.core.statistics import wilson_interval
from bandprobe.defenses.detectors import FILE, Detector, load_detector
from bandprobe.engine.shard import Columns, Shard
from bandprobe.report.wording import Rows, percent, span
from bandprobe.results.figures import common
from bandprobe.results.stored import Saveable
from bandprobe.threat.threat import Threat

_PARTS = ("mixing", "input_transfer", "perturbation_shrinkage")


@dataclass(repr=False)
class Detection(Saveable):
    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    source: Detector | Path  # the detector, or the folder that holds it
    command = "detect"

    @property
    def detector(self) -> Detector:
        """Calibrated, and ready to deploy."""
        return load_detector(self.source) if isinstance(self.source, Path) else self.source

    @property
    def missed(self) -> float:
        """The share of images that are wrong and not flagged when the attacker knows the detector."""
        return float(self.summary["missed"])

    @property
    def auc(self) -> dict[str, float]:
        return {attack["name"]: attack["auc"] for attack in self.summary["attacks"]}

    def figures(self) -> Rows:
        attacks = self.summary["attacks"]
        return [
            (each["name"], f"{percent(each['missed'])} wrong and not flagged, AUC {each['auc']:.3f}")
            for each in attacks
        ]

    def inputs(self) -> Sequence[Path]:
        return [self.source] if isinstance(self.source, Path) else self.source.files

    def write(self, folder: Folder) -> None:
        if isinstance(self.source, Path):
            write_atomically(folder.new(FILE), (self.source / FILE).read_bytes())
        else:
            self.source.save(folder.new(FILE))
        super().write(folder)


def summarise_detection(whole: Shard, threat: Threat, threshold: float, described: dict[str, Any]) -> dict[str, Any]:
    columns, settings = whole.columns, described["settings"]
    names, clean = [key.removesuffix("/score") for key in columns if key.endswith("/score")][1:], columns["clean/score"]
    everything = np.concatenate([columns[f"{name}/score"] for name in ("clean", *names)])
    edges = np.histogram_bin_edges(everything[np.isfinite(everything)], 40)

    def outcome(name: str) -> dict[str, Any]:
        scores, wrong = columns[f"{name}/score"], columns[f"{name}/wrong"]
        missed = float((wrong & ~(scores > threshold)).mean())
        false_rates, true_rates = roc_curve(clean, scores)
        shown = np.unique(np.linspace(0, len(false_rates) - 1, 200).round().astype(int))
        return {
            "name": name, "missed": missed, "interval": list(wilson_interval(missed, len(scores))),
            "wrong": float(wrong.mean()), "flagged": float((scores > threshold).mean()),
            "auc": float((np.diff(false_rates) * (true_rates[1:] + true_rates[:-1])).sum() / 2),
            "roc": [false_rates[shown].tolist(), true_rates[shown].tolist()],
            "histogram": np.histogram(scores, edges)[0].tolist(), "condition": _condition(columns, name),
        }  # fmt: skip

    at_rest, attacks = outcome("clean"), [outcome(name) for name in names]
    worst = attacks[-1]
    return {
        "verdict": (
            f"{'Inconclusive: the true figure may be far higher. ' * whole.inconclusive}"
            f"At {settings['false_positive_rate'] * 100:g}% false positives and {threat}, an attacker who knows the "
            f"detector leaves at least {percent(worst['missed'])} of {len(clean):,} images wrong and not flagged "
            f"(95% interval {span(worst['interval'])})."
        ),
        "kind": "detection", "images": len(clean), "missed": worst["missed"],
        "interval": worst["interval"], "clean_accuracy": 1 - at_rest["wrong"], "clean_missed": at_rest["missed"],
        "false_positives": at_rest["flagged"], "threshold": threshold, "threat": str(threat), "attacks": attacks,
        "histogram_edges": edges.tolist(), "clean_histogram": at_rest["histogram"],
        **described, **common(whole, whole.findings),
    }  # fmt: skip


def roc_curve(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of clean and of attacked images flagged, as the threshold falls through every score."""
    thresholds = np.append(np.unique(np.concatenate([clean, attacked]))[::-1], -np.inf)
    false_rates, true_rates = (
        1 - np.searchsorted(np.sort(each), thresholds, "right") / len(each) for each in (clean, attacked)
    )
    return false_rates, true_rates


def _condition(columns: Columns, name: str) -> dict[str, Any] | None:
    """Mixup Inference's robustness-improving condition, over the images that were right and that the attack fooled."""
    if f"{name}/true mixing" not in columns:
        return None
    fooled = columns[f"{name}/wrong"] & ~columns["clean/wrong"]
    condition: dict[str, Any] = {"images": int(fooled.sum())}
    for which, sign in (("true", 1), ("predicted", -1)) if fooled.any() else ():
        parts = {part: float(columns[f"{name}/{which} {part}"][fooled].mean()) for part in _PARTS}
        condition[which] = {**parts, "total": sum(parts.values()), "holds": sign * sum(parts.values()) > 0}
    return condition
