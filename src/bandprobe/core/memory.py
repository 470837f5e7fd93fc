"""Keeping freed memory for the length of a run."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of glibc's mallopt, and the values that its own tuning ends at in any program that uses large arrays.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_USUAL_TRIM, _USUAL_MMAP = 64 * 2**20, 32 * 2**20


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_memory() -> None:
    """Call between shards. Their small results split the heap's large holes, so that it would grow with every shard."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc returns the activations to the system after every pass, and faulting them in again costs a tenth of it."""
    if (libc := _glibc()) is None:
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM)
        release_memory()
