"""`auto` with no budget: follow each image's boundary inwards, then see whether anything gets nearer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import evidence
from bandprobe.attacks.bisection import MAX_ROUNDS, Brackets, attempt
from bandprobe.attacks.campaign import FEW_LEFT, Campaign
from bandprobe.attacks.escalation import MORE_EFFORT
from bandprobe.attacks.halving import PAIR_VALUES
from bandprobe.attacks.label_search import nearest
from bandprobe.attacks.losses import Loss, log_odds
from bandprobe.attacks.pixel_swaps import swap_pixels
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.tracking import Run, Tracks, rival_tracks, settle, untargeted_tracks
from bandprobe.attacks.wins import Wins
from bandprobe.core.findings import Finding, joined
from bandprobe.core.registry import Count, register
from bandprobe.core.rows import fitting, per_row, slices

# Each round: how many tracks an image keeps, within what multiple of its best estimate, and how they then move.
ROUNDS = (
    (4, 2.0, Run(2, 1.2)), (3, 1.15, Run(4, 1.0)), (2, 1.04, Run(20, 1.2, 0.5, noise=1.5)), (1, 1.0, Run(10, 0.15)),
)  # fmt: skip
# Noise as large as their few changed values would drown the image.
SPARSE_ROUNDS = tuple((count, within, replace(run, noise=run.noise / 5)) for count, within, run in ROUNDS)
ROUGH_ROUNDS = ((4, 4.0, Run(5, 1.0, 0.7)), (2, 1.3, Run(15, 0.6, 0.7)), (1, 1.0, Run(30, 0.4, 0.7)))
RESTART = Run(40, 1.5, 0.7, noise=1.0, beats=True)
# A search for a few values has so many local optima that one more restart always gains something.
MAX_RESTARTS, MAX_L1_RESTARTS, MAX_L0_RESTARTS, THOROUGH_RESTARTS = 6, 3, 2, 16
# Restarts are for all images if they take the first share off a sample's distances; they go on while they take the
# second.
PAYS, STILL_PAYS = 0.02, 0.003
# Failed swaps after which an L0 search gives an image up: by default, in the check on a sample, and when thorough.
PATIENCE, LONGER_PATIENCE, THOROUGH_PATIENCE = 70, 250, 1000
STILL_FALLING = 0.05  # a last restart that takes more off them leaves the run inconclusive
LABEL_QUERIES = 2000  # for each image of a model that has no gradient, before the search by scores
CHECK_GAP = 0.05  # how far under each distance `auto` is asked to confirm that the image holds
ROUNDS_IN_DOUBT = 4  # of those checks, in a run that is inconclusive anyway. Each costs more than a run at one budget
FEWEST, MOST = 3, 16  # images in a sample
TRACKING, RESTARTS, CHECKS = "following the boundary", "restarts with noise", "auto just under each distance"
SWAPS = "swapping pixels"
NEARER = "Images that a fresh search broke 5% nearer"


@dataclass(frozen=True, repr=False)
class ShortSearch(Attack):
    """One short run for each image."""

    steps: int
    blind: bool = False
    own_budget = True

    def for_transfer(self) -> Attack:
        return replace(self, blind=True).named_like(self)

    def estimate(self) -> int:
        return 2 * self.steps + 6

    def shared_loss(self) -> Loss:
        return log_odds

    def run(self, problem: Problem) -> Outcome:
        wins = Wins(problem, self.blind)
        with wins.charging(self.spec):
            tracks = untargeted_tracks(replace(problem, oracle=(oracle := _for_steps(problem.oracle))))
            momentum = 0.3 if oracle.exact and not self.blind else 0.7
            Run(self.steps, 1.0, momentum, admm_steps=3).advance(wins, tracks, oracle)
            tolerance = 0.1 if self.blind else 0.03
            settle(wins, tracks, tolerance, tolerance)
        return wins.outcome()


@register("attack")
def shortest(steps: Count = 10) -> Attack:
    """A quick estimate of each image's distance: one short run that follows the boundary. `profile` uses it."""
    return ShortSearch(steps)


@dataclass(frozen=True, repr=False)
class LeastDistance(Attack):
    auto: Attack  # which challenges the distances
    thorough: bool = False
    passes: int | None = None
    adaptive = True
    needs_gradients = False

    def run(self, problem: Problem) -> Outcome:
        wins, oracle = Wins(problem, passes_per_image=self.passes), problem.oracle
        if oracle.differentiable:
            follow_boundaries(wins, self.thorough)
        else:
            with wins.charging("search by labels"):
                found = nearest(problem, min(LABEL_QUERIES, self.passes or LABEL_QUERIES))
                rows = found.distance.isfinite().nonzero()[:, 0]
                wins.along_rays(rows, (found.images - problem.region.clean)[rows], found.distance[rows], 0.003, 0.003)
        if oracle.differentiable and problem.region.norm.discrete and not oracle.costly and wins.may_go_on():
            _swap_longer(wins)
        plain = oracle.differentiable and _is_sound(oracle) and not problem.views and not self.thorough
        if wins.may_go_on() and not (plain and _holds(wins)):
            _challenge(wins, self.auto, problem.views, self.thorough)
        return wins.outcome()


def follow_boundaries(wins: Wins, thorough: bool = False) -> None:
    problem = wins.problem
    size = fitting(PAIR_VALUES, problem.region.clean[0].numel(), len(problem), problem.oracle.limit.size)
    for group in slices(len(problem), size):
        _track(wins, wins.everyone()[group])
    if not problem.oracle.costly and wins.may_go_on():
        _restart(wins, thorough)
        if problem.region.norm.discrete:
            with wins.charging(SWAPS):
                patience = THOROUGH_PATIENCE if thorough else PATIENCE
                swap_pixels(wins, wins.everyone(), _for_steps(problem.oracle), patience)


def _for_steps(oracle: Oracle) -> Oracle:
    return replace(oracle, classify=oracle.sketch or oracle.classify, draws=min(oracle.draws, 2))


def _is_sound(oracle: Oracle) -> bool:
    return oracle.exact and not oracle.random and not oracle.sketch


def _settle(wins: Wins, tracks: Tracks) -> None:
    oracle = wins.problem.oracle
    settle(wins, tracks, *((0.001, 0.001) if _is_sound(oracle) else (0.03, 0.02 if oracle.random else 0.005)))


def _track(wins: Wins, rows: Tensor) -> None:
    oracle = _for_steps(wins.problem.oracle)
    sparse = wins.problem.region.norm.sparse
    rounds = ROUGH_ROUNDS if not _is_sound(wins.problem.oracle) else SPARSE_ROUNDS if sparse else ROUNDS
    if wins.problem.region.norm.discrete:  # swaps finish the job better than the last short steps
        rounds = rounds[:3]
    with wins.charging(TRACKING):
        tracks = rival_tracks(wins, rows, oracle, rounds[0][0])
        if sparse:  # steps only approach the few best values, which the start may have already
            first = tracks.nearest(1)
            wins.test(first.rows, wins.part(first.rows, first.budget).region.project(first.point), first.budget)
        for count, within, run in rounds:
            run.advance(wins, tracks := tracks.nearest(count, within), oracle)
        _settle(wins, tracks.nearest(2, 1.003))


def _sample(wins: Wins, share: int) -> Tensor:
    """One image in `share`, from the furthest, where a search that went astray ends, to the middle."""
    count = max(FEWEST, min(MOST, len(wins.size) // share))
    order = wins.size.argsort(descending=True, stable=True)
    return order[torch.linspace(0, 0.7 * (len(order) - 1), count, device=order.device).round().long().unique()]


def _restart(wins: Wins, thorough: bool) -> None:
    """On a rough loss a search ends in one of many local optima. Then try again, for as long as that pays."""
    norm = wins.problem.region.norm
    most = MAX_L0_RESTARTS if norm.discrete else MAX_L1_RESTARTS if norm.sparse else MAX_RESTARTS
    most = THOROUGH_RESTARTS if thorough else most
    sample, rows, gains = _sample(wins, 24), wins.everyone(), torch.zeros_like(wins.size)
    gains[sample] = _restarted(wins, sample, 0)
    rough = thorough or bool(gains[sample].mean() > PAYS)
    rows = rows[wins.size.isinf() | rough]
    if len(others := rows[~torch.isin(rows, sample)]):
        gains[others] = _restarted(wins, others, 0)
    quiet = (gains < STILL_PAYS).long()  # restarts in a row that gained an image nothing
    for number in range(1, most):
        if not len(rows := rows[quiet[rows] < (most if thorough else 2)]) or not wins.may_go_on():
            break
        gained = _restarted(wins, rows, number)
        quiet[rows] = torch.where(gained < STILL_PAYS, quiet[rows] + 1, 0)
        if gained.sum() < STILL_PAYS * len(wins.size) and not thorough:
            break
        if number == most - 1 and gained.sum() > STILL_FALLING * len(wins.size):
            text = f"The last restart still took {gained.sum() / len(wins.size):.0%} off the distances. {MORE_EFFORT}"
            wins.findings.append(Finding("still_falling", text, inconclusive=True))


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


def _swap_longer(wins: Wins) -> None:
    """Whether more swaps would still shorten L0 distances, on a sample."""
    before = wins.size[rows := _sample(wins, 16)]
    with wins.charging(SWAPS):
        swap_pixels(wins, rows, _for_steps(wins.problem.oracle), LONGER_PATIENCE)
    if (wins.size[rows] < before).float().mean() > evidence.MATERIAL:
        text = f"A longer search fooled a sample of the images with fewer pixels. {MORE_EFFORT}"
        wins.findings.append(Finding("still_falling", text, inconclusive=True))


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
        if len(broken := campaign.done.nonzero()[:, 0]):
            wins.along_rays(rows[broken], campaign.found.point[broken], budgets[broken], CHECK_GAP, 0.005)
    wins.evidence.update(campaign.evidence)
    return not campaign.findings


def _challenge(wins: Wins, auto: Attack, views: Mapping[str, Oracle], thorough: bool) -> None:
    """Run `auto` just under the distances of a sample. If it breaks some, go on with all until it fails."""
    random = wins.problem.oracle.random
    gap = 3 * CHECK_GAP if random else CHECK_GAP  # most draws are a noisy measure
    brackets, everyone = Brackets(wins, gap, gap), wins.everyone()
    rows, broken, tried = everyone[wins.size.isinf() | thorough | torch.isin(everyone, _sample(wins, 6))], 0, 0
    with wins.charging(CHECKS):
        for number in range(MAX_ROUNDS):
            in_doubt = any(each.inconclusive for each in wins.findings) and bool(wins.size.isfinite().all())
            if in_doubt and number >= ROUNDS_IN_DOUBT and not thorough:
                break
            if not len(rows := brackets.open(rows)) or not wins.may_go_on():
                break
            outcome, won = attempt(wins, auto, views, rows, budgets := brackets.budgets(rows))
            brackets.update(rows, budgets, won)
            # The doubts of a round on a few leftovers say little about the curve.
            if not tried or len(rows) >= len(everyone) / 2:
                wins.findings = joined([wins.findings, outcome.findings])
                wins.evidence, broken, tried = outcome.evidence, int(won.sum()), len(rows)
            rows = everyone if won.float().mean() > evidence.MATERIAL else rows
    wins.evidence.update({(NEARER, True): broken, (NEARER, False): tried - broken})
    if len(brackets.open(rows)) > max(1, FEW_LEFT * len(everyone)):
        wins.findings.append(Finding("still_falling", "Distances were still falling when the search stopped.", True))
