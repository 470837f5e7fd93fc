"""A sample of the data for the checks, which never holds many large images."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bandprobe.core.rows import fitting
from bandprobe.data.sources import Batch, Data, IndexedData
from bandprobe.models.adapter import leads, predictions
from bandprobe.views.tested import TestedModel

IMAGES = 192
VALUES = 30_000_000  # pixel values in memory at once
_FEWEST = 24  # however large they are

Predict = Callable[[Tensor], Tensor]  # from images to classes, on the CPU


def predictor(model: TestedModel, reject: int | None, ahead: list[float] | None = None) -> Predict:
    """Its best answer other than no answer. How far each leads is added to `ahead`."""

    def predict(images: Tensor) -> Tensor:
        logits = model.scores(images.to(model.probe.device))
        if reject is not None and reject < logits.shape[1]:
            logits[:, reject] = -torch.inf
        if ahead is not None:
            ahead.extend(leads(logits).tolist())
        return predictions(logits).cpu()

    return predict


class Sample:
    """Spread over the whole data, or the start of a stream. `times` makes it larger, with the same images and more."""

    def __init__(self, data: Data, times: int = 1) -> None:
        self.data, values = data, data.peek(1).images.numel()
        count = times * fitting(VALUES, values, IMAGES, _FEWEST)
        self.at_once, self.held = fitting(VALUES, values, count), None
        if isinstance(data, IndexedData):
            self.ids = torch.from_numpy(data.sample(count, 0))
            self.held = data.read(self.ids) if len(self.ids) <= self.at_once else None
        else:
            self.held = data.peek(self.at_once)  # a stream must keep all that is read from it
            self.ids = self.held.ids

    def __len__(self) -> int:
        return len(self.ids)

    def labels(self) -> Tensor | None:
        if self.held:
            return self.held.labels
        assert isinstance(self.data, IndexedData)
        return self.data.subset(self.ids.numpy()).all_labels()

    def predictions(self, predict: Predict, rows: Tensor | None = None) -> Tensor:
        if self.held:
            return predict(self.held.images if rows is None else self.held.images[rows])
        return torch.cat([predict(each.images) for each in self._read(self.ids if rows is None else self.ids[rows])])

    def _read(self, ids: Tensor) -> Iterator[Batch]:
        assert isinstance(self.data, IndexedData)
        return map(self.data.read, ids.split(self.at_once))
