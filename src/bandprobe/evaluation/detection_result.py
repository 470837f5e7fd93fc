"""What `detect` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bandprobe.core.files import FORMAT, PathLike, claimed_folder, write_json, write_table
from bandprobe.core.statistics import wilson_interval
from bandprobe.defenses.detectors import Detector
from bandprobe.evaluation.summary import Columns, versions
from bandprobe.report.page import write_report
from bandprobe.report.wording import figures, html_table, percent, span, text_table
from bandprobe.threat.threat import Threat

ADAPTIVE = "knows the detector"
_PARTS = ("mixing", "input_transfer", "perturbation_shrinkage")


@dataclass(repr=False)
class Detection:
    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    detector: Detector  # calibrated, and ready to deploy

    @property
    def missed(self) -> float:
        """The share of images that are wrong and not flagged when the attacker knows the detector."""
        return float(self.summary["missed"])

    @property
    def auc(self) -> dict[str, float]:
        return {attack["name"]: attack["auc"] for attack in self.summary["attacks"]}

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        with claimed_folder(folder, {"command": "detect", **self.summary["settings"]}, overwrite) as path:
            self.write(path)
        return path

    def write(self, folder: Path) -> None:
        write_table(folder / "per_image.csv", {name: values.tolist() for name, values in self.columns.items()})
        self.detector.save(folder)
        write_json(folder / "summary.json", self.summary)
        write_report(folder)

    def __repr__(self) -> str:
        return text_table(self.summary["verdict"], figures(self.summary), self.summary["warnings"])

    def _repr_html_(self) -> str:
        return html_table(self.summary["verdict"], figures(self.summary), self.summary["warnings"])


def summarise_detection(
    columns: Columns, threat: Threat, threshold: float, settings: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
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
            f"At {settings['false_positive_rate'] * 100:g}% false positives and {threat}, an attacker who knows the "
            f"detector leaves at least {percent(worst['missed'])} of {len(clean):,} images wrong and not flagged "
            f"(95% interval {span(worst['interval'])})."
        ),
        "format": FORMAT, "kind": "detection", "images": len(clean), "missed": worst["missed"],
        "interval": worst["interval"], "clean_accuracy": 1 - at_rest["wrong"], "clean_missed": at_rest["missed"],
        "false_positives": at_rest["flagged"], "threshold": threshold, "threat": str(threat), "attacks": attacks,
        "histogram_edges": edges.tolist(), "clean_histogram": at_rest["histogram"], "warnings": notes,
        "settings": settings, "versions": versions(),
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
