"""Data sets that hand out batches with stable image ids."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.core.rows import slices
from bandprobe.data.arrays import as_floats, as_images, as_labels
from bandprobe.data.classes import class_indices
from bandprobe.data.listing import Listing
from bandprobe.data.pictures import PREPARED, Framing, opened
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

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]: ...

    @abstractmethod
    def peek(self, count: int) -> Batch:
        """The first images, without using them up."""

    def framed_for(self, info: ModelInfo) -> Self:
        """The data with its pictures cropped and decoded for a model."""
        return self

    def labelled_for(self, info: ModelInfo) -> Self:
        """The data with its labels turned into a model's indices, if both have names for their classes."""
        if not self.class_names:
            return self
        matched = copy.copy(self)
        try:
            indices, matched.rule = class_indices(self.class_names, info, self.class_names)
        except InputError:
            matched.rule = ""
        if matched.rule in ("", "number", "alphabetical order"):  # the names settle nothing, so the numbers stand
            indices, matched.rule = {name: index for index, name in enumerate(self.class_names)}, "their order"
        matched.folder_classes = indices
        matched.renumbering = torch.tensor([indices[name] for name in self.class_names])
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
        return np.sort(np.random.default_rng(seed).permutation(self.count)[:count])

    def subset(self, ids: np.ndarray) -> Self:
        part = copy.copy(self)
        part.selection, part.count = self.selection[ids], len(ids)
        return part

    def all_labels(self) -> Tensor | None:
        labels = [batch.labels for batch in self.batches(256)]
        return None if labels[0] is None else torch.cat([part for part in labels if part is not None])

    def content(self) -> str:
        with kept_random_state():
            seed_globals(0)  # a Dataset may transform at random
            return fingerprint(part for batch in self.batches(256) for part in (batch.images, batch.labels))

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
        return self._renumbered(_at(self.labels, self.selection))

    def identity(self) -> str:
        return fingerprint([self.images.shape, self.images, self.labels, self.targets, self.selection])

    def content(self) -> str:
        parts = (self.images[ids] for ids in torch.from_numpy(self.selection).split(256))
        return fingerprint(itertools.chain([self.images.shape[1:]], parts))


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
        if self.rule == "alphabetical order" and len(indices) == 1 and info.classes and listing.folders:
            raise InputError(
                f"{self.name} holds the one folder {listing.folders[0]!r}, which names no class of the model. "
                f"If its images are unlabelled, give that folder itself."
            )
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

    def is_attacked(self) -> bool:
        """Whether these are the adversarial images that a run saved."""
        with opened(self.listing.paths[self.selection[0]]) as image:
            return PREPARED in image.info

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

    def content(self) -> str:
        paths = (self.listing.paths[position] for position in self.selection)
        return fingerprint(np.fromfile(path, np.uint8) for path in paths)

    def files(self) -> list[Path]:
        return [*self.origin, *(self.listing.paths[position] for position in self.selection)]


def _at(values: Tensor | None, positions: np.ndarray) -> Tensor | None:
    return None if values is None else values[torch.from_numpy(positions)]
