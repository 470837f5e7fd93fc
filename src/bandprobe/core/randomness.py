"""Randomness that belongs to the image, not to the batch it happens to sit in."""

import hashlib
import math
import random
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
_GOLDEN, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _mix(z: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        z = (z >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(z).mul_(factor)
    return z


def _hash(*labels: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=8).digest(), "little", signed=True)


@dataclass(frozen=True)
class Draws:
    """One counter-based stream per row. A draw is a pure function of the row's key and the labels forked into it."""

    keys: Tensor
    salt: int = 0

    @classmethod
    def of(cls, seed: int | None, ids: Tensor) -> "Draws":
        """Streams for the images with these ids; without a seed, from fresh entropy."""
        return cls(_mix(ids.long() * _GOLDEN + _hash(secrets.randbits(64) if seed is None else int(seed))))

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.keys[rows], self.salt)

    def fork(self, *labels: str | int) -> "Draws":
        """Independent streams for a role, a restart or a step."""
        return Draws(self.keys, _hash(self.salt, *labels))

    def split(self, numbers: Tensor) -> "Draws":
        """Independent streams numbered per row, for rows that repeat one image."""
        return Draws(_mix((self.keys ^ self.salt) + numbers * _FIRST))

    def uniform(self, *shape: int) -> Tensor:
        """float32 values strictly inside (0, 1), shaped (rows, *shape)."""
        size = math.prod(shape)
        counters = torch.arange(1, (size + 1) // 2 + 1, device=self.keys.device) * _GOLDEN
        halves = _mix(_mix(self.keys ^ self.salt)[:, None] + counters).view(torch.int32)
        values = halves[:, :size].bitwise_and(2**23 - 1).float()
        return values.add_(0.5).div_(2**23).reshape(len(self.keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def signs(self, *shape: int) -> Tensor:
        return self.uniform(*shape).sub_(0.5).sign_()

    def integers(self, count: int | Tensor, *shape: int) -> Tensor:
        """Integers from 0 to `count` - 1."""
        return (self.uniform(*shape) * count).long()

    def global_seed(self) -> int:
        """A seed for code that draws from the global generators, whose CPU one takes 32 bits."""
        return _hash(self.salt, self.keys[:1].tolist()) % 2**32


def seed_globals(seed: int, devices: Sequence[torch.device] = ()) -> None:
    """Seed torch, NumPy and Python. Call it only inside `kept_random_state`."""
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def kept_random_state(devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were found."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
