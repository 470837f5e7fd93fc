"""`auto` with no budget: follow each image's boundary inwards, then see whether anything gets nearer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import evidence
from bandprobe.attacks.bisection import MAX_ROUNDS, Bisected, Brackets, attempt
from bandprobe.attacks.campaign import FEW_LEFT, Campaign, Strictly
from bandprobe.attacks.halving import PAIR_VALUES
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.tracking import Run, Tracks, rival_tracks, settle, untargeted_tracks
from bandprobe.attacks.wins import Wins
from bandprobe.core.findings import Finding
from bandprobe.core.rows import fitting, per_row, slices

# Each round: how many tracks an image keeps, within what multiple of its best estimate, and how they then move.
ROUNDS = ((5, 4.0, Run(2, 1.2)), (4, 1.25, Run(6, 0.8)), (2, 1.05, Run(24, 0.6)))
ROUGH_ROUNDS = ((4, 4.0, Run(5, 1.0, 0.7)), (2, 1.3, Run(15, 0.6, 0.7)), (1, 1.0, Run(30, 0.4, 0.7)))
RESTART = Run(50, 1.2, 0.7, noise=0.5, beats=True)
MAX_RESTARTS = 6
# Restarts are for all images if they take this share off a sample's distances, and go on while they gain half of it.
PAYS = 0.02
CHECK_GAP = 0.05  # how far under each distance `auto` is asked to confirm that the image holds
FEWEST, MOST = 3, 16  # images in a sample
TRACKING, RESTARTS, CHECKS = "following the boundary", "restarts with noise", "auto just under each distance"
NEARER = "Images that a fresh search broke 5% nearer"


def for_distances(attack: Attack, blind: bool) -> Attack:
    """What finds each image's least distance with this attack, in a region that rules nothing out."""
    if attack.own_budget:
        return attack
    if isinstance(attack, Strictly):
        return Strictly(for_distances(attack.attack, blind))
    found: Attack = LeastDistance(attack) if attack.adaptive and not blind else Bisected(attack, blind)
    object.__setattr__(found, "spec", attack.spec)
    return found


@dataclass(frozen=True, repr=False)
class Nearest(Attack):
    """One short run for each image."""

    steps: int
    blind: bool = False
    own_budget = True

    def for_transfer(self) -> Attack:
        attack = replace(self, blind=True)
        object.__setattr__(attack, "spec", self.spec)
        return attack

    def estimate(self) -> int:
        return 2 * self.steps + 6

    def run(self, problem: Problem) -> Outcome:
        wins = Wins(problem, self.blind)
        with wins.charging(self.spec):
            tracks = untargeted_tracks(wins, wins.everyone(), oracle := _for_steps(problem.oracle))
            Run(self.steps, 1.0, 0.3 if oracle.exact and not self.blind else 0.7).advance(wins, tracks, oracle)
            settle(wins, tracks, 0.1 if self.blind else 0.02, 0.05 if self.blind else 0.02)
        return wins.outcome()


@dataclass(frozen=True, repr=False)
class LeastDistance(Attack):
    auto: Attack
    adaptive = True
    needs_gradients = False

    def run(self, problem: Problem) -> Outcome:
        wins, oracle = Wins(problem), problem.oracle
        plain = oracle.differentiable and oracle.exact and not oracle.random and not problem.views
        if oracle.differentiable:
            size = fitting(PAIR_VALUES, problem.region.clean[0].numel(), len(problem), oracle.limit.size)
            for group in slices(len(problem), size):
                _track(wins, wins.everyone()[group])
            if not oracle.costly:
                _restart(wins)
        if not (plain and _holds(wins)):
            _challenge(wins, self.auto, problem.views)
        return wins.outcome()


def _for_steps(oracle: Oracle) -> Oracle:
    return replace(oracle, classify=oracle.sketch or oracle.classify, draws=min(oracle.draws, 2))


def _is_sound(oracle: Oracle) -> bool:
    return oracle.exact and not oracle.random and not oracle.sketch


def _settle(wins: Wins, tracks: Tracks) -> None:
    oracle = wins.problem.oracle
    settle(wins, tracks, *((0.001, 0.001) if _is_sound(oracle) else (0.03, 0.02 if oracle.random else 0.005)))


def _track(wins: Wins, rows: Tensor) -> None:
    oracle = _for_steps(wins.problem.oracle)
    rounds = ROUNDS if _is_sound(wins.problem.oracle) and not wins.problem.region.norm.discrete else ROUGH_ROUNDS
    with wins.charging(TRACKING):
        tracks = rival_tracks(wins, rows, oracle, rounds[0][0])
        if wins.problem.region.norm.sparse:  # steps only approach the few best values, which the start may have already
            wins.test(*(getattr(tracks.nearest(1), name) for name in ("rows", "point", "budget")))
        for count, within, run in rounds:
            run.advance(wins, tracks := tracks.nearest(count, within), oracle)
        _settle(wins, tracks.nearest(2, 1.003))


def _sample(wins: Wins, share: int) -> Tensor:
    """One image in `share`, from the furthest, where a search that went astray ends, to the middle."""
    count = max(FEWEST, min(MOST, len(wins.size) // share))
    order = wins.size.argsort(descending=True, stable=True)
    return order[torch.linspace(0, 0.7 * (len(order) - 1), count, device=order.device).round().long().unique()]


def _restart(wins: Wins) -> None:
    """On a rough loss a search ends in one of many local optima. Then try again, for as long as that pays."""
    sample = _sample(wins, 24)
    gains = torch.zeros_like(wins.size)
    gains[sample] = _restarted(wins, sample, 0)
    rows = wins.everyone()
    rows = rows[~torch.isin(rows, sample) & ((gains[sample].mean() > PAYS) | wins.size.isinf())]
    if not len(rows):
        return
    gains[rows] = _restarted(wins, rows, 0)
    rows, quiet = torch.cat([sample, rows]), (gains < PAYS / 2).long()
    for number in range(1, MAX_RESTARTS):
        if not len(rows := rows[quiet[rows] < 2]):
            break
        gained = _restarted(wins, rows, number)
        quiet[rows] = torch.where(gained < PAYS / 2, quiet[rows] + 1, 0)
        if gained.sum() < PAYS / 2 * len(wins.size):
            break


def _restarted(wins: Wins, rows: Tensor, number: int) -> Tensor:
    """The share that one restart takes off each distance."""
    before, region = wins.size[rows], wins.problem.region
    usual = region.norm.usual_budget(region.clean.shape[1:])
    part = wins.part(rows, torch.where(before.isfinite(), before, usual * 2**number)).fork("restart", number)
    tracks = Tracks(rows, None, part.region.random_point(part.draws, full=True), part.region.budgets().clone())
    with wins.charging(RESTARTS):
        RESTART.advance(wins, tracks, _for_steps(part.oracle))
        if not wins.problem.retire or part.oracle.sketch or part.region.strict:
            _settle(wins, tracks)
    return (1 - wins.size[rows] / before).nan_to_num(0.0)


def _holds(wins: Wins) -> bool:
    """For a model whose own gradient is all there is: the evidence of `auto`, on a sample just under its distances."""
    if not wins.size.isfinite().all() and wins.problem.region.band is None:
        return False
    rows, brackets = _sample(wins, 16), Brackets(wins, CHECK_GAP, CHECK_GAP)
    if not len(rows := rows[wins.size[rows].isfinite()]) or not len(rows := brackets.open(rows)):
        return bool(wins.size.isfinite().any())
    part = wins.part(rows, budgets := brackets.budgets(rows))
    with wins.charging("evidence"):
        campaign = Campaign(part)
        shrunk = wins.point[rows] * per_row(budgets / wins.budget[rows], wins.point)
        campaign.offer("evidence", campaign.survivors(), part.region.project(shrunk))
        evidence.gather(campaign, {}, len(rows))
    if campaign.findings or campaign.done.any():
        return False
    wins.evidence.update(campaign.evidence)
    return True


def _challenge(wins: Wins, auto: Attack, views: Mapping[str, Oracle]) -> None:
    """Run `auto` just under the distances of a sample. If it breaks any, it goes on with every image until it fails."""
    random = wins.problem.oracle.random
    gap = 3 * CHECK_GAP if random else CHECK_GAP  # most draws are a noisy measure
    brackets, everyone = Brackets(wins, gap, gap), wins.everyone()
    whole = not wins.problem.oracle.differentiable or bool(wins.size.isinf().any())
    rows, broken, tried = everyone if whole else _sample(wins, 6), 0, 0
    with wins.charging(CHECKS):
        for _ in range(MAX_ROUNDS):
            if not len(rows := brackets.open(rows)):
                break
            outcome, won = attempt(wins, auto, views, rows, budgets := brackets.budgets(rows))
            brackets.update(rows, budgets, won)
            # The doubts of a round on a few leftovers say little about the curve.
            if not tried or len(rows) >= len(everyone) / 2:
                wins.findings += outcome.findings
                wins.evidence, broken, tried = outcome.evidence, int(won.sum()), len(rows)
            rows = everyone if won.any() else rows
    wins.evidence.update({(NEARER, True): broken, (NEARER, False): tried - broken})
    if len(brackets.open(rows)) > max(1, FEW_LEFT * len(everyone)):
        wins.findings.append(Finding("still_falling", "Distances were still falling when the search stopped.", True))
