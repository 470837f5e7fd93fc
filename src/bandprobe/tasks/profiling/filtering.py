"""Which frequencies a model relies on: its accuracy when the others are taken out."""

from typing import Any

import torch

from bandprobe.engine.judge import Judge, share
from bandprobe.engine.run import Run
from bandprobe.report.tables import Rate
from bandprobe.threat.bands import low

CUT_OFFS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # in shares of the highest frequency


def filtered_accuracy(run: Run, labels: torch.Tensor) -> dict[str, Any]:
    """With only the DCT coefficients below each cut-off, and with only those above it and the image's mean colour."""
    judge, bands = Judge(run.model, run.model.judge_draws), [low(each) for each in CUT_OFFS]
    right = torch.zeros(2, len(bands), dtype=torch.float64)
    for batch in run.data.batches(run.shard_size):
        clean, draws, wanted = batch.images.to(run.device), run.draws(batch.ids), labels[batch.ids].to(run.device)
        for place, band in enumerate(bands):
            below = band(clean)
            for kind, images in enumerate((below, clean - below + clean.mean((2, 3), keepdim=True))):
                right[kind, place] += float(share(judge.answers(images.clamp(0, 1), draws) == wanted).sum())
    low_pass, high_pass = ([Rate.of(hits / len(labels), len(labels)) for hits in row] for row in right.tolist())
    return {"cut_offs": CUT_OFFS, "low_pass": low_pass, "high_pass": high_pass}
