"""Spending more where the evidence says that halving was not enough.

Every challenger is first tried on a small sample of survivors. How far it lowers their margins says how far it can
reach, and it is then run on just the images within that reach, with rising effort until it stops breaking any.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Found, Oracle
from bandprobe.attacks.square import Square
from bandprobe.attacks.stages import STEADYING, Jitter, Momentum
from bandprobe.attacks.steppers import Adaptive, Cosine
from bandprobe.core.findings import Finding
from bandprobe.core.rows import choose

NEAREST, OTHERS = 12, 6  # the sample: the survivors nearest to the boundary, and some from all over
# Restarts that end this share of the clean margin apart mean that the gradient leads to poor local optima.
ROUGH = 0.025
MAX_SWEEPS, MAX_EFFORT, BISECTIONS = 10, 16, 12
# A last sweep that still broke this share of the images leaves the verdict inconclusive.
STILL_FALLING = 0.005


@dataclass
class Challenger:
    stage: str
    run: Callable[[Campaign, str, Tensor, int], Found]
    reach: float = 0.0  # in shares of the clean margin
    effort: int = 2

    def challenge(self, campaign: Campaign, rows: Tensor, effort: int) -> tuple[Tensor, int]:
        """How far it lowered each row's margin (negative if it did worse), and how many images it broke."""
        before = campaign.found.margin[rows]
        result = self.run(campaign, self.stage, rows, effort)
        gain = (before - result.margin[: len(rows)]) / campaign.scale[rows]
        return gain.nan_to_num(0.0, 0.0, 0.0), int(((campaign.found.margin[rows] < 0) & (before >= 0)).sum())


def _restarts(campaign: Campaign, stage: str, rows: Tensor, effort: int) -> Found:
    """Several random starts per image, most of them aimed at the class that has come nearest."""
    part = campaign.problem[rows]
    with campaign.charging(stage):
        rivals = part.criterion.rivals(
            part.oracle.logits(part.region.render(campaign.found.point[rows]), part.draws), 4
        )
    ranks = [rank % rivals.shape[1] for rank in (0, 1, 0, 2, 0, 1, 0, 3)[: max(1, effort // 2)]]
    attack = GradientAttack(min(20 * effort, 50), Cosine(1.5), loss=losses.margin, random_start=True)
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


def escalate(campaign: Campaign) -> None:
    scores = Challenger("search by scores", _scores)
    if campaign.problem.oracle.differentiable:
        challengers = [Challenger("restarts", _restarts), Challenger("smaller steps", _small_steps), scores]
        patience = 3 if _gradients_mislead(campaign, challengers) else 1
    else:
        challengers, patience, scores.reach, scores.effort = [scores], 2, torch.inf, 4
        _search_blindly(campaign)

    quiet = broken = 0
    for _ in range(MAX_SWEEPS):
        broken = sum(_sweep(campaign, challenger) for challenger in challengers)
        quiet = 0 if broken else quiet + 1
        if quiet == patience:
            return
    if broken > STILL_FALLING * len(campaign.problem):
        campaign.doubt("still_falling", "Accuracy was still falling when the search stopped.")


def _sweep(campaign: Campaign, challenger: Challenger) -> int:
    """Twice the last effort on half the reach, or less if it gains little, unless images fell from further out."""
    rows = campaign.survivors()
    rows = rows[campaign.distance(rows) < challenger.reach]
    if not len(rows):
        return 0
    distance = campaign.distance(rows)
    gain, broken = challenger.challenge(campaign, rows, challenger.effort)
    furthest = float(distance[campaign.found.margin[rows] < 0].max()) if broken else 0.0
    challenger.reach = max(min(challenger.reach / 2, 0.5, 4 * float(gain.max())), 1.25 * furthest)
    challenger.effort = min(challenger.effort * 2, MAX_EFFORT)
    return broken


def _gradients_mislead(campaign: Campaign, challengers: list[Challenger]) -> bool:
    """Try each challenger on a sample, and set its reach."""
    survivors = campaign.survivors()
    if not len(survivors):
        return False
    ranked = survivors[campaign.distance(survivors).argsort(stable=True)]
    count = max(3, min(NEAREST, len(ranked) // 4))
    nearest, rest = ranked[:count], ranked[count:]
    sample = torch.cat([nearest, rest[:: max(4, len(rest) // OTHERS + 1)]])
    signs, rippled = [], not _slope_is_true(campaign, sample)
    if rippled:
        signs.append("the gradient disagrees with finite differences")
    for challenger in challengers:
        if not len(sample := sample[~campaign.done[sample]]):
            break
        gain, broken = challenger.challenge(campaign, sample, 1)
        challenger.reach = 2 * float(gain.max().clamp_min(0))
        # Halving stops early on remote images, so only the nearest ones tell whether it finds the optimum.
        near = gain[torch.isin(sample, nearest)] if challenger.stage != "search by scores" else gain
        scatter = float(near.abs().quantile(0.75)) if len(near) else 0.0
        if scatter > ROUGH or broken > 1:
            signs.append(_SIGNS[challenger.stage])
    if signs:
        text = f"Gradients mislead on this model: {'; '.join(signs)}. So the search went on."
        campaign.findings.append(Finding("gradients_mislead", text))
        reach = max(0.3, *(challenger.reach for challenger in challengers))
        for challenger in challengers:
            challenger.reach = reach
        if rippled:
            challengers.insert(0, Challenger("smoothed gradients", _smoothed, torch.inf))
        if float(campaign.distance(ranked).median()) > 0.9:
            _search_blindly(campaign)
    return bool(signs)


_SIGNS = {
    "restarts": "restarts end far apart",
    "smaller steps": "the loss was still rising",
    "search by scores": "a search without gradients beats them",
}


def _slope_is_true(campaign: Campaign, rows: Tensor) -> bool:
    part = campaign.problem[rows]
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
    rows = campaign.survivors()
    campaign.attempt("search by scores", Square(1000), rows)
    rows = campaign.survivors()
    clean_margin = campaign.problem.criterion[rows].margin(campaign.clean_logits[rows])
    if len(rows) and float(((clean_margin - campaign.found.margin[rows]) / campaign.scale[rows]).median()) < 1e-6:
        campaign.doubt(
            "flat_scores", "The model's scores do not respond to small changes, so no search had anything to follow."
        )


def check_scores(campaign: Campaign) -> None:
    """Honest margins fall to zero at a decision boundary. Ones that jump there say nothing of how near it is."""
    rows = campaign.survivors()
    if not len(rows) or float(campaign.distance(rows).median()) < 0.5 or campaign.problem.criterion.targeted:
        return
    part = campaign.problem[rows[:4]]
    clean = part.region.clean

    def margin(images: Tensor) -> Tensor:
        return part.criterion.margin(part.oracle.logits(images, part.draws))

    with campaign.charging("probes"):
        others = campaign.clean_logits.argmax(1) != part.criterion.labels[:, None]
        far = choose(others.any(1), campaign.problem.region.clean[others.int().argmax(1)], 1 - clean)
        near, crosses = clean, margin(far) < 0
        for _ in range(BISECTIONS):
            right = margin(middle := (near + far) / 2) >= 0
            near, far = choose(right, middle, near), choose(right, far, middle)
        left = (margin(near) / campaign.scale[rows[:4]])[crosses]
    if len(left) and float(left.min()) > 0.5:
        campaign.doubt(
            "scores_jump", "The model's scores jump at its decision boundary, so they cannot lead an attack there."
        )


def persist(campaign: Campaign, views: Collection[Oracle]) -> None:
    """For a random model: keep stepping, on ever more draws, until the expected accuracy stops falling."""
    if not campaign.problem.oracle.differentiable:
        campaign.attempt("search by scores", Square(500), campaign.survivors(), draws=4)
        campaign.doubt(
            "no_gradient", "The model is random and has no gradient, and noisy scores guide a search poorly."
        )
        return
    campaign.confirm()
    attack = GradientAttack(20, Cosine(0.4), STEADYING, losses.margin)
    for draws in (4, 8, 16):
        rows, before = campaign.survivors(), campaign.expected_survivors()
        if not len(rows := rows[campaign.distance(rows) < 0.2]):
            return
        for view in (None, *views):
            left = rows[~campaign.done[rows]]
            campaign.attempt("more draws", attack, left, start=campaign.found.point[left], draws=draws, view=view)
        campaign.confirm(rows)
        fall = before - campaign.expected_survivors()
        if fall < max(0.01 * len(campaign.problem), 0.75):
            return
    if fall > max(0.02 * len(campaign.problem), 1.0):
        campaign.doubt("still_falling", "Accuracy was still falling as the attack averaged more draws.")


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
