"""Doing a job, in this process or in a worker's, and sharing out a schedule among workers."""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from bandprobe.core.errors import InputError, brief, located
from bandprobe.core.findings import Finding
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import log
from bandprobe.core.registry import components, register
from bandprobe.core.usercode import LoadedFiles
from bandprobe.data.sources import Batch, IndexedData
from bandprobe.engine.certifying import certification_shard
from bandprobe.engine.corrupting import corruptions_shard
from bandprobe.engine.detection import detection_shard
from bandprobe.engine.evaluation import evaluation_shard
from bandprobe.engine.identity import Keys, inputs_of
from bandprobe.engine.run import Decisions, Run
from bandprobe.engine.schedule import MAX_ATTEMPTS, Job, Schedule
from bandprobe.engine.session import Session
from bandprobe.engine.shard import Shard
from bandprobe.engine.spec import RunSpec


def work(run: Run, keys: Keys, batch: Batch, job: Job) -> Shard:
    session, started = run.session, time.perf_counter()
    before, kept = session.passes.copy(), None if job.kept is None else torch.tensor(job.kept)
    if run.spec.corruptions:
        shard = corruptions_shard(run, keys, batch)
    elif run.spec.certification:
        shard = certification_shard(run, keys, batch)
    elif run.spec.calibration:
        shard = detection_shard(run, batch)
    else:
        shard = evaluation_shard(run, keys, batch, kept)
    shard.passes, shard.seconds = session.passes - before, time.perf_counter() - started
    session.shard_passes += shard.passes
    release_memory()
    return shard


def image_ids(run: Run, first: int) -> np.ndarray:
    return np.arange(first, min(first + run.shard_size, run.data.count or 0))


def described(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else located(error)


@dataclass(frozen=True)
class Briefing:
    """All that a worker needs to know before its first job."""

    code: LoadedFiles  # first, as what follows may be made of its classes
    tasks: list[tuple[RunSpec, Decisions, list[Finding], Keys]]
    parts: dict[tuple[str, str], Any]  # that the user registered
    folder: Path  # which relative paths start from
    device: str | torch.device | None
    batch_size: int | None


class WorkerProcess:
    """What lives in a worker. Its session ends with the process."""

    def open(self, briefing: Briefing, threads: int) -> None:
        torch.set_num_threads(threads)
        self.briefing, self.session = briefing, Session(briefing.device, briefing.batch_size).__enter__()
        self.session.enter_context(contextlib.chdir(briefing.folder))
        for (kind, name), part in briefing.parts.items():
            if name not in components(kind):
                register(kind, name)(part)

    def run(self, job: Job) -> list[Shard | str]:
        return [self._shard(number, job) for number in job.tasks]

    def _shard(self, number: int, job: Job) -> Shard | str:
        spec, decisions, findings, keys = self.briefing.tasks[number]

        def set_up() -> Run:
            run = Run(self.session, replace(spec, checks=False)).decide(decisions)
            if keys.inputs and inputs_of(run) != keys.inputs:
                raise InputError(
                    "A worker has other weights or images than the plan. Give every machine the same files."
                )
            run.findings = list(findings)
            return run

        try:
            run = self.session.once(number, set_up)
            data = run.data
            assert isinstance(data, IndexedData)
            batch = self.session.latest("batch", (keys.source, job.first), lambda: data.read(image_ids(run, job.first)))
            return work(run, keys, batch, job)
        except Exception as error:
            return described(error)


class Worker(Protocol):
    """A handle on a `WorkerProcess`. Its futures fail when that dies."""

    def start(self) -> Future[Any]: ...

    def submit(self, job: Job) -> Future[list[Shard | str]]: ...

    def stop(self) -> None: ...


def work_together(schedule: Schedule, workers: Sequence[Worker]) -> None:
    # A worker gets a job only once it has started, so one that never finds a machine holds up no work.
    waiting: dict[Future[Any], tuple[Worker, Job | None]] = {}
    queues = {worker: deque[Job]() for worker in workers}
    idle: list[Worker] = []
    failed_starts = 0

    def has_work() -> bool:
        return bool(schedule.queues) or any(queues.values())

    def take(worker: Worker) -> Job | None:
        """From the worker's own queue for as long as it lasts, and at the very end from the longest other."""
        while has_work():
            if not queues[worker] and schedule.queues:
                queues[worker] = schedule.queues.popleft()
            if job := schedule.ready(
                queues[worker].popleft() if queues[worker] else max(queues.values(), key=len).pop()
            ):
                return job
        return None

    try:
        waiting.update({worker.start(): (worker, None) for worker in workers})
        while has_work() or any(job for _, job in waiting.values()):
            for future in wait(waiting, return_when=FIRST_COMPLETED).done:
                worker, job = waiting.pop(future)
                if (error := future.exception()) is None:
                    idle.append(worker)
                    if job:
                        schedule.finish(job, future.result())
                    continue
                if job:
                    log.warning("A worker died, and its shard will be run again.")
                    schedule.lose(job)
                elif (failed_starts := failed_starts + 1) >= MAX_ATTEMPTS * len(workers):
                    raise InputError(
                        f"The workers fail to start ({brief(error)}). "
                        "Each needs this version of bandprobe, and the same files at the same paths."
                    )
                worker.stop()
                waiting[worker.start()] = worker, None
            while idle and (job := take(idle[0])):
                worker = idle.pop(0)
                waiting[worker.submit(job)] = worker, job
    finally:
        for worker in workers:
            worker.stop()
