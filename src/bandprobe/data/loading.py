"""`load_data`: every way of naming data."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import existing_paths, user_path
from bandprobe.core.specs import recorded
from bandprobe.data.arrays import as_floats, read_npz
from bandprobe.data.datasets import DatasetData, StreamData
from bandprobe.data.listing import Listing, label_table_in, list_folder
from bandprobe.data.pictures import EXTENSIONS, Framing, check_headers
from bandprobe.data.sources import ArrayData, Data, FileData, IndexedData
from bandprobe.data.tables import read_table
from bandprobe.models.classifier import Model, ModelInfo, info_of
from bandprobe.models.loading import Size, as_size

DATASETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion_mnist": "FashionMNIST"}


def load_data(
    data: Any,
    model: Model | None = None,
    *,
    size: Size | None = None,
    limit: int | None = None,
    seed: int = 0,
    first_label: int | None = None,
    split: str = "test",
) -> IndexedData:
    """Images and labels, ready for `evaluate`. Image files are read only as they are needed.

    Args:
        data: a folder of class folders or of unlabelled images, a CSV of file names and labels, an `.npz`, one of
            `cifar10`, `cifar100`, `mnist` and `fashion_mnist` (or `cifar10:train`), `(x, y)`, or a Dataset.
        model: the model whose resize, crop and class names apply.
        size: resize every image to this canvas, with no crop.
        limit: use only this many images: the first, or a seeded sample if the data is sorted by class.
        seed: the seed of that sample.
        first_label: the number that the labels give to the model's first class, if it is not 0.
        split: the split of a named data set that gives none itself.
    """
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InputError(f"The limit is {quoted(limit)}. Give a whole number of 1 or more.")
    framing = Framing(ModelInfo() if model is None else info_of(model), None if size is None else as_size(size))
    loaded = _open(data, framing, first_label, split)
    if not isinstance(loaded, IndexedData):
        batches, names = list(loaded.batches(1024)), loaded.class_names
        labels = None if batches[0].labels is None else torch.cat([b.labels for b in batches if b.labels is not None])
        loaded = ArrayData(torch.cat([batch.images for batch in batches]), labels, name=loaded.name)
        loaded.class_names = names
    if limit is not None and limit < len(loaded):
        loaded = loaded.subset(loaded.sample(limit, seed) if _sorted_by_class(loaded) else np.arange(limit))
    if isinstance(loaded, FileData):
        check_headers([loaded.listing.paths[position] for position in loaded.selection])
    elif isinstance(loaded, ArrayData) and (framing.canvas or first_label):
        loaded = _adjusted(loaded, framing.canvas, first_label or 0)
    loaded = copy.copy(loaded)
    given = {"size": size, "limit": limit, "seed": limit and seed, "first_label": first_label}
    loaded.options = {**(data.options if isinstance(data, Data) else {}), **recorded(given)}
    loaded.origin = data.origin if isinstance(data, Data) else existing_paths([data])
    return loaded


def as_data(data: Any, model: Model) -> Data:
    """What `evaluate` was handed, as Data. Unlike `load_data`, it leaves a stream unread."""
    if isinstance(data, str | os.PathLike):
        return load_data(data, model)
    return _open(data, Framing(info_of(model)), None, "test")


def _open(data: Any, framing: Framing, first_label: int | None, split: str) -> Data:
    if isinstance(data, Data):
        return data
    if isinstance(data, str | os.PathLike):
        return _named(os.fspath(data), framing, first_label, split)
    if isinstance(data, Tensor | np.ndarray):
        return ArrayData(data)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], tuple | dict):
        return ArrayData(*data)
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], tuple | dict):
        return ArrayData(*data)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset | dict):
        return DatasetData(data, framing)
    if isinstance(data, DataLoader | Iterable) and not isinstance(data, dict):
        return StreamData(data, framing)
    raise InputError(f"Cannot use a {type(data).__name__} as data. Give (x, y), a Dataset, a DataLoader or a path.")


def _named(name: str, framing: Framing, first_label: int | None, split: str) -> Data:
    path = user_path(name)
    dataset, _, given_split = name.lower().partition(":")
    if not name or not path.exists():
        if dataset in DATASETS:
            return _download(dataset, given_split or split)
        hint = suggest(dataset, DATASETS).replace("Choose from", "Check the path, or choose from")
        raise InputError(f"There is no file or folder {quoted(name, 200)}. {hint}")
    suffix = path.suffix.lower()
    if path.is_dir():
        listing = read_table(table) if (table := label_table_in(path)) else list_folder(path)
    elif suffix in (".csv", ".tsv", ".txt"):
        listing = read_table(path)
    elif suffix in EXTENSIONS:
        listing = Listing([path], [path.name])
    elif suffix == ".npz":
        arrays = read_npz(path)
        loaded = ArrayData(arrays["images"], arrays["labels"], arrays["targets"], os.path.normpath(name))
        loaded.class_names = None if arrays["classes"] is None else tuple(map(str, arrays["classes"].ravel()))
        return loaded
    else:
        raise InputError(f"Cannot read data from a {suffix or 'bare'} file. Give a folder, a CSV or an .npz.")
    return FileData(os.path.normpath(name), listing, framing, first_label)


def _download(name: str, split: str) -> ArrayData:
    from torchvision import datasets

    if split not in ("train", "test"):
        raise InputError(f"{name} has no split {quoted(split)}. Use {name}:train or {name}:test.")
    cache = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = getattr(datasets, DATASETS[name])(cache, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot download {name} ({brief(error)}). Check the connection, or give an .npz.") from None
    loaded = ArrayData(dataset.data, dataset.targets, name=f"{name}:{split}")
    loaded.class_names = tuple(dataset.classes)
    return loaded


def _sorted_by_class(data: IndexedData) -> bool:
    """Whether the first images would misrepresent the classes: neighbours share a label far beyond chance."""
    if isinstance(data, DatasetData) or (isinstance(data, FileData) and data.listing.folders):
        return True
    labels = data.all_labels()
    if labels is None:
        return False
    changes = labels.diff()
    shares = labels.unique(return_counts=True)[1] / len(labels)
    return bool((changes >= 0).all() or (changes != 0).float().mean() < (1 - shares.square().sum()) * 0.6)


def _adjusted(data: ArrayData, canvas: tuple[int, int] | None, first_label: int) -> ArrayData:
    positions = torch.from_numpy(data.selection)
    images = data.images[positions]
    if canvas and canvas != images.shape[-2:]:
        parts = [F.interpolate(as_floats(part), canvas, mode="bicubic", antialias=True) for part in images.split(256)]
        images = torch.cat([part.clamp_(0, 1).mul_(255).round_().to(torch.uint8) for part in parts])
    labels, targets = (None if v is None else v[positions] - first_label for v in (data.labels, data.targets))
    adjusted = ArrayData(images, labels, targets, data.name)
    adjusted.class_names = data.class_names
    return adjusted
