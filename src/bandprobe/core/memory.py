"""Keeping freed memory for the length of a run."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of glibc's mallopt, and the values that its own tuning ends at in any program that uses large arrays.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_USUAL_TRIM, _USUAL_MMAP = 64 * 2**20, 32 * 2**20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc returns the activations to the system after every pass, and faulting them in again costs a tenth of it."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM)
