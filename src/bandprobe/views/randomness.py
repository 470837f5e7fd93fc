"""Telling whether a model is random, keeps state between calls, or depends on the rest of its batch."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.randomness import seed_globals

Scores = Callable[[Tensor, int], Tensor]  # of images, with the global generators seeded
REPEATS = 31  # for a model that draws numbers, but may use them only now and then
NOTICEABLE = 0.05  # a change of the scores, in their spreads


@dataclass(frozen=True)
class Behaviour:
    random: bool = False
    repeatable: bool = True  # the same seed gives the same scores
    stateful: bool = False
    draws: bool = False  # from a global generator, though that changed none of these scores
    batch_effect: float = 0.0  # how far the others in its batch move an image's scores
    depends_on_batch: bool = False  # and whether that is far


def behaviour_of(scores: Scores, images: Tensor) -> Behaviour:
    seed_globals(0, [images.device])
    untouched = _random_state(images.device)
    first = scores(images, 0)
    drew = _random_state(images.device) != untouched
    if differ(first, scores(images, 0)):
        return Behaviour(True, False, _remembers(scores, images))
    if drew and any(differ(first, scores(images, seed)) for seed in range(1, 1 + max(2, REPEATS // len(images)))):
        return Behaviour(random=True)
    if len(images) == 1 or drew:
        return Behaviour(draws=drew)
    own, beside_others = first[:1], scores(torch.cat([images[:1], 1 - images[1:2]]), 0)[:1]
    effect = (
        float((own - beside_others).abs().nan_to_num(0.0, 0.0, 0.0).max()) if differ(own, beside_others, 1e-3) else 0.0
    )
    return Behaviour(batch_effect=effect, depends_on_batch=differ(own, beside_others, NOTICEABLE))


def differ(a: Tensor, b: Tensor, share: float = 1e-5) -> bool:
    """By more than a share of their spread."""
    a, b = (each.nan_to_num(0.0, 0.0, 0.0) for each in (a, b))
    scale = (a.amax(1) - a.median(1).values).max() + 1e-2 * a.amax(1).abs().max()
    return bool((a - b).abs().max() > share * scale + 4 * torch.finfo(a.dtype).eps * a.amax(1).abs().max())


def _remembers(scores: Scores, images: Tensor) -> bool:
    """Whether the scores depend on which images came just before, by far more than they vary anyway."""

    def after(earlier: Tensor) -> Tensor:
        scores(earlier, 0)
        return scores(images, 0).nan_to_num(0.0, 0.0, 0.0)

    others, same = torch.stack([torch.stack([after(1 - images), after(images)]) for _ in range(5)])[1:].unbind(1)
    scatter = (others.var(0) + same.var(0)).sqrt().mean()
    return bool((others.mean(0) - same.mean(0)).abs().mean() > 4 * scatter)


def _random_state(device: torch.device) -> object:
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    numpy_state = np.random.get_state(legacy=False)["state"]["pos"]
    return [state.numpy().tobytes() for state in generators], numpy_state, random.getstate()
