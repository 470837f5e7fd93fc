"""Reading a stream into memory, and no more of it than a limit needs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bandprobe.data.capacity import check_fits
from bandprobe.data.datasets import StreamData
from bandprobe.data.items import Pair, joined
from bandprobe.data.sources import ArrayData, seeded_sample

_NEIGHBOURS = 16  # pairs of labels that show whether the data is sorted by class
_BATCH = 32


def collected(data: StreamData, limit: int | None, seed: int) -> ArrayData:
    """All of the stream, or `limit` images: the first, or a seeded sample if it is sorted by class."""
    loader = data.stream
    indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler
    if limit is None:
        images, labels = joined(list(_fitting(data, len(loader.sampler) if indexed else 0)))  # type: ignore[attr-defined]
    else:
        images, labels = _from_loader(data, loader, limit, seed) if indexed else _from_stream(data, limit, seed)
    arrays = ArrayData(images, labels, name=data.name)
    arrays.class_names, arrays.grid = data.class_names, data.grid if data.reader.framing.range else None
    return arrays


def _fitting(data: StreamData, expected: int) -> Iterator[Pair]:
    count = 0
    for batch in data.batches(_BATCH):
        count += len(batch)
        _check_room(max(count, expected), batch.images)
        yield batch.images, batch.labels


def _check_room(count: int, like: Tensor) -> None:
    remedy = "Give a smaller limit, or the Dataset itself, which is read as it is needed."
    check_fits(2 * count * like[0].nbytes, f"Collecting {count:,} images", remedy)  # joining them makes a copy


def _from_loader(data: StreamData, loader: Any, limit: int, seed: int) -> Pair:
    """A DataLoader tells its order without loading anything, so single images can be fetched."""
    order = [index for batch in loader.batch_sampler for index in batch]

    def fetch(places: np.ndarray) -> Pair:
        groups = [[order[place] for place in places[start : start + _BATCH]] for start in range(0, len(places), _BATCH)]
        part = StreamData(DataLoader(loader.dataset, batch_sampler=groups, collate_fn=loader.collate_fn), data.reader)
        pair = joined(list(_fitting(part, len(places))))
        data.grid = part.grid
        return pair

    places = np.arange(min(limit, len(order)))
    if limit < len(order):
        starts = np.unique(np.linspace(0, len(order) - 2, _NEIGHBOURS).astype(int))
        labels = fetch(np.stack([starts, starts + 1], 1).ravel())[1]
        if labels is not None and _in_runs(labels[::2], labels[1::2]):
            places = seeded_sample(len(order), limit, seed)
    return fetch(places)


def _from_stream(data: StreamData, limit: int, seed: int) -> Pair:
    head = data.peek(max(limit, _NEIGHBOURS + 1))
    if head.labels is None or len(head) <= _NEIGHBOURS or not _in_runs(head.labels[:-1], head.labels[1:]):
        return head.images[:limit].clone(), None if head.labels is None else head.labels[:limit]
    # Only its end shows which classes a sorted stream has. Keeping the smallest random keys draws a uniform sample.
    images, labels, keys = head.images[:0], head.labels[:0], np.zeros(0)
    random = np.random.default_rng(seed)
    for batch in data.batches(max(limit, _BATCH)):
        assert batch.labels is not None
        keys = np.concatenate([keys, random.random(len(batch))])
        kept = np.sort(keys.argsort()[:limit])
        images, labels, keys = (
            torch.cat([images, batch.images])[kept],
            torch.cat([labels, batch.labels])[kept],
            keys[kept],
        )
    return images, labels


def _in_runs(labels: Tensor, following: Tensor) -> bool:
    """Whether neighbours share a label far beyond chance, or all do."""
    shares = labels.unique(return_counts=True)[1] / len(labels)
    return bool((labels != following).float().mean() <= (1 - shares.square().sum()) * 0.6)
