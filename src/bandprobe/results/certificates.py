"""What `certify` returns."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.engine.shard import Columns, Shard
from bandprobe.report.wording import Rows, counted, percent, span
from bandprobe.results.figures import common, distinct, findings_of, rate_of, short
from bandprobe.results.stored import Saveable

SCOPE = (
    "The proof is about the smoothed model, which answers by majority under Gaussian noise of sigma {sigma:g}, and "
    "about L2 perturbations alone. Each image's proof is false with a probability of at most {alpha:g}."
)


@dataclass(repr=False)
class Certificates(Saveable):
    """The accuracy of a smoothed model from both sides: proven, and attacked. Rates lie in [0, 1]."""

    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    command = "certify"

    @property
    def clean_accuracy(self) -> float:
        """Of the smoothed model."""
        return float(self.summary["clean_accuracy"])

    @property
    def radius(self) -> Tensor:
        """Per image, in input order: the largest of the radii that was proven for its label, or 0."""
        return torch.from_numpy(self.columns["radius"])

    def accuracy_at(self, radius: float) -> float:
        """The certified accuracy at one of the run's radii, which is a lower bound."""
        return self.bounds_at(radius)[0]

    def bounds_at(self, radius: float) -> tuple[float, float]:
        """The accuracy that is proven, and that which the attack left. With no attack, that is the clean accuracy."""
        for each in self.summary["radii"]:
            if math.isclose(each["radius"], radius, rel_tol=1e-6):
                return each["proven"]["accuracy"], (each["attacked"] or {}).get("accuracy", self.clean_accuracy)
        raise InputError(f"This run did not test the radius {radius:g}. Certify again with it among the radii.")

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        shown = "id", "name", "label", "label_name", "clean_prediction", "clean", "radius", "votes", "share"
        table = {name: short(self.columns[name]) for name in shown if name in self.columns}
        for side in (name for name in ("proven", "unbroken") if name in self.columns):
            names = (f"{side}_at_{each['radius']:g}" for each in self.summary["radii"])
            table |= dict(zip(names, self.columns[side].T.astype(int).tolist(), strict=True))
        return table

    def figures(self) -> Rows:
        rows = [("Clean accuracy, smoothed", percent(self.clean_accuracy))]
        for each in self.summary["radii"]:
            text = f"at least {percent(each['proven']['accuracy'])} (95% interval {span(each['proven']['interval'])})"
            attacked = f", at most {percent(each['attacked']['accuracy'])}" if each["attacked"] else ""
            rows.append((f"L2 radius {each['radius']:g}", text + attacked))
        return [*rows, ("Votes per image", f"{self.summary['votes_per_image']:,.0f}")]


def summarise_certificates(whole: Shard, described: dict[str, Any], reach: float) -> dict[str, Any]:
    """`described` holds the run's settings and command. `reach` is the radius that unanimous votes would prove."""
    columns, settings, first = whole.columns, described["settings"], distinct(whole.columns)
    radii = [
        {
            "radius": radius,
            "proven": rate_of(columns["proven"][:, place], first),
            "attacked": rate_of(columns["unbroken"][:, place], first) if "unbroken" in columns else None,
        }
        for place, radius in enumerate(settings["radii"])
    ]
    findings = findings_of(whole)
    if settings["radii"][-1] >= reach:
        limit = f"beyond {reach:.3g}" if reach else "at all"
        text = (
            f"With at most {counted(settings['draws'], 'vote')}, no radius {limit} can be proven. Raise draws or sigma."
        )
        findings.append(Finding("beyond_reach", text))
    clean, bare = (rate_of(columns[name], first)["accuracy"] for name in ("clean", "bare"))
    if whole.labelled and clean < bare / 2:
        text = (
            f"Noise lowers the accuracy from {percent(bare)} to {percent(clean)}. Train the model "
            "with the gaussian recipe, put the defence diffusion in front of it, or lower sigma."
        )
        findings.append(Finding("unused_to_noise", text))
    summary = {
        "kind": "certificates", "images": len(columns["id"]), "labelled": whole.labelled,
        "clean_accuracy": clean, "radii": radii,
        "votes_per_image": float(columns["votes"].mean()), "scope": SCOPE.format(**settings),
        "stages": dict(whole.stages), **described, **common(whole, findings),
    }  # fmt: skip
    return {"verdict": _sentence(summary), **summary}


def _sentence(summary: dict[str, Any]) -> str:
    """About the largest radius at which anything is proven."""
    each = next((each for each in summary["radii"][::-1] if each["proven"]["accuracy"]), summary["radii"][0])
    figure, images = "accuracy" if summary["labelled"] else "the share of predictions kept", summary["images"]
    attacked = f", and at most {percent(each['attacked']['accuracy'])}, attacked" if each["attacked"] else ""
    return (
        f"{'Inconclusive: see the notes. ' * summary['inconclusive']}Within an L2 radius of {each['radius']:g}, "
        f"{figure} on {counted(images, 'image')} is at least {percent(each['proven']['accuracy'])}, "
        f"proven{attacked}. {summary['scope']}"
    )
