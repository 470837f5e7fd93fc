"""`load_data`: every way of naming data."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.specs import recorded
from bandprobe.data.capacity import check_workable
from bandprobe.data.datasets import DatasetData, StreamData
from bandprobe.data.file_data import FileData
from bandprobe.data.huggingface import ArrowData, is_hugging_face
from bandprobe.data.items import ItemReader
from bandprobe.data.listing import NoColumnsError
from bandprobe.data.paths import open_named, open_pair
from bandprobe.data.pictures import Framing
from bandprobe.data.ranges import Range, as_range
from bandprobe.data.sources import ArrayData, Data, IndexedData
from bandprobe.data.splits import choose_split
from bandprobe.data.streams import collected
from bandprobe.models.classifier import Model, ModelInfo, info_of
from bandprobe.models.loading import Size, as_size


def load_data(
    data: Any,
    model: Model | None = None,
    *,
    size: Size | None = None,
    limit: int | None = None,
    seed: int = 0,
    first_label: int | None = None,
    split: str = "test",
    range: Range | str | None = None,
    label_column: str | int | None = None,
) -> IndexedData:
    """Images and labels, ready for `evaluate`. Image files are read only as they are needed.

    Args:
        data: a folder of class folders or of unlabelled images, a table of file names and labels, an `.npz`, `.npy` or
            parquet files, one of `cifar10`, `cifar100`, `mnist` and `fashion_mnist` (or `cifar10:train`), `(x, y)`,
            a Dataset, a DataLoader, or a Hugging Face data set.
        model: the model whose resize, crop and class names apply.
        size: resize every image to this canvas, with no crop.
        limit: use only this many images: the first, or a seeded sample if the data is sorted by class.
        seed: the seed of that sample.
        first_label: the number that the labels give to the model's first class, if it is not 0.
        split: the split of data that has several, unless its name gives one.
        range: the stored values of black and of white, for deep images and arrays, such as `(0, 4095)`.
        label_column: the column or key of the labels, if it has no usual name; its number from 1 if there is no header.
    """
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InputError(f"The limit is {quoted(limit)}. Give a whole number of 1 or more.")
    span, canvas = None if range is None else as_range(range), None if size is None else as_size(size)
    column = None if label_column is None else str(label_column)
    info = ModelInfo() if model is None else info_of(model)
    if canvas:
        check_workable(info.channels or 3, *canvas)
    if isinstance(data, Data):
        _check_same_options(data, {"range": span, "label_column": column}, canvas, first_label)
    loaded = _open(data, ItemReader(Framing(info, canvas, span), first_label or 0, column), first_label, split)
    if column is not None and isinstance(loaded, ArrayData) and not isinstance(data, Data):
        raise NoColumnsError("A label column was named, but arrays have no columns. Leave out --label-column.")
    if isinstance(loaded, StreamData):
        loaded = collected(loaded, limit, seed)
    assert isinstance(loaded, IndexedData)
    if limit is not None and limit < len(loaded):
        loaded = loaded.subset(loaded.sample(limit, seed) if _sorted_by_class(loaded) else np.arange(limit))
    shift = 0 if first_label is None else first_label - loaded.first_label
    if isinstance(loaded, FileData):
        loaded = loaded.surveyed()
    elif isinstance(loaded, ArrayData) and (canvas or shift):
        loaded = loaded.adjusted(canvas, shift)
    loaded = copy.copy(loaded)
    given = {"size": size, "limit": limit, "seed": limit and seed, "first_label": first_label}
    loaded.options = {**loaded.options, **recorded(given | {"range": span, "label_column": column})}
    return loaded


def _check_same_options(
    data: Data, options: dict[str, Any], canvas: tuple[int, int] | None, first_label: int | None
) -> None:
    """Loaded data cannot be read in another way. Only arrays can still be resized and renumbered."""
    changed = [name for name, value in recorded(options).items() if data.options.get(name) != value]
    if isinstance(data, FileData | DatasetData):
        if canvas and ("size" not in data.options or as_size(data.options["size"]) != canvas):
            changed.append("size")
        if first_label not in (None, data.first_label, data.options.get("first_label")):
            changed.append("first_label")
    if changed:
        raise InputError(f"The data is loaded already. Give {changed[0]} to the call that first loads it.")


def load_beside(data: Any, first: Data, model: Model | None, **options: Any) -> IndexedData:
    """Test or calibration data. If it is given by name, it is read with the options that `first` was read with."""
    if not isinstance(data, str | os.PathLike):
        return load_data(data, model, **options)
    options |= {"size": options.get("size") or first.options.get("size"), "range": first.options.get("range")}
    try:
        loaded = load_data(data, model, **options, label_column=first.options.get("label_column"))
    except NoColumnsError:
        loaded = load_data(data, model, **options)
    # The first data's `first_label` applies too, unless these labels start below it.
    start, labels = first.options.get("first_label"), loaded.all_labels()
    if start is None or labels is None or labels.min() + loaded.first_label < start:
        return loaded
    return load_data(data, model, **options, label_column=loaded.options.get("label_column"), first_label=start)


def as_data(data: Any, model: Model) -> Data:
    """What `evaluate` was handed, as Data. Unlike `load_data`, it leaves a stream unread."""
    if isinstance(data, str | os.PathLike):
        return load_data(data, model)
    return _open(data, ItemReader(Framing(info_of(model))), None, "test")


def _open(data: Any, reader: ItemReader, first_label: int | None, split: str) -> Data:
    span = reader.framing.range
    if isinstance(data, Data):
        return data
    if isinstance(data, str | os.PathLike):
        return open_named(os.fspath(data), reader, first_label, split)
    if isinstance(data, tuple | list) and len(data) == 2 and all(isinstance(each, str | os.PathLike) for each in data):
        return open_pair(data[0], data[1], span)
    if is_hugging_face(data, "DatasetDict", "IterableDatasetDict"):
        data = data[choose_split(split, list(data), None)]
    if is_hugging_face(data, "IterableDataset"):
        return StreamData(data, reader)
    if is_hugging_face(data, "Dataset") and data.format["type"] != "custom":
        return ArrowData(data, reader)
    if isinstance(data, Tensor | np.ndarray):
        return ArrayData(data, span=span)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], tuple | dict):
        return ArrayData(data[0], data[1], span=span)
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], tuple | dict):
        return ArrayData(data[0], data[1], span=span)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset | dict):
        return DatasetData(data, reader)
    if isinstance(data, Iterable) and not isinstance(data, dict):
        return StreamData(data, reader)
    raise InputError(f"Cannot use a {type(data).__name__} as data. Give (x, y), a Dataset, a DataLoader or a path.")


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
