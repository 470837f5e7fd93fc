"""The few images that a report shows: the most fragile of the whole run."""

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.thumbnails import shrunk

Columns = dict[str, np.ndarray]
GALLERY_IMAGES = 4


def fragile_gallery(
    columns: Columns, ranks: np.ndarray, clean: Tensor, adversarial: Tensor, leaders: list[float], typical: bool
) -> Columns:
    """The attacked images of least rank and, with `typical`, one of middle rank.

    `leaders` holds the least ranks of earlier shards, and is kept up to date. Only an image that joins them is kept,
    so that a long run stores few.
    """
    order = np.argsort(ranks, kind="stable")
    order = order[(columns["eligible"] & np.isfinite(ranks))[order]]
    leaders[:] = sorted([*leaders, *ranks[order[:GALLERY_IMAGES]]])[:GALLERY_IMAGES]
    fragile = order[:GALLERY_IMAGES][ranks[order[:GALLERY_IMAGES]] <= max(leaders, default=0)]
    rows = np.concatenate([fragile, order[len(order) // 2 :][: int(typical)]])
    pictures = {"original": clean, "adversarial": adversarial}
    gallery = shrunk({name: each[torch.from_numpy(rows)].float().cpu().numpy() for name, each in pictures.items()})
    gallery |= {name: columns[name][rows] for name in ("name", "label", "clean_prediction", "prediction", "distance")}
    return gallery | {"rank": ranks[rows], "typical": np.arange(len(rows)) >= len(fragile)}


def joined_gallery(galleries: list[Columns]) -> Columns:
    """The most fragile images of all shards, or the first shard's gallery if it is of another kind."""
    ranked = [each for each in galleries if len(each.get("rank", ()))]
    if not ranked:
        return galleries[0]
    whole = {name: np.concatenate([each[name] for each in ranked]) for name in ranked[0]}
    order = np.argsort(whole["rank"], kind="stable")
    rows = np.concatenate([order[~whole["typical"][order]][:GALLERY_IMAGES], np.flatnonzero(whole["typical"])])
    return {name: values[rows] for name, values in whole.items()}
