"""Workers on this machine's cores or GPUs."""

import os
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import loky
import psutil
import torch

from bandprobe.engine.schedule import Job
from bandprobe.engine.shard import Shard
from bandprobe.engine.workers import Briefing, Worker, WorkerProcess

WINDOWS = psutil.WINDOWS
_PROCESS = WorkerProcess()


class LocalWorker:
    """A pool of one, so that a death breaks no other. Unlike multiprocessing, loky does not rerun the user's script."""

    def __init__(self, briefing: Briefing, threads: int) -> None:
        self.briefing, self.threads = briefing, threads
        self.pool: Any = None

    def start(self) -> Future[Any]:
        self.pool = loky.ProcessPoolExecutor(1, initializer=_follow, initargs=(os.getpid(),))
        return self._call(_open, self.briefing, self.threads)

    def submit(self, job: Job) -> Future[list[Shard | str]]:
        return self._call(_run, job)

    def _call(self, *call: Any) -> Future[Any]:
        try:
            return self.pool.submit(*call)
        except loky.BrokenProcessPool as error:  # it died while idle
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        if self.pool:
            self.pool.shutdown(kill_workers=True)


def local_workers(briefing: Briefing, count: int) -> list[Worker]:
    gpus = torch.cuda.device_count() if str(briefing.device or "cuda") == "cuda" else 0
    devices = [f"cuda:{number % gpus}" if gpus else briefing.device for number in range(count)]
    return [
        LocalWorker(replace(briefing, device=device), max(1, torch.get_num_threads() // count)) for device in devices
    ]


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        _wait_for(parent)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _wait_for(parent: int) -> None:
    if WINDOWS:  # where an orphan keeps its parent's id
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(1)


def _open(briefing: Briefing, threads: int) -> None:
    _PROCESS.open(briefing, threads)


def _run(job: Job) -> list[Shard | str]:
    return _PROCESS.run(job)
