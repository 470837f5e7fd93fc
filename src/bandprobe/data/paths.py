"""Data that is named by a path."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import PathLike, existing_paths, user_path
from bandprobe.data.archives import npy_in, npy_pair, read_npy, read_npz
from bandprobe.data.file_data import FileData
from bandprobe.data.folders import read_folder
from bandprobe.data.huggingface import is_saved, read_hugging_face
from bandprobe.data.items import ItemReader
from bandprobe.data.listing import Listing, walk
from bandprobe.data.pictures import EXTENSIONS
from bandprobe.data.ranges import Range
from bandprobe.data.sheets import TABLE_SUFFIXES
from bandprobe.data.sources import ArrayData, Data
from bandprobe.data.splits import Split, no_splits, split_name
from bandprobe.data.tables import read_table

DATASETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion_mnist": "FashionMNIST"}


def open_named(name: str, reader: ItemReader, first_label: int | None, split: str) -> Data:
    paths, part = _parsed(name)
    if len(paths) == 2:
        return open_pair(paths[0], paths[1], reader.framing.range)
    if not paths:
        dataset, _, given = name.lower().partition(":")
        if dataset in DATASETS:
            return _download(dataset, given or split, reader.framing.range)
        hint = suggest(dataset, DATASETS).replace("Choose from", "Check the path, or choose from")
        raise InputError(f"There is no file or folder {quoted(name, 200)}. {hint}")
    name = os.path.normpath(paths[0])
    data = _open_path(name, user_path(paths[0]), reader, first_label, Split(part) if part else split)
    data.origin = tuple(dict.fromkeys([*existing_paths(paths), *data.origin]))
    data.name = f"{name}:{part}" if part else data.name  # so that a recorded command reads the same split
    return data


def open_pair(images: PathLike, labels: PathLike, span: Range | None) -> ArrayData:
    name = f"{os.path.normpath(images)},{os.path.normpath(labels)}"
    return _from_npy(name, {"images": user_path(images), "labels": user_path(labels)}, span)


def absolute_name(name: str) -> str:
    """A name for the same data that holds in any working folder."""
    paths, part = _parsed(name)
    return ",".join(str(user_path(path).absolute()) for path in paths) + (f":{part}" if part else "") or name


def _parsed(name: str) -> tuple[list[str], str]:
    """The paths in `PATH`, `PATH:split` or `a.npy,b.npy`, and the split. Any other name has neither."""
    if _exists(name):
        return [name], ""
    (stem, _, part), (images, _, labels) = name.rpartition(":"), name.partition(".npy,")
    if labels:
        return [f"{images}.npy", labels], ""
    is_split = part and _exists(stem) and (stem.lower() not in DATASETS or is_saved(user_path(stem)))
    return ([stem], part) if is_split else ([], "")


def _exists(name: str) -> bool:
    return bool(name) and user_path(name).exists()


def _open_path(name: str, path: Path, reader: ItemReader, first_label: int | None, split: str) -> Data:
    suffix, span = "" if path.is_dir() else path.suffix.lower(), reader.framing.range
    if suffix == ".parquet" or (path.is_dir() and is_saved(path)):
        return read_hugging_face(name, path, [path] if suffix else [], split, reader)
    if suffix == ".npz":
        arrays, chosen = read_npz(path, split)
        return _from_arrays(split_name(name, chosen), arrays, span)
    images, others = walk(path) if path.is_dir() else ([], [])
    if not images and (parquet := [each for each in others if each.suffix.lower() == ".parquet"]):
        return read_hugging_face(name, path, parquet, split, reader)
    if not images and (npy := [each for each in others if each.suffix.lower() == ".npy" and each.parent == path]):
        files, chosen = npy_in(path, npy, split)
        return _from_npy(split_name(name, chosen), files, span)
    if suffix == ".npy":
        if isinstance(split, Split):
            raise no_splits(name, split)
        return _from_npy(name, npy_pair(path), span)
    if path.is_dir():
        listing = read_folder(path, images, others, reader.label_key, split)
    elif suffix in TABLE_SUFFIXES:
        listing = read_table(path, reader.label_key, split)
    elif suffix in EXTENSIONS:
        listing = Listing([path], [path.name])
    else:
        raise InputError(
            f"Cannot read data from a {suffix or 'bare'} file. Give a folder, a CSV, an .xlsx, an .npz or a .parquet."
        )
    if isinstance(split, Split) and listing.split is None and suffix not in TABLE_SUFFIXES:
        raise no_splits(name, split)
    return FileData(split_name(name, listing.split), listing, reader.framing, first_label)


def _from_npy(name: str, files: Mapping[str, Path], span: Range | None) -> ArrayData:
    data = _from_arrays(name, read_npy(files), span)
    data.origin = existing_paths(files.values())
    return data


def _from_arrays(name: str, arrays: Mapping[str, np.ndarray], span: Range | None) -> ArrayData:
    data = ArrayData(arrays["images"], arrays.get("labels"), arrays.get("targets"), name, span)
    if (names := arrays.get("classes")) is not None:
        names = np.char.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names  # as HDF5 gives them
        data.class_names = tuple(map(str, names.ravel()))
    return data


def _download(name: str, split: str, span: Range | None) -> ArrayData:
    from torchvision import datasets

    if split not in ("train", "test"):
        raise InputError(f"{name} has no split {quoted(split)}. Use {name}:train or {name}:test.")
    cache = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = getattr(datasets, DATASETS[name])(cache, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot download {name} ({brief(error)}). Check the connection, or give an .npz.") from None
    loaded = ArrayData(dataset.data, dataset.targets, name=f"{name}:{split}", span=span)
    loaded.class_names = tuple(dataset.classes)
    return loaded
