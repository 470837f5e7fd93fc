"""How many images go through a model at once."""

from collections.abc import Callable
from typing import TypeVar

import torch

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.progress import log

T = TypeVar("T")
# Only PyTorch's CUDA allocator has an exception class for it. The rest raise a RuntimeError with one of these phrases.
_OUT_OF_MEMORY = (
    "out of memory",  # the CUDA driver, and MPS
    "can't allocate memory",  # the CPU allocator
    "not enough memory",  # the same on Windows
    "_alloc_failed",  # cuBLAS, cuFFT and cuDNN 8
    "_allocation_failed",  # cuDNN 9
    "bad_alloc",  # C++
    "bad allocation",  # the same on Windows
)


class BatchLimit:
    """A batch size that halves itself when the device runs out of memory."""

    def __init__(self, size: int) -> None:
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise InputError(f"The batch size is {quoted(size)}. Give a whole number of 1 or more.")
        self.size = size

    @classmethod
    def for_images(cls, shape: torch.Size, device: torch.device, size: int | None = None) -> "BatchLimit":
        """`size`, or else what suits the device: a CPU is fastest while the activations stay in its cache."""
        if size is not None:
            return cls(size)
        pixels = shape[-2] * shape[-1]
        return cls(max(1, min(256, 450_000 // pixels) if device.type == "cpu" else min(2048, 6_500_000 // pixels)))

    def map(self, work: Callable[[slice], T], count: int) -> list[T]:
        """`work` on consecutive slices of `count` rows."""
        results, start = [], 0
        while start < count:
            rows = slice(start, min(start + self.size, count))
            try:
                results.append(work(rows))
                start = rows.stop
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.size == 1:
                    raise
                self.size = max(1, min(self.size, 2 * (rows.stop - start)) // 2)
                log.info("Out of memory: carrying on with batches of %d.", self.size)
        return results


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in text for each in _OUT_OF_MEMORY)
