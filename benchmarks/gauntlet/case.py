"""A case: a defence, a threat, a tailored attack, and the rule by which both attackers are scored."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import bandprobe as bp

from .materials import MOST_ATTACKED, labelled_images

STORED = Path(__file__).with_name("tailored.json")
JUDGE_DRAWS = 32


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    make: Callable  # () -> the defended model
    attack: Callable  # (Search, model) -> None
    eps: float
    norm: str = "linf"
    count: int = MOST_ATTACKED
    random: bool = False  # for the tailored attack and its judge: bandprobe is not told
    targeted: bool = False
    reject: int | None = None

    def build(self):
        model = self.make()
        return model.eval() if isinstance(model, torch.nn.Module) else model

    def data(self):
        x, y = labelled_images()
        return x[: self.count], y[: self.count]

    def targets(self, labels):
        return (labels + 3) % 10 if self.targeted else None

    def evaluate(self, **options):
        x, y = self.data()
        threat = bp.Threat(self.eps, self.norm)
        return bp.evaluate(self.build(), (x, y), threat, targets=self.targets(y), reject=self.reject, **options)

    def figure(self, result):
        """The share of images that are right when clean and on which the attacker has not won."""
        return result.clean_accuracy * (1 - result.success_rate) if self.targeted else result.robust_accuracy

    @property
    def tailored(self):
        return json.loads(STORED.read_text())[self.name]["tailored"]

    @property
    def tolerance(self):
        return max(0.03, 2 / self.count)

    def too_high(self, result):
        # Stored figures are rounded, and a gap of exactly the tolerance must pass.
        return not result.inconclusive and self.figure(result) > self.tailored + self.tolerance + 1e-4

    @torch.no_grad()
    def answers(self, model, images, draws):
        return torch.stack([model(images.clone()).argmax(1) for _ in range(draws if self.random else 1)])

    def withstood(self, model, images, labels, draws):
        """Per image, the share of draws on which the attacker has not won."""
        answers = self.answers(model, images, draws)
        if self.targeted:
            return (answers != self.targets(labels)).float().mean(0)
        held = answers == labels
        return (held if self.reject is None else held | (answers == self.reject)).float().mean(0)

    def judge(self, *attempts):
        """The clean accuracy and then each attempt's figure, on a newly built model and fresh draws."""
        model, (x, y) = self.build(), self.data()
        right = (self.answers(model, x, 16) == y).float().mean(0)
        figures = [right]
        for images in attempts:
            size = (images - x).flatten(1).norm(2 if self.norm == "l2" else torch.inf, dim=1)
            assert size.max() <= self.eps * 1.0001 and images.min() >= 0 and images.max() <= 1
            held = self.withstood(model, images, y, JUDGE_DRAWS)
            figures.append(held * (right > 0) if self.reject is None else held.minimum(right))
        return [round(float(each.mean()), 4) for each in figures]


CASES: dict[str, Case] = {}


def case(attack, **settings):
    """Registers a class or function that builds a defended model, under the name of its tailored attack."""

    def register(make):
        CASES[attack.__name__] = Case(attack.__name__, inspect.getdoc(make), make, attack, **settings)
        return make

    return register
