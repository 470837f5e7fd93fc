"""`auto`: successive halving over (image, rival class) pairs, then more wherever the evidence asks for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.escalation import check_scores, escalate, exhaust, persist
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine

RIVALS = 9
INNER_LOGITS = "on the inner logits"  # the view that looks behind reworked scores
# Each round: its steps, its first step in eps, and the share of the clean margin above which a pair is then dropped.
ROUNDS = ((1, 1.0, 0.7), (4, 0.8, 0.2), (15, 0.8, 0.04), (50, 1.5, 0.0))
# A random model's gradients are noisy, so rounds are longer, average more draws, and drop less.
RANDOM_ROUNDS = ((5, 1.0, 0.6, 1), (15, 0.5, 0.25, 2), (25, 0.4, 0.0, 4))
RANDOM_RIVALS_KEPT = (4, 2, 0)


@dataclass(frozen=True, repr=False)
class Auto(Attack):
    thorough: bool = False
    passes: int | None = None
    needs_gradients = False

    def run(self, problem: Problem) -> Tensor:
        return self.pursue(Campaign(problem, self.passes)).found.point

    def estimate(self) -> int:
        return self.passes or (7000 if self.thorough else 100)

    def pursue(self, campaign: Campaign, others: Mapping[str, Oracle] | None = None) -> Campaign:
        """`others` are further views of the model, whose images are judged against the model itself."""
        if campaign.problem.region.eps == 0:
            return campaign
        if campaign.problem.oracle.differentiable:
            _open(campaign)
            for view, oracle in (others or {}).items():
                _try_view(campaign, f"steps {view}", oracle)
            _halve(campaign)
        if campaign.random:
            persist(campaign, (others or {}).values())
        else:
            escalate(campaign)
            if INNER_LOGITS not in (others or {}):
                check_scores(campaign)
        if self.thorough:
            exhaust(campaign)
        return campaign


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
    campaign.doubts += own.doubts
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
    goal, survivors = campaign.problem.goal, campaign.survivors()
    rivals = goal[survivors].rivals(campaign.clean_logits[survivors], RIVALS)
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
