"""Two views of a model's frequencies that need no attack."""

import math
from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.models.adapter import predictions
from bandprobe.threat.dct import dct
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat
from bandprobe.views.tested import TestedModel


def sinusoid(height: int, width: int, down: int, across: int) -> Tensor:
    """Of unit norm, with a Fourier transform that is zero but at (down, across) and its mirror image."""
    rows, columns = (torch.arange(size, dtype=torch.float64) / size for size in (height, width))
    wave = torch.cos(2 * math.pi * (down * rows[:, None] + across * columns) + math.pi / 4)
    return wave / wave.norm()


def heat_map(model: TestedModel, images: Tensor, labels: Tensor, draws: Draws, steps: int) -> dict[str, Any]:
    """The error rate under each of a grid of sinusoids (Yin et al., 2019), `steps` from the centre to each edge."""
    height, width = images.shape[-2:]
    # 4 at 32 px and 15.6 at 224 px: small images need a stronger wave to show anything.
    norm = 4 * (height * width / 32**2) ** 0.35
    downs, acrosses = (
        torch.linspace(-(size // 2), size // 2, 2 * min(steps, size // 2) + 1).round().long().tolist()
        for size in (height, width)
    )
    oracle, errors = Oracle(model.pipeline, model.limit), torch.zeros(len(downs), len(acrosses))
    flat = errors.view(-1)
    for index in range(len(flat) // 2 + 1):
        down, across = downs[index // len(acrosses)], acrosses[index % len(acrosses)]
        own = draws.fork("heat map", down, across)
        wave = own.signs(images.shape[1], 1, 1).to(images) * norm * sinusoid(height, width, down, across).to(images)
        seed_globals(own.global_seed(), [images.device])
        wrong = predictions(oracle.logits((images + wave).clamp_(0, 1), own)) != labels
        flat[index] = flat[-1 - index] = wrong.float().mean()  # a frequency and its negative are the same wave
    frequencies = [[each / height for each in downs], [each / width for each in acrosses]]
    return {"frequencies": frequencies, "errors": errors.tolist(), "norm": norm, "images": len(images)}


def gradient_spectrum(oracle: Oracle, images: Tensor, labels: Tensor, draws: Draws) -> list[list[float]] | None:
    """Frequencies in cycles per pixel, and the mean energy of a DCT coefficient at each. White noise gives 1."""
    if not oracle.differentiable:
        return None
    seed_globals(draws.global_seed(), [images.device])
    problem = Problem(Region(Threat(0), images), Criterion(labels), oracle, draws)
    energy = dct(problem.probe(torch.zeros_like(images), losses.log_odds).gradient.cpu().double()).square().mean(1)
    energy = (energy / energy.mean((1, 2), keepdim=True)).nanmean(0).nan_to_num(0.0)
    height, width = energy.shape
    bins = min(height, width, 56)
    shells = torch.maximum(torch.arange(height)[:, None] * bins // height, torch.arange(width) * bins // width)
    means = shells.flatten().bincount(energy.flatten()) / shells.flatten().bincount()
    return [(torch.arange(bins, dtype=torch.float64) / (2 * bins)).tolist(), means.tolist()]
