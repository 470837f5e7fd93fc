"""The few images that a report shows."""

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.thumbnails import shrunk

Columns = dict[str, np.ndarray]
GALLERY_IMAGES = 4


def varied_gallery(columns: Columns, clean: Tensor, adversarial: Tensor) -> Columns:
    """A few attacked images of different classes, the fooled ones first."""
    order = np.argsort(np.where(columns["eligible"], columns["robust"], 2), kind="stable")
    order = order[columns["eligible"][order]]
    first_of_class = np.isin(np.arange(len(order)), np.unique(columns["label"][order], return_index=True)[1])
    rows = np.concatenate([order[first_of_class], order[~first_of_class]])[:GALLERY_IMAGES]
    return _gallery(columns, clean, adversarial, rows)


def fragile_gallery(columns: Columns, clean: Tensor, adversarial: Tensor) -> Columns:
    """The images with the least distances, and last a typical one, which shows what such a budget looks like."""
    order = np.argsort(columns["distance"], kind="stable")
    order = order[(columns["eligible"] & np.isfinite(columns["distance"]))[order]]
    rows = np.concatenate([order[:GALLERY_IMAGES], order[len(order) // 2 :][:1]])
    typical = np.arange(len(rows)) == len(rows) - 1
    return _gallery(columns, clean, adversarial, rows) | {"distance": columns["distance"][rows], "typical": typical}


def joined_gallery(galleries: list[Columns], columns: Columns) -> Columns:
    """The first shard's or, of distances, the most fragile of all shards and the typical one nearest to the median."""
    if (
        "distance" not in galleries[0]
        or not (galleries := [each for each in galleries if len(each["name"])] or galleries[:1])[1:]
    ):
        return galleries[0]
    whole = {name: np.concatenate([each[name] for each in galleries]) for name in galleries[0]}
    distance, typical = whole["distance"], whole["typical"]
    median = np.median(columns["distance"][columns["eligible"] & np.isfinite(columns["distance"])])
    fragile = np.flatnonzero(~typical)[np.argsort(distance[~typical], kind="stable")[:GALLERY_IMAGES]]
    rows = [*fragile, np.flatnonzero(typical)[np.abs(distance[typical] - median).argmin()]]
    return {name: values[rows] for name, values in whole.items()}


def _gallery(columns: Columns, clean: Tensor, adversarial: Tensor, rows: np.ndarray) -> Columns:
    pictures = {"original": clean, "adversarial": adversarial}
    gallery = {name: images[torch.from_numpy(rows)].float().cpu().numpy() for name, images in pictures.items()}
    return shrunk(gallery) | {name: columns[name][rows] for name in ("name", "label", "clean_prediction", "prediction")}
