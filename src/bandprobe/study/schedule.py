"""Handing out a study's unfinished shards, and storing what comes back."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bandprobe.core.progress import log
from bandprobe.study.archive import Archive
from bandprobe.study.jobs import Job, Outcome, Task

MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Ticket:
    craft: str
    shard: int


class Schedule:
    """A worker keeps to one shard of one source for as long as it can, and so reuses its images and clean gradient."""

    def __init__(self, tasks: list[Task], archive: Archive, keep_images: bool) -> None:
        self.archive, self.keep_images = archive, keep_images
        self.failures: dict[str, str] = {}
        self.advance: Callable[[int], None] = lambda images: None
        self.crafts: dict[str, list[Task]] = defaultdict(list)
        self.missing: dict[str, set[int]] = {}
        lanes: dict[str, dict[int, dict[Ticket, None]]] = defaultdict(lambda: defaultdict(dict))
        for task in {task.key: task for task in tasks}.values():
            self.missing[task.key] = self._lacking(task)
            self.crafts[task.craft].append(task)
            for shard in self.missing[task.key]:
                lanes[task.lane][shard][Ticket(task.craft, shard)] = None
        self.unclaimed = deque(deque(shards[each]) for shards in lanes.values() for each in sorted(shards))
        self.claimed: dict[int, deque[Ticket]] = {}
        self.votes: dict[tuple[str, int], np.ndarray] = {}
        self.attempts: Counter[Ticket] = Counter()

    def _lacking(self, task: Task) -> set[int]:
        archive, finished = self.archive, self.archive.is_finished(task.key)
        return {
            shard
            for shard, first in enumerate(task.bounds[:-1])
            if not (finished or archive.has_shard(task.key, first))
            or (self.keep_images and not archive.has_images(task.craft, first))
        }

    def _images_left(self, task: Task) -> int:
        return sum(task.bounds[shard + 1] - task.bounds[shard] for shard in self.missing[task.key])

    def unfinished(self) -> list[Task]:
        return [task for tasks in self.crafts.values() for task in tasks if self.missing[task.key]]

    def rows(self) -> int:
        return sum(map(self._images_left, self.unfinished()))

    def passes(self) -> int:
        """Roughly what is left to do, if no attack stops early."""
        tasks = self.unfinished()
        crafts = {task.craft: task for task in sorted(tasks, key=self._images_left)}.values()
        judges = {task.judge: task for task in tasks}.values()
        parts = (("craft_passes", crafts), ("judge_passes", tasks), ("judge_passes", judges))
        return sum(task.probes[cost] * self._images_left(task) for cost, group in parts for task in group)

    def start(self) -> None:
        for tasks in self.crafts.values():
            for task in tasks:
                if self.missing[task.key] and self.archive.probes(task.key) is None:
                    self.archive.save_probes(task.key, task.probes)
                self._seal_if_whole(task)

    def has_work(self) -> bool:
        return bool(self.unclaimed) or any(self.claimed.values())

    def take(self, worker: int) -> tuple[Ticket, Job] | None:
        while self.has_work():
            if not self.claimed.get(worker) and self.unclaimed:
                self.claimed[worker] = self.unclaimed.popleft()
            own = self.claimed.get(worker)
            ticket = own.popleft() if own else max(self.claimed.values(), key=len).pop()
            if job := self._job(ticket):
                return ticket, job
        return None

    def _job(self, ticket: Ticket) -> Job | None:
        tasks = self._waiting(ticket)
        if not tasks:
            return None
        first, stop = tasks[0].bounds[ticket.shard : ticket.shard + 2]
        votes = {task.judge: self.votes[task.judge, first] for task in tasks if (task.judge, first) in self.votes}
        images = self.archive.images(ticket.craft, first) if tasks[0].cell.sources else None
        light = [replace(task, bounds=[], contents=[]) for task in tasks]
        return Job(light, first, stop, tasks[0].contents[ticket.shard], votes, self.keep_images, images)

    def _waiting(self, ticket: Ticket) -> list[Task]:
        tasks = self.crafts[ticket.craft]
        return [task for task in tasks if ticket.shard in self.missing[task.key] and task.key not in self.failures]

    def finish(self, ticket: Ticket, outcome: Outcome) -> None:
        tasks = self._waiting(ticket)
        first, stop = self.crafts[ticket.craft][0].bounds[ticket.shard : ticket.shard + 2]
        self.votes.update({(judge, first): votes for judge, votes in outcome.votes.items()})
        if outcome.images is not None:
            self.archive.save_images(ticket.craft, first, outcome.images)
        for task in tasks:
            if task.key in outcome.failures:
                self._fail(task, outcome.failures[task.key])
                continue
            if not (store := self.archive.cell(task.key)).is_sealed():
                store.save(outcome.shards[task.key])
            self.missing[task.key].discard(ticket.shard)
            self._seal_if_whole(task)
            self.advance(stop - first)

    def lose(self, ticket: Ticket) -> None:
        """Its worker died. A shard that keeps killing workers fails its cells."""
        self.attempts[ticket] += 1
        if self.attempts[ticket] < MAX_ATTEMPTS:
            self.unclaimed.appendleft(deque([ticket]))
            return
        for task in self._waiting(ticket):
            self._fail(task, f"It killed its worker {MAX_ATTEMPTS} times. Lower the batch size, or use fewer workers.")

    def _fail(self, task: Task, reason: str) -> None:
        self.failures[task.key] = reason
        self.advance(self._images_left(task))
        log.warning("A cell of %s failed, and the others go on: %s", task.cell.labels["model"], reason)

    def _seal_if_whole(self, task: Task) -> None:
        if not self.missing[task.key] and not (store := self.archive.cell(task.key)).is_sealed():
            store.seal()
