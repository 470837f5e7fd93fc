"""One item of a user's Dataset or DataLoader, as checked images and labels."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.data.arrays import as_floats, as_images, as_labels, as_tensor, grid_of, on_canvas
from bandprobe.data.layouts import COLUMN_OPTION
from bandprobe.data.pictures import EXTENSIONS, Framing
from bandprobe.data.ranges import levels_of

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")
_LABEL_KEYS = ("label", "labels", "y", "target", "fine_label", "cls")
_LIKE_A_LABEL = re.compile(r"label|class|categor|target", re.IGNORECASE)
_NO_LABEL = re.compile(r"(^|_)(id|idx|index|width|height|size|mask)s?$", re.IGNORECASE)
_NO_NAME = re.compile(r"path|file|ur[li]|key|hash|caption|text|prompt|^(im(g|age)_?)?names?$", re.IGNORECASE)

Pair = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class ItemReader:
    framing: Framing
    first_label: int = 0
    label_key: str | None = None

    def __call__(self, item: Any, batched: bool = False) -> Pair:
        """The item as a batch of images, with labels if it has any."""
        images, labels = self.parts(item)
        if labels is not None:
            single = not batched or np.ndim(labels) == 0
            labels = as_labels(
                torch.as_tensor(labels).reshape(1, -1) if single and not isinstance(labels, str) else labels
            )
            labels -= self.first_label
        count = len(labels) if labels is not None else None if batched else 1
        if is_picture(images):
            images = as_floats(self._framed(images)[None])
        else:
            images = as_floats(as_images(images, count, self.framing.range), self.framing.range)
            # A stream's tensors are resized once they are collected.
            if not batched and self.framing.canvas and self.framing.canvas != images.shape[-2:]:
                images = on_canvas(images, self.framing.canvas)
        if labels is not None and len(labels) != len(images):
            raise InputError(f"A batch has {len(images)} images and {len(labels)} labels. Give one per image.")
        return images, labels

    def parts(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, Mapping):
            images, labels = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
            return images, labels
        images = next((item[key] for key in IMAGE_KEYS if key in item), None)
        if images is None:
            raise InputError(f"The data gives dicts with the keys {list(item)}. Name them 'image' and 'label'.")
        if (key := label_key(list(item), self.label_key)) is None:
            _check_unlabelled(item)
        elif item[key] is None:
            raise InputError(f"An image has no {quoted(key)}. Leave out the unlabelled images.")
        return images, None if key is None else item[key]

    def levels(self, item: Any, images: Tensor) -> int:
        """The grid of data that holds this item and these images."""
        stored = self.parts(item)[0]
        if self.framing.range is None:
            return grid_of(images)
        if is_picture(stored):
            return grid_of(images, levels_of(self.framing.range, False))
        return levels_of(self.framing.range, as_tensor(stored, "images").is_floating_point())

    def _framed(self, picture: Any) -> Tensor:
        if isinstance(picture, Image):
            return self.framing(picture)
        if isinstance(picture, Mapping):
            picture = picture.get("bytes") or Path(picture.get("path") or "")
        return self.framing.read(picture)


def is_picture(value: Any) -> bool:
    """A Pillow image, a file's bytes, or the `bytes` and `path` of an undecoded Hugging Face image."""
    return isinstance(value, Image | bytes) or (isinstance(value, Mapping) and "bytes" in value)


def label_key(keys: Collection[str], given: str | None) -> str | None:
    if given is not None and given not in keys:
        raise InputError(f"The data has no column {quoted(given)}. {suggest(given, map(str, keys))}")
    return given or next((key for key in _LABEL_KEYS if key in keys), None)


def _check_unlabelled(item: Mapping[Any, Any]) -> None:
    """Labels under an unknown key must not pass for none, as the model's predictions would stand in for them."""

    def whole(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.ndim <= 1 and not value.is_floating_point()
        return isinstance(value, Integral)

    def named(key: str, value: Any) -> bool:
        value = value[0] if isinstance(value, list | tuple) and value else value
        return isinstance(value, str) and not _NO_NAME.search(key) and not value.lower().endswith(EXTENSIONS)

    keys = [
        key
        for key, value in item.items()
        if key not in IMAGE_KEYS
        and (
            _LIKE_A_LABEL.search(str(key))
            or ((whole(value) or named(str(key), value)) and not _NO_LABEL.search(str(key)))
        )
    ]
    if keys:
        raise InputError(
            f"The data has no 'label', but {quoted(keys)} may hold the labels. Name one with {COLUMN_OPTION}, or "
            "remove them if the images are unlabelled."
        )


def classes_of(dataset: Any, key: str | None) -> tuple[str | None, tuple[str, ...] | None]:
    """The key of the labels if the data set declares it, and its class names, also behind PyTorch's wrappers."""
    outer = dataset
    while isinstance(dataset, DataLoader | Subset):
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset | ChainDataset):
        return _shared_classes([classes_of(part, key) for part in dataset.datasets], key)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's
        named = {name: each.names for name, each in features.items() if getattr(each, "names", None)}
        if key is None and label_key(features, None) is None and len(named) == 1:
            # A loader or a transform may hand it on under a usual key.
            renamed = outer is not dataset or getattr(dataset, "format", {}).get("type") == "custom"
            return None if renamed else next(iter(named)), tuple(map(str, *named.values()))
        names = named.get(key or label_key(features, None))
        return key, None if names is None else tuple(map(str, names))
    indices = getattr(dataset, "class_to_idx", None)  # torchvision's ImageFolder, if its labels are intact
    if not isinstance(indices, dict) or getattr(dataset, "target_transform", None) is not None:
        return key, None
    return key, tuple(map(str, indices)) if list(indices.values()) == list(range(len(indices))) else None


def _shared_classes(
    parts: list[tuple[str | None, tuple[str, ...] | None]], key: str | None
) -> tuple[str | None, tuple[str, ...] | None]:
    """Each part of a joined data set numbers its own classes, so one that lacks a class gives others wrong numbers."""
    lists = [names for _, names in parts if names]
    if not lists or len(lists) < len(parts):
        return key, None
    longest = max(lists, key=len)
    for names in lists:
        if clash := next(((a, b) for a, b in zip(names, longest, strict=False) if a != b), None):
            raise InputError(
                f"The joined data sets number their classes differently: one label means both {quoted(clash[0])} and "
                f"{quoted(clash[1])}. Evaluate each alone, or give all the same classes."
            )
    return key, longest


def joined(pairs: list[Pair]) -> Pair:
    if len(shapes := {tuple(images.shape[1:]) for images, _ in pairs}) > 1:
        raise InputError(
            f"The images differ in shape, such as {sorted(shapes)[:2]}. "
            "Resize them to one size: --size N (size=N in load_data)."
        )
    labels = [part for _, part in pairs if part is not None]
    return torch.cat([images for images, _ in pairs]), torch.cat(labels) if labels else None
