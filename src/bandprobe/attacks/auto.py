"""`auto`: search on the best view of the model, go on wherever more effort pays, and then test the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from bandprobe.attacks import evidence
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.distances import TRACKING, LeastDistance, follow_boundaries
from bandprobe.attacks.escalation import escalate, exhaust, finish_exactly, persist, sample_of_survivors
from bandprobe.attacks.halving import Search
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine
from bandprobe.attacks.transfer import DEFAULT_PASSES, THOROUGH_PASSES, Transfer
from bandprobe.attacks.wins import Wins

FAINT = 0.02  # noise that moves the margin by less than this share of a typical one is searched as if it were none
PROMISING = 0.1  # a view that takes this share of the clean margin off some survivors gets a whole search
TRY = GradientAttack(12, Cosine(0.6), STEADYING)


@dataclass(frozen=True, repr=False)
class Auto(Attack):
    thorough: bool = False
    passes: int | None = None
    follows_boundary: bool = True  # in a sparse norm, unless a search for distances has done so already
    needs_gradients = False
    adaptive = True

    def for_transfer(self) -> Attack:
        return Transfer(self.passes or (THOROUGH_PASSES if self.thorough else DEFAULT_PASSES)).named_like(self)

    def for_distances(self) -> Attack:
        return LeastDistance(replace(self, follows_boundary=False), self.thorough, self.passes).named_like(self)

    def estimate(self) -> int:
        return self.passes or (7000 if self.thorough else 40)

    def run(self, problem: Problem) -> Outcome:
        campaign = Campaign(problem, self.passes)
        if not problem.region.budgets().any():
            return campaign.outcome()
        if problem.region.norm.sparse and problem.oracle.differentiable and self.follows_boundary:
            # Steps at a fixed budget get stuck on the first few values that they pick.
            follow_boundaries(wins := Wins(problem, passes_per_image=self.passes))
            campaign.spent[TRACKING] += wins.spent.total()
            campaign.offer(TRACKING, campaign.survivors(), wins.outcome().as_points(problem.region)[0][~campaign.done])
        if campaign.random and (noise := _faint_noise(campaign)) is not None:
            steady = replace(problem.oracle, random=False, draws=1, slack=problem.oracle.slack + 3 * noise)
            views = {name: replace(view, draws=1, slack=steady.slack) for name, view in problem.views.items()}
            campaign.take_over(_search(Campaign(replace(problem, oracle=steady, retire=True), self.passes), views))
            persist(campaign, [])
        else:
            _search(campaign, problem.views)
        if self.thorough:
            exhaust(campaign)
        evidence.gather(campaign, problem.views)
        campaign.count_views()
        return campaign.outcome()


def _search(campaign: Campaign, views: Mapping[str, Oracle]) -> Campaign:
    oracle = campaign.problem.oracle
    if oracle.differentiable:
        Search(campaign).run()
    # If the best gradient is only a rough guide, the runner-up is as likely to break an image that stood.
    trusted = 0 if oracle.exact or oracle.costly else 1
    if oracle.shortened and campaign.random:
        finish_exactly(campaign)
        return campaign
    useful = [
        view
        for place, (name, view) in enumerate(views.items())
        if _second_opinion(campaign, name, view, place < trusted)
    ]
    if campaign.random:
        persist(campaign, useful)
    elif not (oracle.costly and campaign.few_left()):
        escalate(campaign, useful)
    return campaign


def _second_opinion(campaign: Campaign, name: str, view: Oracle, trusted: bool) -> bool:
    """Try another view on some survivors, and on all of them if it does better there or is `trusted`."""
    stage, rows = f"steps on {name}", sample_of_survivors(campaign)[0]
    if not len(rows) or (view.costly and not view.sketch and campaign.few_left()):
        return False
    campaign.second_opinions[stage] = name
    before = campaign.found.margin[rows]
    gain = (before - campaign.attempt(stage, TRY, rows, draws=2, view=view).margin) / campaign.scale[rows]
    standing = int((campaign.found.margin >= 0).sum())
    useful = bool(((campaign.found.margin[rows] < 0) & (before >= 0)).any() or gain.quantile(0.75) > PROMISING)
    if useful or trusted:
        Search(campaign, view, stage).run()
    return useful or int((campaign.found.margin >= 0).sum()) < standing


def _faint_noise(campaign: Campaign) -> float | None:
    """The spread of the margin over draws, if it is too small to defend anything."""
    part = campaign.problem[:16]
    with campaign.charging("probes"):
        margins = replace(part, oracle=replace(part.oracle, draws=4)).margins(
            torch.zeros_like(part.region.clean), "noise"
        )
    spread = margins.std(0)
    return float(spread.max()) if spread.median() > 0 and spread.max() < 2 * FAINT * campaign.scale.median() else None
