"""What `evaluate` returns."""

import functools
import math
import tempfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import write_arrays, write_table
from bandprobe.core.folders import Folder
from bandprobe.core.specs import show_pixels
from bandprobe.engine.shard import Columns
from bandprobe.report.wording import Rows
from bandprobe.results.distances import accuracy_at
from bandprobe.results.figures import image_rows, short
from bandprobe.results.stored import Saveable
from bandprobe.results.summary import Summary
from bandprobe.threat.threat import Threat

MAX_SPILLED_BYTES = 4 * 2**30


class KeptImages:
    """Adversarial images: in memory if the inputs were, and else in a temporary file, so that memory stays flat."""

    def __init__(self, in_memory: bool) -> None:
        self.parts: dict[int, Tensor] = {}  # by their first image
        self.file: IO[bytes] | None = None if in_memory else tempfile.TemporaryFile()  # noqa: SIM115 - lives with us
        self.count, self.lost = 0, ""

    def add(self, first: int, images: Tensor) -> None:
        self.count += len(images)
        if self.lost:
            return
        if self.file is None:
            self.parts[first] = images
        elif self.file.seek(first * images[0].nbytes) > MAX_SPILLED_BYTES:
            self.drop(f"they take more than {MAX_SPILLED_BYTES // 2**30} GiB")
        else:
            self.file.write(images.cpu().contiguous().numpy().data)
            self.parts = {0: images[:0].cpu().clone()}

    def drop(self, reason: str) -> None:
        self.close()
        self.parts, self.lost = {}, self.lost or reason

    def tensor(self) -> Tensor:
        if self.lost:
            raise InputError(f"The adversarial images were not kept: {self.lost}. Use out=DIR with save_images=True.")
        if self.file is not None:
            self.file.flush()
            mapped = np.memmap(self.file, self.parts[0].numpy().dtype, "c").reshape(-1, *self.parts[0].shape[1:])
            self.parts = {0: torch.from_numpy(mapped)}
            self.close()
        if len(self.parts) > 1:
            self.parts = {0: torch.cat([self.parts[first] for first in sorted(self.parts)])}
        return self.parts[0]

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None

    __del__ = close


@dataclass(repr=False)
class Result(Saveable):
    """The outcome of an evaluation. Rates lie in [0, 1], and every accuracy under attack is an upper bound."""

    summary: dict[str, Any]  # what summary.json holds
    columns: Columns
    gallery: Columns
    images: KeptImages
    command = "save"

    @functools.cached_property
    def record(self) -> Summary:
        """The same as `summary`, as an object with typed attributes."""
        return Summary(**self.summary)

    @property
    def clean_accuracy(self) -> float:
        """The share of images that are right with no attack."""
        return self.record.clean_accuracy

    @property
    def robust_accuracy(self) -> float:
        """The share of all images that are right under attack. One that was already wrong is not robust."""
        return self._at_budget().robust_accuracy

    @property
    def success_rate(self) -> float:
        """Of the images that were right, the share that were fooled, or in a targeted run reached the target."""
        return self._at_budget().success_rate

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the robust accuracy."""
        return self._at_budget().interval

    @property
    def robust(self) -> Tensor:
        """Per image, in input order: 0 or 1, or the share of fresh draws that are right if the model is random."""
        return torch.from_numpy(self.columns["robust"])

    @property
    def distance(self) -> Tensor:
        """Per image, the size of its perturbation.

        With no budget it is the least that was found: 0 for an image that was already wrong, infinite if none was.
        """
        return torch.from_numpy(self.columns["distance"])

    def accuracy_at(self, eps: float | str) -> float:
        """The robust accuracy at any budget of a run that found distances, or else at one of the run's own."""
        budget = Threat(eps, self.record.settings.norm).eps or 0.0
        if self.record.distances:
            return accuracy_at(self.columns["distance"], budget)
        for known, accuracy in self.curve:
            if math.isclose(known, budget, rel_tol=1e-6):
                return accuracy
        raise InputError(
            f"This run was not made at eps {show_pixels(budget)}. Evaluate with no eps to get every budget."
        )

    def _at_budget(self) -> Summary:
        if self.record.distances:
            raise InputError("This run has no one budget. Ask for accuracy_at(eps), or for each image's distance.")
        return self.record

    @property
    def leak(self) -> Tensor:
        """Per image, the share of the perturbation's energy that lies outside the band."""
        return torch.from_numpy(self.columns["leak"])

    @property
    def adversarial(self) -> Tensor:
        """The attacked images, NCHW and in input order. An image that was already wrong is left as it was."""
        return self.images.tensor()

    @property
    def curve(self) -> list[tuple[float, float]]:
        """(eps, robust accuracy) for each budget of the run; with none, at 0 and at each distance."""
        if self.record.settings.eps is None:
            sizes = np.sort(self.columns["distance"])
            steps = np.unique(np.append(sizes[np.isfinite(sizes)], 0))
            left = 1 - np.searchsorted(sizes, steps, "right") / len(sizes)
            return list(zip(steps.tolist(), left.tolist(), strict=True))
        points = [(point.eps, point.accuracy) for point in self.record.curve]
        return points or [(self.record.settings.eps, self.robust_accuracy)]

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        table = image_rows(self.columns)
        table |= {name: values.tolist() for name, values in self.columns.items() if name.endswith("_name")}
        for point, row in zip(self.record.curve, self.columns["curve"].T, strict=False):
            table[f"robust_at_{show_pixels(point.eps)}"] = short(row)
        return table

    def per_class(self) -> dict[str, list[Any]]:
        """The columns of per_class.csv, the worst class first: at the largest budget, or at the median distance."""
        classes = self.record.weak_spots.classes if self.record.weak_spots else []
        names = ("label", "name", "images", "clean_accuracy", "accuracy")
        table = {name: [getattr(each, name) for each in classes] for name in names}
        return table | {end: [each.interval[place] for each in classes] for place, end in enumerate(("lower", "upper"))}

    def figures(self) -> Rows:
        return self.record.figures()

    def write(self, folder: Folder) -> None:
        if self.record.weak_spots:
            write_table(folder.new("per_class.csv"), self.per_class())
        write_arrays(folder.new("gallery.npz"), self.gallery)
        super().write(folder)
