"""The main search of `auto`: a few untargeted steps, and then successive halving over (image, rival class) pairs."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.criterion import pick
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle
from bandprobe.attacks.stages import STEADYING, FadingNoise, Momentum
from bandprobe.attacks.steppers import Cosine
from bandprobe.core.rows import slices

RIVALS = 9
PAIR_VALUES = 2_000_000  # so many pixel values of pairs may be in hand at once, or else half as many as the images have


@dataclass(frozen=True)
class Round:
    steps: int
    size: float  # of the first step, in eps
    cut: float = 0.0  # the share of the clean margin above which a pair is then dropped
    rivals: int = RIVALS  # and how many pairs an image keeps at most
    draws: int = 1
    noise: float = 0.0  # see `FadingNoise`


OPENING, HALVING = (
    (Round(2, 1.0), Round(5, 0.6)),
    (Round(1, 1.0, 0.7), Round(4, 0.8, 0.2), Round(15, 1.2, 0.04, noise=1.5), Round(40, 1.5, noise=1.5)),
)
# Made-up and noisy gradients get there more slowly, so their rounds are longer, use momentum, and drop less.
ROUGH_OPENING = Round(8, 0.7), Round(20, 0.5, draws=2)
ROUGH_HALVING = Round(5, 1.0, 0.6, 4), Round(15, 0.5, 0.25, 2), Round(25, 0.4)
# Each draw of a random model costs a pass, and what is won here is polished later.
RANDOM_HALVING = Round(3, 1.0, 0.5, 2), Round(10, 0.5, 0.1, 1, 2), Round(15, 0.4, draws=4)
RANDOM_RIVALS = 5
# Each try against a model that rejects: the weight of acceptance, the steps, and the first step in eps.
REJECTION_TRIES = ((1.0, 20, 0.3), (5.0, 40, 0.15), (0.2, 40, 0.4))
# How far past both boundaries those keep pushing, in clean margins. A random model needs room for its next draw.
ROOM, ROOM_IF_RANDOM = 0.1, 1.0


class Search:
    """On the campaign's own oracle, or on another `view` of the model, whose stages are all called `stage`."""

    def __init__(self, campaign: Campaign, view: Oracle | None = None, stage: str | None = None) -> None:
        self.campaign, self.view, self.stage = campaign, view, stage
        self.rough = campaign.random or not (view or campaign.problem.oracle).exact
        self.stages = STEADYING if self.rough else ()
        self.rounds = RANDOM_HALVING if campaign.random else ROUGH_HALVING if self.rough else HALVING

    def run(self) -> None:
        self.campaign.searched.add((self.view or self.campaign.problem.oracle).name)
        self._slip_past()
        self._open()
        self._halve()

    def _slip_past(self) -> None:
        """For a model that may reject: steps that ask for a wrong answer and for its acceptance at once."""
        campaign, oracle = self.campaign, self.view or self.campaign.problem.oracle
        criterion, logits = campaign.problem.criterion, campaign.clean_logits
        if (
            criterion.targeted
            or criterion.safe(logits).shape[1] == 1
            or not oracle.judges
            or (oracle.sketch and not oracle.averages)
        ):
            return
        typical = float((pick(logits, criterion.labels) - criterion.wrong(logits).amax(1)).abs().median())
        room = typical * (ROOM_IF_RANDOM if campaign.random else ROOM)
        for weight, steps, size in REJECTION_TRIES:
            loss = functools.partial(losses.wrong_and_accepted, weight=weight, room=room)
            attack = GradientAttack(steps, Cosine(size), STEADYING, loss)
            campaign.attempt(self.stage or "joint loss", attack, campaign.survivors(), view=self.view)

    def _open(self) -> None:
        """Steps against all classes at once, for as long as they fool a good share. Weak models end here."""
        campaign = self.campaign
        for number, each in enumerate(ROUGH_OPENING if self.rough else OPENING):
            rows, attack = campaign.survivors(), GradientAttack(each.steps, Cosine(each.size), self.stages)
            start = campaign.found.point[rows] if number and self.rough else None
            campaign.attempt(self.stage or "untargeted steps", attack, rows, None, start, each.draws, self.view)
            if not self.rough and (not len(rows) or campaign.done[rows].float().mean() < 0.4):
                break

    def _halve(self) -> None:
        campaign, survivors = self.campaign, self.campaign.survivors()
        survivors = (
            survivors[campaign.found.margin[survivors] >= -campaign.spread[survivors]] if campaign.random else survivors
        )
        count = RANDOM_RIVALS if campaign.random else RIVALS
        rivals = campaign.problem.criterion[survivors].rivals(campaign.clean_logits[survivors], count)
        room = max(len(campaign.problem) // 2, PAIR_VALUES // campaign.problem.region.clean[0].numel())
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        # Most pairs end in the first round, so that goes a group of images at a time, which bounds the memory.
        for group in slices(len(survivors), max(1, room // rivals.shape[1])):
            waiting.append(self._round(0, survivors[group].repeat(rivals.shape[1]), rivals[group].T.flatten(), None))
            if group.stop == len(survivors) or sum(len(rows) for rows, _, _ in waiting) >= room:
                pairs, waiting = tuple(map(torch.cat, zip(*waiting, strict=True))), []
                for number in range(1, len(self.rounds)):
                    pairs = self._round(number, *pairs)

    def _round(self, number: int, rows: Tensor, aims: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        campaign, each = self.campaign, self.rounds[number]
        stages = (Momentum(0.5), FadingNoise(each.noise, each.steps)) if each.noise else self.stages
        attack = GradientAttack(each.steps, Cosine(each.size), stages, losses.margin)
        result = campaign.attempt(
            self.stage or f"halving round {number + 1}", attack, rows, aims, start, each.draws, self.view
        )
        kept = ~campaign.done[rows] & (result.margin - 2 * campaign.spread[rows] < each.cut * campaign.scale[rows])
        if each.rivals < RIVALS:
            order = result.margin.argsort(stable=True).argsort()
            kept &= ((rows[:, None] == rows) & (order < order[:, None])).sum(1) < each.rivals
        return rows[kept], aims[kept], result.point[kept]
