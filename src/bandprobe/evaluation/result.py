"""What `evaluate` returns."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike, claimed_folder, write_arrays, write_json, write_table
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.specs import show_pixels
from bandprobe.report.page import write_report
from bandprobe.report.wording import figures, html_table, text_table

MAX_SPILLED_BYTES = 4 * 2**30


class KeptImages:
    """Adversarial images: in memory if the inputs were, and else in a temporary file, so that memory stays flat."""

    def __init__(self, in_memory: bool) -> None:
        self.parts: list[Tensor] = []
        self.file: IO[bytes] | None = None if in_memory else tempfile.TemporaryFile()  # noqa: SIM115 - lives with us
        self.lost: str | None = None

    def add(self, images: Tensor) -> None:
        if self.lost:
            return
        if self.file is None:
            self.parts.append(images)
        elif self.file.tell() > MAX_SPILLED_BYTES:
            self.drop(f"they take more than {MAX_SPILLED_BYTES // 2**30} GiB")
        else:
            self.file.write(images.cpu().contiguous().numpy().data)
            self.parts = [images[:0].cpu().clone()]

    def drop(self, reason: str) -> None:
        self.close()
        self.parts, self.lost = [], self.lost or reason

    def tensor(self) -> Tensor:
        if self.lost:
            raise InputError(f"The adversarial images were not kept: {self.lost}. Use out=DIR with save_images=True.")
        if self.file is not None:
            self.file.flush()
            mapped = np.memmap(self.file, self.parts[0].numpy().dtype, "c").reshape(-1, *self.parts[0].shape[1:])
            self.parts = [torch.from_numpy(mapped)]
            self.close()
        if len(self.parts) > 1:
            self.parts = [torch.cat(self.parts)]
        return self.parts[0]

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None

    __del__ = close


@dataclass(repr=False)
class Result:
    """The outcome of an evaluation. Rates lie in [0, 1], and every accuracy under attack is an upper bound."""

    summary: dict[str, Any]  # what summary.json holds
    columns: dict[str, np.ndarray]
    gallery: dict[str, np.ndarray]
    class_names: tuple[str, ...] | None
    images: KeptImages = field(repr=False)

    @property
    def clean_accuracy(self) -> float:
        return float(self.summary["clean_accuracy"])

    @property
    def robust_accuracy(self) -> float:
        """Over all images: one that was already wrong is not robust."""
        return float(self.summary["robust_accuracy"])

    @property
    def success_rate(self) -> float:
        """Over the images that were right. In a targeted run, success is reaching the target."""
        return float(self.summary["success_rate"])

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the robust accuracy."""
        lower, upper = self.summary["interval"]
        return lower, upper

    @property
    def robust(self) -> Tensor:
        """Per image, in input order: 0 or 1, or the share of fresh draws that are right if the model is random."""
        return torch.from_numpy(self.columns["robust"])

    @property
    def leak(self) -> Tensor:
        """Per image, the share of the perturbation's energy that lies outside the band."""
        return torch.from_numpy(self.columns["leak"])

    @property
    def adversarial(self) -> Tensor:
        """NCHW, in input order. An image that was already wrong is left as it was."""
        return self.images.tensor()

    @property
    def warnings(self) -> list[str]:
        return list(self.summary["warnings"])

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"])

    @property
    def inconclusive(self) -> bool:
        return bool(self.summary["inconclusive"])

    @property
    def curve(self) -> list[tuple[float, float]]:
        """(eps, robust accuracy) for each budget of the run."""
        points = self.summary.get("curve") or [
            {"eps": self.summary["settings"]["eps"], "accuracy": self.robust_accuracy}
        ]
        return [(point["eps"], point["accuracy"]) for point in points]

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        """Write summary.json, per_image.csv and report.html. A different run in the folder needs `overwrite`."""
        identity = {"command": "save", **self.summary["settings"], "results": fingerprint(self.columns.values())}
        with claimed_folder(folder, identity, overwrite) as path:
            self.write(path)
        return path

    def write(self, folder: Path) -> None:
        gallery = {
            **self.gallery,
            **{key: self._named(self.gallery[key]) for key in ("label", "clean_prediction", "prediction")},
        }
        write_table(folder / "per_image.csv", self.per_image())
        write_arrays(folder / "gallery.npz", gallery)
        write_json(folder / "summary.json", self.summary)
        write_report(folder)

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        table = image_rows(self.columns)
        if self.class_names:
            table.update({f"{key}_name": self._named(self.columns[key]).tolist() for key in ("label", "prediction")})
        if len(self.curve) > 1:
            for (eps, _), row in zip(self.curve, self.columns["curve"].T, strict=True):
                table[f"robust_at_{show_pixels(eps)}"] = _short(row)
        return table

    def _named(self, classes: np.ndarray) -> np.ndarray:
        names = self.class_names or ()
        return np.array([names[each] if 0 <= each < len(names) else f"class {each}" for each in classes], dtype=str)

    def __repr__(self) -> str:
        return text_table(self.verdict, figures(self.summary), self.warnings)

    def _repr_html_(self) -> str:
        return html_table(self.verdict, figures(self.summary), self.warnings)


def image_rows(columns: dict[str, np.ndarray]) -> dict[str, list[Any]]:
    wanted = (
        "id", "name", "label", "target", "clean_prediction", "prediction", "clean", "robust", "reached", "distance",
        "leak", "found_by", "undefended", "oblivious", "saved", "clean_score", "score",
    )  # fmt: skip
    table = {name: columns[name] for name in wanted if name in columns}
    table["found_by"] = np.where(table["robust"] < table["clean"], table["found_by"], "")
    return {name: _short(values) for name, values in table.items()}


def _short(values: np.ndarray) -> list[Any]:
    """Floats to the seven digits that they have, and whole ones without a point."""
    if values.dtype.kind != "f":
        return list(values.tolist())
    return [int(value) if value.is_integer() else float(f"{value:.7g}") for value in values.tolist()]
