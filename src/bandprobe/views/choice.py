"""Finding out whether a pipeline's gradient needs repair, and which repair works best."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.auto import INNER_LOGITS
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.rows import slices
from bandprobe.views.likeness import is_pointwise, likeness
from bandprobe.views.repairs import Evidence, Repair
from bandprobe.views.tested import TestedModel

TRIAL = GradientAttack(6, Cosine(0.6), STEADYING)


@dataclass
class Gradients:
    """The repairs to attack through, best first. None is the pipeline as it is; no repair at all means no gradient."""

    repairs: list[Repair | None]
    notes: list[str] = field(default_factory=list)
    peeled: Repair | None = None  # for scores that may be built to mislead: a view of the logits behind them
    unknown: list[str] = field(default_factory=list)  # opaque steps that mix pixels, and have only the identity

    def oracle(self, model: TestedModel) -> Oracle:
        if not self.repairs:
            return replace(model.view(None), differentiable=False)
        return replace(model.view(self.repairs[0]), guessed=tuple(self.unknown))

    @property
    def findings(self) -> list[Finding]:
        return [Finding("gradient_repaired", note) for note in self.notes]

    def views(self, model: TestedModel, every: bool) -> dict[str, Oracle]:
        views, defenses = {}, model.pipeline.defenses
        for position, defense in enumerate(defenses if self.repairs else ()):
            for branch in defense.branches():
                chain = (*defenses[:position], branch, *defenses[position + 1 :])
                views[f"on {branch.spec}"] = model.view(self.repairs[0], defenses=chain)
        if every and len(self.repairs) > 1:
            views["with the second-best gradient"] = model.view(self.repairs[1])
        if self.peeled:
            views[INNER_LOGITS] = model.view(self.peeled)
        return views

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Gradients":
        *repairs, peeled = (each and Repair(**each) for each in (*stored["repairs"], stored["peeled"]))
        return cls(repairs, stored["notes"], peeled, stored["unknown"])


def choose_gradients(model: TestedModel, sample: Problem, assumed: str | None = None) -> Gradients:
    """Watch one pass for things that break gradients. If there are any, try each repair on the sample."""
    if assumed is not None:
        forced = Repair(steps=True, bridge=True, bypass=assumed == "bypass")
        return Gradients({"exact-gradients": [None], "no-gradients": []}.get(assumed, [forced]))  # type: ignore[arg-type]

    seen = Evidence()
    few = sample[: 1 + 2**13 // model.probe.shape[-2:].numel()]  # of large images, one will do
    survey = Repair(steps=True, bridge=True, bypass=True, unsquash=True)
    _works(model.view(survey, seen), few, backward=False)
    base = Repair(bridge=bool(seen.bridge), unsquash=bool(seen.unsquash))
    candidates: list[Repair | None] = [base if base != Repair() else None]
    if seen.steps:
        candidates.insert(0, replace(base, steps=True))
    if seen.bypass:
        candidates.append(replace(base, steps=bool(seen.steps), bridge=True, bypass=True))
    # A step that stays in autograd and does not round has a true gradient, which no likeness would better.
    doubtful = seen.bridge | (seen.bypass if seen.steps else set())
    mixing = {step: pair for step, pair in seen.steps_over.items() if step in doubtful and not is_pointwise(*pair)}
    likenesses = {step: spec for step, pair in mixing.items() if (spec := likeness(*pair))}
    if likenesses and (joining := candidates[0 if likenesses.keys() <= seen.bridge else -1]):
        candidates.append(replace(joining, likenesses=likenesses))

    working = [each for each in candidates if _works(model.view(each), few)]
    if working != candidates:
        full = replace(base, steps=bool(seen.steps), bridge=True)
        rescues = [replace(full, finite=True), replace(full, wake=True), None]
        working += [each for each in rescues if each not in candidates and _works(model.view(each), sample)][:1]
    if len(working) > 1:
        working.sort(key=lambda each: _margin_left(model.view(each), sample))
    peeled = replace(base, steps=bool(seen.steps), peel=True)
    if seen.reshaped_scores and _works(model.view(peeled), few):
        note = "The model reworks its scores and keeps their prediction, so the logits behind them were attacked too."
        return Gradients(working or [peeled], [*_described(peeled, seen), note], peeled if working else None)
    if not working:
        note = "No gradient could be had from the model, even with repairs, so it was attacked by its scores alone."
        return Gradients([], [note])
    unknown = sorted(step for step in mixing if step in seen.bridge and step not in likenesses)
    return Gradients(working, _described(working[0], seen), unknown=unknown)


def _works(oracle: Oracle, sample: Problem, backward: bool = True) -> bool:
    """Whether the gradient exists, is finite and is not zero."""

    def gradient_of(rows: slice) -> Tensor:
        images = sample.region.clean[rows].detach().requires_grad_()
        with torch.enable_grad():
            logits = (oracle.sketch or oracle.classify)(images, sample.draws[rows])
            total = losses.log_odds(logits, sample.criterion[rows]).sum()
            return torch.autograd.grad(total, images)[0] if backward else images.detach()

    try:
        gradient = torch.cat([gradient_of(rows) for rows in slices(len(sample), oracle.limit.size)])
    except InputError:
        raise
    except Exception:
        # The forward pass is known to work, so this is autograd's failure, such as a graph too large for memory.
        return False
    return bool(gradient.isfinite().all() and gradient.any())


def _margin_left(oracle: Oracle, sample: Problem) -> float:
    """The margins that a short attack leaves, each capped so that no one image decides."""
    trial = replace(
        sample, oracle=replace(oracle, classify=oracle.sketch or oracle.classify, draws=min(oracle.draws, 2))
    )
    logits = trial.oracle.logits(sample.region.clean, sample.draws)
    trial = replace(trial, criterion=Criterion(logits.argmax(1)))
    before = trial.criterion.margin(logits)
    after = trial.margin(TRIAL.search(replace(trial, retire=False)).point, "after")
    return float(torch.asinh(after / (before.abs().median() + 1e-12)).nan_to_num(0.0).mean())


def _described(repair: Repair | None, seen: Evidence) -> list[str]:
    if repair is None:
        return []

    def names(found: set[str]) -> str:
        return ", ".join(sorted(found)[:4])

    bridged, bypassed = (steps - repair.likenesses.keys() for steps in (seen.bridge, seen.bypass))
    sentences = {
        f"The gradient through {step} is missing or broken. That step acts like {spec}, whose gradient stood in for "
        "it (BPDA).": True
        for step, spec in repair.likenesses.items()
    } | {
        f"The model rounds or thresholds ({names(seen.steps)}), which zeroes gradients. They were passed straight "
        "through.": repair.steps,
        f"Part of the model leaves autograd ({names(bridged)}). It was treated as the identity in the backward "
        "pass (BPDA).": repair.bridge and bridged,
        f"The gradient through {names(bypassed)} guided a trial attack no better than none, so that part was treated "
        "as the identity in the backward pass (BPDA).": repair.bypass and bypassed,
        f"The model returns probabilities. The attack used the logits from before its {names(seen.unsquash)}.": (
            repair.unsquash
        ),
        "The model's gradient holds NaN. Each NaN was zeroed where it arose.": repair.finite,
        "The model turns autograd off. It was turned on again for the attack.": repair.wake,
    }
    return [sentence for sentence, applies in sentences.items() if applies]
