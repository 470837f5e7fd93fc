"""The nearest adversarial image, by labels alone.

From any image that wins, each round estimates the boundary's normal from which way random probes fall (Chen et al.,
2020), with probes drawn from the prior. One bisection along an arc then finds both how far to turn towards the normal
and where the boundary lies (Reza et al., 2023).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bandprobe.attacks.priors import Prior, source_gradient, transferred
from bandprobe.attacks.problem import Found, Oracle, Problem
from bandprobe.core.rows import choose, per_row, row_norm
from bandprobe.models.adapter import predictions

LADDER = 12  # starts of noise, each √2 times as large as the last, up to the whole pixel range
DONORS = 4  # the nearest other images of a winning class, which are tried as starts
TRANSFERS = (1 / 16, 1 / 4)  # the sizes of the starts that are crafted on a source, as shares of the pixel range
FIRST_BISECTIONS, BISECTIONS = 8, 5
PROBES = 16  # in the first round. More give a better normal, and fewer rounds.
REACH = 0.45  # of a probe, against the perturbation. A longer one smooths the boundary, and blurs it.
NUDGE = 0.001  # how far each answer moves the probes' centre towards the boundary, against the perturbation
SMOOTH_FIRST = 8.0  # how much smoother than the prior the first probes are. That gains early, and costs a little later.
MEMORY = 0.95  # the weight of earlier rounds in the normal. More averages out noise, and lags behind a curve.
# For a random model:
CONFIRMATIONS = 2  # further draws on which a win must hold. More let fewer lucky ones through, and cost queries.
RETREAT = 1.06  # of the radius, each time that the nearest win fails a fresh draw
RECHECKS, LAST_RECHECKS = 4, 16  # such draws in each round, and for a distance that is to be reported

Start = Callable[[Problem], tuple[Tensor, Tensor]]  # a point and its radius, which is infinite for a row that has none


@dataclass
class Nearest:
    """Per row, the nearest image that wins. Where none was found it is the clean one, and its distance is infinite."""

    images: Tensor
    distance: Tensor
    queries: Tensor  # that were spent on it
    point: Tensor  # which the region renders as that image, under the budget `radius`
    radius: Tensor


def nearest(problem: Problem, queries: int, source: Oracle | None = None) -> Nearest:
    """Search in the region's norm and band, whatever its budget, with `queries` per row. Only top classes are read.

    The gradients of a `source`, a model that resembles this one, save queries.
    """
    last = min(LAST_RECHECKS, queries // 4) * problem.oracle.random
    search = _Search(problem, queries - last, source, problem.region.clean.new_zeros(len(problem))).run()
    search.queries = queries
    search.recheck(last)
    region, radius = problem.region, search.radius.nan_to_num(posinf=0.0)
    images = region.with_budgets(radius).render(search.point)
    distance = region.norm.size(images - region.clean).masked_fill(search.radius.isinf(), torch.inf)
    return Nearest(images, distance, search.spent, search.point, radius)


@dataclass(frozen=True)
class LabelSearch:
    """The same search, in which a row stops at its first win inside the budget.

    On a random model no row stops, and the nearest win is stretched to the budget, where more draws fall.
    """

    queries: int
    source: Oracle | None = None

    def cost(self) -> int:
        return self.queries

    def search(self, problem: Problem, start: Tensor | None = None) -> Found:
        """Labels have no margin. It is -1 for a win, infinite with no start, and else the distance in budgets."""
        budgets, random = problem.region.budgets(), problem.oracle.random
        search = _Search(problem, self.queries, self.source, budgets * (not random)).run()
        won = search.radius <= budgets
        if random:
            stretch = (budgets / search.radius).nan_to_num(1.0, 1.0).clamp_min(1)
            point = problem.region.project(search.point * per_row(stretch, search.point))
        else:
            point = choose(won, search.point, problem.region.project(search.point.clone()))
        return Found(point, torch.where(won, -1.0, search.radius / budgets))


class _Search:
    """Holds each row's nearest win as a point and the radius that it lies within. A row stops at its `floor`."""

    def __init__(self, problem: Problem, queries: int, source: Oracle | None, floor: Tensor) -> None:
        clean = problem.region.clean
        self.problem = replace(problem, region=problem.region.with_budgets(floor)).fork("labels")
        self.queries, self.source, self.floor, self.prior = queries, source, floor, Prior(problem.region)
        self.point, self.normal = torch.zeros_like(clean), torch.zeros_like(clean)
        self.radius, self.spent = torch.full_like(floor, torch.inf), torch.zeros_like(floor, dtype=torch.long)
        self.arcs, self.source_arcs = torch.ones_like(floor), torch.ones_like(floor)  # how far the next ones go
        self.widest = problem.region.diameter()
        self.calls = itertools.count()

    def run(self) -> "_Search":
        self._start()
        for number in itertools.count():
            if not len(rows := (self._active() & self.radius.isfinite()).nonzero()[:, 0]):
                break
            part = self.problem[rows].fork("round", number)
            self.recheck(RECHECKS * part.oracle.random)
            if self.source:
                there = replace(part, region=part.region.with_budgets(self.radius[rows]), oracle=self.source)
                self._turn(part, rows, source_gradient(there, self.point[rows]), self.source_arcs)
            probes = round(PROBES * math.sqrt(number + 1))
            self.normal[rows] = MEMORY * self.normal[rows] + self._correction(part, rows, probes)
            self._turn(part, rows, part.region.pull_back(self.normal[rows]), self.arcs)
        return self

    def recheck(self, count: int) -> None:
        """Back away from the clean image whenever the nearest win fails, or luck would only ever draw it inwards."""
        rows = self.radius.isfinite().nonzero()[:, 0]
        for _ in range(count):
            if not len(rows := rows[self._active()[rows]]):
                break
            part = self.problem[rows]
            lost = rows[~self._wins(part, rows, part.region.with_budgets(self.radius[rows]).render(self.point[rows]))]
            if len(lost):
                radius = (self.radius[lost] * RETREAT).clamp_max(self.widest)
                self.radius[lost] = radius.ceil() if part.region.norm.discrete else radius
                region = self.problem.region[lost].with_budgets(self.radius[lost])
                self.point[lost] = region.project(self.point[lost] * RETREAT)

    def _active(self) -> Tensor:
        return (self.spent < self.queries) & (self.radius > self.floor)

    def _wins(self, part: Problem, rows: Tensor, images: Tensor) -> Tensor:
        """One query for each of these rows that has any left, and needs it."""
        asked, won = self._active()[rows], torch.zeros_like(rows, dtype=torch.bool)
        if asked.any():
            chosen = slice(None) if asked.all() else asked
            logits = part.oracle.logits(images[chosen], part.draws[chosen].fork("model", next(self.calls)))
            won[chosen] = part.criterion[chosen].won(predictions(logits))
            self.spent[rows] += asked
        return won

    def _attempt(self, part: Problem, rows: Tensor, point: Tensor, radius: Tensor) -> Tensor:
        """Ask about a point, brought within a radius, and keep it if it wins and is the nearest so far."""
        radius = (radius.floor() if part.region.norm.discrete else radius).maximum(self.floor[rows])
        region = part.region.with_budgets(radius)
        images = region.render(point := region.project(point))
        won = self._wins(part, rows, images)
        for _ in range(CONFIRMATIONS * part.oracle.random):
            if len(again := won.nonzero()[:, 0]):
                won[again] = self._wins(part[again], rows[again], images[again])
        if not region.latent:  # a latent is rendered differently under another radius
            radius = radius.minimum(region.norm.size(images - region.clean))
        nearer = won & (radius < self.radius[rows])
        if part.oracle.random:  # a lucky draw on the clean image would end the search, with no way back
            nearer &= radius > 0
        self.point[rows[nearer]], self.radius[rows[nearer]] = point[nearer], radius[nearer]
        return won

    def _start(self) -> None:
        """Find any win, and bisect the line from it to the clean image."""
        for start in self._starts():
            if not len(rows := (self._active() & self.radius.isinf()).nonzero()[:, 0]):
                break
            point, radius = start(part := self.problem[rows])
            if (has := radius.isfinite()).any():
                self._attempt(part[has], rows[has], point[has], radius[has])
        if not len(rows := (self._active() & self.radius.isfinite()).nonzero()[:, 0]):
            return
        part, point, radius = self.problem[rows], self.point[rows], self.radius[rows]
        low, high = torch.zeros_like(radius), torch.ones_like(radius)
        for _ in range(FIRST_BISECTIONS):
            middle = ((low + high) / 2).maximum(self.floor[rows] / radius)
            won = self._attempt(part, rows, point * per_row(middle, point), radius * middle)
            low, high = torch.where(won, low, middle), torch.where(won, middle, high)

    def _starts(self) -> Iterator[Start]:
        noises = (partial(self._noise, number) for number in itertools.count())
        if self.source:
            yield from (partial(self._transferred, share) for share in (0.0,) * bool(self.floor.any()) + TRANSFERS)
        if not self.problem.criterion.targeted:
            yield from itertools.islice(noises, LADDER)
        yield from (partial(self._donor, rank) for rank in range(min(DONORS, len(self.problem))))
        yield from noises

    def _transferred(self, share: float, part: Problem) -> tuple[Tensor, Tensor]:
        assert self.source is not None
        radius = part.region.budgets().clamp_min(share * self.widest)
        return transferred(replace(part, region=part.region.with_budgets(radius), oracle=self.source)), radius

    def _noise(self, number: int, part: Problem) -> tuple[Tensor, Tensor]:
        """Each climb of the ladder has another smoothness, since a model may give all noise of a kind one class."""
        climb, rung = divmod(number, LADDER)
        radius = part.region.budgets().clamp_min(self.widest * math.sqrt(2) ** (rung + 1 - LADDER))
        noise = self.prior.noise(part.draws.fork("start", number), (6, 12, 30, 1)[climb % 4])
        return part.region.steepest(part.region.pull_back(noise)) * per_row(radius, noise), radius

    def _donor(self, rank: int, part: Problem) -> tuple[Tensor, Tensor]:
        others, region = self.problem.region.clean, part.region
        gaps = torch.cdist(region.clean.flatten(1), others.flatten(1))
        gaps[~part.criterion.won(self.problem.criterion.labels[:, None]).T] = torch.inf
        gap, donor = gaps.kthvalue(rank + 1)
        change = region.widest().admit(others[donor] - region.clean)
        return change, torch.where(gap.isfinite(), region.norm.size(change), torch.inf)

    def _correction(self, part: Problem, rows: Tensor, count: int) -> Tensor:
        """The probes, each weighted by the part of its answer that the normal so far does not explain.

        Weighted by the answers themselves, they would lead to the true normal as the prior blurs it.
        """
        clean, normal = part.region.clean, self.normal[rows]
        change = part.region.with_budgets(self.radius[rows]).render(self.point[rows]) - clean
        reach, balance = REACH * row_norm(change), torch.zeros_like(row_norm(change))
        # The few low frequencies of a small image are soon exhausted.
        smoothness = 1 + SMOOTH_FIRST * (PROBES / count) ** 2 * math.exp(-8 * count / change[0].numel())
        sums, terms = change.new_zeros(len(rows), 3, change[0].numel()), []
        for step in range(min(count, self.queries - int(self.spent[rows].max()) - BISECTIONS)):
            probe = self.prior.noise(part.draws.fork("probe", step), smoothness)
            images = torch.addcmul(clean, change, 1 - NUDGE * balance).addcmul_(probe, reach).clamp_(0, 1)
            side = 2 * self._wins(part, rows, images).to(change) - 1
            balance += per_row(side, change)
            terms.append(torch.stack([side, torch.ones_like(side), (probe * normal).flatten(1).sum(1)], 1))
            sums.addcmul_(terms[-1][:, :, None], probe.flatten(1)[:, None])
        if not terms:
            return torch.zeros_like(change)
        sides, _, predicted = torch.stack(terms, 2).unbind(1)
        centred = predicted - predicted.mean(1, keepdim=True)
        slope = ((sides * centred).sum(1) / row_norm(centred)[:, 0] ** 2).nan_to_num(0.0).clamp_min(0)
        offset = sides.mean(1) - slope * predicted.mean(1)
        return (sums[:, 0] - offset[:, None] * sums[:, 1] - slope[:, None] * sums[:, 2]).view_as(change)

    def _turn(self, part: Problem, rows: Tensor, normal: Tensor, arcs: Tensor) -> None:
        """In L2 the arc is a circle through the clean image, which meets a flat boundary at its nearest point."""
        point, radius = self.point[rows], self.radius[rows]
        step = part.region.steepest(normal) * per_row(radius, point)
        low, high = torch.zeros_like(radius), arcs[rows]
        for _ in range(BISECTIONS):
            turn = (low + high) / 2
            shrink = (1 + turn**2).rsqrt()
            turned = point.addcmul(step, per_row(turn, point)).mul_(per_row(shrink, point))
            won = self._attempt(part, rows, turned, radius * shrink)
            low, high = torch.where(won, turn, low), torch.where(won, high, turn)
        arcs[rows] = (3 * low).maximum(arcs[rows] / 2).clamp(0.02, 2.0)
