"""Matching data to a model, by calling the model on a first image."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike, user_path
from bandprobe.data.capacity import check_workable
from bandprobe.data.file_data import FileData
from bandprobe.data.sources import ArrayData, Batch, Data
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import ModelInfo, info_of
from bandprobe.models.failures import call_failure

D = TypeVar("D", bound=Data)


def matched(data: D, adapter: Adapter, device: torch.device) -> tuple[D, ModelInfo, Tensor]:
    """The data framed for this model, its description with channels and classes, and its first image's scores."""
    info, failures = info_of(adapter.model), []
    # A file can be decoded to any number of channels, so the model gets to choose.
    choices = (3, 1, 4) if isinstance(data, FileData) and not info.channels else (info.channels,)
    for channels in choices:
        images = data.framed_for(replace(info, channels=channels)).peek(2).images.to(device)
        check_workable(*images.shape[1:])
        try:
            classes = (scores := adapter(images)).shape[1]
        except InputError:
            raise
        except Exception as error:
            failures.append((images, error))
            continue
        if info.classes not in (None, classes):
            raise InputError(
                f"The model gives {classes} scores but is said to have {info.classes} classes. Fix --classes."
            )
        info = replace(info, channels=channels or images.shape[1], classes=classes)
        data = data.framed_for(info)
        data.check_sizes()
        return data, info, scores[:1]
    images, cause = failures[0]
    raise call_failure(adapter.model, images.to(adapter.device or device), cause) from cause


def check_range(classes: Tensor | None, count: int, what: str = "labels") -> None:
    if classes is None or not len(classes) or (classes.min() >= 0 and classes.max() < count):
        return
    lowest, highest = int(classes.min()), int(classes.max())
    remedy = "Number the classes from 0, leave out unlabelled images, and check that data and model belong together."
    if lowest >= 1 and highest == count:
        remedy = "If they count from 1, subtract 1: --first-label 1 (first_label=1 in load_data). "
        remedy += f"If {count} stands for class 0, as in SVHN, write 0 for it instead."
    elif lowest == highest == -1:
        remedy = "Published test splits hide their labels that way. Give a split that has them, as in DATA:validation."
    elif lowest == -1 and highest < count - 1:
        remedy = "If they count from 0, leave out --first-label. If -1 marks unlabelled images, leave those out."
    raise InputError(
        f"The {what} run from {lowest} to {highest}, but the model's classes from 0 to {count - 1}. {remedy}"
    )


def shift_remedy(data: Data, labels: Tensor, shift: int, count: int) -> str:
    """What to do about `labels` of this data that fit a model of `count` classes once `shift` is added to them."""
    if isinstance(data, FileData) and data.rule != "number":
        return "They were not read as numbers, so give the class names in the model's order with --classes."
    first, known = data.first_label - shift, data.all_labels() if isinstance(data, ArrayData | FileData) else None
    shifted = (labels if known is None else known) + shift
    implied = isinstance(data, FileData) and data.listing.counts_from_one
    option = f"pass --first-label {first} (first_label={first} in load_data)"
    option = option if first or implied else "leave out --first-label (first_label in load_data)"
    if shifted.max() >= count:  # no option alone would be accepted
        return f"If {count + first} stands for class 0, as 10 does in SVHN, write {first} for it, and {option}."
    if shifted.min() < 0:
        return f"No class is left for the label {first - 1}, so correct or remove those images, and {option}."
    return f"Fix them, or {option}."


def check_apart(data: Data, out: PathLike | None) -> None:
    """Results must not land among the images, where they would be read as data, nor replace them."""
    if out is None or not isinstance(data, FileData):
        return
    folder, source = user_path(out).resolve(), user_path(data.name.removesuffix(f":{data.listing.split}")).resolve()
    if source.is_relative_to(folder / "adversarial") or (source.is_dir() and folder.is_relative_to(source)):
        raise InputError(f"The data {data.name} and the results in {out} would share a folder. Choose another --out.")


def labels_of(batch: Batch, purpose: str) -> Tensor:
    if batch.labels is None:
        raise InputError(f"{purpose} needs labels, and the data has none. Give class folders, a CSV or an .npz with y.")
    return batch.labels
