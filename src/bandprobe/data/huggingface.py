"""Hugging Face data sets: objects, folders from `save_to_disk`, and parquet files. Nothing is downloaded."""

import glob
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError, brief, quoted
from bandprobe.core.fingerprints import fingerprint
from bandprobe.data.arrays import as_labels
from bandprobe.data.classes import as_number
from bandprobe.data.datasets import DatasetData
from bandprobe.data.items import IMAGE_KEYS, ItemReader, label_key
from bandprobe.data.splits import SPLITS, Split, choose_split, no_splits, split_name


def is_hugging_face(data: Any, *kinds: str) -> bool:
    """Without importing the library, which whoever made such an object has done."""
    library = sys.modules.get("datasets")
    return any(isinstance(data, getattr(library, kind, ())) for kind in kinds)


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


class ArrowData(DatasetData):
    """A `datasets.Dataset` with no transform. Its files are decoded here, so that they keep their depth."""

    def __init__(self, dataset: Any, reader: ItemReader) -> None:
        import datasets

        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        dataset = dataset.with_format(None).select_columns(shown or dataset.column_names)
        pictures = [name for name, each in dataset.features.items() if isinstance(each, datasets.Image)]
        self.image_key = next((key for key in (*IMAGE_KEYS, *pictures) if key in dataset.features), None)
        if self.image_key is None or (len(pictures) > 1 and self.image_key not in IMAGE_KEYS):
            raise InputError(f"The data has the columns {dataset.column_names}. Call that of the images 'image'.")
        if self.image_key in pictures and dataset.features[self.image_key].mode is None:
            dataset = dataset.cast_column(self.image_key, datasets.Image(decode=False))
        elif self.image_key not in pictures and hasattr(dataset.features[self.image_key], "shape"):
            dataset = dataset.with_format("numpy", columns=[self.image_key], output_all_columns=True)
        super().__init__(dataset, reader)
        self.sources: list[Path] = []
        self.labels = None
        if (key := label_key(dataset.column_names, self.reader.label_key)) is not None:
            self.labels = self._numbers(dataset.with_format(None).select_columns([key])[:][key], key)
            self.reader = replace(self.reader, label_key=None)

    def _numbers(self, labels: list[Any], key: str) -> Tensor:
        if None in labels:
            raise InputError(f"Image {labels.index(None)} has no {quoted(key)}. Leave out the unlabelled images.")
        if isinstance(labels[0], str):
            numbers = {name: as_number(name) for name in sorted(set(labels))}
            if None in numbers.values():
                self.class_names, self.named_labels = tuple(numbers), True
                numbers = {name: index for index, name in enumerate(numbers)}
            labels = [numbers[name] for name in labels]
        return as_labels(labels)

    def _item(self, position: int) -> Any:
        row = self.dataset[int(position)]
        image = row.pop(self.image_key)
        image = np.array(image) if isinstance(image, list) else image
        return {**row, "pixel_values": image} if self.labels is None else (image, self.labels[position])

    def all_labels(self) -> Tensor | None:
        if self.labels is None:
            return None
        return self._renumbered(self.labels[torch.from_numpy(self.selection)] - self.first_label)

    def identity(self) -> str:
        if not self.sources:
            return self.name
        framing = self.reader.framing
        sizes = [path.stat().st_size for path in self.sources]
        return fingerprint([sizes, self.selection, self.all_labels(), framing.canvas, framing.info.size, framing.range])

    def files(self) -> list[Path]:
        return [*self.origin, *self.sources]


def read_hugging_face(name: str, path: Path, parquet: list[Path], split: str, reader: ItemReader) -> ArrowData:
    """The `parquet` files in or at `path`, or if there are none, what `save_to_disk` wrote there."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{path} is a Hugging Face data set. Install that library: pip install datasets") from None
    chosen = None
    if parquet and path.is_dir():
        parquet, chosen = _of_split(path, parquet, split)
    try:
        # Unlike `load_dataset`, neither call reports to the Hub or runs a script.
        if parquet:
            dataset = datasets.Dataset.from_parquet([glob.escape(str(each.resolve())) for each in parquet])
        else:
            dataset = datasets.load_from_disk(str(path.resolve()))
    except Exception as error:  # Arrow, fsspec and datasets each have errors of their own
        raise InputError(
            f"Cannot read {path} ({brief(error.__cause__ or error)}). Download or save it again."
        ) from None
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[chosen := choose_split(split, list(dataset), name)]
    if chosen is None and isinstance(split, Split):
        raise no_splits(name, split)
    data = ArrowData(dataset, reader)
    data.name = split_name(name, chosen)
    data.sources = parquet or [Path(each["filename"]) for each in dataset.cache_files]
    return data


def _of_split(root: Path, paths: list[Path], split: str) -> tuple[list[Path], str | None]:
    """The Hub names a file's split in it or in its folder: data/test-00000-of-00001.parquet, test/0000.parquet."""
    groups = defaultdict(list)
    for path in paths:
        words = re.split(r"[^a-z]+", path.relative_to(root).as_posix().lower())
        shard = re.fullmatch(r"(.+?)-\d{5}-of-\d{5}.*", path.stem)
        groups[shard[1] if shard else next((word for word in reversed(words) if word in SPLITS), "")].append(path)
    chosen = None
    if len(groups) > 1 or next(iter(groups)).lower() in (*SPLITS, split.lower()):
        paths = groups[chosen := choose_split(split, list(filter(None, groups)), str(root))]
    if len(folders := sorted({str(path.parent) for path in paths})) > 1:
        raise InputError(f"{root} holds several data sets, such as {folders[0]} and {folders[1]}. Give one of them.")
    return paths, chosen
