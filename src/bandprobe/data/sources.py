"""Data sets that hand out batches with stable image ids."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.core.rows import fitting, slices
from bandprobe.data.arrays import as_floats, as_images, as_labels, grid_of, on_canvas
from bandprobe.data.capacity import check_fits
from bandprobe.data.classes import check_same_order, class_indices
from bandprobe.data.ranges import BYTE_LEVELS, FINEST_LEVELS, Range, levels_of
from bandprobe.models.classifier import ModelInfo


@dataclass(frozen=True)
class Batch:
    images: Tensor  # NCHW floats in [0, 1]
    labels: Tensor | None
    targets: Tensor | None
    ids: Tensor  # positions in the data
    names: list[str]

    def __len__(self) -> int:
        return len(self.ids)


class Data(ABC):
    """Images with optional labels. `count` is None for a stream, which can only be read from its start."""

    name: str
    count: int | None
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] | None = None
    folder_classes: Mapping[str, int] | None = None
    renumbering: Tensor | None = None
    rule: str = ""  # how the labels were matched to the model's classes
    options: Mapping[str, Any] = MappingProxyType({})  # that `load_data` was given, for a run's record
    origin: tuple[Path, ...] = ()  # the file or folder that was named
    first_label: int = 0  # what has been subtracted from the labels as they are written
    named_labels: bool = False  # the labels were text, so that their numbers mean nothing

    @property
    def levels(self) -> int:
        """How many steps its grid has from black to white: 255 for 8 bits, and 65,535 at most."""
        return BYTE_LEVELS

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]: ...

    @abstractmethod
    def peek(self, count: int) -> Batch:
        """The first images, without using them up."""

    def framed_for(self, info: ModelInfo) -> Self:
        """The data with its pictures cropped and decoded for a model."""
        return self

    def check_sizes(self) -> None:  # noqa: B027 - arrays have one size, and a stream cannot be searched
        """Find an image of another size than the rest before any work is done."""

    def labelled_for(self, info: ModelInfo) -> Self:
        """The data with its labels turned into a model's indices, if both have names for their classes."""
        if not self.class_names:
            return self
        matched = copy.copy(self)
        try:
            indices, matched.rule = class_indices(self.class_names, info, self.class_names)
        except InputError:
            if self.named_labels:
                raise
            matched.rule = ""
        if matched.rule in ("", "number", "alphabetical order"):  # the names settle nothing, so the numbers stand
            if matched.rule != "number":
                check_same_order(self.class_names, info)
            indices, matched.rule = {name: index for index, name in enumerate(self.class_names)}, "their order"
            matched.renumbering = None
        else:
            matched.renumbering = torch.tensor([indices[name] for name in self.class_names])
        matched.folder_classes = indices
        return matched

    def _renumbered(self, classes: Tensor | None) -> Tensor | None:
        if classes is None or self.renumbering is None:
            return classes
        named = (classes >= 0) & (classes < len(self.renumbering))
        return torch.where(named, self.renumbering[classes * named], classes)

    def identity(self) -> str:
        """Changes when the data does, as far as can be told without reading it. Format 1 stored this value."""
        return self.name

    def content(self) -> str:
        """A fingerprint of the images themselves, before any model's crop. A stream has only its name."""
        return self.name

    def files(self) -> list[Path]:
        """All that the data is read from, which no run may replace."""
        return list(self.origin)


class IndexedData(Data):
    """Data with random access. It is also a torch Dataset of (image, label) pairs."""

    count: int

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count, self.selection = name, count, np.arange(count)

    @abstractmethod
    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]: ...

    def _names(self, positions: np.ndarray) -> list[str]:
        return [str(position) for position in positions]

    def names(self) -> list[str]:
        return self._names(self.selection)

    def read(self, ids: Sequence[int] | np.ndarray | Tensor) -> Batch:
        ids = np.array(ids, dtype=np.int64) if not isinstance(ids, Tensor) else ids.numpy()
        positions = self.selection[ids]
        images, labels, targets = self._read(positions)
        labels, targets = self._renumbered(labels), self._renumbered(targets)
        return Batch(as_floats(images), labels, targets, torch.from_numpy(ids), self._names(positions))

    def batches(self, size: int) -> Iterator[Batch]:
        return self.read_each(np.arange(rows.start, rows.stop) for rows in slices(self.count, size))

    def peek(self, count: int) -> Batch:
        return self.read(np.arange(min(count, self.count)))

    def read_each(self, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        return map(self.read, groups)

    def sample(self, count: int, seed: int) -> np.ndarray:
        """Ids spread over the whole data, in order."""
        return seeded_sample(self.count, count, seed)

    def subset(self, ids: np.ndarray) -> Self:
        part = copy.copy(self)
        part.selection, part.count = self.selection[ids], len(ids)
        return part

    def _scanned(self) -> Iterator[Batch]:
        return self.batches(fitting(2**26, self.peek(1).images.numel(), 256))

    def all_labels(self) -> Tensor | None:
        labels = [batch.labels for batch in self._scanned()]
        return None if labels[0] is None else torch.cat([part for part in labels if part is not None])

    def content(self) -> str:
        with kept_random_state():
            seed_globals(0)  # a Dataset may transform at random
            return fingerprint(part for batch in self._scanned() for part in (batch.images, batch.labels))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, Tensor]:
        batch = self.read([index])
        return batch.images[0] if batch.labels is None else (batch.images[0], batch.labels[0])


class ArrayData(IndexedData):
    def __init__(
        self, images: Any, labels: Any = None, targets: Any = None, name: str = "arrays", span: Range | None = None
    ) -> None:
        self.span = span
        self.grid: int | None = None
        self.resized = False
        self.labels = None if labels is None else as_labels(labels)
        self.targets = None if targets is None else as_labels(targets, "targets")
        self.images = as_images(images, None if self.labels is None else len(self.labels), span)
        for what, values in (("labels", self.labels), ("targets", self.targets)):
            if values is not None and len(values) != len(self.images):
                raise InputError(f"There are {len(self.images)} images and {len(values)} {what}. Give one per image.")
        super().__init__(name, len(self.images))

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images = self.images[torch.from_numpy(positions)]
        images = as_floats(images, self.span) if self.span else images
        return images, values_at(self.labels, positions), values_at(self.targets, positions)

    @property
    def levels(self) -> int:
        if self.grid is None:
            self.grid = levels_of(self.span, self.images.is_floating_point()) if self.span else grid_of(self.images)
        return self.grid

    def adjusted(self, canvas: tuple[int, int] | None, first_label: int) -> "ArrayData":
        """The selected images on a canvas, with labels that count from 0."""
        adjusted = copy.copy(self)
        adjusted.selection, adjusted.first_label = np.arange(self.count), self.first_label + first_label
        adjusted.labels, adjusted.targets = (
            None if values is None else values[self.selection] - first_label for values in (self.labels, self.targets)
        )
        if not canvas or canvas == self.images.shape[-2:]:
            whole = np.array_equal(self.selection, np.arange(len(self.images)))
            adjusted.images = self.images if whole else self.images[self.selection]
            return adjusted
        levels, shape = self.levels, (self.count, self.images.shape[1], *canvas)
        dtype = torch.uint8 if levels == BYTE_LEVELS else torch.promote_types(self.images.dtype, torch.float32)
        what = f"{self.count:,} images of {canvas[0]} x {canvas[1]}"
        check_fits(math.prod(shape) * dtype.itemsize, what, "Give a smaller --size, or fewer images with --limit.")
        adjusted.images = torch.empty(shape, dtype=dtype, device=self.images.device)
        for rows in slices(self.count, max(1, 2**24 // max(math.prod(shape[1:]), self.images[0].numel()))):
            part = on_canvas(as_floats(self.images[self.selection[rows]], self.span), canvas)
            if levels != FINEST_LEVELS:
                part = part.mul_(levels).round_() if levels == BYTE_LEVELS else part.mul_(levels).round_().div_(levels)
            adjusted.images[rows] = part
        adjusted.span, adjusted.grid, adjusted.resized = None, levels, not self.span
        return adjusted

    def all_labels(self) -> Tensor | None:
        return self._renumbered(values_at(self.labels, self.selection))

    def identity(self) -> str:
        images = self.images
        if self.resized and images.is_floating_point():  # format 1 kept resized images as bytes
            images = images.mul(255).round_().to(torch.uint8)
        return fingerprint([images.shape, images, self.labels, self.targets, self.selection, *(self.span or ())])

    def content(self) -> str:
        parts = (self.images[ids] for ids in torch.from_numpy(self.selection).split(256))
        return fingerprint(itertools.chain([self.images.shape[1:]], parts, self.span or ()))


def seeded_sample(total: int, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).permutation(total)[:count])


def values_at(values: Tensor | None, positions: np.ndarray) -> Tensor | None:
    return None if values is None else values[torch.from_numpy(positions)]
