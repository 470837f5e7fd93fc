"""Networks that run from a file's content, and whose layers and weights stay out of sight."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class InputShape:
    """What a graph says of its input. A field is None where any value will do."""

    channels: int | None = None
    size: tuple[int, int] | None = None
    channels_last: bool = False
    fewest: int = 1  # images in a call
    most: int | None = None

    @classmethod
    def of(cls, sides: Sequence[int | None]) -> Self:
        if len(sides) != 4:
            raise InputError(
                f"The model takes an input of {len(sides)} dimensions. Export it for a batch of images, NCHW or NHWC."
            )
        last = sides[1] not in _CHANNELS and sides[3] in _CHANNELS
        channels, height, width = (sides[3], *sides[1:3]) if last else sides[1:]
        return cls(channels, (height, width) if height and width else None, last, sides[0] or 1, sides[0])

    def call(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """The scores for any number of NCHW images, from calls of the size and layout that the graph takes."""
        scores = []
        for part in images.split(self.most or max(1, len(images))):
            count = len(part)
            if count < self.fewest:
                part = torch.cat([part, part[-1:].detach().expand(self.fewest - count, -1, -1, -1)])
            output = network((part.permute(0, 2, 3, 1) if self.channels_last else part).contiguous())
            scores.append((output if output.ndim > 1 else output.reshape(len(part), -1))[:count])
        return torch.cat(scores)


class Runtime(ABC):
    """Built from bytes alone, which are all that a worker is sent. It holds no state, so copies share it."""

    shape = InputShape()
    outputs: str | None = None

    def __init__(self, content: bytes) -> None:
        self.content = content

    @abstractmethod
    def run(self, images: Tensor, training: bool) -> Tensor: ...

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Opaque(nn.Module):
    """A runtime as a module."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime, self.training = runtime, False
        self._digest = runtime.digest()  # a model's fingerprint reads this in place of the weights

    def forward(self, images: Tensor) -> Tensor:
        return self.runtime.run(images, self.training)
