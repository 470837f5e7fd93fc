"""What the benchmarks share: the data folder, a clock, and a line about the hardware."""

import importlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

import bandprobe as bp


def data_folder() -> Path:
    if "BANDPROBE_TEST_DATA" not in os.environ:
        sys.exit("Set BANDPROBE_TEST_DATA to the folder of benchmark data; docs/benchmarks.md lists what it holds.")
    return Path(os.environ["BANDPROBE_TEST_DATA"])


def reference_models() -> ModuleType:
    sys.path.insert(0, str(data_folder()))
    return importlib.import_module("reference_models")


def named_model(name: str) -> torch.nn.Module:
    """One that `load_model` takes, or one of the data folder's."""
    if ":" in name or "/" in name:
        return bp.load_model(name).requires_grad_(False)
    known = reference_models()
    return (
        (known if name in known.MODELS else importlib.import_module("published_defenses"))
        .load(name)
        .requires_grad_(False)
    )


def seconds(work: Callable[[], object]) -> float:
    """On one thread the clock is the CPU's, which other work on the machine disturbs less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    started = clock()
    work()
    return clock() - started


_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measured(*command: object) -> tuple[float, float, str]:
    """A program's seconds, peak memory in MB and error stream.

    A process inherits its parent's peak, so a small one starts it.
    """
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    taken, memory = map(float, done.stdout.split())
    return taken, memory, done.stderr


def best_seconds(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each contender's best time. They take turns, so that a slow spell of the machine hits them all."""
    rounds = [{name: seconds(work) for name, work in contenders.items()} for _ in range(repeats)]
    return {name: min(each[name] for each in rounds) for name in contenders}


def hardware() -> str:
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
