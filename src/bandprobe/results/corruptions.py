"""What `corruptions` returns."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from bandprobe.core.files import write_arrays
from bandprobe.core.folders import Folder
from bandprobe.corruption.suite import CORRUPTIONS
from bandprobe.engine.shard import Columns, Shard
from bandprobe.report.wording import Rows, counted, percent, span
from bandprobe.results.figures import common, distinct, findings_of, rate_of, short
from bandprobe.results.stored import Saveable

FEWEST_RANKED = 5  # corruptions, below which a rank correlation says nothing


@dataclass(repr=False)
class Corruptions(Saveable):
    """Accuracy under everyday corruptions. Rates lie in [0, 1]."""

    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    gallery: Columns
    command = "corruptions"

    @property
    def clean_accuracy(self) -> float:
        return float(self.summary["clean_accuracy"])

    @property
    def accuracy(self) -> float:
        """The mean over the corruptions and severities."""
        return float(self.summary["corrupted_accuracy"])

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of that mean."""
        lower, upper = self.summary["interval"]
        return lower, upper

    @property
    def accuracies(self) -> dict[str, dict[int, float]]:
        """By corruption and severity."""
        return {
            each["name"]: {cell["severity"]: cell["accuracy"] for cell in each["severities"]}
            for each in self.summary["corruptions"]
        }

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        shown = "id", "name", "label", "label_name", "clean_prediction", "clean", "robust"
        table = {name: short(self.columns[name]) for name in shown if name in self.columns}
        cells = [f"{name}_{severity}" for name, row in self.accuracies.items() for severity in row]
        correct = self.columns["correct"].reshape(-1, len(cells)).astype(int)
        return table | dict(zip(cells, correct.T.tolist(), strict=True))

    def figures(self) -> Rows:
        rows = [("Severity", "".join(f"{each:7}" for each in self.summary["settings"]["severities"]) + "    mean")]
        for each in self.summary["corruptions"]:
            cells = "".join(f"{cell['accuracy']:7.1%}" for cell in each["severities"])
            rows.append((each["name"], f"{cells}{each['accuracy']:8.1%}"))
        return rows

    def write(self, folder: Folder) -> None:
        write_arrays(folder.new("gallery.npz"), self.gallery)
        super().write(folder)


def summarise_corruptions(whole: Shard, described: dict[str, Any]) -> dict[str, Any]:
    """`described` holds the run's settings and command."""
    columns, settings = whole.columns, described["settings"]
    rate = functools.partial(rate_of, distinct=distinct(columns))

    def by_severity(correct: np.ndarray) -> list[dict[str, Any]]:
        return [{"severity": each, **rate(correct[..., place])} for place, each in enumerate(settings["severities"])]

    entries = [
        {"name": name, "family": CORRUPTIONS[name].family, **rate(correct), "severities": by_severity(correct)}
        for name, correct in zip(settings["corruptions"], columns["correct"].swapaxes(0, 1), strict=True)
    ]
    overall, clean = rate(columns["correct"]), rate(columns["clean"])
    summary = {
        "kind": "corruptions", "images": len(columns["id"]), "labelled": whole.labelled,
        "clean_accuracy": clean["accuracy"], "corrupted_accuracy": overall["accuracy"], "interval": overall["interval"],
        "corruptions": entries, "severities": by_severity(columns["correct"]), **described,
        "spectrum": _spectrum(whole.gallery, entries, settings), **common(whole, findings_of(whole, one_rate=True)),
    }  # fmt: skip
    return {"verdict": _sentence(summary), **summary}


def _spectrum(gallery: Columns, entries: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any] | None:
    """The model's budget in each ring, each corruption's energy there, and how well the two explain the harm."""
    from scipy.stats import spearmanr

    distance = gallery.get("ring_distance", np.zeros((1, 1)))
    if not (right := distance.min(0) > 0).any():
        return None
    budgets, energies = np.median(distance[:, right], 1).astype(float), gallery["ring_energy"].astype(float)
    # Were the model linear, random noise would move its margin in proportion to the root of `energies @ budgets**-2`.
    sizes, place = gallery["ring_size"], settings["severities"].index(int(gallery["severity"][0]))
    as_white = energies @ sizes / sizes.sum() * (budgets**-2).sum()
    sensitivities = np.sqrt(energies @ budgets**-2 / np.maximum(as_white, 1e-30))
    accuracies = [each["severities"][place]["accuracy"] for each in entries]
    varied = len(entries) >= FEWEST_RANKED and np.ptp(sensitivities) > 0 and np.ptp(accuracies) > 0
    return {
        "images": int(right.sum()), "severity": settings["severities"][place],
        "budgets": [each if np.isfinite(each) else None for each in budgets.tolist()],
        "coefficients": sizes.tolist(),
        "correlation": -float(spearmanr(sensitivities, accuracies).statistic) if varied else None,
        "corruptions": [
            {"name": each["name"], "accuracy": accuracy, "sensitivity": float(gain), "rms": np.sqrt(energy).tolist()}
            for each, accuracy, gain, energy in zip(entries, accuracies, sensitivities, energies, strict=True)
        ],
    }  # fmt: skip


def _sentence(summary: dict[str, Any]) -> str:
    entries, severities, images = summary["corruptions"], summary["settings"]["severities"], summary["images"]
    worst, best = (pick(entries, key=lambda each: each["accuracy"]) for pick in (min, max))
    which = f"{len(entries)} corruptions" if len(entries) > 1 else worst["name"]
    which += f" at {len(severities)} severities" if len(severities) > 1 else f" at severity {severities[0]}"
    sentence = (
        f"{'Inconclusive: see the notes. ' * summary['inconclusive']}Under {which}, "
        f"{'accuracy' if summary['labelled'] else 'the share of predictions kept'} on "
        f"{counted(images, 'image')} is {percent(summary['corrupted_accuracy'])} "
        f"(95% interval {span(summary['interval'])})"
    )
    sentence += f", against {percent(summary['clean_accuracy'])} when clean." if summary["labelled"] else "."
    if worst["accuracy"] < best["accuracy"]:
        sentence += (
            f" The most harmful is {worst['name']} ({percent(worst['accuracy'])}), and the least {best['name']} "
            f"({percent(best['accuracy'])})."
        )
    return sentence
