"""Refusing work that this machine's memory cannot hold."""

import functools
from contextlib import suppress
from pathlib import Path

import psutil

from bandprobe.core.errors import InputError

# An attack and the gradient through even a small network hold at least this many float32 copies of one image.
_WORKING_COPIES = 32
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total_memory() -> int:
    """In bytes: the machine's, or its container's if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def check_fits(size: int, what: str, remedy: str) -> None:
    # The rest is for the model, the attack and the system.
    if size > total_memory() * 3 // 4:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, which is too much for this machine's "
            f"{total_memory() / 2**30:,.1f} GiB of memory. {remedy}"
        )


def check_workable(channels: int, height: int, width: int) -> None:
    size = channels * height * width * 4 * _WORKING_COPIES
    check_fits(size, f"Work on one image of {height} x {width}", "Give a smaller --size (size= in load_data).")
