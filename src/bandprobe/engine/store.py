"""Finished shards, in a folder per run that is named by all that decides its rows, so that nothing stale is found."""

import json
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bandprobe.core.devices import as_float64
from bandprobe.core.files import FORMAT, PathLike, read_arrays, read_json, user_path, write_arrays, write_json
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import Folder
from bandprobe.engine.shard import Shard, merged

INDEX = "store/study.json"


class Store:
    """It only reads until it is opened. With `afresh` it looks empty until then, as its folder is about to be."""

    def __init__(self, root: PathLike, afresh: bool = False) -> None:
        self.root, self.afresh = user_path(root).absolute(), afresh
        self.new_versions: dict[str, dict[str, np.ndarray]] = {}

    def open(self, folder: Folder) -> None:
        self.folder, self.afresh = folder, False
        for name, arrays in self.new_versions.items():
            write_arrays(folder.new(f"store/models/{name}.npz"), arrays)

    def version(self, identity: str, logits: Tensor, random: bool) -> str:
        """Tells apart models that no weight or source file does, by their scores on two images."""
        scores = as_float64(logits).nan_to_num(0.0, 0.0, 0.0).numpy()
        device = logits.device.type if random else ""  # each kind of device has a generator of its own
        known = {path.stem: read_arrays(path) for path in self._files(f"models/{identity}-*.npz")}
        for name, arrays in known.items():
            before = arrays["logits"]  # another device or batch size may change them a little
            if before.shape == scores.shape and np.abs(before - scores).max() <= 0.01 * np.ptp(before):
                return name
            if len(known) == 1 and arrays["device"] != device:
                return name
        self.new_versions[name := f"{identity}-{fingerprint([scores])}"] = {
            "logits": scores,
            "device": np.array(device),
        }
        return name

    def decisions(self, key: str) -> dict[str, Any] | None:
        return next((read_json(path) for path in self._files(f"cells/{key}/probes.json")), None)

    def save_decisions(self, key: str, decisions: dict[str, Any]) -> None:
        write_json(self.folder.new(f"store/cells/{key}/probes.json"), {"format": FORMAT, **decisions})

    def is_finished(self, key: str) -> bool:
        return bool(self._files(f"cells/{key}/whole.npz"))

    def shards(self, key: str, kind: str = "cells") -> dict[int, Path]:
        """By their first image. `kind` may also be "images"."""
        return {int(path.stem): path for path in self._files(f"{kind}/{key}/{'[0-9]' * 9}.npz")}

    def save(self, key: str, shard: Shard, name: str | None = None) -> None:
        facts = {"labelled": shard.labelled, "findings": [asdict(each) for each in shard.findings]}
        facts |= {"stages": shard.stages, "passes": shard.passes, "seconds": shard.seconds}
        facts["evidence"] = list(shard.evidence.items())
        arrays = {"content": np.array(shard.content), "record": np.array(json.dumps(facts))}
        for prefix, group in (("column.", shard.columns), ("gallery.", shard.gallery)):
            arrays.update({prefix + name: value for name, value in group.items()})
        write_arrays(self.folder.new(f"store/cells/{key}/{name or f'{shard.first:09d}'}.npz"), arrays)

    def seal(self, key: str) -> None:
        """Join the shards in one file, which is far quicker to open."""
        self.save(key, self.whole(key), "whole")
        self.folder.remove(path.relative_to(self.root).as_posix() for path in self.shards(key).values())

    def whole(self, key: str) -> Shard:
        return merged([self.read(path) for path in self._files(f"cells/{key}/whole.npz") or self.shards(key).values()])

    def save_images(self, key: str, first: int, images: Tensor) -> None:
        write_arrays(self.folder.new(f"store/images/{key}/{first:09d}.npz"), {"images": images.cpu().numpy()})

    def read(self, path: Path) -> Shard:
        arrays = read_arrays(path)
        columns, gallery = (
            {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
            for prefix in ("column.", "gallery.")
        )
        if "record" in arrays:
            facts = json.loads(str(arrays["record"]))
            findings = [Finding(**each) for each in facts["findings"]]
        else:  # format 1
            facts = json.loads(str(arrays["facts"]))
            notes = [*(self.decisions(path.parent.name) or {}).get("notes", ()), *facts["findings"][:1]]
            findings = [Finding("note", text, text in facts["doubts"]) for text in (*facts["doubts"], *notes)]
            columns["unreadable"], facts["evidence"] = columns["prediction"] < 0, []
        evidence = Counter({tuple(key): count for key, count in facts["evidence"]})
        counts = Counter(facts["stages"]), Counter(facts["passes"])
        return Shard(
            columns, facts["labelled"], findings, *counts, facts["seconds"], gallery, evidence, str(arrays["content"])
        )

    def _files(self, pattern: str) -> list[Path]:
        folder, _, name = pattern.rpartition("/")
        return [] if self.afresh else sorted((self.root / "store" / folder).glob(name))


class MemoryStore(Store):
    """For one run that was given no folder."""

    def __init__(self) -> None:
        super().__init__(".", afresh=True)
        self.held: dict[int, Shard] = {}

    def save_decisions(self, key: str, decisions: dict[str, Any]) -> None:
        pass

    def save(self, key: str, shard: Shard, name: str | None = None) -> None:
        self.held[shard.first] = replace(shard, adversarial=None, rounded=None)

    def seal(self, key: str) -> None:
        pass

    def whole(self, key: str) -> Shard:
        return merged([self.held[first] for first in sorted(self.held)])
