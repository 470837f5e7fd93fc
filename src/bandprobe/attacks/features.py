"""The stage that attacks a network's inner features, and the loss that asks for it."""

import copy
import functools
from dataclasses import dataclass, replace

from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.layers import Bender, Recorder
from bandprobe.attacks.loop import Gradient
from bandprobe.attacks.losses import DEPTH, KEEP, log_odds
from bandprobe.attacks.problem import Oracle, Probe, Transform, Walk
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws, seed_globals

STRENGTH = "strength"  # in a walk's state: per image, from 0 for the plain gradient to 1 for all that a stage can do


def strength_of(walk: Walk) -> Tensor:
    return walk.state[STRENGTH] if STRENGTH in walk.state else walk.point.new_ones(len(walk))


@dataclass(frozen=True)
class InnerFeatures:
    """The innermost stage. It weighs a layer's features by the gradient that they have near the clean image's.

    That takes one more forward pass, of the clean image under the same transforms and draws.
    """

    depth: float = DEPTH
    keep: float = KEEP
    softness: float = 0.0
    skip: float = 1.0
    required: bool = True  # otherwise a model with no such layer keeps its plain gradient
    forwards = 1

    def __call__(self, inner: Gradient, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        problem, strength = walk.problem, strength_of(walk)
        if problem.oracle.averages and self.required:
            raise InputError("The loss features cannot reach into a defence that averages many passes. Use ce.")
        if problem.oracle.averages:  # its passes are computed again for the gradient, out of our sight
            return inner(walk, transforms)

        waiting: list[tuple[Tensor, Tensor]] = []  # a transform is told its rows, and the oracle is not

        def noting_clean(images: Tensor, rows: slice) -> Tensor:
            clean = functools.reduce(lambda seen, each: each(seen, rows), transforms, problem.region.clean[rows])
            waiting.append((clean, strength[rows]))
            return images

        def classify(images: Tensor, draws: Draws) -> Tensor:
            return self._logits(problem.oracle, images, draws, *waiting.pop())

        paired = copy.copy(walk)
        paired.problem = replace(problem, oracle=replace(problem.oracle, classify=classify))
        return inner(paired, (*transforms, noting_clean))

    def _logits(self, oracle: Oracle, images: Tensor, draws: Draws, clean: Tensor, strength: Tensor) -> Tensor:
        def seeded(inputs: Tensor) -> Tensor:
            if oracle.random:
                seed_globals(draws.global_seed(), [inputs.device])
            return oracle.classify(inputs, draws)

        anchors = Recorder().features(seeded, clean, self.depth)
        if self.required and not anchors:
            raise InputError(
                "The loss features found no inner layer: the model is too shallow, or not written in torch calls. "
                "Use the loss ce."
            )
        keep, skip = (1 - strength * (1 - each) for each in (self.keep, self.skip))
        return Bender(anchors, keep, strength * self.softness, skip).run(seeded, images)


@dataclass(frozen=True)
class FeatureLoss:
    """The log-odds, with the stage that turns them into a loss on features."""

    stages: tuple[InnerFeatures]

    def __call__(self, logits: Tensor, criterion: Criterion) -> Tensor:
        return log_odds(logits, criterion)
