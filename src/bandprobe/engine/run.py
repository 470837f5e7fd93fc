"""A `RunSpec` made ready: models loaded, data matched, every cheap check made, and the attackers chosen."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks.campaign import Strictly
from bandprobe.attacks.catalog import auto, mim
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.own import as_attack
from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws
from bandprobe.defenses.detectors import Detector, as_detector
from bandprobe.defenses.smoothing import Smoothing
from bandprobe.engine.attacker import Attacker, fused
from bandprobe.engine.judge import Judge
from bandprobe.engine.querying import askers, query_setting
from bandprobe.engine.sanity import Checked, check_clean_accuracy, check_source
from bandprobe.engine.session import Plan, Session
from bandprobe.engine.spec import GRADIENTS, ModelSpec, RunSpec
from bandprobe.engine.targets import Targets
from bandprobe.models.classifier import info_of
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat
from bandprobe.views.choice import Choice, Views
from bandprobe.views.tested import TestedModel

SHARD_VALUES = 5_000_000  # pixel values in a shard, which bound a search's memory


@dataclass
class Decisions:
    """What the probes decided. It is stored and sent to workers, so that every shard of a run is treated alike."""

    randomness: list[tuple[bool, int]]  # of the model and each source: whether it is random, and the draws to score on
    views: dict[str, dict[str, Any]] = field(default_factory=dict)  # the `Choice` for each model, by its role
    label_shift: int = 0
    calibration: tuple[float, float] | None = None  # a detector's threshold, and the gain from its scores to logits


def _plan(spec: RunSpec, attacks: list[Attack]) -> Plan:
    """Runs that share a session, or that call on further attacks, get the usual one."""
    if any((spec.in_grid, spec.defenses, spec.detector, spec.corruptions, spec.queries, spec.threats[-1].eps is None)):
        return Plan()
    passes = sum(each.estimate() or Plan.passes_per_image for each in attacks) * len(spec.threats)
    return Plan(passes, spec.judged, any(each.adaptive for each in attacks), spec.recorded)


class Run:
    def __init__(self, session: Session, spec: RunSpec) -> None:
        self.session, self.spec = session, spec
        attacks = [session.part(each, as_attack) for each in spec.attacks]
        session.plan = session.plan or _plan(spec, attacks)
        self.images = session.data(spec.data, spec.model)
        self.data, self.classes, self.device = self.images.data, self.images.classes, self.images.probe.device
        self.model = session.tested(spec.model, self.images, spec.defenses)
        self.sources = self._sources()
        self.setting = (
            "grey-box" if self.sources == [self.model.bare()] or spec.sources == (spec.model,) else "transfer"
        )
        self.setting = self.setting if self.sources else "white-box"
        self.grey_box = self.setting == "grey-box"
        self.setting = query_setting(spec, self.model) if spec.queries else self.setting
        blind = bool(self.sources or spec.calibration or not spec.judged) and not spec.queries
        self.attacks = [(each.for_transfer() if blind else each).for_data(self.data) for each in attacks]
        verdict = not self.sources and (bool(spec.calibration) or any(each.adaptive for each in self.attacks))
        verdict = spec.threats[-1].eps is None if spec.queries else verdict
        self.spec = replace(spec, threats=tuple(each.with_default(strict=verdict) for each in spec.threats))
        self.threat = self.spec.threats[-1]
        self.detector: Detector | None = None if spec.detector is None else session.part(spec.detector, as_detector)
        self.targets = Targets(spec.targets, self.data, self.images.info, spec.reject)
        self._check_parts()
        self.checked = Checked()
        if spec.checks:
            self.checked = session.once(("checked", self.images, spec.reject), self._checked)
        self.findings = (
            [Finding("data", note) for note in self.data.notes] + self.checked.findings + self.model.findings
        )
        for source in self.sources if spec.checks and not self.grey_box else ():
            unlike = functools.partial(check_source, source, self.images, self.checked)
            self.findings += session.once(("source checked", source, self.images), unlike)
        randomness = [(each.random, each.judge_draws) for each in (self.model, *self.sources)]
        self.decisions = Decisions(randomness, label_shift=self.checked.label_shift)
        # Results depend on where shards end, so neither the device nor the batch size has a say in it. Fewer images
        # per shard save progress more often, and more keep the batches of a white-box search full.
        most = 250 if blind or spec.queries or spec.corruptions or self.model.pipeline.defenses else 1000
        most = 50 if spec.certification else most
        fit = SHARD_VALUES // self.images.probe[0].numel()
        self.shard_size = spec.shard or min(most, fit // 8 * 8 or max(1, min(4, fit)))

    def _checked(self) -> Checked:
        try:
            return check_clean_accuracy(self.model.network(), self.images, self.spec.reject)
        except InputError:
            # A network that was trained under noise may be lost without it.
            if not any(isinstance(each, Smoothing) for each in self.model.pipeline.defenses):
                raise
            smoothed = replace(self.model, pipeline=replace(self.model.pipeline, max_draws=2))
            return replace(check_clean_accuracy(smoothed, self.images, self.classes), predictions={})

    def _sources(self) -> list[TestedModel]:
        spec, bare = self.spec, self.model.bare
        if spec.sources == (spec.model,) or not (spec.sources or spec.adaptive):
            # In a grid, a model with no defence shares its images with the defended ones. Distances share nothing.
            shares = spec.sources and spec.threats[-1].eps is not None
            return [bare() or self.model] if shares or bare() else []
        return self.tested_sources(spec.sources)

    def tested_sources(self, specs: Sequence[ModelSpec]) -> list[TestedModel]:
        sources = [self.session.tested(each, self.images) for each in specs]
        for count in (each.pipeline.model.classes for each in sources):
            if count not in (self.classes, self.spec.reject) and {count, self.classes} != {1000, 1001}:
                raise InputError(
                    f"A source or surrogate has {count} classes and the model {self.classes}. Give the same classes."
                )
        return sources

    def _check_parts(self) -> None:
        sample = self.sample(self.threat)[:1]
        if self.detector:
            self.session.model(self.spec.model).borrowed.adopt(self.detector.to(self.device))
            self.detector.outputs(self.model.pipeline, sample.region.clean, sample.draws)
        if (reject := self.spec.reject) is not None:
            outputs = self.model.scores(sample.region.clean).shape[1]
            # In a study, the cells that never give no answer stand beside those that do.
            if (reject >= outputs or outputs < 3) and not (self.spec.in_grid and reject == outputs):
                raise InputError(
                    f"reject is {reject}, and the model's outputs run from 0 to {outputs - 1}. Name the one that "
                    "means no answer, beside at least two classes."
                )

    def decide(self, earlier: Decisions | None = None, finished: bool = False) -> "Run":
        """Adopt earlier decisions, and probe for those that are missing. A finished run needs no attackers."""
        self.decisions = earlier or self.decisions
        for model, (random, draws) in zip((self.model, *self.sources), self.decisions.randomness, strict=True):
            model.random, model.judge_draws = random, draws
        self.judge = Judge(self.model, (self.model.random and self.spec.draws) or self.model.judge_draws)
        self.undefended: tuple[Judge, Attacker] | None = None
        self.oblivious: Attacker | None = None
        self.attackers: list[Attacker]
        if finished or self.spec.corruptions:
            self.attackers = []
        elif self.spec.queries:
            source = self._fused(self.sources) if self.sources else None
            self.attackers = askers(self.spec, self.attacks, self.model, source, self.setting)
        elif self.sources or self.spec.calibration:
            self.attackers = self.blind(self.attacks, self.sources or [self.model])
        else:
            self.attackers = [self._knowing(each) for each in self.attacks]
            if self.threat.band and not self.threat.strict:  # clipping allows all that a strict band does
                self.attackers[:0] = [
                    replace(each, attack=Strictly(each.attack)) for each in self.attackers if each.attack.adaptive
                ]
        return self

    def blind(self, attacks: list[Attack], sources: list[TestedModel]) -> list[Attacker]:
        """Attackers whose images are judged by another model, or by none. They spend their whole budget."""
        oracle = self._fused(sources)
        return [Attacker(each.for_transfer(), oracle, False) for each in attacks]

    def _fused(self, sources: list[TestedModel]) -> Oracle:
        views = [self.views(f"source {number}", each)[0] for number, each in enumerate(sources)]
        return fused([replace(each, classify=each.guide or each.classify) for each in views], self.classes)

    def white_box(self, attack: Attack, role: str, model: TestedModel) -> Attacker:
        best, others = self.views(role, model)
        if not attack.adaptive:  # it runs at full length on each, so it gets only the likeliest to help
            others = {name: view for place, (name, view) in enumerate(others.items()) if not place or not view.judges}
        return Attacker(attack, best, True, others)

    def _knowing(self, attack: Attack) -> Attacker:
        attacker = self.white_box(attack, "model", self.model)
        if (bare := self.model.bare()) is None:
            return attacker
        undefended = self.white_box(auto(), "bare", bare)
        oracle = replace(
            undefended.oracle, classify=undefended.oracle.guide or undefended.oracle.classify, judges=False
        )
        if attack.adaptive and not self.targets.kind and self.threat.eps is not None:
            self.undefended = None if self.spec.in_grid else (Judge(bare, bare.judge_draws), undefended)
            self.oblivious = Attacker(mim(), oracle, False) if oracle.differentiable else None
        elif oracle.differentiable and (attack.needs_gradients or attack.adaptive):
            # An attacker who knows the defence is free to ignore it, and so can never do worse than one who does not.
            return replace(attacker, views={**attacker.views, "the bare model": oracle})
        return attacker

    def views(self, role: str, model: TestedModel) -> tuple[Oracle, dict[str, Oracle]]:
        """The best view of one of the run's models, and the others."""
        specs = {self.model: self.spec.model} | dict(zip(self.sources, self.spec.sources, strict=False))
        spec = specs.get(model, self.spec.model if role == "detector" else ModelSpec(None))
        threat = Threat(self.threat.eps, self.threat.norm)
        sample = replace(self.sample(threat), oracle=Oracle(model.pipeline, model.limit))
        sample = replace(sample, criterion=replace(sample.criterion, targeted=bool(self.targets.kind)))
        twin = self.tested_sources([spec.surrogate])[0] if spec.surrogate else None
        views = self.session.once(("views", model), lambda: Views(model, sample, twin))
        if role not in self.decisions.views:
            needless = role != "detector" and not any(each.uses_gradients for each in self.attacks)
            assumed = spec.assumed(GRADIENTS) or ("exact-gradients" if model.ordinary and not twin else None)
            assumed = "exact-gradients" if needless else assumed
            choice = self.session.once(
                (model, assumed, threat, self.targets.kind), lambda: views.choose(sample, assumed)
            )
            self.decisions.views[role] = asdict(choice)
        choice = Choice(**self.decisions.views[role])
        self.findings += choice.findings() if role != "bare" else []
        return views.oracles(choice)

    def as_random(self) -> "Run":
        """The same run, for a model that has turned out to be random after all."""

        def make() -> Run:
            run = copy.copy(self)
            run.model = self.model.behind(self.model.pipeline.defenses)
            run.model.find_randomness(True)
            run.findings = self.findings + run.model.findings
            randomness = [(True, run.model.judge_draws), *self.decisions.randomness[1:]]
            return run.decide(replace(self.decisions, randomness=randomness, views=dict(self.decisions.views)))

        return self.session.once(("random", self), make)

    def draws(self, ids: Tensor) -> Draws:
        return Draws.of(self.spec.seed, ids.to(self.device))

    def problem(self, threat: Threat, clean: Tensor, criterion: Criterion, ids: Tensor) -> Problem:
        """With the judge's pipeline as its oracle, which each attacker replaces with its own."""
        oracle = Oracle(self.model.pipeline, self.model.limit)
        return Problem(Region(threat, clean), criterion, oracle, self.draws(ids), ids=ids.to(self.device))

    def sample(self, threat: Threat) -> Problem:
        """A small problem to try things on, with arbitrary labels."""
        ids = torch.arange(len(self.images.probe), device=self.device)
        return self.problem(threat, self.images.probe, Criterion(0 * ids), ids).fork("probe")

    def inputs(self) -> list[Path]:
        """The files and folders that the run reads."""
        models = (
            info_of(self.session.model(each).given)
            for each in (self.spec.model, *self.spec.sources, *filter(None, [self.spec.model.surrogate]))
        )
        parts: tuple[Any, ...] = (*models, *self.model.pipeline.defenses, *self.attacks, *filter(None, [self.detector]))
        clean = (
            self.session.data(self.spec.calibration[0], self.spec.model).data.files() if self.spec.calibration else []
        )
        return [*self.data.files(), *clean, *(path for part in parts for path in part.files)]
