"""What two runs have both measured: a score per image for the figure to compare, for its parts, and along a curve."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.specs import show_pixels
from bandprobe.report.lengths import show_length
from bandprobe.report.wording import counted
from bandprobe.results.distances import CURVE_POINTS, holds
from bandprobe.results.stored import Saveable
from bandprobe.results.summary import Summary
from bandprobe.threat.threat import NORMS, Threat

# Where two runs of distances are compared besides at the median. More places would leave each test less power.
QUANTILES = (0.1, 0.25, 0.75, 0.9)
Scores = list[np.ndarray]  # from 0 to 1 for each image, in the first run and in the second
# Settings that decide how hard the attacker's task was, and so must agree for a difference to be the models'.
_ATTACKER = ("setting", "attack", "targets", "sources", "queries")
_TASK = ("among", "reject")


@dataclass(frozen=True)
class Side:
    """A run, and the rows of it that are compared."""

    run: Saveable
    rows: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.run.columns[column][self.rows]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.run.summary["settings"])

    @property
    def budgets(self) -> list[float] | None:
        """None for a run of distances, which knows the outcome at every budget."""
        return None if self.settings["eps"] is None else list(self.settings["all_eps"])

    def at(self, eps: float) -> np.ndarray:
        if self.budgets is None:
            return holds(self["distance"], eps).astype(np.float32)
        return self["curve"][:, int(np.abs(np.subtract(self.budgets, eps)).argmin())]


@dataclass
class Measure:
    figure: str  # what is compared, such as "Robust accuracy"
    condition: str  # such as "at L-inf 8/255"
    scores: Scores
    parts: dict[str, Scores]  # the other budgets, or each corruption
    axis: str  # of the curves: "eps" or "severity"
    curves: list[dict[str, list[float]]]
    findings: list[Finding] = field(default_factory=list)
    eps: float | None = None
    distances: Scores | None = None
    gated: bool = False  # a drop in any of the parts fails the gate too


def shared_measure(sides: list[Side], eps: float | None) -> Measure:
    kinds = [side.run.summary["kind"] for side in sides]
    if kinds[0] != kinds[1]:
        raise InputError("One run is of attacks and the other of corruptions. Compare two runs of one kind.")
    if kinds[0] == "corruptions" and eps is not None:
        raise InputError("Runs of corruptions have no budget. Leave out eps.")
    measure = _corruptions(sides) if kinds[0] == "corruptions" else _attacks(sides, eps)
    measure.findings += _unlike(sides, _TASK, True)
    return measure


def _unlike(sides: list[Side], names: tuple[str, ...], inconclusive: bool) -> list[Finding]:
    if not (unlike := [f"{name} ({how})" for name in names if (how := _difference(sides, name))]):
        return []
    text = f"The runs differ in {' and in '.join(unlike)}, so a difference may not be the models'."
    return [Finding("unlike_runs", text, inconclusive)]


def _difference(sides: list[Side], name: str) -> str:
    """By name, and then by content, since two things may go by one name."""
    ours, theirs = ("none" if (each := side.settings.get(name)) in (None, []) else str(each) for side in sides)
    if ours != theirs:
        return f"{ours}, then {theirs}"
    if name == "targets" and all("target" in side.run.columns for side in sides):
        count = int((sides[0]["target"] != sides[1]["target"]).sum())
        return f"on {counted(count, 'image')}" if count else ""
    prints = {side.settings.get(f"{name}_fingerprint") for side in sides} - {None}
    return f"{ours} both times, but not the same" if len(prints) > 1 else ""


def _attacks(sides: list[Side], asked: float | None) -> Measure:
    threats = [_threat(side.settings) for side in sides]
    if threats[0] != threats[1]:
        ours, theirs = (side.run.summary["threat"] for side in sides)
        remedy = "Evaluate both with the same --norm and --band."
        if threats[0][:2] == threats[1][:2] and threats[0][3] != threats[1][3]:
            remedy = (
                f"Only the {'first' if threats[0][3] else 'second'} keeps strictly to the band, which release 0.1.0 "
                "did not by default. Evaluate that one again with --no-strict (strict=False in Python)."
            )
        raise InputError(f"The runs are under different threats: {ours}, and {theirs}. {remedy}")
    records = [Summary(**side.run.summary) for side in sides]
    robustness, (eps, others) = all(each.is_robustness for each in records), _budgets(sides, asked)
    findings = _unlike(sides, _ATTACKER, not robustness)
    if not robustness:
        text = "This is accuracy under a given attack, not robustness: auto, white-box, may do far more harm."
        findings.append(Finding("not_robustness", text))
    if len({(side.run.summary["format"], side.run.summary["versions"]["bandprobe"]) for side in sides}) > 1:
        text = "Different releases of bandprobe made the runs, and the later one's attack may be stronger."
        findings.append(Finding("other_release", text))
    if (sides[0].budgets is None) != (sides[1].budgets is None):
        text = "One run searched for distances and the other within a budget, so the searches were not the same."
        findings.append(Finding("unlike_runs", text))
    norm, band, _, strict = threats[0]
    distances = None if any(side.budgets for side in sides) else [side["distance"] for side in sides]
    at_median = distances is not None and asked is None
    size = f"{NORMS[norm].title} {show_length(eps, norm)}" if at_median else Threat(eps, norm)
    condition = f"at {size}" + (f" in {'strict ' * strict}band {band}" if band else "")
    return Measure(
        next((each.figure_name for each in records if not each.is_robustness), records[0].figure_name),
        condition + (", the median distance in the two runs," if at_median else ""),
        [side.at(eps) for side in sides],
        {f"At eps {show_length(each, norm) if at_median else show_pixels(each)}": [side.at(each) for side in sides]
         for each in others},
        "eps", [_curve(side, _reach(sides, eps)) for side in sides], findings, eps, distances, asked is None,
    )  # fmt: skip


def _threat(settings: dict[str, Any]) -> tuple[str, str | None, str | None, bool]:
    """The norm, band, mask and strictness: all of the threat but its budget."""
    return settings["norm"], settings["band"], settings.get("mask"), bool(settings["band"] and settings["strict"])


def _budgets(sides: list[Side], asked: float | None) -> tuple[float, list[float]]:
    """The budget to compare at, and the others that both runs know."""
    known = [side.budgets for side in sides if side.budgets]
    if not known:
        if asked is not None:
            return asked, []
        if not len(found := _found(sides)):
            return 0.0, []
        # Both runs have the same say in these, which keeps the tests fair. The median is where the most images tell.
        median, *others = np.quantile(found, [0.5, *QUANTILES], method="lower").tolist()
        return median, sorted(set(others) - {median})
    shared = [eps for eps in known[0] if any(math.isclose(eps, each, rel_tol=1e-6) for each in known[-1])]
    wanted = [eps for eps in shared if asked is None or math.isclose(eps, asked, rel_tol=1e-4)]
    if not wanted:
        lists = " and ".join(", ".join(map(show_pixels, each)) for each in known)
        which = "no budget" if asked is None else f"no budget of {show_pixels(asked)}"
        raise InputError(f"The runs share {which}: they were made at {lists}. Evaluate both at the same eps.")
    return wanted[-1], [eps for eps in shared if eps != wanted[-1]]


def _found(sides: list[Side]) -> np.ndarray:
    distances = np.concatenate([side["distance"] for side in sides if side.budgets is None] or [np.empty(0)])
    return distances[(distances > 0) & np.isfinite(distances)]


def _reach(sides: list[Side], eps: float) -> float:
    """How far the curves go. A few far images must not squeeze the rest."""
    found = _found(sides)
    return max(eps, float(np.quantile(found, 0.97)) if len(found) else 0.0)


def _curve(side: Side, reach: float) -> dict[str, list[float]]:
    budgets = [each for each in side.budgets or np.linspace(0, reach, CURVE_POINTS).tolist() if each]
    return {"x": [0.0, *budgets], "accuracy": [float(each.mean()) for each in (side["clean"], *map(side.at, budgets))]}


def _corruptions(sides: list[Side]) -> Measure:
    ours, theirs = (side.settings for side in sides)
    if ours["parameters"] != theirs["parameters"]:
        raise InputError("One run has ImageNet-C's parameters and the other CIFAR-10-C's. Give both --parameters.")
    keys = "corruptions", "severities"
    names, severities = ([each for each in ours[key] if each in theirs[key]] for key in keys)
    if not names or not severities:
        raise InputError("The runs share no corruption at any severity. Run both with the same ones.")
    findings = []
    if any(ours[key] != theirs[key] for key in keys):
        text = f"Only what both runs tried was compared: {', '.join(names)} at {', '.join(map(str, severities))}."
        findings.append(Finding("shared_corruptions", text))
    correct = [
        side["correct"][:, list(map(each["corruptions"].index, names))][
            ..., list(map(each["severities"].index, severities))
        ]
        for side, each in zip(sides, (ours, theirs), strict=True)
    ]
    curves = [
        {"x": [0, *severities], "accuracy": [float(side["clean"].mean()), *each.mean((0, 1)).tolist()]}
        for side, each in zip(sides, correct, strict=True)
    ]
    return Measure(
        "Accuracy" if sides[0].run.summary["labelled"] else "Predictions kept",
        f"under {len(names)} corruptions" if len(names) > 1 else f"under {names[0]}",
        [each.mean((1, 2)) for each in correct],
        {name: [each[:, place].mean(1) for each in correct] for place, name in enumerate(names) if len(names) > 1},
        "severity", curves, findings,
    )  # fmt: skip
