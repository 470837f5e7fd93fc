"""Which shards of some runs are still to do, in what order, and storing what comes back."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bandprobe.core.errors import InputError
from bandprobe.core.files import read_arrays
from bandprobe.core.progress import log
from bandprobe.engine.detection import knowing_attacker
from bandprobe.engine.identity import Keys, identify
from bandprobe.engine.run import Decisions, Run
from bandprobe.engine.shard import Shard
from bandprobe.engine.store import MemoryStore, Store

MAX_ATTEMPTS = 3


@dataclass(eq=False)
class Task:
    """A run, as one of those that a store holds."""

    run: Run
    identity: dict[str, Any]
    keys: Keys
    missing: set[int] = field(default_factory=set)  # the first image of each shard that is not stored yet
    failure: str | None = None

    @classmethod
    def planned(cls, run: Run, store: Store) -> "Task":
        """Identifies the run, and probes its models unless the store knows the outcome. Nothing is written."""
        identity, keys = ({}, Keys()) if isinstance(store, MemoryStore) else identify(run, store)
        firsts = set(range(0, run.data.count or 0, run.shard_size))
        done = firsts if store.is_finished(keys.rows) else set(store.shards(keys.rows))
        if run.spec.keep_images and run.spec.in_grid:
            done = done & store.shards(keys.images, "images").keys()
        stored = store.decisions(keys.rows)
        earlier = Decisions(**{name: stored[name] for name in stored.keys() - {"format"}}) if stored else None
        run.decide(earlier, finished=bool(earlier and firsts) and firsts <= done)
        if run.spec.calibration:
            knowing_attacker(run)
        return cls(run, identity, keys, firsts - done)

    def images_left(self) -> int:
        return sum(min(self.run.shard_size, (self.run.data.count or 0) - first) for first in self.missing)


@dataclass(frozen=True)
class Job:
    """One shard of the tasks that share their adversarial images."""

    tasks: tuple[int, ...]  # by their place in the schedule
    first: int
    kept: np.ndarray | None = field(default=None, compare=False)  # those images, if an earlier run kept them


class Schedule:
    """With `keep_going`, a task that fails is noted and the others go on. `deliver` is shown each new shard."""

    def __init__(self, tasks: list[Task], store: Store, keep_going: bool = False) -> None:
        self.tasks = list({task.keys.rows: task for task in tasks}.values())
        self.store, self.keep_going = store, keep_going
        self.deliver: Callable[[Shard], None] = lambda shard: None
        self.advance: Callable[[int], None] = lambda images: None
        self.attempts: Counter[Job] = Counter()
        # The jobs of one source and shard share their clean images and first gradient, so they stay together.
        groups: dict[str, dict[int, dict[str, list[int]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        for number, task in enumerate(self.tasks):
            for first in task.missing:
                groups[task.keys.source][first][task.keys.images].append(number)
        self.queues = deque(
            deque(Job(tuple(numbers), first) for numbers in shards[first].values())
            for shards in groups.values()
            for first in sorted(shards)
        )

    def passes(self) -> int:
        """Roughly what is left to do, if no attack stops early."""
        costs: dict[object, int] = {}
        for task in sorted(self.tasks, key=Task.images_left):
            run, left = task.run, task.images_left()
            each = math.prod(defense.passes for defense in run.model.pipeline.defenses)
            attack = sum(attacker.attack.estimate() * attacker.oracle.draws for attacker in run.attackers)
            attack += len(run.spec.corruptions or ())
            costs[task.keys.images] = left * attack * (len(run.sources) or each)
            costs[task] = costs[run.judge] = left * run.judge.draws * each
        return sum(costs.values())

    def start(self) -> None:
        for task in self.tasks:
            if self.store.decisions(task.keys.rows) is None:
                self.store.save_decisions(task.keys.rows, asdict(task.run.decisions))
            self._seal_if_whole(task)

    def ready(self, job: Job) -> Job | None:
        """The job without the tasks that have failed meanwhile, and with any images that are kept for it."""
        if not (numbers := tuple(number for number in job.tasks if not self.tasks[number].failure)):
            return None
        task = self.tasks[numbers[0]]
        path = self.store.shards(task.keys.images, "images").get(job.first) if task.run.sources else None
        return Job(numbers, job.first, read_arrays(path)["images"] if path else None)

    def finish(self, job: Job, results: list[Shard | str]) -> None:
        """Each task's shard, or why it failed."""
        keep = job.kept is None
        for task, shard in zip((self.tasks[number] for number in job.tasks), results, strict=True):
            if isinstance(shard, str):
                self._fail(task, shard)
                continue
            if keep and task.run.spec.in_grid and shard.adversarial is not None:
                self.store.save_images(task.keys.images, job.first, shard.adversarial)
                keep = False
            self.deliver(shard)
            if not self.store.is_finished(task.keys.rows):
                self.store.save(task.keys.rows, shard)
            task.missing.discard(job.first)
            self._seal_if_whole(task)
            self.advance(len(shard.columns["id"]))

    def lose(self, job: Job) -> None:
        """Its worker died. A shard that keeps killing workers fails its tasks."""
        self.attempts[job] += 1
        if self.attempts[job] < MAX_ATTEMPTS:
            self.queues.appendleft(deque([job]))
        else:
            reason = f"It killed its worker {MAX_ATTEMPTS} times. Lower the batch size, or use fewer workers."
            self.finish(job, [reason] * len(job.tasks))

    def _fail(self, task: Task, reason: str) -> None:
        if not self.keep_going:
            raise InputError(reason)
        if not task.failure:
            task.failure = reason
            self.advance(task.images_left())
            log.warning("A cell of %s failed, and the others go on: %s", task.run.spec.model.label, reason)

    def _seal_if_whole(self, task: Task) -> None:
        if task.run.data.count and not task.missing and not self.store.is_finished(task.keys.rows):
            self.store.seal(task.keys.rows)
