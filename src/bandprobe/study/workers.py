"""Running a schedule on several workers, whichever way they are started."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

import torch

from bandprobe.core.errors import InputError, brief
from bandprobe.core.progress import log
from bandprobe.study.jobs import Job, Outcome
from bandprobe.study.schedule import MAX_ATTEMPTS, Schedule, Ticket
from bandprobe.study.workshop import Setup, Workshop


class Worker(Protocol):
    """A process that holds a `Resident`. Its futures fail when it dies."""

    def start(self) -> Future[Any]: ...

    def submit(self, job: Job) -> Future[Outcome]: ...

    def stop(self) -> None: ...


class Resident:
    """What lives in a worker's process."""

    def open(self, setup: Setup, threads: int) -> None:
        torch.set_num_threads(threads)
        self.workshop = Workshop(setup)

    def run(self, job: Job) -> Outcome:
        return self.workshop.run(job)


def work_together(schedule: Schedule, workers: Sequence[Worker]) -> None:
    # A worker gets a job only once it has started, so one that never finds a machine holds up no work.
    waiting: dict[Future[Any], tuple[Worker, Ticket | None]] = {}
    idle: list[Worker] = []
    failed_starts = 0
    try:
        waiting.update({worker.start(): (worker, None) for worker in workers})
        while schedule.has_work() or any(ticket for _, ticket in waiting.values()):
            for future in wait(waiting, return_when=FIRST_COMPLETED).done:
                worker, ticket = waiting.pop(future)
                if (error := future.exception()) is None:
                    idle.append(worker)
                    if ticket:
                        schedule.finish(ticket, future.result())
                    continue
                if ticket:
                    log.warning("A worker died, and its shard will be run again.")
                    schedule.lose(ticket)
                elif (failed_starts := failed_starts + 1) >= MAX_ATTEMPTS * len(workers):
                    raise InputError(
                        f"The workers fail to start ({brief(error)}). "
                        "Each needs this version of bandprobe, and the study's files at the same paths."
                    )
                worker.stop()
                waiting[worker.start()] = worker, None
            while idle and (taken := schedule.take(id(idle[0]))):
                worker = idle.pop(0)
                waiting[worker.submit(taken[1])] = worker, taken[0]
    finally:
        for worker in workers:
            worker.stop()
