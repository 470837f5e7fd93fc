"""Workers on a Ray cluster."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from bandprobe.core.errors import InputError, brief
from bandprobe.engine.schedule import Job
from bandprobe.engine.shard import Shard
from bandprobe.engine.workers import Briefing, Worker, WorkerProcess

try:
    import ray
except ImportError:
    raise InputError('Ray is not installed. Install it with: pip install "bandprobe[ray]"') from None


class RayWorker:
    def __init__(self, briefing: Any, cpus: int, gpus: int) -> None:
        self.briefing, self.cpus, self.gpus = briefing, cpus, gpus
        self.actor: Any = None

    def start(self) -> Future[Any]:
        self.actor = ray.remote(WorkerProcess).options(num_cpus=self.cpus, num_gpus=self.gpus).remote()
        return self.actor.open.remote(self.briefing, self.cpus).future()

    def submit(self, job: Job) -> Future[list[Shard | str]]:
        return self.actor.run.remote(job).future()

    def stop(self) -> None:
        if self.actor:
            ray.kill(self.actor)


@contextmanager
def ray_workers(briefing: Briefing, address: str, count: int | None) -> Iterator[list[Worker]]:
    """One per GPU, or with no GPU one per core. Fewer workers share out the cores."""
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot reach Ray at {address} ({brief(error)}). Start it with `ray start`.") from None
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = 0 if str(briefing.device) == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        cores = [int(node["CPU"]) for node in nodes] or [1]
        count = count or gpus or sum(cores)
        if gpus:
            cpus = min(int(node["CPU"] // node["GPU"]) for node in nodes if node.get("GPU"))
        else:
            cpus = max((each for each in range(1, max(cores) + 1) if sum(n // each for n in cores) >= count), default=1)
        shared = ray.put(briefing)
        yield [RayWorker(shared, max(1, cpus), min(gpus, 1)) for _ in range(count)]
    finally:
        if ours:
            ray.shutdown()
