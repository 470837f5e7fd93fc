"""The goal for a batch: its labels, and in a targeted run the class to reach."""

from typing import Any

from torch import Tensor

from bandprobe.attacks.losses import Goal
from bandprobe.core.errors import InputError, quoted
from bandprobe.data.arrays import as_labels
from bandprobe.data.matching import check_range
from bandprobe.data.sources import Batch
from bandprobe.evaluation.bench import Bench


class Targets:
    def __init__(self, targets: Any, bench: Bench) -> None:
        self.bench, self.classes = bench, None
        self.kind: str | None = targets if targets is None or isinstance(targets, str) else "given"
        if isinstance(targets, str) and targets not in ("data", "random"):
            raise InputError(f"targets is {quoted(targets)}. Give 'data', 'random' or a class per image.")
        if self.kind == "data" and bench.data.peek(1).targets is None:
            raise InputError("The data gives no target for every image. Add a 'target' column, or use random targets.")
        if self.kind == "given":
            self.classes = as_labels(targets, "targets")
            check_range(self.classes, bench.classes, "targets")
            if bench.data.count not in (None, len(self.classes)):
                raise self._miscounted(bench.data.count)

    def goal(self, batch: Batch, labels: Tensor) -> Goal:
        check_range(labels, self.bench.classes)
        if self.kind is None:
            return Goal(labels)
        if self.classes is not None:
            if batch.ids[-1] >= len(self.classes):
                raise self._miscounted("more")
            aims = self.classes[batch.ids]
        elif self.kind == "random":
            offsets = 1 + self.bench.draws(batch.ids).fork("target").integers(self.bench.classes - 1)
            aims = (labels + offsets) % self.bench.classes
        else:
            assert batch.targets is not None
            check_range(aims := batch.targets, self.bench.classes, "targets")
        return Goal(labels, aims.to(labels.device), targeted=True)

    def _miscounted(self, images: object) -> InputError:
        assert self.classes is not None
        return InputError(f"There are {len(self.classes)} targets and {images} images. Give one target per image.")
