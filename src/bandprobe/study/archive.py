"""A study's store: a folder per cell, named by all that decides its rows, so that nothing stale is ever found."""

from pathlib import Path
from typing import Any

import numpy as np

from bandprobe.core.files import FORMAT, read_arrays, read_json, write_arrays, write_json
from bandprobe.core.fingerprints import fingerprint
from bandprobe.evaluation.store import Store, same_scores


class Archive:
    """Planning only reads it. With `afresh` it looks empty until it is opened, as the folder is about to be."""

    def __init__(self, folder: Path, afresh: bool = False) -> None:
        self.root, self.afresh = folder / "store", afresh
        self.index = self.root / "study.json"
        self.new_models: dict[Path, np.ndarray] = {}

    def cell(self, key: str) -> Store:
        return Store(self.root / "cells" / key)

    def is_finished(self, key: str) -> bool:
        return not self.afresh and self.cell(key).is_sealed()

    def has_shard(self, key: str, first: int) -> bool:
        return not self.afresh and self.cell(key).has(first)

    def probes(self, key: str) -> dict[str, Any] | None:
        path = self.cell(key).root / "probes.json"
        return read_json(path) if not self.afresh and path.exists() else None

    def save_probes(self, key: str, probes: dict[str, Any]) -> None:
        write_json(self.cell(key).root / "probes.json", {"format": FORMAT, **probes})

    def model_version(self, identity: str, scores: np.ndarray) -> str:
        """Tells apart models that no weight or source file does, by their scores on two images."""
        for path in [] if self.afresh else sorted((self.root / "models").glob(f"{identity}-*.npz")):
            if same_scores(read_arrays(path)["logits"], scores):
                return path.stem
        path = self.root / "models" / f"{identity}-{fingerprint([scores])}.npz"
        self.new_models[path] = scores
        return path.stem

    def open(self) -> None:
        self.afresh = False
        for path, scores in self.new_models.items():
            write_arrays(path, {"logits": scores})

    def images(self, craft: str, first: int) -> np.ndarray | None:
        return read_arrays(path)["images"] if (path := self._images_path(craft, first)).exists() else None

    def save_images(self, craft: str, first: int, images: np.ndarray) -> None:
        write_arrays(self._images_path(craft, first), {"images": images})

    def has_images(self, craft: str, first: int) -> bool:
        return not self.afresh and self._images_path(craft, first).exists()

    def all_images(self, craft: str) -> list[np.ndarray]:
        return [read_arrays(path)["images"] for path in sorted(self._images_path(craft, 0).parent.glob("[0-9]*.npz"))]

    def _images_path(self, craft: str, first: int) -> Path:
        return self.root / "images" / craft / f"{first:09d}.npz"
