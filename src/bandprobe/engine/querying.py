"""The query setting: an attacker who gets only the model's answers, each of which is counted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.attacks.querying import Querying
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import spec_of
from bandprobe.engine.attacker import Attacker, Crafted
from bandprobe.engine.spec import RunSpec
from bandprobe.views.tested import TestedModel

SCORES, LABELS = "scores-only", "labels-only"
CERTAIN = 80.0  # a lead in logits that a probability of exactly 0 for every other class comes to
MISLED = Finding(
    "random",
    "The model's answers vary from one query to the next, which misleads a search by queries. An attacker who "
    "averages many more of them may do far more harm. For the worst case, run it white-box, without --queries.",
    inconclusive=True,
)


def query_setting(spec: RunSpec, model: TestedModel) -> str:
    """Distances are sought by labels, and a model may give no more than those."""
    if spec.labels_only or spec.threats[-1].eps is None:
        return LABELS
    ranked = model.scores(model.few_images()).sort(1, descending=True).values
    return LABELS if (ranked[:, 0] - ranked[:, 1] > CERTAIN).all() and (ranked == ranked[0]).all() else SCORES


class Meter:
    """The model's answers, with a count for each image. An image is known by the key of its draws."""

    def __init__(self, oracle: Oracle, draws: Draws, cap: int, labels_only: bool) -> None:
        self.oracle, self.cap, self.labels_only = oracle, cap, labels_only
        self.keys, self.rows = draws.keys.sort()
        self.spent = torch.zeros_like(self.rows)

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        places = torch.searchsorted(self.keys, draws.keys.contiguous()).clamp_max(len(self.keys) - 1)
        if len(places) != len(images) or not torch.equal(self.keys[places], draws.keys):
            raise InputError("A query must say which image it is for. Ask with that row of problem.draws.")
        spent = self.spent.index_add(0, self.rows[places], torch.ones_like(places))
        if spent.max() > self.cap:
            raise InputError(f"The attack asked more than its {self.cap:,} queries about an image. Allow it more.")
        with torch.no_grad():
            logits = self.oracle.classify(images, draws)
        self.spent = spent  # only now, as a call that runs out of memory is made again
        if not self.labels_only:
            return logits
        labels = F.one_hot(logits.argmax(1), logits.shape[1]).to(logits)
        return labels.masked_fill(logits.isnan().any(1, keepdim=True), torch.nan)


@dataclass(frozen=True)
class Asker(Attacker):
    """It is not `white_box`, so nothing runs it a second time."""

    cap: int = 0
    labels_only: bool = False

    def craft(self, problem: Problem) -> Crafted:
        meter = Meter(self.oracle, problem.draws, self.cap, self.labels_only)
        oracle = replace(self.oracle, classify=meter)
        crafted = Attacker(self.attack, oracle, True).craft(replace(problem, oracle=oracle))
        if oracle.random and meter.spent.any() and not self.attack.is_users():
            crafted.findings.append(MISLED)
        assert problem.ids is not None
        return replace(crafted, queries=Counter(dict(zip(problem.ids.tolist(), meter.spent.tolist(), strict=True))))


def askers(
    spec: RunSpec, attacks: Sequence[Attack], model: TestedModel, source: Oracle | None, setting: str
) -> list[Attacker]:
    """The attacks share the queries evenly. One that follows gradients needs none: it runs on the source."""
    assert spec.queries is not None
    oracle = Oracle(
        model.pipeline, model.limit, model.random, 1, 3 * model.batch_effect, differentiable=False, passes=model.passes
    )
    if source and not source.differentiable:
        raise InputError("No gradient could be had from the source, so it cannot guide queries. Leave it out.")

    def on_source(attack: Attack) -> bool:
        return bool(source) and attack.uses_gradients and not attack.adaptive and not attack.for_queries(1)

    cap = spec.queries // max(1, sum(not on_source(each) for each in attacks))
    if not cap:
        raise InputError("There are more attacks than queries to share among them. Allow more queries.")

    def attacker(attack: Attack) -> Attacker:
        if attack.adaptive:
            attack = Querying(cap, setting == LABELS, source)
            attack = attack.for_distances() if spec.threats[-1].eps is None else attack
        elif spec.threats[-1].eps is None:
            raise InputError(f"{spec_of(attack)} cannot find distances within a number of queries. Use auto, or eps.")
        elif source and on_source(attack):
            return Attacker(attack.for_transfer(), source, False)
        elif not (limited := attack.for_queries(cap)):
            raise InputError(
                f"{spec_of(attack)} does not work by queries that can be counted. Use auto, square, simba or "
                "boundary, or give a source for a gradient attack to run on."
            )
        else:
            attack = limited
        return Asker(attack, oracle, False, cap=cap, labels_only=spec.labels_only)

    return [attacker(each) for each in attacks]
