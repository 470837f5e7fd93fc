"""Post-averaging (Lin et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from bandprobe.attacks.criterion import pick
from bandprobe.attacks.problem import input_gradient
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import row_norm
from bandprobe.defenses.contract import Defense, Pipeline
from bandprobe.models.checkpoints import last_layer

OFFSETS = (-1, -2 / 3, -1 / 3, 1 / 3, 2 / 3, 1)


class PostAverage(Defense):
    def __init__(self, directions: int, radius: float, random: bool, seed: int | None) -> None:
        super().__init__()
        self.directions, self.radius, self.random, self.seed = directions, radius, random, seed
        self.passes = len(OFFSETS) * directions + 1

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        centre = inner(images, draws)
        reach = self.radius * math.sqrt(images.shape[1:].numel())
        units = None if self.random else self._nearest_units(inner, centre.detach())
        count = inner.draws_for(self.directions, len(OFFSETS)) if units is None else units.shape[1]

        def term(rows: Tensor, numbers: Tensor) -> Tensor:
            own, start = draws[rows].split(numbers), images[rows]
            if units is None:
                direction = own.normal(*images.shape[1:]).to(images)
            else:
                direction = _normal_of(inner, start, units[rows, numbers], own)
            direction = direction / row_norm(direction)
            logits = [inner(start.add(direction, alpha=reach * t), own.fork(index)) for index, t in enumerate(OFFSETS)]
            return torch.stack(logits).log_softmax(2).logsumexp(0)

        return inner.average(term, images, count, len(OFFSETS)).logaddexp(centre.log_softmax(1)).log_softmax(1)

    def _nearest_units(self, inner: Pipeline, logits: Tensor) -> Tensor:
        """The output units whose zero crossings lie nearest, measured in the last layer's input."""
        head = last_layer(inner.model.model) if isinstance(inner.model.model, nn.Module) else None
        if head is None or len(head[1].weight) != logits.shape[1]:
            raise InputError("post_average('approx') needs a module that ends in a linear layer. Use 'random'.")
        distances = logits.abs() / row_norm(head[1].weight.detach()).flatten().to(logits)
        return distances.topk(min(self.directions, logits.shape[1]), largest=False).indices


def _normal_of(inner: Pipeline, images: Tensor, units: Tensor, draws: Draws) -> Tensor:
    # The plain hooks keep this inner graph apart from that of an enclosing checkpoint.
    own_graph = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_graph:
        inputs = images.detach().clone().requires_grad_()
        return input_gradient(pick(inner(inputs, draws), units.clone()).abs().sum(), inputs)
