"""Finished shards on disk, so that an interrupted run carries on where it stopped."""

import json
from pathlib import Path

import numpy as np
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import read_arrays, write_arrays
from bandprobe.core.fingerprints import fingerprint
from bandprobe.data.sources import Batch
from bandprobe.evaluation.shards import Shard


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self.root = folder, folder / "store"

    def confirm_model(self, logits: Tensor) -> None:
        """Catch a change that no weight or source file shows, such as a constant that a function closes over."""
        path, now = self.root / "probe.npz", logits.double().nan_to_num(0.0, 0.0, 0.0).cpu().numpy()
        if any(self.root.glob("[0-9]*.npz")) and path.exists():
            before = read_arrays(path)["logits"]
            if before.shape != now.shape or np.abs(before - now).max() > 0.01 * np.ptp(before):
                raise self._changed("a model that gives other scores")
        else:
            write_arrays(path, {"logits": now})

    def load(self, batch: Batch) -> Shard | None:
        if not (path := self._path(batch)).exists():
            return None
        arrays = read_arrays(path)
        if str(arrays["content"]) != _content(batch):
            raise self._changed("other images or labels")
        columns, gallery = (
            {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
            for prefix in ("column.", "gallery.")
        )
        return Shard(columns, json.loads(str(arrays["facts"])), gallery)

    def save(self, batch: Batch, shard: Shard) -> None:
        arrays = {"content": np.array(_content(batch)), "facts": np.array(json.dumps(shard.facts))}
        for prefix, group in (("column.", shard.columns), ("gallery.", shard.gallery)):
            arrays.update({prefix + key: value for key, value in group.items()})
        write_arrays(self._path(batch), arrays)

    def _path(self, batch: Batch) -> Path:
        return self.root / f"{int(batch.ids[0]):09d}.npz"

    def _changed(self, what: str) -> InputError:
        return InputError(
            f"{self.folder} holds a run on {what}. Choose another, or use --overwrite (overwrite=True in Python)."
        )


def _content(batch: Batch) -> str:
    return fingerprint([batch.images, batch.labels, batch.targets])
