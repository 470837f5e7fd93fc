"""A process's models and data, each loaded once, and the jobs that it runs on them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from bandprobe.core.errors import InputError, located, quoted, suggest
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.memory import release_memory
from bandprobe.core.registry import build
from bandprobe.core.specs import parse_spec
from bandprobe.core.usercode import is_reference
from bandprobe.data.loading import load_data
from bandprobe.data.sources import IndexedData
from bandprobe.defenses.detectors import Detector
from bandprobe.evaluation.attacker import blind_attacker, knowing_attackers
from bandprobe.evaluation.bench import Bench, as_attack, set_up
from bandprobe.evaluation.gradients import Gradients
from bandprobe.evaluation.sanity import Checked
from bandprobe.evaluation.store import content_of
from bandprobe.evaluation.subject import Subject
from bandprobe.evaluation.targets import Targets
from bandprobe.models.borrowing import choose_device, placed
from bandprobe.models.classifier import Model
from bandprobe.models.loading import load_model
from bandprobe.study.cells import Cell, Target
from bandprobe.study.design import ModelEntry
from bandprobe.study.jobs import Job, Outcome, Task
from bandprobe.study.sharing import CellRunner, Latest

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to know before its first job."""

    names: dict[str, Any]
    home: Path
    device: str | torch.device | None
    batch_size: int | None


@dataclass
class Workshop(contextlib.ExitStack):
    setup: Setup
    passes: Counter[str] = field(default_factory=Counter)
    latest: Latest = field(default_factory=Latest)
    loaded: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()
        self.enter_context(contextlib.chdir(self.setup.home))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.loaded:
            self.loaded[key] = make()
        return self.loaded[key]

    def entry(self, name: str) -> ModelEntry:
        named = self.setup.names.get(name, name)
        if isinstance(named, list | tuple):
            raise InputError(f"{quoted(name)} is an ensemble, which can only be a source. List its models one by one.")
        return named if isinstance(named, ModelEntry) else ModelEntry(model=named)

    def model(self, name: str) -> Model:
        def load() -> Model:
            entry = self.entry(name)
            options = entry.model_dump(exclude={"model", "classifier", "assume", "keep_mode"}, exclude_none=True)
            try:
                model = entry.model if callable(entry.model) and not options else load_model(entry.model, **options)
            except InputError as error:
                near = "" if name in self.setup.names else suggest(name, [*self.setup.names, "white-box", "grey-box"])
                raise InputError(f"{error} {near}" if near.startswith("Did") else str(error)) from error
            return placed(model, choose_device(self.setup.device, model))

        return self.once(("model", name), load)

    def component(self, name: str) -> Any:
        """A defence or detector. Its `pool` and `weights` may be names too."""
        named = self.setup.names.get(name, name)
        if isinstance(named, ModelEntry):
            raise InputError(f"{quoted(name)} names a model, not a defence. List it under models or sources.")
        if not isinstance(named, str) or is_reference(named):
            return named
        spec = parse_spec(named)
        found = {key: self.setup.names.get(spec.options.get(key, "")) for key in ("pool", "weights")}
        return str(replace(spec, options=spec.options | {key: value for key, value in found.items() if value}))

    def detector(self, name: str, device: torch.device) -> Detector:
        return self.once(("detector", name), lambda: build(self.component(name), "detector").to(device))

    def bench(self, target: Target) -> Bench:
        def data() -> IndexedData:
            images = target.images
            return load_data(
                self.setup.names.get(images.data, images.data), self.model(target.model), size=images.size,
                limit=images.limit, first_label=images.first_label,
            )  # fmt: skip

        def make() -> Bench:
            images = self.once(("data", target.images, target.model), data)
            bench = self._set_up(target.model, images, target.defenses)
            if bench.target.random and target.draws:
                bench.target.judge_draws = target.draws
            return bench

        return self.once(target, make)

    def source(self, name: str, cell: Cell) -> Bench:
        """A model with no declared defence, set up for the cell's images."""
        probe = self.bench(cell.target).target.probe
        key = self.once(("probe", cell.target), lambda: fingerprint([probe]))
        return self.once(("source", name, key), lambda: self._set_up(name, probe, ()))

    def benches(self, cell: Cell) -> list[Bench]:
        return [self.bench(cell.target), *(self.source(name, cell) for name in cell.sources)]

    def identity(self, bench: Bench) -> str:
        return self.once(("identity", id(bench)), bench.weights_identity)

    def _set_up(self, name: str, data: Any, defenses: tuple[str, ...]) -> Bench:
        entry, setup = self.entry(name), self.setup
        context = set_up(
            self.model(name), data, defense=[self.component(each) for each in defenses], batch_size=setup.batch_size,
            device=setup.device, classifier=entry.classifier, assume=entry.assume, keep_mode=entry.keep_mode,
        )  # fmt: skip
        try:
            bench = self.enter_context(context)
        except InputError as error:
            raise InputError(f"{' behind '.join([name, *defenses[::-1]])}: {error}") from error
        bench.target.pipeline.model.passes = self.passes
        return bench

    def runner(self, cell: Cell, checked: Checked, gradients_of: Callable[[Subject], Gradients]) -> CellRunner:
        bench, *sources = self.benches(cell)
        attack, baselines = as_attack(cell.attack), None
        if sources:
            subjects = [self._crafted_on(each, cell) for each in sources]
            attacker = blind_attacker(subjects, attack, bench.classes, gradients_of)
        else:
            attacker, baselines = knowing_attackers(bench.target, attack, bool(cell.targets), gradients_of)
        bench = replace(bench, seed=cell.seed)
        detector = self.detector(cell.detector, bench.device) if cell.detector else None
        return CellRunner(
            bench, attacker, [cell.threat], Targets(cell.targets, bench), checked,
            baselines and replace(baselines, white_box=None), self.latest, detector,
        )  # fmt: skip

    def _crafted_on(self, source: Bench, cell: Cell) -> Subject:
        """In a grey-box cell, the network behind a defence that the model holds itself."""

        def bare() -> Subject:
            if subject := source.target.bare():
                subject.find_randomness(None)
            return subject or source.target

        return self.once(("bare", id(source)), bare) if cell.sources == (cell.target.model,) else source.target

    def run(self, job: Job) -> Outcome:
        outcome = Outcome()
        for task in job.tasks:
            try:
                runner = self.once(("runner", task.key), lambda: self._replayed(task))  # noqa: B023 - called at once
                data, ids = runner.bench.data, np.arange(job.first, job.stop)
                assert isinstance(data, IndexedData)
                batch = self.latest.get("batch", job.content, lambda: data.read(ids))  # noqa: B023
                if self.latest.get("content", job.content, lambda: content_of(batch)) != job.content:  # noqa: B023
                    raise InputError("The images are not the ones that the study was planned on. Run it again.")
                runner.work_on(batch, task, job, outcome)
            except Exception as error:
                outcome.failures[task.key] = str(error) if isinstance(error, InputError) else located(error)
        release_memory()
        return outcome

    def _replayed(self, task: Task) -> CellRunner:
        """The cell's runner, with the planner's decisions in place of probes of its own."""
        benches = self.benches(task.cell)
        if [self.identity(each) for each in benches] != task.models:
            raise InputError("A model is not the one that the study was planned on. Give every machine the same files.")
        for bench, (random, draws) in zip(benches, task.probes["randomness"], strict=True):
            bench.target.random, bench.target.judge_draws = random, draws
        decided = map(Gradients.restored, task.probes["gradients"])
        checked = Checked(dict(task.probes["predictions"]), task.probes["label_shift"])
        return self.runner(task.cell, checked, lambda _: next(decided))
