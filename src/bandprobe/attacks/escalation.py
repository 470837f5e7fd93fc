"""Spending more where the evidence says that halving was not enough.

Every challenger is first tried on a small sample of survivors. How far it lowers their margins says how far it can
reach, and it is then run on just the images within that reach, with rising effort until it stops breaking any.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.differences import Differences
from bandprobe.attacks.evidence import EFFORT
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Found, Oracle
from bandprobe.attacks.score_search import ScoreSearch
from bandprobe.attacks.square import Square
from bandprobe.attacks.stages import STEADYING, FadingNoise, Jitter, Momentum
from bandprobe.attacks.steppers import Adaptive, Cosine
from bandprobe.core.findings import Finding

NEAREST, OTHERS = 12, 6  # the sample: the survivors nearest to the boundary, and some from all over
# Restarts that end this share of the clean margin apart mean that the gradient leads to poor local optima.
ROUGH = 0.025
SURE_SPREADS = 10
MAX_EXACT = 5  # rounds of steps through the whole of a costly defence
MAX_SWEEPS, MAX_EFFORT, BISECTIONS = 10, 16, 12
# A last sweep that still broke this share of the images leaves the verdict inconclusive.
STILL_FALLING = 0.005
ROUGH_REACH = 0.5  # how far from the boundary a rough gradient's search may have stopped short
STRICT_REACH = 0.15  # and one whose steps are projected into a band, which converges slowly
# With no gradient: the queries for every image, and how near it must then have come to get more.
FIRST_QUERIES, ESTIMATE_REACH = 1000, 0.25
MEASURABLE = 4096  # pixel values, each of which costs a query per step
BY_SCORES = "search by scores"
MORE_EFFORT = "The attack auto(thorough) would settle it."


@dataclass
class Challenger:
    stage: str
    run: Callable[[Campaign, str, Tensor, int], Found]
    reach: float = 0.0  # in shares of the clean margin
    effort: int = 2
    trust: float = 0.0  # the multiple of its largest gain that stays within its reach

    def challenge(self, campaign: Campaign, rows: Tensor, effort: int) -> tuple[Tensor, int]:
        """How far it lowered each row's margin (negative if it did worse), and how many images it broke."""
        before = campaign.found.margin[rows]
        result = self.run(campaign, self.stage, rows, effort)
        gain = (before - result.margin[: len(rows)]) / campaign.scale[rows]
        return gain.nan_to_num(0.0, 0.0, 0.0), int(((campaign.found.margin[rows] < 0) & (before >= 0)).sum())


def _restarts(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    """Several random starts per image, most of them aimed at the class that has come nearest."""
    part = campaign.problem[rows]
    if not campaign.can_afford(len(rows)):
        return Found(campaign.found.point[rows], campaign.found.margin[rows])
    with campaign.charging(stage):
        rivals = part.criterion.rivals(
            part.oracle.logits(part.region.render(campaign.found.point[rows]), part.draws), 4
        )
    ranks = [rank % rivals.shape[1] for rank in (0, 1, 0, 2, 0, 1, 0, 3)[: max(1, effort // 2)]]
    attack = GradientAttack(
        steps := min(20 * effort, 50), Cosine(1.5), (Momentum(0.7), FadingNoise(1.0, steps)), losses.margin, True
    )
    return campaign.attempt(stage, attack, rows.repeat(len(ranks)), rivals[:, ranks].T.flatten())


def _small_steps(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    attack = GradientAttack(10 * effort, Cosine(0.3), (Momentum(0.8),))
    return campaign.attempt(stage, attack, rows, start=campaign.found.point[rows])


def _smoothed(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    attack = GradientAttack(20, Cosine(0.5), (Momentum(0.9), Jitter(2 * effort)), losses.margin)
    return campaign.attempt(stage, attack, rows)


def _scores(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    """Square from the best point, and with more effort also from other local optima."""
    tried, start = rows, campaign.found.point[rows]
    if effort > 2 and campaign.problem.oracle.differentiable:
        others = _restarts(campaign, "restarts", rows, effort // 2).point
        tried, start = rows.repeat(1 + len(others) // len(rows)), torch.cat([start, others])
    standing = ~campaign.done[tried]
    result = Found(start, campaign.found.margin[tried])
    queries = 40 if effort == 1 else min(150 * effort, 900)
    # A few images leave the batch nearly empty, so each tries several proposals at once.
    abreast = max(1, min(8, 24 // len(tried)))
    found = campaign.attempt(stage, Square(queries, 0.2, abreast), tried[standing], start=start[standing])
    result.margin[standing] = found.margin
    return result


def _estimates(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    """For a small image, a few steps on its whole gradient get further than as many queries of any search."""
    start = campaign.found.point[rows]
    if (values := start[0].numel()) > MEASURABLE:
        return campaign.attempt(stage, ScoreSearch(150 * effort), rows, start=start)
    return campaign.attempt(stage, GradientAttack(4, Cosine(12 / effort), (Differences(values),)), rows, start=start)


def _longer(view: Oracle | None) -> Callable[[Campaign, str, Tensor, int], Found]:
    """For a gradient that is only a rough guide: many steps with momentum, from the best point and from a fresh one."""

    def run(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
        part = campaign.problem[rows]
        start = torch.cat([campaign.found.point[rows], part.region.random_point(part.draws.fork(stage, effort))])
        attack = GradientAttack(min(15 * effort, 100), Cosine(0.5), (Momentum(0.7 if effort % 3 == 2 else 0.9),))
        return campaign.attempt(stage, attack, rows.repeat(2), start=start, view=view)

    return run


def escalate(campaign: Campaign, views: Collection[Oracle]) -> None:
    """`views` are the others that have proved useful."""
    scores, oracle = Challenger(BY_SCORES, _scores), campaign.problem.oracle
    if oracle.differentiable:
        campaign.second_opinions[BY_SCORES] = "a search by scores"
        challengers = [Challenger("restarts", _restarts), Challenger("smaller steps", _small_steps), scores]
        challengers = challengers[: 2 if oracle.sketch else 3]
        patience = 3 if _gradients_mislead(campaign, challengers) else 1
        rough = [None] * (not oracle.exact) + list(views)
        challengers[:0] = [Challenger("longer steps", _longer(view), ROUGH_REACH) for view in rough]
    else:
        scores.reach, scores.effort, patience = torch.inf, 4, 2
        challengers = [Challenger(BY_SCORES, _estimates, ESTIMATE_REACH, 8), scores]
        campaign.attempt(BY_SCORES, ScoreSearch(FIRST_QUERIES), campaign.survivors())

    quiet = broken = standing = 0
    for _ in range(MAX_SWEEPS):
        standing = len(campaign.survivors())
        broken = sum(_sweep(campaign, challenger) for challenger in challengers)
        quiet = 0 if broken else quiet + 1
        if quiet == patience:
            break
    campaign.count(EFFORT, broken, standing)
    if broken > STILL_FALLING * len(campaign.problem):
        campaign.doubt("still_falling", f"Accuracy was still falling when the search stopped. {MORE_EFFORT}")


def sample_of_survivors(campaign: Campaign) -> tuple[Tensor, Tensor]:
    """Some that are nearest to the boundary and some from all over; and the first kind alone."""
    survivors = campaign.survivors()
    ranked = survivors[campaign.distance(survivors).argsort(stable=True)]
    share = campaign.sampled_share()
    count = max(3, round(share * min(NEAREST, len(ranked) // 4)))
    nearest, rest = ranked[:count], ranked[count:]
    return torch.cat([nearest, rest[:: math.ceil(max(4, len(rest) // OTHERS + 1) / share)]]), nearest


def _sweep(campaign: Campaign, challenger: Challenger) -> int:
    """Twice the last effort on half the reach, or less if it gains little, unless images fell from further out."""
    rows = campaign.survivors()
    rows = rows[campaign.distance(rows) < challenger.reach]
    if not len(rows):
        return 0
    distance = campaign.distance(rows)
    gain, broken = challenger.challenge(campaign, rows, challenger.effort)
    furthest = float(distance[campaign.found.margin[rows] < 0].max()) if broken else 0.0
    # What it gained on one image it may gain on another, so it keeps in reach all that so much would break.
    gained = float(gain.max())
    challenger.reach = max(min(challenger.reach / 2, 0.5, 4 * gained), 1.25 * furthest, challenger.trust * gained)
    challenger.effort = min(challenger.effort * 2, MAX_EFFORT)
    return broken


def _gradients_mislead(campaign: Campaign, challengers: list[Challenger]) -> bool:
    """Try each challenger on a sample, and set its reach."""
    survivors = campaign.survivors()
    if not len(survivors):
        return False
    sample, nearest = sample_of_survivors(campaign)
    signs, rippled = [], not _slope_is_true(campaign, sample)
    if rippled:
        signs.append("the gradient disagrees with finite differences")
    for challenger in challengers:
        if not len(sample := sample[~campaign.done[sample]]):
            break
        distance, is_near = campaign.distance(sample), torch.isin(sample, nearest)
        gain, broken = challenger.challenge(campaign, sample, 1)
        # Halving stops early on remote images, so only the nearest ones tell whether it finds the optimum.
        telling = is_near | (gain > distance / 2) | (not campaign.nearly_linear)
        challenger.reach = 2 * float((gain * telling).max().clamp_min(0))
        near = gain[is_near] if challenger.stage != BY_SCORES else gain.clamp_min(0)
        scatter = float(near.abs().quantile(0.75)) if len(near) else 0.0
        if scatter > ROUGH or broken > 1:
            signs.append(_SIGNS[challenger.stage])
    if campaign.problem.region.strict:
        challengers[0].reach = max(challengers[0].reach, STRICT_REACH)
    if signs:
        text = f"Gradients mislead on this model: {'; '.join(signs)}. So the search went on."
        # Far from a weak model's boundary, restarts end far apart though its gradient is sound.
        if rippled or _SIGNS[BY_SCORES] in signs:
            campaign.findings.append(Finding("gradients_mislead", text))
        reach = max(0.3, *(challenger.reach for challenger in challengers))
        for challenger in challengers:
            # A band smears Square's windows, so there it goes on only as far as it has shown that it can.
            if challenger.stage != BY_SCORES or rippled or campaign.problem.region.band is None:
                challenger.reach = reach
        if campaign.problem.oracle.exact and not campaign.nearly_linear:
            # With many local optima, how near one search came says little about the next, so every image gets another.
            challengers[0].reach, challengers[0].trust = torch.inf, 2.0
        if rippled:
            challengers.insert(0, Challenger("smoothed gradients", _smoothed, torch.inf))
        if float(campaign.distance(survivors).median()) > 0.9:
            _search_blindly(campaign)
    return bool(signs)


_SIGNS = {
    "restarts": "restarts end far apart",
    "smaller steps": "the loss was still rising",
    BY_SCORES: "a search without gradients beats them",
}


def _slope_is_true(campaign: Campaign, rows: Tensor) -> bool:
    part = campaign.problem[rows]
    if not campaign.can_afford(4 * len(rows)):
        return True
    with campaign.charging("probes"):
        probe = part.probe(torch.zeros_like(part.region.clean), losses.margin)
        # A short step is swallowed by rounding and a long one bent by curvature, so either may vouch.
        for share in (1 / 16, 1):
            step = part.region.project(part.region.steepest(probe.gradient) * part.region.eps * share)
            actual, predicted = probe.margin - part.margin(step), (probe.gradient * step).flatten(1).sum(1)
            if 1 / 3 < (actual / predicted).nan_to_num(0.0).median() < 3:
                return True
    return False


def _search_blindly(campaign: Campaign) -> None:
    campaign.attempt(BY_SCORES, Square(1000), campaign.survivors())


def persist(campaign: Campaign, views: Collection[Oracle]) -> None:
    """For a random model: keep stepping, on ever more draws, until the expected accuracy stops falling."""
    if not campaign.problem.oracle.differentiable:
        campaign.attempt(BY_SCORES, Square(500), campaign.survivors(), draws=4)
        return
    # An average over many draws is steady, so a win by far needs no second look.
    sure = (campaign.found.margin < -SURE_SPREADS * campaign.spread) & campaign.problem.oracle.averages
    if not sure.all():
        campaign.confirm((~sure).nonzero()[:, 0])
    fall, rows = 0.0, campaign.survivors()
    for draws in (4, 8, 16):
        rows, before = campaign.survivors(), campaign.expected_survivors()
        if not len(rows := rows[campaign.distance(rows) < 0.2]):
            fall = 0.0
            break
        # Accuracy counts draws, so one that is far from the boundary, on either side, should not steer the step.
        loss = functools.partial(losses.bounded, width=float(campaign.spread[rows].median()) + 1e-12)
        attack = GradientAttack(20, Cosine(0.4), STEADYING, loss)
        for view in (None, *views):
            left = rows[~campaign.done[rows]]
            campaign.attempt("more draws", attack, left, start=campaign.found.point[left], draws=draws, view=view)
        campaign.confirm(rows)
        if (fall := before - campaign.expected_survivors()) < max(0.01 * len(campaign.problem), 0.75):
            break
    campaign.count(EFFORT, min(len(rows), max(0, round(fall))), len(rows))
    if fall > max(0.02 * len(campaign.problem), 1.0):
        campaign.doubt("still_falling", f"Accuracy was still falling as the attack averaged more draws. {MORE_EFFORT}")


def finish_exactly(campaign: Campaign) -> None:
    """For a costly random defence: steps on its sketch, and then on all of it, for as long as either pays."""
    oracle, fall = campaign.problem.oracle, 0.0
    whole = replace(oracle, sketch=None)
    for stage, view, steps, draws in [("more draws", None, 20, 2), *[("exact steps", whole, 24, 1)] * MAX_EXACT]:
        rows = campaign.survivors()
        # An image that is already wrong in nearly every draw has little more to give.
        rows = rows[(campaign.distance(rows) < 0.1) & (campaign.found.margin[rows] > -2 * campaign.spread[rows])]
        before, attack = campaign.expected_survivors(), GradientAttack(steps, Cosine(0.4), (Momentum(0.9),))
        campaign.attempt(stage, attack, rows, start=campaign.found.point[rows], draws=draws, view=view)
        fall = before - campaign.expected_survivors()
        if view and fall < max(0.04 * len(campaign.problem), 1.0):
            break
    else:
        campaign.doubt("still_falling", f"Accuracy was still falling under exact gradients. {MORE_EFFORT}")
    campaign.count(EFFORT, min(len(rows), max(0, round(fall))), len(rows))


def exhaust(campaign: Campaign) -> None:
    """AutoAttack's APGD and Square, at full length, on every image that still stands."""
    problem, draws = campaign.problem, 8 if campaign.random else 1
    if problem.oracle.differentiable:
        attack = GradientAttack(100, Adaptive(), random_start=True)
        campaign.attempt("APGD", attack, campaign.survivors(), draws=draws)
        for aims in problem.criterion.rivals(campaign.clean_logits, 3 if campaign.random else 9).unbind(1):
            rows = campaign.survivors()
            campaign.attempt("targeted APGD", replace(attack, loss=losses.dlr), rows, aims[rows], draws=draws)
    if not campaign.random:
        campaign.attempt("Square", Square(5000), campaign.survivors())
