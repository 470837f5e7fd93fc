"""The attacker's side of a run, in each of the three settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bandprobe.attacks.auto import INNER_LOGITS, Auto
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.catalog import mim
from bandprobe.attacks.losses import Goal
from bandprobe.attacks.problem import Attack, Oracle, Probe, Problem
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import spec_of
from bandprobe.evaluation.gradients import Gradients
from bandprobe.evaluation.subject import Subject
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

OBLIVIOUS = "transfer from the bare model"
FEW_LEFT = 0.05  # with no more survivors than this, no better gradient could lower the figure by much


@dataclass
class Crafted:
    images: Tensor
    point: Tensor
    found_by: list[str]
    passes: dict[str, int]  # per stage, in order
    findings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


@dataclass
class Attacker:
    """`white_box` says that the oracle is also the judge. `others` are further views of it, each worth an attack."""

    attack: Attack
    oracle: Oracle
    white_box: bool
    others: dict[str, Oracle] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unknown_steps: list[str] = field(default_factory=list)  # for which the identity is a mere guess at the gradient

    def craft(
        self,
        threat: Threat,
        clean: Tensor,
        goal: Goal,
        draws: Draws,
        hint: Tensor | None = None,
        at_clean: Probe | None = None,
    ) -> Crafted:
        """`hint` holds points crafted on the bare model, which join the candidates."""
        name = spec_of(self.attack)
        seed_globals(draws.fork("attack").global_seed(), [clean.device])
        retire = self.white_box and not self.oracle.random
        problem = Problem(Region(threat, clean), goal, self.oracle, draws.fork("attack"), retire)
        if not isinstance(self.attack, Auto) and not self.others:
            before = self.oracle.passes.total()
            point = self.attack.run(replace(problem, at_clean=at_clean))
            spent = {name: self.oracle.passes.total() - before}
            return Crafted(problem.region.render(point), point, [name] * len(clean), spent)

        campaign = Campaign(problem, self.attack.passes if isinstance(self.attack, Auto) else None)
        if hint is not None:
            campaign.offer(OBLIVIOUS, campaign.survivors(), hint)
        if isinstance(self.attack, Auto):
            self.attack.pursue(campaign, self.others)
            if self.unknown_steps and campaign.findings and len(campaign.survivors()) > FEW_LEFT * len(clean):
                campaign.doubt(
                    f"The identity is a poor gradient for {', '.join(self.unknown_steps)}. Declare that step as a "
                    "defence, with a differentiable imitation of it as its `surrogate`."
                )
        else:
            for view, oracle in {"": self.oracle, **self.others}.items():
                stage, rows = f"{name} {view}".strip(), campaign.survivors()
                if len(rows):
                    with campaign.charging(stage):
                        point = self.attack.run(replace(problem[rows], oracle=oracle, retire=retire and not view))
                    campaign.offer(stage, rows, point)
        found_by = [campaign.stages[index] if campaign.stages else name for index in campaign.found_by.tolist()]
        images = problem.region.render(campaign.found.point)
        return Crafted(images, campaign.found.point, found_by, dict(campaign.spent), campaign.findings, campaign.doubts)


@dataclass(frozen=True)
class Baselines:
    """What a defended model is compared with. Without `white_box`, the undefended figure is not wanted."""

    bare: Subject
    white_box: Attacker | None
    oblivious: Attacker | None


def knowing_attackers(
    subject: Subject, attack: Attack, targeted: bool, gradients_of: Callable[[Subject], Gradients]
) -> tuple[Attacker, Baselines | None]:
    """The white-box attacker, and for `auto` on a defended model also those who do not know the defence."""
    attacker, bare = white_box_attacker(subject, attack, gradients_of(subject)), subject.bare()
    if bare is None:
        return attacker, None
    bare.find_randomness(None)
    gradients = gradients_of(bare)
    undefended = white_box_attacker(bare, Auto(), gradients)
    has_gradient = undefended.oracle.differentiable
    if isinstance(attack, Auto) and not targeted:
        oblivious = Attacker(mim(), undefended.oracle, False) if has_gradient else None
        return attacker, Baselines(bare, undefended, oblivious)
    # An attacker who knows the defence is free to ignore it, and so can never do worse than one who does not know.
    if has_gradient and (attack.needs_gradients or isinstance(attack, Auto)):
        attacker.others["on the bare model"] = undefended.oracle
    return attacker, None


def white_box_attacker(subject: Subject, attack: Attack, gradients: Gradients) -> Attacker:
    oracle, others = gradients.oracle(subject), {}
    _check_gradient(attack, oracle)
    defenses = subject.pipeline.defenses
    for position, defense in enumerate(defenses if gradients.repairs else ()):
        for branch in defense.branches():
            chain = (*defenses[:position], branch, *defenses[position + 1 :])
            others[f"on {branch.spec}"] = subject.view(gradients.repairs[0], defenses=chain)
    if isinstance(attack, Auto) and len(gradients.repairs) > 1:
        others["with the second-best gradient"] = subject.view(gradients.repairs[1])
    if gradients.peeled:
        others[INNER_LOGITS] = subject.view(gradients.peeled)
    return Attacker(attack, oracle, True, others, gradients.notes, gradients.unknown)


def blind_attacker(
    sources: Sequence[Subject], attack: Attack, classes: int, gradients_of: Callable[[Subject], Gradients]
) -> Attacker:
    """An attacker whose images are judged by another model, or by none. It spends its whole budget."""
    attack = mim() if isinstance(attack, Auto) else attack
    oracles, notes = [], []
    for source in sources:
        count = source.pipeline.model.classes or source.pipeline.model(source.probe[:1]).shape[1]
        if count != classes and {count, classes} != {1000, 1001}:
            raise InputError(
                f"A source has {count} classes and the target {classes}. Use models with the same classes."
            )
        gradients = gradients_of(source)
        oracles.append(gradients.oracle(source))
        _check_gradient(attack, oracles[-1])
        notes += gradients.notes
    return Attacker(attack, _fused(oracles, classes), False, notes=notes)


def _fused(oracles: list[Oracle], classes: int) -> Oracle:
    """The mean of the models' logits. A background class in front is dropped or added to match the target."""

    def aligned(logits: Tensor) -> Tensor:
        if logits.shape[1] >= classes:
            return logits[:, -classes:]
        return torch.cat([logits.detach().amin(1, keepdim=True), logits], 1)

    def classify(images: Tensor, draws: Draws) -> Tensor:
        logits = [aligned(oracle.classify(images, draws.fork("source", index))) for index, oracle in enumerate(oracles)]
        return torch.stack(logits).mean(0)

    random, draws = any(each.random for each in oracles), max(each.draws for each in oracles)
    return replace(oracles[0], classify=classify, random=random, draws=draws, sketch=None)


def _check_gradient(attack: Attack, oracle: Oracle) -> None:
    if attack.needs_gradients and not oracle.differentiable:
        raise InputError(
            f"{spec_of(attack)} needs a gradient, and none could be had from the model. "
            "Use the attack square, or auto in a white-box run."
        )
