"""Planning a study: check every cell, fix its shards, probe its models, and count the cost."""

import math
from dataclasses import dataclass
from typing import Any

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.registry import spec_of
from bandprobe.core.version import VERSION
from bandprobe.evaluation.bench import Bench
from bandprobe.evaluation.gradients import Gradients, choose_gradients
from bandprobe.evaluation.sanity import OVERRIDE, Checked, check_clean_accuracy
from bandprobe.evaluation.store import as_scores, content_of
from bandprobe.evaluation.subject import Subject
from bandprobe.models.classifier import info_of
from bandprobe.study.archive import Archive
from bandprobe.study.cells import Cell, Target
from bandprobe.study.design import Design
from bandprobe.study.jobs import Task
from bandprobe.study.workshop import Workshop
from bandprobe.threat.threat import Threat

MAX_ROWS = 50_000_000


@dataclass
class Planner:
    design: Design
    workshop: Workshop
    archive: Archive

    def plan(self, cells: list[Cell]) -> list[Task]:
        """A task per cell. Cells that are the same evaluation get the same key."""
        if (rows := sum(self.workshop.bench(cell.target).data.count or 0 for cell in cells)) > MAX_ROWS:
            raise InputError(f"The study has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split it, or set a limit.")
        tasks = [self._task(cell) for cell in cells]
        for task in tasks:
            task.probes = self.archive.probes(task.key) or self._probes(task.cell)
        return tasks

    def _task(self, cell: Cell) -> Task:
        workshop, target = self.workshop, cell.target
        benches = workshop.benches(cell)
        bench = benches[0]
        if cell.threat.band:
            cell.threat.band.maps(bench.target.probe)
        bounds, contents = self._shards(target)
        judge = self._version(bench, target.model, target.defenses)
        sources = [self._version(each, name) for each, name in zip(benches[1:], cell.sources, strict=True)]
        images = workshop.once(("view", id(contents)), lambda: fingerprint(contents))
        grey_box = cell.sources == (target.model,)
        # Labels that are a model's own predictions, or that may be shifted for it, make the images its own too.
        labelled = workshop.once(("labelled", target), lambda: bench.data.peek(1).labels is not None)
        shared = labelled and bench.classes != 1001
        owner = None if shared else self._version(workshop.source(target.model, cell), target.model)
        lane = fingerprint([images, bench.classes, owner, sources or judge, grey_box and bench.target.classifier])
        attack = cell.attack, cell.threat.settings(), cell.targets, cell.seed
        craft = fingerprint([VERSION, lane, bool(sources), attack])
        detector = cell.detector and self._detector_identity(cell.detector, bench)
        return Task(
            cell, fingerprint([craft, judge, detector, not shared and self.design.checks]), craft, lane,
            fingerprint([images, judge, cell.seed if bench.target.random else None]),
            [workshop.identity(each) for each in benches], bounds, contents,
        )  # fmt: skip

    def _shards(self, target: Target) -> tuple[list[int], list[str]]:
        """Neither the device nor the number of workers has a say in where shards end."""
        bench = self.workshop.bench(target)

        def cut() -> tuple[list[int], list[str]]:
            size = self.design.shard or max(4, min(250, 8_000_000 // bench.target.probe[0].numel() // 8 * 8))
            count = bench.data.count or 0
            return [*range(0, count, size), count], [content_of(batch) for batch in bench.data.batches(size)]

        return self.workshop.once(("shards", target.images, target.model), cut)

    def _version(self, bench: Bench, name: str, defenses: tuple[str, ...] = ()) -> str:
        def version() -> str:
            subject, entry = bench.target, self.workshop.entry(name)
            # Python objects may differ in ways that nothing here can see, so two names are never taken for one thing.
            in_memory = [each for each in (name, *defenses) if callable(self.workshop.entry(each).model)]
            specs = [spec_of(each) for each in subject.pipeline.defenses]
            options = entry.classifier, entry.assume, entry.keep_mode, subject.judge_draws
            size = info_of(subject.pipeline.model.model).size
            identity = fingerprint([bench.model_identity(), in_memory, specs, options, size, subject.probe[:2]])
            scores = subject.repeatable_scores()
            return identity if scores is None else self.archive.model_version(identity, as_scores(scores))

        return self.workshop.once(("version", id(bench)), version)

    def _detector_identity(self, name: str, bench: Bench) -> str:
        def identity() -> str:
            detector, sample = self.workshop.detector(name, bench.device), bench.sample(Threat(0))
            detector.outputs(bench.target.pipeline, sample.region.clean[:1], sample.draws[:1])
            return fingerprint([detector.spec, *detector.stored()[0].values()])

        return self.workshop.once(("detector identity", name, id(bench)), identity)

    def _probes(self, cell: Cell) -> dict[str, Any]:
        workshop, found = self.workshop, list[Gradients]()
        benches = workshop.benches(cell)
        bare = Target(cell.target.images, cell.target.model)
        checked = workshop.once(("checked", bare), lambda: self._checked(benches[0], cell.target.model))
        threat = Threat(cell.threat.eps, cell.threat.norm)

        def gradients_of(subject: Subject) -> Gradients:
            assumed = next((each.assumed_gradients for each in benches if each.target is subject), None)
            key = "gradients", id(subject.pipeline.model.model), subject.pipeline.defenses, bare.images, assumed, threat
            found.append(workshop.once(key, lambda: choose_gradients(subject, benches[0].sample(threat), assumed)))
            return found[-1]

        runner = workshop.runner(cell, checked, gradients_of)
        plain = not cell.target.defenses
        return {
            "randomness": [(each.target.random, each.target.judge_draws) for each in benches],
            "gradients": [each.stored() for each in found],
            "label_shift": checked.label_shift,
            "predictions": sorted(checked.predictions.items()) if plain else [],
            "notes": [*benches[0].data.notes, *checked.notes, *benches[0].target.notes, *runner.attacker.notes],
            "craft_passes": runner.attacker.attack.estimate() * runner.attacker.oracle.draws
            * (len(cell.sources) or _passes(benches[0])),
            "judge_passes": benches[0].target.judge_draws * _passes(benches[0]),
        }  # fmt: skip

    def _checked(self, bench: Bench, name: str) -> Checked:
        try:
            return check_clean_accuracy(bench) if self.design.checks else Checked()
        except InputError as error:
            advice = str(error).replace(OVERRIDE, "To go on regardless, set checks = false.")
            raise InputError(f"{name}: {advice}") from error


def _passes(bench: Bench) -> int:
    return math.prod(defense.passes for defense in bench.target.pipeline.defenses)
