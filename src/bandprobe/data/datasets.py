"""Users' own Datasets and DataLoaders."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.data.items import ItemReader, Pair, classes_of, is_picture, joined
from bandprobe.data.sources import Batch, Data, IndexedData
from bandprobe.models.classifier import ModelInfo

_GRID_SAMPLE = 4


class DatasetData(IndexedData):
    """A map-style torch Dataset of (image, label) pairs or dicts."""

    def __init__(self, dataset: Any, reader: ItemReader) -> None:
        super().__init__(type(dataset).__name__, len(dataset))
        if not self.count:
            raise InputError("There are no images. Give at least one.")
        key, self.class_names = classes_of(dataset, reader.label_key)
        self.dataset, self.reader, self.first_label = dataset, replace(reader, label_key=key), reader.first_label

    def framed_for(self, info: ModelInfo) -> Self:
        matched = copy.copy(self)
        matched.reader = replace(self.reader, framing=replace(self.reader.framing, info=info))
        return matched

    def _item(self, position: int) -> Any:
        return self.dataset[int(position)]

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return *joined([self.reader(self._item(position)) for position in positions]), None

    @property
    def levels(self) -> int:
        with kept_random_state():
            seed_globals(0)  # a Dataset may transform at random
            items = [self._item(position) for position in self.selection[self.sample(_GRID_SAMPLE, 0)]]
            return max(self.reader.levels(item, self.reader(item)[0]) for item in items)

    def check_sizes(self) -> None:
        framing = self.reader.framing
        with kept_random_state():
            first = self._item(self.selection[0])
            pictures = is_picture(self.reader.parts(first)[0])
            # A Dataset that gives tensors has a transform, which is costly to run twice and as a rule fixes the size.
            if framing.canvas or (framing.info.size if pictures else not isinstance(self.dataset, list | tuple)):
                return
            shape = self.reader(first)[0].shape[1:]
            for position in self.selection[1:]:
                if (other := self.reader(self._item(position))[0].shape[1:]) != shape:
                    raise InputError(
                        f"The images differ in shape: image {position} has {tuple(other)}, and the first "
                        f"{tuple(shape)}. Resize them to one size: --size N (size=N in load_data)."
                    )


class StreamData(Data):
    """A DataLoader or any other iterable of batches or of single examples."""

    def __init__(self, stream: Iterable[Any], reader: ItemReader) -> None:
        self.name, self.count, self.stream = type(stream).__name__, None, stream
        key, self.class_names = classes_of(stream, reader.label_key)
        self.reader = replace(reader, label_key=key, first_label=0)  # labels are shifted once they are collected
        self.head: list[Pair] = []
        self.rest: Iterator[Any] | None = None
        self.grid = 0

    @property
    def levels(self) -> int:
        if not self.grid:
            self.peek(1)
        return self.grid

    def peek(self, count: int) -> Batch:
        if self.rest is None:  # `not` would ask a DataLoader's iterator for a length that it may lack
            self.rest = iter(self.stream)
        held = sum(len(images) for images, _ in self.head)
        while held < count and (item := next(self.rest, None)) is not None:
            self.head.append(self.reader(item, batched=True))
            held += len(self.head[-1][0])
            self.grid = self.grid or self.reader.levels(item, self.head[-1][0])
        if not self.head:
            raise InputError("There are no images. Give at least one.")
        images, labels = joined(self.head)
        return self._batch(images[:count], None if labels is None else labels[:count], 0)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in itertools.count(0, size):
            batch = self.peek(size)
            images, labels = joined(self.head)
            self.head = [(images[size:], None if labels is None else labels[size:])]
            if not len(batch):
                break
            yield self._batch(images[:size], None if labels is None else labels[:size], start)
        self.head, self.rest = [], None

    def _batch(self, images: Tensor, labels: Tensor | None, start: int) -> Batch:
        ids = torch.arange(start, start + len(images))
        return Batch(images, self._renumbered(labels), None, ids, [str(position) for position in ids.tolist()])
