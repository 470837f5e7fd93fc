"""One shard of a corruptions run: judge the clean images, and then each corruption at each severity."""

import itertools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.devices import commonest
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import row_digests
from bandprobe.core.thumbnails import SIDE, energy
from bandprobe.corruption.suite import Suite
from bandprobe.data.sources import Batch, IndexedData
from bandprobe.engine.evaluation import Evaluation
from bandprobe.engine.identity import Keys
from bandprobe.engine.judge import Judge
from bandprobe.engine.run import Run
from bandprobe.engine.shard import Columns, Shard
from bandprobe.threat.bands import RankedBand
from bandprobe.threat.threat import Threat

MOST_OCTAVES = 6
# The images on which the spectra are measured. Each costs about 100 passes, where its corruptions cost 70.
SAMPLED_ONE_IN, FEWEST_SAMPLED, MOST_SAMPLED = 12, 4, 24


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
    shard = Shard(arrays, batch.labels is not None, list(run.findings))
    if batch.ids[0] == 0:
        sample, rings = _sample(run, batch), _octaves(min(clean.shape[2:]))
        shard.gallery = _gallery(run, sample.images.to(run.device), rings)
        if suite.spectrum and rings:
            try:
                shard.gallery["ring_distance"] = np.stack([_distances(run, keys, sample, ring) for ring in rings])
            except InputError as error:  # the accuracies need no attack, and stand without it
                shard.findings.append(Finding("no_spectrum", f"The model's spectrum could not be measured. {error}"))
    return shard


def _octaves(side: int) -> list[RankedBand]:
    """From the lowest. A profile's equal rings would put nearly all of fog, contrast and blur in the first."""
    count = min(MOST_OCTAVES, side.bit_length() - 1)
    edges = [0, *(2.0**-number for number in reversed(range(count)))]
    rings = [RankedBand(outer, "low", inner=inner, relative=True) for inner, outer in itertools.pairwise(edges)]
    for each in rings:
        each.spec = f"ring({each.inner:g}, {each.n:g})"
    return rings


def _sample(run: Run, first: Batch) -> Batch:
    """Spread over the whole data, or the start of a stream."""
    count = min(len(first), MOST_SAMPLED, max(FEWEST_SAMPLED, (run.data.count or len(first)) // SAMPLED_ONE_IN))
    if isinstance(run.data, IndexedData):
        return run.data.read(run.data.sample(count, run.spec.seed))
    labels = None if first.labels is None else first.labels[:count]
    return Batch(first.images[:count], labels, None, first.ids[:count], first.names[:count])


def _gallery(run: Run, clean: Tensor, rings: list[RankedBand]) -> Columns:
    """At the middle severity: one image under each corruption, and the mean spectrum of what that changes."""
    suite, draws = run.spec.corruptions, run.draws(row_digests(clean))
    severity, masks = (
        suite.severities[len(suite.severities) // 2],
        [ring.mask(*clean.shape[2:]).numpy() for ring in rings],
    )
    size = [max(1, round(side * min(1, SIDE / max(clean.shape[2:])))) for side in clean.shape[2:]]

    def small(image: Tensor) -> np.ndarray:
        return F.interpolate(image[None].cpu().float(), size, mode="area")[0].numpy()

    pictures, spectra, in_rings = [], [], []
    for name in suite.names:
        corrupted = suite.corrupted(clean, name, severity, draws, run.data.levels)
        spectrum = energy((corrupted - clean).flatten(0, 1).cpu().numpy())
        pictures.append(small(corrupted[0, :3]))
        spectra.append(small(torch.from_numpy(spectrum)[None])[0])
        in_rings.append([spectrum[mask].mean() for mask in masks])
    return {
        "clean": small(clean[0, :3]), "corrupted": np.stack(pictures).astype(np.float16), "spectra": np.stack(spectra),
        "ring_energy": np.array(in_rings), "ring_size": np.array([mask.sum() for mask in masks]),
        "severity": np.array([severity]),
    }  # fmt: skip


def _distances(run: Run, keys: Keys, sample: Batch, ring: RankedBand) -> np.ndarray:
    """Each image's L2 distance in one ring. It is a quick estimate, as in a profile."""
    spec = replace(run.spec, corruptions=None, threats=(Threat(None, "l2", ring),), attacks=("shortest",), checks=False)
    within = Run(run.session, spec)
    within.decide(replace(run.decisions, views={}))
    if not within.attackers[0].oracle.differentiable:
        raise InputError("It has no gradient.")
    (evaluation := Evaluation(within, keys, sample)).attack()
    return evaluation.distance.cpu().numpy()
