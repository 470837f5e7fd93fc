"""Gradient steps whose budget follows the decision boundary, so that they end at a nearest win."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.loop import Gradient, GradientAttack, Stage
from bandprobe.attacks.problem import Oracle, Probe, Problem, Transform, Walk, input_gradient
from bandprobe.attacks.stages import FadingNoise, Momentum
from bandprobe.attacks.wins import Wins
from bandprobe.core.rows import row_norm
from bandprobe.threat.norms import room
from bandprobe.threat.region import Region

RIVALS, MOST_RIVALS = 9, 45  # that are linearised at a time, and at most
OVERSHOOT = 1.0003  # of the budget, past where the boundary is thought to be
LEAST_SLOPE = 0.3  # of the steepest. A point that has not turned towards the boundary yet would look too remote
MOST_CHANGE = 1.5  # of the budget, in one step
FIRST_STRIDE = 3.0  # the factor by which a budget moves if only labels guide it. Each reversal takes its root
CEILING = 0.997  # of its best win, under which a run that must beat it stays
LEAK_UNDER_WAY = 2e-5  # a point that leaks more out of a strict band is no win yet: it would gain by the leak


@dataclass
class Tracks:
    """Searches under way. An image may have several, each aimed at a rival class or at none."""

    rows: Tensor
    aims: Tensor | None
    point: Tensor
    budget: Tensor  # which is also the estimate of the distance
    dual: Tensor | None = None  # of the strict band, per unit of step size

    def __getitem__(self, kept: Tensor) -> "Tracks":
        parts = self.rows, self.aims, self.point, self.budget, self.dual
        return Tracks(*(None if each is None else each[kept] for each in parts))  # type: ignore[arg-type]

    @classmethod
    def joined(cls, parts: list["Tracks"]) -> "Tracks":
        """Of tracks that are aimed and have not moved yet."""
        fields = ("rows", "aims", "point", "budget")
        return cls(*(torch.cat([getattr(each, name) for each in parts]) for name in fields))

    def nearest(self, count: int, within: float = math.inf) -> "Tracks":
        """Each image's `count` best, if they are `within` this multiple of its very best."""
        order = self.budget.argsort(stable=True)
        order = order[self.rows[order].argsort(stable=True)]
        rows, budget = self.rows[order], self.budget[order]
        first = torch.searchsorted(rows, rows)
        places = torch.arange(len(rows), device=rows.device) - first
        return self[order[(places < count) & ((places == 0) | (budget <= within * budget[first]))]]


def linear_start(region: Region, gradient: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest win if the model were linear, and its budget. The gradient has been pulled back."""
    point = region.norm.least(gradient, gap.clamp_min(0) * OVERSHOOT, region.clean)
    size, usual = region.norm.size(point), region.norm.usual_budget(region.clean.shape[1:])
    # Where the gradient is too flat to reach the boundary, it says nothing of the distance.
    reaches = (point * gradient).flatten(1).sum(1) > 0.99 * gap
    budget = torch.where(reaches & (size > 0), size, usual)
    region = region.with_budgets(budget)
    return (region.project(point) if region.latent or not region.band else region.band.apply(point)), budget


@dataclass(frozen=True)
class Run:
    steps: int
    size: float  # of the first step, in budgets
    momentum: float = 0.3
    noise: float = 0.0  # at the first step, in shares of a typical changed value
    beats: bool = False  # it stays under the image's best win, and so spends no steps on matching it
    admm_steps: int = 10  # for each gradient in a strict band. More reach the band's best point sooner, and cost time

    def advance(self, wins: Wins, tracks: Tracks, oracle: Oracle) -> None:
        """Moves the tracks, and records the wins on their way."""
        if not len(tracks.rows):
            return
        numbers = torch.arange(len(tracks.rows), device=tracks.rows.device)
        wins.asked += 1
        part = wins.part(tracks.rows, tracks.budget).fork("track", wins.asked)
        part = replace(part, oracle=oracle, ids=numbers, retire=False, draws=part.draws.split(numbers))
        # A few values must hold their place against each new gradient, so a sparse search remembers longer.
        norm = part.region.norm
        momentum = max(self.momentum, 0.9 if norm.discrete else 0.5 if norm.sparse else 0)
        follower = _Follower(self, wins, tracks)
        stages: tuple[Stage, ...] = (Momentum(momentum), follower.measure, FadingNoise(self.noise, self.steps))
        loss = losses.log_odds if wins.blind and tracks.aims is None else losses.margin
        attack = GradientAttack(self.steps, follower.step, stages, loss)
        tracks.point = attack.search(part if tracks.aims is None else part.aimed(tracks.aims), tracks.point).point


@dataclass
class _Follower:
    """A stage that moves the budget to where the boundary seems to be, and a stepper that takes the point along."""

    run: Run
    wins: Wins
    tracks: Tracks

    def measure(self, inner: Gradient, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        problem, region = walk.problem, walk.problem.region
        assert problem.ids is not None
        change, budget = region.render(walk.point).sub_(region.clean), region.budgets()
        probe = inner(walk, transforms)
        rows, gap = self.tracks.rows[problem.ids], -probe.loss
        gradient = probe.gradient / problem.oracle.draws
        size = region.norm.size(change)
        slope = (gradient * change).flatten(1).sum(1) / size
        slope = slope.nan_to_num(0.0).maximum(LEAST_SLOPE * steepest_slope(region, _usable(region, gradient, change)))
        wanted = (size if region.band is None else budget) + (gap / slope).nan_to_num(0.0)
        if self.wins.blind:
            wanted = self._by_labels(walk, rows)
        elif self.wins.problem.retire and problem.oracle.judges and not problem.oracle.sketch:
            won = problem.fooled(probe.margin) & (size < self.wins.size[rows])
            if region.strict and won.any():
                won &= region.leak(region.clean + change) <= LEAK_UNDER_WAY
            self.wins.record(rows[won], walk.point[won], budget[won])
        walk.state["budget"] = (
            wanted if self.wins.blind else self._limited(wanted, budget, self.wins.size[rows], region)
        )
        return probe

    def _by_labels(self, walk: Walk, rows: Tensor) -> Tensor:
        """The gradient is another model's, so only the judge can tell which way the budget must go, and not how far."""
        region, state = walk.problem.region, walk.state
        # In a strict band the point may still leak, so it cannot count as a win yet.
        won = (self.wins.ask if region.strict else self.wins.test)(rows, walk.point, region.budgets())
        stride = state.get("stride", torch.full_like(region.budgets(), FIRST_STRIDE))
        state["stride"] = stride = torch.where(state.get("won", won) != won, stride.sqrt(), stride)
        state["won"] = won
        wanted = torch.where(won, region.budgets() / stride, region.budgets() * stride)
        return torch.where(won, wanted.floor().clamp_min(1), wanted.ceil()) if region.norm.discrete else wanted

    def _limited(self, wanted: Tensor, budget: Tensor, best: Tensor, region: Region) -> Tensor:
        if region.norm.discrete:
            # Half the change, as a few pixels are far from linear. Only fewer pixels than the best win can improve it.
            wanted = torch.where(wanted > budget, ((wanted + budget) / 2).ceil(), (wanted + budget) / 2).round()
            return wanted.clamp(0.7 * budget, MOST_CHANGE * budget + 1).floor().minimum(best - 1).clamp_min(1)
        floor = 0.9 if self.run.beats else 1 / MOST_CHANGE
        wanted = (wanted * OVERSHOOT).clamp(floor * budget, MOST_CHANGE * budget)
        return wanted.minimum(best * CEILING) if self.run.beats else wanted

    def step(self, walk: Walk, probe: Probe, steps: int) -> Tensor:
        before, ids, tracks = walk.problem.region, walk.problem.ids, self.tracks
        budget = tracks.budget[ids] = walk.state["budget"].clamp_max(before.diameter())
        region = before.with_budgets(budget)
        walk.problem = replace(walk.problem, region=region)
        point = walk.point if region.norm.discrete else walk.point * (region.eps / before.eps)
        length = self.run.size * (1 + math.cos(math.pi * walk.step / steps)) / 2 * region.eps
        move = region.steepest(_usable(region, probe.gradient, point)).mul_(length)
        if not region.strict:
            return region.project(move.add_(point))
        tracks.dual = torch.zeros_like(tracks.point) if tracks.dual is None else tracks.dual
        point, dual = region.approach(point, tracks.dual[ids] * length, move, self.run.admm_steps)
        tracks.dual[ids] = dual / length
        return point


def _usable(region: Region, gradient: Tensor, change: Tensor) -> Tensor:
    """Without the values that it would push out of the pixel range, and that would waste part of each step."""
    return gradient if region.band else gradient * ((room(gradient, region.clean) > 0) | (change != 0))


def steepest_slope(region: Region, gradient: Tensor) -> Tensor:
    """The most that the loss can gain per unit of size."""
    if region.norm.discrete:
        return (gradient.abs() * room(gradient, region.clean)).sum(1).flatten(1).amax(1)
    if region.norm.sparse:
        return row_norm(gradient, torch.inf).flatten()
    return (gradient * region.norm.step(gradient)).flatten(1).sum(1)


def rival_tracks(wins: Wins, rows: Tensor, oracle: Oracle, count: int) -> Tracks:
    """A track towards each of an image's `count` nearest rivals, as the gradients at the clean image rate them."""

    def linearised(rows: Tensor, first: int) -> tuple[Tracks, Tensor]:
        """Of the next few rivals by logit; and for each image, whether one further down could still be the nearest."""
        problem, found, gaps = wins.problem[rows], [], []
        criterion, region = problem.criterion, problem.region
        with torch.enable_grad():
            logits = oracle.classify(images := region.clean.clone().requires_grad_(), problem.draws.fork("rivals"))
            *rivals, following = criterion.rivals(logits.detach(), first + RIVALS + 1)[:, first:].unbind(1)
            for aims in rivals if (more := len(rivals) == RIVALS) else [*rivals, following]:
                lead = losses.margin(logits, replace(criterion, aims=aims))
                gradient = region.pull_back(input_gradient(lead.sum(), images, again=True))
                gaps.append(-lead.detach())
                found.append(Tracks(rows, aims, *linear_start(region, gradient, gaps[-1])))
        budgets = torch.stack([each.budget for each in found])
        gap = -losses.margin(logits.detach(), replace(criterion, aims=following))
        return Tracks.joined(found).nearest(count), (
            gap < (torch.stack(gaps) / budgets).amax(0) * budgets.amin(0)
        ) & more

    def of_batch(batch: slice) -> Tracks:
        left, found = rows[batch], []
        for first in range(0, MOST_RIVALS, RIVALS):
            tracks, open_ = linearised(left, first)
            found.append(tracks)
            if not len(left := left[open_]):
                break
        return Tracks.joined(found).nearest(count)

    return Tracks.joined(oracle.limit.map(of_batch, len(rows)))


def untargeted_tracks(problem: Problem) -> Tracks:
    """One track for each image, against all classes at once."""
    region = problem.region
    if probe := problem.at_clean:
        probe = probe._replace(gradient=region.pull_back(probe.gradient))
    else:
        probe = problem.probe(torch.zeros_like(region.clean), losses.log_odds)
    rows = torch.arange(len(problem), device=region.clean.device)
    return Tracks(rows, None, *linear_start(region, probe.gradient / problem.oracle.draws, probe.margin))


def settle(wins: Wins, tracks: Tracks, step: float, tolerance: float) -> None:
    """Bring the tracks that might beat their image's best win onto the real model's boundary."""
    tracks = tracks[tracks.budget * (1 - 2 * step + tolerance) < wins.size[tracks.rows]]
    if len(tracks.rows):
        point = wins.part(tracks.rows, tracks.budget).region.project(tracks.point.clone())
        wins.along_rays(tracks.rows, point, tracks.budget, step, tolerance)
