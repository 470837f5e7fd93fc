"""The criterion for a batch: its labels, and in a targeted run the class to reach."""

from typing import Any

from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.randomness import Draws
from bandprobe.data.arrays import as_labels
from bandprobe.data.matching import check_range
from bandprobe.data.sources import Batch, Data


class Targets:
    def __init__(self, targets: Any, data: Data, classes: int, reject: int | None) -> None:
        self.classes, self.reject, self.given = classes, reject, None
        self.kind: str | None = targets if targets is None or isinstance(targets, str) else "given"
        if isinstance(targets, str) and targets not in ("data", "random"):
            raise InputError(f"targets is {quoted(targets)}. Give 'data', 'random' or a class per image.")
        if self.kind == "data" and data.peek(1).targets is None:
            raise InputError("The data gives no target for every image. Add a 'target' column, or use random targets.")
        if self.kind == "given":
            self.given = as_labels(targets, "targets")
            check_range(self.given, classes, "targets")
            if data.count not in (None, len(self.given)):
                raise InputError(f"There are {len(self.given)} targets and {data.count} images. Give one per image.")

    def criterion(self, batch: Batch, labels: Tensor, draws: Draws) -> Criterion:
        if batch.labels is not None:
            self._check(labels, "labels")
        if self.kind is None:
            return Criterion(labels, reject=self.reject)
        if self.given is not None:
            if batch.ids[-1] >= len(self.given):
                raise InputError(f"There are {len(self.given)} targets and more images. Give one per image.")
            aims = self.given[batch.ids]
        elif self.kind == "random":
            # Numbered without the reject output, which is no target.
            reject = self.classes if self.reject is None else self.reject
            count = self.classes - (reject < self.classes)
            aims = (labels - (labels > reject).long() + 1 + draws.fork("target").integers(count - 1)) % count
            aims += aims >= reject
        else:
            assert batch.targets is not None
            aims = batch.targets
        self._check(aims, "targets")
        return Criterion(labels, aims.to(labels.device), True, self.reject)

    def _check(self, classes: Tensor, what: str) -> None:
        check_range(classes, self.classes, what)
        if self.reject is not None and (classes == self.reject).any():
            raise InputError(f"Some {what} are {self.reject}, which reject says is no answer. Check both.")
