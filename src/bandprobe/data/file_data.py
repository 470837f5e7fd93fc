"""Data that is read from image files, as a listing names and labels them."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.data.arrays import as_floats
from bandprobe.data.classes import class_indices
from bandprobe.data.depth import Deep
from bandprobe.data.listing import Listing
from bandprobe.data.pictures import PREPARED, Framing, decoded
from bandprobe.data.sources import Batch, IndexedData, values_at
from bandprobe.data.survey import Survey, survey
from bandprobe.models.classifier import ModelInfo


class FileData(IndexedData):
    labels: Tensor | None
    targets: Tensor | None

    def __init__(self, name: str, listing: Listing, framing: Framing, first_label: int | None) -> None:
        super().__init__(name, len(listing.paths))
        self.listing, self.framing, self.given_first = listing, framing, first_label
        self.survey: Survey | None = None
        self.surveyed_positions = self.selection[:0]
        self.first_read: tuple[Path, torch.Size] | None = None
        self.notes, self.labels, self.targets = tuple(listing.notes), None, None
        self._match_labels(framing.info)

    def paths(self) -> Iterator[Path]:
        return (self.listing.paths[int(position)] for position in self.selection)

    def surveyed(self) -> Self:
        """The data, once its files are known to be readable and to have a plain range."""
        if self.survey is not None:
            return self
        checked = copy.copy(self)
        checked.survey, checked.surveyed_positions = survey(self.paths(), self.framing), self.selection
        checked.framing, checked.notes = replace(self.framing, surveyed=True), (*self.notes, *checked.survey.notes)
        return checked

    @property
    def levels(self) -> int:
        return self.survey.levels if self.survey else self.surveyed().levels

    def check_sizes(self) -> None:
        if self.survey is None or self.framing.canvas or self.framing.info.size:
            return
        chosen = np.isin(self.surveyed_positions, self.selection)
        examples = np.sort(np.unique(self.survey.shapes[chosen], return_index=True)[1])
        for position in self.surveyed_positions[chosen][examples]:
            self._read(position[None])  # which compares it with the first

    def framed_for(self, info: ModelInfo) -> Self:
        matched = copy.copy(self)
        # Pictures that were loaded for a model with a size keep that crop, so that another model sees the same images.
        if not self.framing.info.size:
            matched.framing, matched.first_read = replace(self.framing, info=info), None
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
        written = {*listing.labels, *(listing.targets or ())}
        indices, self.rule = class_indices(list(written), known, listing.folders or listing.columns)
        self.first_label = 0
        if self.rule == "number":
            usual = int(listing.counts_from_one and info.classes != 1001)
            self.first_label = usual if self.given_first is None else self.given_first
            indices = {label: index - self.first_label for label, index in indices.items()}
        self.class_names = tuple(indices) if self.rule == "alphabetical order" else None
        self.folder_classes = indices if listing.folders or self.class_names else None
        if listing.columns and self.class_names:
            self.rule = "the columns' order"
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
        if len({image.dtype for image in images}) > 1:  # 8-bit files among deep ones
            images = list(map(as_floats, images))
        return torch.stack(images), values_at(self.labels, positions), values_at(self.targets, positions)

    def is_attacked(self) -> bool:
        """Whether these are the adversarial images that a run saved."""
        with decoded(next(self.paths())) as image:
            return image.prepared if isinstance(image, Deep) else PREPARED in image.info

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
        return values_at(self.labels, self.selection)

    def identity(self) -> str:
        sizes = [path.stat().st_size for path in self.paths()]
        framing = self.framing.canvas, self.framing.info.size
        span = self.framing.range or ()
        return fingerprint([self._names(self.selection), sizes, self.all_labels(), self.targets, framing, *span])

    def content(self) -> str:
        files = (np.fromfile(path, np.uint8) for path in self.paths())
        return fingerprint(itertools.chain(files, self.framing.range or ()))

    def files(self) -> list[Path]:
        return [*self.origin, *self.paths()]
