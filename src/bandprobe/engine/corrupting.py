"""One shard of a corruptions run: judge the clean images, and then each corruption at each severity."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.devices import commonest
from bandprobe.core.fingerprints import row_digests
from bandprobe.core.randomness import Draws
from bandprobe.core.thumbnails import SIDE, energy
from bandprobe.corruption.suite import Suite
from bandprobe.data.sources import Batch
from bandprobe.engine.evaluation import Evaluation
from bandprobe.engine.identity import Keys
from bandprobe.engine.judge import Judge
from bandprobe.engine.run import Run
from bandprobe.engine.shard import Columns, Shard

SPECTRUM_IMAGES = 16  # a corruption's spectrum varies little between images, and each costs a DCT per corruption


def corruptions_shard(run: Run, keys: Keys, batch: Batch) -> Shard:
    suite: Suite = run.spec.corruptions
    start = Evaluation(run, keys, batch)
    clean, labels, digests = start.clean, start.criterion.labels, row_digests(start.clean)
    # By content, so that two runs see the same corrupted images in whatever order they read the data.
    draws = run.draws(digests)
    judge = Judge(run.model, 1)  # a random model's draws average out over the corruptions

    def answers(name: str, severity: int) -> Tensor:
        def some(rows: slice) -> Tensor:
            return suite.corrupted(clean[rows], name, severity, draws[rows], run.data.levels)

        return judge.answers(torch.cat(run.model.limit.map(some, len(clean))), draws.fork(name, severity))[0]

    given = torch.stack([answers(name, severity) for name in suite.names for severity in suite.severities], 1)
    right = (given == labels[:, None]) & (given != (-1 if run.spec.reject is None else run.spec.reject))
    columns = {
        "id": batch.ids, "label": labels, "digest": digests, "clean": start.right,
        "clean_prediction": commonest(start.answers), "robust": right.float().mean(1),
        "correct": right.view(len(clean), len(suite.names), -1), "unreadable": (given < 0).any(1),
    }  # fmt: skip
    arrays = {"name": np.array(batch.names, dtype=str), **{name: each.cpu().numpy() for name, each in columns.items()}}
    gallery = _gallery(suite, clean, draws) if batch.ids[0] == 0 else {}
    return Shard(arrays, batch.labels is not None, list(run.findings), gallery=gallery)


def _gallery(suite: Suite, clean: Tensor, draws: Draws) -> Columns:
    """At the middle severity: one image under each corruption, and the mean spectrum of what that changes."""
    rows = slice(None, None, -(-len(clean) // SPECTRUM_IMAGES))
    clean, severity = clean[rows], suite.severities[len(suite.severities) // 2]
    size = [max(1, round(side * min(1, SIDE / max(clean.shape[2:])))) for side in clean.shape[2:]]

    def small(image: Tensor) -> np.ndarray:
        return F.interpolate(image[None].cpu().float(), size, mode="area")[0].numpy()

    pictures, energies = [], []
    for name in suite.names:
        corrupted = suite.corrupted(clean, name, severity, draws[rows])
        pictures.append(small(corrupted[0, :3]))
        energies.append(small(torch.from_numpy(energy((corrupted - clean).flatten(0, 1).cpu().numpy()))[None])[0])
    return {
        "clean": small(clean[0, :3]), "corrupted": np.stack(pictures).astype(np.float16), "spectra": np.stack(energies),
        "severity": np.array([severity]),
    }  # fmt: skip
