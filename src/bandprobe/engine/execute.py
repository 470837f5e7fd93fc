"""Running what a schedule lacks: here, on local workers, or on a Ray cluster."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import Folder, claimed_folder, different_run
from bandprobe.core.progress import announce_cost, progress_bar
from bandprobe.core.registry import users_parts
from bandprobe.core.usercode import LoadedFiles
from bandprobe.data.matching import check_apart
from bandprobe.data.sources import IndexedData
from bandprobe.engine.run import Run
from bandprobe.engine.schedule import Job, Schedule, Task
from bandprobe.engine.shard import Shard
from bandprobe.engine.store import MemoryStore, Store
from bandprobe.engine.workers import Briefing, described, image_ids, work, work_together

MAX_WORKERS = 1024


def check_workers(workers: int | None) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(f"The number of workers is {quoted(workers)}. Give 1 to {MAX_WORKERS:,}.")


def execute(schedule: Schedule, workers: int | None = None, ray: str | None = None) -> None:
    schedule.start()
    run = schedule.tasks[0].run
    title = "Corrupting" if run.spec.corruptions else "Certifying" if run.spec.certification else "Attacking"
    with progress_bar(title, run.data.count and sum(map(Task.images_left, schedule.tasks))) as schedule.advance:
        if run.data.count is None:
            _stream(schedule)
        elif schedule.queues and (ray or (workers or 1) > 1):
            tasks = [(each.run.spec, each.run.decisions, each.run.findings, each.keys) for each in schedule.tasks]
            briefing = Briefing(
                LoadedFiles(), tasks, users_parts, Path.cwd(), run.session.device, run.session.batch_size
            )
            if ray:
                from bandprobe.engine.cluster import ray_workers

                with ray_workers(briefing, ray, workers) as started:
                    work_together(schedule, started)
            else:
                from bandprobe.engine.local import local_workers

                work_together(schedule, local_workers(briefing, workers or 1))
        else:
            _inline(schedule)


def _inline(schedule: Schedule) -> None:
    by_source: dict[str, list[deque[Job]]] = {}
    for queue in schedule.queues:
        by_source.setdefault(schedule.tasks[queue[0].tasks[0]].keys.source, []).append(queue)
    for queues in by_source.values():
        run = schedule.tasks[queues[0][0].tasks[0]].run
        assert isinstance(run.data, IndexedData)
        for queue, batch in zip(
            queues, run.data.read_each(image_ids(run, each[0].first) for each in queues), strict=True
        ):
            for job in filter(None, map(schedule.ready, queue)):
                results: list[Shard | str] = []
                for task in (schedule.tasks[number] for number in job.tasks):
                    try:
                        results.append(work(task.run, task.keys, batch, job))
                    except Exception as error:
                        if not schedule.keep_going:
                            raise
                        results.append(described(error))
                schedule.finish(job, results)


def _stream(schedule: Schedule) -> None:
    """A stream cannot be fingerprinted ahead, so each stored shard is held against its images as they come."""
    (task,), store = schedule.tasks, schedule.store
    stored, changed = store.shards(task.keys.rows), different_run(store.root, "it differs in: images or labels")
    for batch in task.run.data.batches(task.run.shard_size):
        job, content = Job((0,), int(batch.ids[0])), fingerprint([batch.images, batch.labels])
        if job.first not in stored:
            shard = work(task.run, task.keys, batch, job)
            shard.content = content
            schedule.finish(job, [shard])
        elif store.read(stored.pop(job.first)).content != content:
            raise changed
    if stored:
        raise changed


@contextmanager
def executed(
    run: Run,
    command: str,
    out: PathLike | None,
    overwrite: bool,
    workers: int | None,
    deliver: Callable[[Shard, Folder | None], None] = lambda shard, folder: None,
) -> Iterator[tuple[Shard, Folder | None]]:
    """All the rows of one run, with its folder still held for the results."""
    check_workers(workers)
    check_apart(run.data, out)
    store = MemoryStore() if out is None else Store(out, overwrite)
    task = Task.planned(run, store)
    identity = {"command": command, **task.identity}
    # Only now, when no check can fail any more, may `overwrite` clear the folder.
    with nullcontext() if out is None else claimed_folder(out, identity, overwrite, run.inputs()) as folder:
        if folder:
            store.open(folder)
        schedule = Schedule([task], store)
        announce_cost(task.images_left(), schedule.passes(), run.images.probe.shape[-2:].numel())
        schedule.deliver = lambda shard: deliver(shard, folder)
        execute(schedule, workers)
        whole = store.whole(task.keys.rows)
        whole.passes.update(run.session.passes - run.session.shard_passes)
        yield whole, folder
