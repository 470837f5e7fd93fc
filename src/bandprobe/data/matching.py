"""Matching data to a model, by calling the model on a first image."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.core.files import PathLike, user_path
from bandprobe.data.sources import Batch, Data, FileData
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Classifier, ModelInfo, info_of

D = TypeVar("D", bound=Data)


def matched(data: D, adapter: Adapter, device: torch.device) -> tuple[D, ModelInfo]:
    """The data framed for this model, and the model's description with its channels and classes filled in."""
    info, failures = info_of(adapter.model), []
    # A file can be decoded to any number of channels, so the model gets to choose.
    choices = (3, 1, 4) if isinstance(data, FileData) and not info.channels else (info.channels,)
    for channels in choices:
        images = data.framed_for(replace(info, channels=channels)).peek(2).images.to(device)
        try:
            classes = adapter(images).shape[1]
        except InputError:
            raise
        except Exception as error:
            failures.append((tuple(images.shape[1:]), error))
            continue
        if info.classes not in (None, classes):
            raise InputError(
                f"The model gives {classes} scores but is said to have {info.classes} classes. Fix --classes."
            )
        info = replace(info, channels=channels or images.shape[1], classes=classes)
        return data.framed_for(info), info
    shape, cause = failures[0]
    if isinstance(model := adapter.model, Classifier) and len(model.mean) not in (1, shape[0], info.channels):
        raise InputError(f"mean and std have {len(model.mean)} values, and the images {shape[0]} channels. Fix them.")
    raise InputError(
        f"The model {info.name} fails on images of shape {shape} ({brief(cause)}). "
        "Give images of the size and channels that it takes; --size N resizes them."
    ) from cause


def check_range(classes: Tensor | None, count: int, what: str = "labels") -> None:
    if classes is None or not len(classes) or (classes.min() >= 0 and classes.max() < count):
        return
    lowest, highest = int(classes.min()), int(classes.max())
    remedy = "Number the classes from 0, leave out unlabelled images, and check that data and model belong together."
    if lowest >= 1 and highest == count:
        remedy = "If they count from 1, subtract 1: --first-label 1 (first_label=1 in load_data)."
    raise InputError(
        f"The {what} run from {lowest} to {highest}, but the model's classes from 0 to {count - 1}. {remedy}"
    )


def check_apart(data: Data, out: PathLike | None) -> None:
    """Results must not land among the images, where they would be read as data, nor replace them."""
    if out is None or not isinstance(data, FileData):
        return
    folder, source = user_path(out).resolve(), user_path(data.name).resolve()
    if source.is_relative_to(folder / "adversarial") or (source.is_dir() and folder.is_relative_to(source)):
        raise InputError(f"The data {data.name} and the results in {out} would share a folder. Choose another --out.")


def labels_of(batch: Batch, purpose: str) -> Tensor:
    if batch.labels is None:
        raise InputError(f"{purpose} needs labels, and the data has none. Give class folders, a CSV or an .npz with y.")
    return batch.labels
