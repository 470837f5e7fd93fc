"""The attacker's side of a run: an attack, and what it knows of the model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bandprobe.attacks.campaign import InEveryView
from bandprobe.attacks.problem import Attack, Evidence, Oracle, Problem
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import spec_of


@dataclass
class Crafted:
    """An outcome with every field filled in, and its images held to the threat."""

    images: Tensor
    points: Tensor | None
    claimed: Tensor
    found_by: list[str]
    cost: dict[str, int]
    findings: list[Finding]
    evidence: Evidence = field(default_factory=Counter)
    queries: Counter[int] = field(default_factory=Counter)  # by image id, where they are counted


@dataclass(frozen=True)
class Attacker:
    """`white_box` says that the oracle stands for the judge, so that an attack may stop at an image's first win."""

    attack: Attack
    oracle: Oracle
    white_box: bool
    views: Mapping[str, Oracle] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.attack.needs_gradients and not self.oracle.differentiable:
            raise InputError(
                f"{spec_of(self.attack)} needs a gradient, and none could be had from the model. "
                "Use the attack square, or auto in a white-box run."
            )

    def craft(self, problem: Problem) -> Crafted:
        attack, name, draws = self.attack, spec_of(self.attack), problem.draws.fork("attack")
        seed_globals(draws.global_seed(), [problem.region.clean.device])
        retire, before = self.white_box and not self.oracle.random, self.oracle.passes.total()
        if self.views and attack.uses_gradients and not attack.adaptive:
            attack = InEveryView(attack, name)
        outcome = attack.run(
            replace(problem, oracle=self.oracle, draws=draws, retire=retire, views=self.views, judge=problem.oracle)
        )
        images, findings = outcome.as_images(problem.region)
        claimed = images.new_zeros(len(images), dtype=torch.bool) if outcome.claimed is None else outcome.claimed
        cost = outcome.cost or {name: self.oracle.passes.total() - before}
        return Crafted(
            images, outcome.points, claimed, outcome.found_by or [name] * len(images), cost, findings, outcome.evidence
        )


def fused(oracles: Sequence[Oracle], classes: int) -> Oracle:
    """The mean of the models' logits. A background class in front is dropped or added to match the target."""

    def aligned(logits: Tensor) -> Tensor:
        if {logits.shape[1], classes} != {1000, 1001}:
            return logits
        return logits[:, 1:] if classes == 1000 else torch.cat([logits.detach().amin(1, keepdim=True), logits], 1)

    def classify(images: Tensor, draws: Draws) -> Tensor:
        logits = [aligned(oracle.classify(images, draws.fork("source", index))) for index, oracle in enumerate(oracles)]
        return torch.stack([each[:, : min(each.shape[1] for each in logits)] for each in logits]).mean(0)

    return replace(
        oracles[0], classify=classify, random=any(each.random for each in oracles), sketch=None, guide=None,
        draws=max(each.draws for each in oracles), differentiable=all(each.differentiable for each in oracles),
        averages=any(each.averages for each in oracles),
    )  # fmt: skip
