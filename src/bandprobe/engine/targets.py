"""The criterion for a batch: its labels, and in a targeted run the class to reach."""

from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.randomness import Draws
from bandprobe.data.arrays import as_labels
from bandprobe.data.file_data import FileData
from bandprobe.data.matching import check_range
from bandprobe.data.sources import ArrayData, Batch, Data
from bandprobe.models.classifier import ModelInfo
from bandprobe.models.subsets import check_among


class Targets:
    def __init__(self, targets: Any, data: Data, info: ModelInfo, reject: int | None) -> None:
        self.classes, self.among, self.reject, self.given = info.classes or 0, info.among, reject, None
        # A target that cannot win would count as an attack that failed.
        self.choices = torch.tensor([each for each in self.among or range(self.classes) if each != reject])
        if self.among and reject is not None and reject < self.classes and reject not in self.among:
            raise InputError(f"reject is {reject}, which --among leaves out, so nothing would be rejected. Add it.")
        if isinstance(data, ArrayData | FileData) and self.classes != 1001:  # whose labels may yet be raised by 1
            check_among(data.all_labels(), self.among)
        self.kind: str | None = targets if targets is None or isinstance(targets, str) else "given"
        if isinstance(targets, str) and targets not in ("data", "random"):
            raise InputError(f"targets is {quoted(targets)}. Give 'data', 'random' or a class per image.")
        if self.kind == "data" and data.peek(1).targets is None:
            raise InputError("The data gives no target for every image. Add a 'target' column, or use random targets.")
        if self.kind == "given":
            self.given = as_labels(targets, "targets")
            check_range(self.given, self.classes, "targets")
            check_among(self.given, self.among, "targets")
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
            choices = self.choices.to(labels.device)
            steps = 1 + draws.fork("target").integers(len(choices) - 1)
            aims = choices[(torch.searchsorted(choices, labels.contiguous()) + steps) % len(choices)]
        else:
            assert batch.targets is not None
            aims = batch.targets
        self._check(aims, "targets")
        return Criterion(labels, aims.to(labels.device), True, self.reject)

    def _check(self, classes: Tensor, what: str) -> None:
        check_range(classes, self.classes, what)
        check_among(classes, self.among, what)
        if self.reject is not None and (classes == self.reject).any():
            raise InputError(f"Some {what} are {self.reject}, which reject says is no answer. Check both.")
