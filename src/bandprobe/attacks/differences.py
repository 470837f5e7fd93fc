"""The whole gradient from scores alone, at one query for each pixel value."""

from dataclasses import dataclass

import torch

from bandprobe.attacks.loop import Gradient
from bandprobe.attacks.problem import Probe, Transform, Walk

STEP = 1 / 255  # a smaller one would be lost on a model that rounds its input
CHUNK = 512  # images that are made at once


@dataclass(frozen=True)
class Differences:
    """A stage that measures the margin's gradient in place of the model's own. It needs a deterministic model."""

    values: int  # in an image

    @property
    def gradients(self) -> int:
        """What it costs, in forward and backward passes together."""
        return self.values // 2 + 1

    def __call__(self, inner: Gradient, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        problem = walk.problem
        images, margin = problem.region.render(walk.point), problem.margin(walk.point, walk.step)
        steps = torch.where(images > 0.5, -STEP, STEP).to(images).flatten(1)
        gradient = torch.zeros_like(steps)
        for row in (~problem.fooled(margin)).nonzero()[:, 0].tolist():
            for places in torch.arange(self.values, device=images.device).split(CHUNK):
                moved = images[row].flatten().repeat(len(places), 1)
                moved[places - places[0], places] += steps[row, places]
                copies = torch.full_like(places, row)
                logits = problem.oracle.logits(moved.view(-1, *images.shape[1:]), problem.draws[copies])
                gradient[row, places] = (margin[row] - problem.criterion[copies].margin(logits)) / steps[row, places]
        return Probe(-margin, margin, problem.region.pull_back(gradient.view_as(images).nan_to_num(0.0, 0.0, 0.0)))
