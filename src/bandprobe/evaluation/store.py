"""The finished shards of one evaluation, or of one cell of a study, so that an interrupted run carries on."""

import json
from pathlib import Path

import numpy as np
from torch import Tensor

from bandprobe.core.files import read_arrays, write_arrays
from bandprobe.core.fingerprints import fingerprint
from bandprobe.data.sources import Batch
from bandprobe.evaluation.shards import Shard, merged

WHOLE = "whole.npz"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def fits_model(self, logits: Tensor) -> bool:
        """Catches a change that no weight or source file shows, such as a constant that a function closes over."""
        path = self.root / "probe.npz"
        if self._shard_files() and path.exists():
            return same_scores(read_arrays(path)["logits"], as_scores(logits))
        write_arrays(path, {"logits": as_scores(logits)})
        return True

    def has(self, first: int) -> bool:
        return self._path(first).exists()

    def load(self, first: int) -> Shard | None:
        """The shard that starts at this image."""
        return _read(self._path(first)) if self.has(first) else None

    def save(self, shard: Shard) -> None:
        _write(self._path(int(shard.columns["id"][0])), shard)

    def seal(self) -> None:
        """Join the shards in one file, which is far quicker to open."""
        files = self._shard_files()
        _write(self.root / WHOLE, merged([_read(path) for path in files]))
        for path in files:
            path.unlink()

    def is_sealed(self) -> bool:
        return (self.root / WHOLE).exists()

    def whole(self) -> Shard:
        return _read(self.root / WHOLE)

    def _path(self, first: int) -> Path:
        return self.root / f"{first:09d}.npz"

    def _shard_files(self) -> list[Path]:
        return sorted(self.root.glob("[0-9]*.npz"))


def content_of(batch: Batch) -> str:
    return fingerprint([batch.images, batch.labels, batch.targets])


def as_scores(logits: Tensor) -> np.ndarray:
    return logits.double().nan_to_num(0.0, 0.0, 0.0).cpu().numpy()


def same_scores(before: np.ndarray, now: np.ndarray) -> bool:
    """Up to what another device or batch size may change."""
    return before.shape == now.shape and bool(np.abs(before - now).max() <= 0.01 * np.ptp(before))


def _read(path: Path) -> Shard:
    arrays = read_arrays(path)
    columns, gallery = (
        {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
        for prefix in ("column.", "gallery.")
    )
    return Shard(columns, json.loads(str(arrays["facts"])), gallery, str(arrays["content"]))


def _write(path: Path, shard: Shard) -> None:
    arrays = {"content": np.array(shard.content), "facts": np.array(json.dumps(shard.facts))}
    for prefix, group in (("column.", shard.columns), ("gallery.", shard.gallery)):
        arrays.update({prefix + key: value for key, value in group.items()})
    write_arrays(path, arrays)
