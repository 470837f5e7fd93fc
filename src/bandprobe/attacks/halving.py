"""The main search of `auto`: successive halving over (image, rival class) pairs."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.criterion import pick
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle
from bandprobe.attacks.screening import RIVALS, Pairs, Screen
from bandprobe.attacks.stages import STEADYING, FadingNoise, Momentum
from bandprobe.attacks.steppers import Cosine
from bandprobe.core.rows import slices

PAIR_VALUES = 2_000_000  # so many pixel values of pairs may be in hand at once, or else half as many as the images have


@dataclass(frozen=True)
class Round:
    steps: int
    size: float  # of the first step, in eps
    cut: float = 0.0  # the share of the clean margin above which a pair is then dropped
    rivals: int = RIVALS  # and how many pairs an image keeps at most
    draws: int = 1
    noise: float = 0.0  # see `FadingNoise`
    coarse: bool = False  # it may run in bfloat16


HALVING = (
    Round(2, 0.8, 0.35, coarse=True), Round(5, 0.7, 0.15, coarse=True), Round(15, 1.2, 0.04, noise=1.5, coarse=True),
    Round(32, 1.5, 0.01, noise=1.5, coarse=True), Round(16, 0.3),
)  # fmt: skip
EARLY = 2  # of those rounds, which show what a search yields
# Made-up and noisy gradients get there more slowly, so their rounds are longer, use momentum, and drop less.
ROUGH_OPENING = Round(8, 0.7), Round(20, 0.5, draws=2)
ROUGH_HALVING = Round(5, 1.0, 0.6, 4), Round(15, 0.5, 0.25, 2), Round(25, 0.4)
# Each draw of a random model costs a pass, and what is won here is polished later.
RANDOM_HALVING = Round(3, 1.0, 0.5, 2), Round(10, 0.5, 0.1, 1, 2), Round(15, 0.4, draws=4)
RANDOM_RIVALS = 5
# Behind a costly defence each check of a pair is dear, so there are few pairs and few rounds.
COSTLY_OPENING, COSTLY_HALVING, COSTLY_RIVALS = (Round(25, 0.6),), (Round(20, 0.6),), 2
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
        self.rounds: tuple[Round, ...] = ROUGH_HALVING if self.rough else HALVING
        self.rounds = RANDOM_HALVING if campaign.random else self.rounds
        self.opening: tuple[Round, ...] = ROUGH_OPENING
        self.rivals = RANDOM_RIVALS if campaign.random else RIVALS
        if campaign.random and (view or campaign.problem.oracle).shortened:
            self.opening, self.rounds, self.rivals = COSTLY_OPENING, COSTLY_HALVING, COSTLY_RIVALS
        self.room = max(len(campaign.problem) // 2, PAIR_VALUES // campaign.problem.region.clean[0].numel())

    def run(self) -> None:
        self.campaign.searched.add((self.view or self.campaign.problem.oracle).name)
        self._slip_past()
        if self.rough:
            self._open()
            self._halve(self._all_pairs(), 0)
        else:
            self._halve(self._screened_pairs(), EARLY)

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
        """Steps against all classes at once. Weak models end here."""
        campaign = self.campaign
        for number, each in enumerate(self.opening):
            rows, attack = campaign.survivors(), GradientAttack(each.steps, Cosine(each.size), self.stages)
            start = campaign.found.point[rows] if number else None
            campaign.attempt(self.stage or "untargeted steps", attack, rows, None, start, each.draws, self.view)

    def _all_pairs(self) -> Iterator[Pairs]:
        campaign, survivors = self.campaign, self.campaign.survivors()
        if campaign.random:
            survivors = survivors[campaign.found.margin[survivors] >= -campaign.spread[survivors]]
        rivals = campaign.problem.criterion[survivors].rivals(campaign.clean_logits[survivors], self.rivals)
        for group in slices(len(survivors), max(1, self.room // rivals.shape[1])):
            rows = survivors[group].repeat(rivals.shape[1])
            yield Pairs(rows, rivals[group].T.flatten(), torch.zeros_like(campaign.found.point[rows]))

    def _screened_pairs(self) -> Iterator[Pairs]:
        """Those that a linear model puts within reach, after the early rounds."""
        screen = Screen(self.campaign, self.view, self.stage)
        while True:
            yield from self._rounds(screen.pairs(), range(EARLY))
            if not screen.widen():
                return

    def _halve(self, pairs: Iterable[Pairs], first: int) -> None:
        for _ in self._rounds(pairs, range(first, len(self.rounds))):
            pass

    def _rounds(self, groups: Iterable[Pairs], numbers: range) -> Iterator[Pairs]:
        """What the rounds keep. Each waits for enough pairs to fill its batches, and no more, which bounds memory."""
        for number in numbers:
            groups = map(functools.partial(self._round, number), _gathered(groups, self.room))
        return iter(groups)

    def _round(self, number: int, pairs: Pairs) -> Pairs:
        campaign, each = self.campaign, self.rounds[number]
        pairs = pairs[~campaign.done[pairs.rows]]
        stages = (Momentum(0.5), FadingNoise(each.noise, each.steps)) if each.noise else self.stages
        attack, rows = GradientAttack(each.steps, Cosine(each.size), stages, losses.margin), pairs.rows
        stage = self.stage or f"halving round {number + 1}"
        result = campaign.attempt(stage, attack, rows, pairs.aims, pairs.points, each.draws, self.view, each.coarse)
        kept = ~campaign.done[rows] & (result.margin - 2 * campaign.spread[rows] < each.cut * campaign.scale[rows])
        if each.rivals < RIVALS:
            order = result.margin.argsort(stable=True).argsort()
            kept &= ((rows[:, None] == rows) & (order < order[:, None])).sum(1) < each.rivals
        return Pairs(rows, pairs.aims, result.point)[kept]


def _gathered(groups: Iterable[Pairs], room: int) -> Iterator[Pairs]:
    waiting: list[Pairs] = []
    for group in groups:
        waiting.append(group)
        if sum(map(len, waiting)) >= 0.9 * room:
            whole, waiting = Pairs.joined(waiting), []
            yield whole
    if waiting:
        yield Pairs.joined(waiting)
