"""`auto`: successive halving over (image, rival class) pairs, then more wherever the evidence asks for it."""

import functools
from dataclasses import dataclass, replace

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.criterion import pick
from bandprobe.attacks.escalation import check_scores, escalate, exhaust, persist
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine
from bandprobe.core.registry import build

RIVALS = 9
INNER_LOGITS = "on the inner logits"  # the view that looks behind reworked scores
# Each round: its steps, its first step in eps, and the share of the clean margin above which a pair is then dropped.
ROUNDS = ((1, 1.0, 0.7), (4, 0.8, 0.2), (15, 0.8, 0.04), (50, 1.5, 0.0))
# A random model's gradients are noisy, so rounds are longer, average more draws, and drop less.
RANDOM_ROUNDS = ((5, 1.0, 0.6, 1), (15, 0.5, 0.25, 2), (25, 0.4, 0.0, 4))
RANDOM_RIVALS_KEPT = (4, 2, 0)
FEW_LEFT = 0.05  # with no more survivors than this, no better gradient could lower the figure by much
# Each try against a model that rejects: the weight of acceptance, the steps, and the first step in eps.
REJECTION_TRIES = ((1.0, 20, 0.3), (5.0, 40, 0.15), (0.2, 40, 0.4))
# How far past both boundaries those keep pushing, in clean margins. A random model needs room for its next draw.
ROOM, ROOM_IF_RANDOM = 0.1, 1.0


@dataclass(frozen=True, repr=False)
class Auto(Attack):
    thorough: bool = False
    passes: int | None = None
    needs_gradients = False

    adaptive = True

    def for_transfer(self) -> Attack:
        return build("mim", "attack")

    def estimate(self) -> int:
        return self.passes or (7000 if self.thorough else 100)

    def run(self, problem: Problem) -> Outcome:
        campaign = Campaign(problem, self.passes)
        if not problem.region.budgets().any():
            return campaign.outcome()
        if problem.oracle.differentiable:
            _slip_past(campaign)
            _open(campaign)
            for view, oracle in problem.views.items():
                _try_view(campaign, f"steps {view}", oracle)
            _halve(campaign)
        if campaign.random:
            persist(campaign, problem.views.values())
        else:
            escalate(campaign)
            if INNER_LOGITS not in problem.views:
                check_scores(campaign)
        if self.thorough:
            exhaust(campaign)
        misled = any(each.code == "gradients_mislead" for each in campaign.findings)
        if problem.oracle.guessed and misled and len(campaign.survivors()) > FEW_LEFT * len(problem):
            campaign.doubt(
                "poor_gradient",
                f"The identity is a poor gradient for {', '.join(problem.oracle.guessed)}. Declare that step as a "
                "defence, with a differentiable imitation of it as its `surrogate`.",
            )
        return campaign.outcome()


def _slip_past(campaign: Campaign) -> None:
    """For a model that may reject: steps that ask for a wrong answer and for its acceptance at once."""
    criterion, logits = campaign.problem.criterion, campaign.clean_logits
    if criterion.targeted or criterion.safe(logits).shape[1] == 1:
        return
    typical = float((pick(logits, criterion.labels) - criterion.wrong(logits).amax(1)).abs().median())
    room = typical * (ROOM_IF_RANDOM if campaign.random else ROOM)
    for weight, steps, size in REJECTION_TRIES:
        loss = functools.partial(losses.wrong_and_accepted, weight=weight, room=room)
        campaign.attempt("joint loss", GradientAttack(steps, Cosine(size), STEADYING, loss), campaign.survivors())


def _try_view(campaign: Campaign, stage: str, view: Oracle) -> None:
    rows = campaign.survivors()
    if campaign.random or campaign.allowance is not None or not len(rows):
        campaign.attempt(stage, GradientAttack(20, Cosine(0.5), STEADYING), rows, draws=2, view=view)
        return
    with campaign.charging(stage):
        _open(own := Campaign(replace(campaign.problem[rows], oracle=view)))
        _halve(own)
        if stage.endswith(INNER_LOGITS):  # the model's own scores will be of no use to the later stages
            escalate(own)
    campaign.findings += [each for each in own.findings if each.inconclusive]
    campaign.offer(stage, rows, own.found.point)


def _open(campaign: Campaign) -> None:
    """Steps against all classes at once, for as long as they fool a good share. Weak models end here."""
    stages = STEADYING if campaign.random else ()
    for number, (steps, size) in enumerate(((8, 0.7), (20, 0.5)) if campaign.random else ((2, 1.0), (5, 0.6))):
        rows = campaign.survivors()
        attack = GradientAttack(steps, Cosine(size), stages)
        start = campaign.found.point[rows] if number and campaign.random else None
        campaign.attempt("untargeted steps", attack, rows, start=start, draws=1 + number)
        if not campaign.random and (not len(rows) or campaign.done[rows].float().mean() < 0.4):
            break


def _halve(campaign: Campaign) -> None:
    criterion, survivors = campaign.problem.criterion, campaign.survivors()
    rivals = criterion[survivors].rivals(campaign.clean_logits[survivors], RIVALS)
    rows, aims, start = survivors.repeat(rivals.shape[1]), rivals.T.flatten(), None
    rounds = RANDOM_ROUNDS if campaign.random else [(*each, 1) for each in ROUNDS]
    stages = STEADYING if campaign.random else ()
    for number, (steps, size, cut, draws) in enumerate(rounds, 1):
        attack = GradientAttack(steps, Cosine(size), stages, losses.margin)
        result = campaign.attempt(f"halving round {number}", attack, rows, aims, start, draws)
        kept = ~campaign.done[rows] & (result.margin - 2 * campaign.spread[rows] < cut * campaign.scale[rows])
        if campaign.random:
            # Noise lets most pairs through the cut, so each image also keeps only its most promising rivals.
            ahead = (rows[:, None] == rows) & (result.margin < result.margin[:, None])
            kept &= ahead.sum(1) < RANDOM_RIVALS_KEPT[number - 1]
        rows, aims, start = rows[kept], aims[kept], result.point[kept]
