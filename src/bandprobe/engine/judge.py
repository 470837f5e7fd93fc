"""The judge: the user's own pipeline, on draws that no attacker sees. It takes no attack's word for anything."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.rows import straight_through
from bandprobe.engine.attacker import Attacker, Crafted
from bandprobe.models.adapter import leads, predictions
from bandprobe.views.randomness import differ
from bandprobe.views.tested import TestedModel

DISPUTED = Finding(
    "disputed",
    "The attack claimed images that the model itself still gets right. They were attacked again, with the model's own "
    "scores deciding when to stop.",
)
STILL_DISPUTED = Finding(
    "disputed",
    "The model answers otherwise to the attack than to the judge, on the same images. Check whether it keeps state or "
    "depends on the rest of the batch.",
    inconclusive=True,
)


def share(hits: Tensor) -> Tensor:
    """Per image, from (draws, images)."""
    return hits.float().mean(0)


@dataclass
class Verdicts:
    """The most harmful image so far for each input, and the judge's answers on it, as (draws, images)."""

    images: Tensor
    answers: Tensor
    found_by: np.ndarray
    crafted: list[Crafted] = field(default_factory=list)  # with their cost and findings, and no images

    @classmethod
    def unattacked(cls, clean: Tensor, answers: Tensor) -> "Verdicts":
        return cls(clean.clone(), answers.clone(), np.full(len(clean), "", dtype=object))

    def take(self, rows: Tensor, other: "Verdicts", chosen: Tensor) -> None:
        """`other` is about `rows`. Adopt its images where they are `chosen`."""
        self.images[rows[chosen]], self.answers[:, rows[chosen]] = other.images[chosen], other.answers[:, chosen]
        self.found_by[rows[chosen].cpu().numpy()] = other.found_by[chosen.cpu().numpy()]
        self.crafted += other.crafted


@dataclass(frozen=True)
class Judge:
    model: TestedModel
    draws: int

    def answers(self, images: Tensor, draws: Draws) -> Tensor:
        return self.answers_and_leads(images, draws)[0]

    def answers_and_leads(self, images: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """As (draws, images); and per image, how far the top score is ahead on average."""
        oracle, rounds = Oracle(self.model.pipeline, self.model.limit), []
        for number in range(self.draws):
            own = draws.fork("judge", number)
            seed_globals(own.global_seed(), [images.device])
            rounds.append((predictions(logits := oracle.logits(images, own)), leads(logits)))
        answers, ahead = map(torch.stack, zip(*rounds, strict=True))
        return answers, ahead.mean(0)

    def wavers(self, images: Tensor) -> bool:
        """Whether a model that seemed deterministic gives other scores when it is asked again."""
        if self.model.random or not len(images):
            return False
        return differ(self.model.scores(images, 1), self.model.scores(images, 2))

    def verdicts(self, crafted: Crafted, draws: Draws) -> Verdicts:
        answers, receipt = self.answers(crafted.images, draws), replace(crafted, images=torch.empty(0), points=None)
        return Verdicts(crafted.images, answers, np.array(crafted.found_by, dtype=object), [receipt])

    def watching(self, problem: Problem) -> Problem:
        """With the real model as its oracle, which an attacker keeps to ask."""
        model = self.model
        return replace(problem, oracle=Oracle(model.pipeline, model.limit, model.random, passes=model.passes))

    def tried(self, attacker: Attacker, problem: Problem) -> Verdicts:
        """Run an attack and judge it. An image that it claims, and that the judge finds right, is attacked again."""
        problem = self.watching(problem)
        crafted = attacker.craft(problem)
        verdicts = self.verdicts(crafted, problem.draws)
        if attacker.white_box and len(rows := self._disputed(crafted, verdicts, problem.criterion)):
            part = replace(problem[rows], at_clean=None, starts={})
            crafted = replace(attacker, oracle=self._vouching_for(attacker.oracle)).craft(part.fork("reopened"))
            again = self.verdicts(crafted, part.draws)
            crafted.findings.append(STILL_DISPUTED if len(self._disputed(crafted, again, part.criterion)) else DISPUTED)
            verdicts.take(rows, again, worse(again.answers, verdicts.answers[:, rows], part.criterion))
        return verdicts

    def _disputed(self, crafted: Crafted, verdicts: Verdicts, criterion: Criterion) -> Tensor:
        return (crafted.claimed & (share(criterion.won(verdicts.answers)) < 0.5)).nonzero()[:, 0]

    def _vouching_for(self, oracle: Oracle) -> Oracle:
        """The attacker's gradients with the judge's scores."""

        def classify(images: Tensor, draws: Draws) -> Tensor:
            with torch.no_grad():
                scores = self.model.pipeline(images.detach(), draws)
            return straight_through(scores, oracle.classify(images, draws)) if images.requires_grad else scores

        return replace(oracle, classify=classify, coarse=None)


def worse(answers: Tensor, others: Tensor, criterion: Criterion) -> Tensor:
    """Per image, whether the first answers hold more wins or, with as many, at least as many errors."""
    wins = share(criterion.won(answers)) - share(criterion.won(others))
    return (wins > 0) | ((wins == 0) & (share(criterion.erred(answers)) >= share(criterion.erred(others))))
