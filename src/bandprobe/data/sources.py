"""Data sets that hand out batches with stable image ids."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.rows import slices
from bandprobe.data.arrays import as_floats, as_images, as_labels
from bandprobe.data.classes import class_indices
from bandprobe.data.listing import Listing
from bandprobe.data.pictures import Framing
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
    rule: str = ""  # how the labels were matched to the model's classes

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]: ...

    @abstractmethod
    def peek(self, count: int) -> Batch:
        """The first images, without using them up."""

    def framed_for(self, info: ModelInfo) -> Self:
        """The data with its pictures cropped and decoded for a model."""
        return self

    def labelled_for(self, info: ModelInfo) -> Self:
        """The data with its class names turned into a model's indices."""
        return self

    def identity(self) -> str:
        """Changes when the data does, as far as can be told without reading it."""
        return self.name


class IndexedData(Data):
    """Data with random access. It is also a torch Dataset of (image, label) pairs."""

    count: int

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count, self.selection = name, count, np.arange(count)

    @abstractmethod
    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]: ...

    def _names(self, positions: np.ndarray) -> list[str]:
        return [str(position) for position in positions]

    def read(self, ids: Sequence[int] | np.ndarray | Tensor) -> Batch:
        ids = np.array(ids, dtype=np.int64) if not isinstance(ids, Tensor) else ids.numpy()
        positions = self.selection[ids]
        images, labels, targets = self._read(positions)
        return Batch(as_floats(images), labels, targets, torch.from_numpy(ids), self._names(positions))

    def batches(self, size: int) -> Iterator[Batch]:
        return self.read_each(np.arange(rows.start, rows.stop) for rows in slices(self.count, size))

    def peek(self, count: int) -> Batch:
        return self.read(np.arange(min(count, self.count)))

    def read_each(self, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        return map(self.read, groups)

    def sample(self, count: int, seed: int) -> np.ndarray:
        """Ids spread over the whole data, in order."""
        return np.sort(np.random.default_rng(seed).permutation(self.count)[:count])

    def subset(self, ids: np.ndarray) -> Self:
        part = copy.copy(self)
        part.selection, part.count = self.selection[ids], len(ids)
        return part

    def all_labels(self) -> Tensor | None:
        labels = [batch.labels for batch in self.batches(256)]
        return None if labels[0] is None else torch.cat([part for part in labels if part is not None])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, Tensor]:
        batch = self.read([index])
        return batch.images[0] if batch.labels is None else (batch.images[0], batch.labels[0])


class ArrayData(IndexedData):
    def __init__(self, images: Any, labels: Any = None, targets: Any = None, name: str = "arrays") -> None:
        self.labels = None if labels is None else as_labels(labels)
        self.targets = None if targets is None else as_labels(targets, "targets")
        self.images = as_images(images, None if self.labels is None else len(self.labels))
        for what, values in (("labels", self.labels), ("targets", self.targets)):
            if values is not None and len(values) != len(self.images):
                raise InputError(f"There are {len(self.images)} images and {len(values)} {what}. Give one per image.")
        super().__init__(name, len(self.images))

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.images[torch.from_numpy(positions)], _at(self.labels, positions), _at(self.targets, positions)

    def all_labels(self) -> Tensor | None:
        return _at(self.labels, self.selection)

    def identity(self) -> str:
        return fingerprint([self.images.shape, self.images, self.labels, self.targets, self.selection])


class FileData(IndexedData):
    labels: Tensor | None
    targets: Tensor | None

    def __init__(self, name: str, listing: Listing, framing: Framing, first_label: int | None) -> None:
        super().__init__(name, len(listing.paths))
        self.listing, self.framing, self.first_label = listing, framing, first_label
        self.first_read: tuple[Path, torch.Size] | None = None
        self.notes, self.labels, self.targets = tuple(listing.notes), None, None
        self._match_labels(framing.info)

    def framed_for(self, info: ModelInfo) -> Self:
        matched = copy.copy(self)
        # Pictures that were loaded for a model with a size keep that crop, so that another model sees the same images.
        if not self.framing.info.size:
            matched.framing, matched.first_read = Framing(info, self.framing.canvas), None
        return matched

    def labelled_for(self, info: ModelInfo) -> Self:
        matched = copy.copy(self)
        matched._match_labels(info)
        return matched

    def _match_labels(self, info: ModelInfo) -> None:
        listing = self.listing
        if listing.labels is None:
            return
        known = replace(info, class_names=None) if listing.by_index else info
        indices, self.rule = class_indices(listing.labels + (listing.targets or []), known, listing.folders)
        if self.rule == "number":
            first = (
                int(listing.counts_from_one and info.classes != 1001) if self.first_label is None else self.first_label
            )
            indices = {label: index - first for label, index in indices.items()}
        self.class_names = tuple(indices) if self.rule == "alphabetical order" else None
        self.folder_classes = indices if listing.folders or self.class_names else None
        self.labels = torch.tensor([indices[label] for label in listing.labels])
        self.targets = torch.tensor([indices[label] for label in listing.targets]) if listing.targets else None

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images = []
        for path in (self.listing.paths[position] for position in positions):
            images.append(self.framing.read(path))
            first, shape = self.first_read = self.first_read or (path, images[-1].shape)
            if images[-1].shape != shape:
                raise InputError(
                    f"{path} has shape {tuple(images[-1].shape)}, but {first} has {tuple(shape)}. "
                    "Give the size that the model needs: --size N (size=N in load_data)."
                )
        return torch.stack(images), _at(self.labels, positions), _at(self.targets, positions)

    def _names(self, positions: np.ndarray) -> list[str]:
        return [self.listing.names[position] for position in positions]

    def read_each(self, groups: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Decodes the next batch while the caller works on this one."""
        with ThreadPoolExecutor(1) as decoder:
            jobs = (decoder.submit(self.read, ids) for ids in groups)
            for current, _ in itertools.pairwise(itertools.chain(jobs, [None])):
                assert current is not None
                yield current.result()

    def all_labels(self) -> Tensor | None:
        return _at(self.labels, self.selection)

    def identity(self) -> str:
        sizes = [self.listing.paths[position].stat().st_size for position in self.selection]
        framing = self.framing.canvas, self.framing.info.size
        return fingerprint([self._names(self.selection), sizes, self.all_labels(), self.targets, framing])


class DatasetData(IndexedData):
    """A map-style torch Dataset of (image, label) pairs or dicts."""

    def __init__(self, dataset: Any, framing: Framing) -> None:
        super().__init__(type(dataset).__name__, len(dataset))
        if not self.count:
            raise InputError("There are no images. Give at least one.")
        self.dataset, self.framing = dataset, framing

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
        self.stream = stream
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
            yield self._batch(batch.images, batch.labels, start)
        self.head, self.rest = [], None

    def _batch(self, images: Tensor, labels: Tensor | None, start: int) -> Batch:
        ids = torch.arange(start, start + len(images))
        return Batch(images, labels, None, ids, [str(position) for position in ids.tolist()])


def _at(values: Tensor | None, positions: np.ndarray) -> Tensor | None:
    return None if values is None else values[torch.from_numpy(positions)]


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
