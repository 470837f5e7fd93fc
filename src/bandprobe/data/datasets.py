"""Users' own Datasets and DataLoaders, checked item by item."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from bandprobe.core.errors import InputError
from bandprobe.data.arrays import as_floats, as_images, as_labels
from bandprobe.data.pictures import Framing
from bandprobe.data.sources import Batch, Data, IndexedData
from bandprobe.models.classifier import ModelInfo


class DatasetData(IndexedData):
    """A map-style torch Dataset of (image, label) pairs or dicts."""

    def __init__(self, dataset: Any, framing: Framing) -> None:
        super().__init__(type(dataset).__name__, len(dataset))
        if not self.count:
            raise InputError("There are no images. Give at least one.")
        self.dataset, self.framing, self.class_names = dataset, framing, _folder_names(dataset)

    def framed_for(self, info: ModelInfo) -> Self:
        matched = copy.copy(self)
        matched.framing = Framing(info, self.framing.canvas)
        return matched

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]:
        pairs = [_checked(self.dataset[int(position)], self.framing) for position in positions]
        return *_joined(pairs), None


class StreamData(Data):
    """A DataLoader or any other iterable of batches or of single examples."""

    def __init__(self, stream: Iterable[Any], framing: Framing) -> None:
        self.name, self.count, self.framing = type(stream).__name__, None, framing
        self.stream, self.class_names = stream, _folder_names(stream)
        self.head: list[tuple[Tensor, Tensor | None]] = []
        self.rest: Iterator[Any] | None = None

    def peek(self, count: int) -> Batch:
        self.rest = self.rest or iter(self.stream)
        while sum(len(images) for images, _ in self.head) < count and (item := next(self.rest, None)) is not None:
            self.head.append(_checked(item, self.framing, batched=True))
        if not self.head:
            raise InputError("There are no images. Give at least one.")
        images, labels = _joined(self.head)
        return self._batch(images[:count], None if labels is None else labels[:count], 0)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in itertools.count(0, size):
            batch = self.peek(size)
            images, labels = _joined(self.head)
            self.head = [(images[size:], None if labels is None else labels[size:])]
            if not len(batch):
                break
            yield self._batch(images[:size], None if labels is None else labels[:size], start)
        self.head, self.rest = [], None

    def _batch(self, images: Tensor, labels: Tensor | None, start: int) -> Batch:
        ids = torch.arange(start, start + len(images))
        return Batch(images, self._renumbered(labels), None, ids, [str(position) for position in ids.tolist()])


def _folder_names(dataset: Any) -> tuple[str, ...] | None:
    """The classes of a torchvision ImageFolder, also behind a DataLoader or a Subset, if its labels are intact."""
    while isinstance(dataset, DataLoader | Subset):
        dataset = dataset.dataset
    indices = getattr(dataset, "class_to_idx", None)
    if not isinstance(indices, dict) or getattr(dataset, "target_transform", None) is not None:
        return None
    return tuple(map(str, indices)) if list(indices.values()) == list(range(len(indices))) else None


def _checked(item: Any, framing: Framing, batched: bool = False) -> tuple[Tensor, Tensor | None]:
    """One item of a Dataset or DataLoader as a batch of images, with labels if it has any."""
    if isinstance(item, Mapping):
        images, labels = (
            next((item[key] for key in keys if key in item), None)
            for keys in (("pixel_values", "image", "images", "img", "x"), ("label", "labels", "y", "target"))
        )
        if images is None:
            raise InputError(f"The data gives dicts with the keys {list(item)}. Name them 'image' and 'label'.")
    else:
        images, labels = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
    images = framing(images) if isinstance(images, Image) else images
    if labels is not None:
        single = not batched or np.ndim(labels) == 0
        labels = as_labels(torch.as_tensor(labels).reshape(1, -1) if single and not isinstance(labels, str) else labels)
    images = as_images(images, len(labels) if labels is not None else None if batched else 1)
    if labels is not None and len(labels) != len(images):
        raise InputError(f"A batch has {len(images)} images and {len(labels)} labels. Give one per image.")
    return as_floats(images), labels


def _joined(pairs: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    if len(shapes := {tuple(images.shape[1:]) for images, _ in pairs}) > 1:
        raise InputError(f"The images differ in shape, such as {sorted(shapes)[:2]}. Resize them to one size.")
    labels = [part for _, part in pairs if part is not None]
    return torch.cat([images for images, _ in pairs]), torch.cat(labels) if labels else None
