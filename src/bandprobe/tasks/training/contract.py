"""What a recipe is, what it is given, and what it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.core.batching import BatchLimit
from bandprobe.core.randomness import Draws
from bandprobe.data.sources import IndexedData
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Classifier
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat


@dataclass
class Job:
    """What a recipe works with. `model` is a private copy."""

    data: IndexedData
    shape: tuple[int, ...]
    classes: int
    model: Classifier | None
    sources: list[Classifier]
    threat: Threat
    attack: Attack
    seed: int

    def attacked(self, victims: list[Classifier], images: Tensor, criterion: Criterion, draws: Draws) -> Tensor:
        """The images after the attack. With several victims, each batch meets one of them."""
        victim = victims[draws.global_seed() % len(victims)]
        was_training, logits = victim.training, Adapter(victim.eval())
        oracle = Oracle(lambda x, _: logits(x), BatchLimit(len(images)))
        problem = Problem(Region(self.threat, images), criterion, oracle, draws.fork("attack"))
        with torch.no_grad():
            adversarial, _ = self.attack.run(problem).as_images(problem.region)
        victim.train(was_training)
        return adversarial


@dataclass
class Trainee:
    network: nn.Module
    architecture: dict[str, Any]
    classifier: Classifier | None = None
    held_out: IndexedData | None = None
    sigma: float = 0.0  # of the noise that the classifier is meant to see


class Recipe(ABC):
    """The class attributes are defaults, for a network trained from scratch."""

    spec: str
    epochs: float = 15
    batch_size = 256
    rate = 0.07
    attack = "pgd(steps=3)"
    attacks = False
    needs_labels = True
    shift = True

    @abstractmethod
    def start(self, job: Job) -> Trainee: ...

    @abstractmethod
    def loss(self, job: Job, trainee: Trainee, images: Tensor, labels: Tensor, draws: Draws) -> Tensor: ...

    def finish(self, trainee: Trainee, device: torch.device) -> None:  # noqa: B027 - most recipes have nothing to add
        """Anything to compute once the weights are final."""
