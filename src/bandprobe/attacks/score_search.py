"""A search by scores that learns from every query.

A random search such as Square keeps one bit of each answer: better or worse. Here each answer also measures the
gradient along the change that was tried. Each proposal follows the estimate that those give, and tries a new patch or
a direction that a source model suggests.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks.gradient_filter import GradientFilter
from bandprobe.attacks.label_search import LabelSearch
from bandprobe.attacks.priors import Prior, source_gradient, transferred
from bandprobe.attacks.problem import Found, Oracle, Problem, Walk
from bandprobe.attacks.square import Square, stripes
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, fitting, per_row, row_norm, slices

BLOCK_VALUES = 2**25  # that the filters of the rows in hand may hold
FLAT_AFTER = 16  # queries. Scores that have not moved by then say no more than a label.
LARGEST_RISE = 1e4  # so that one infinite score does not spoil an estimate
SPREAD = 2.0  # of the random weights on a source's logits, against its loss. More explores, and less exploits.
SPARSE_SHARE = 0.2
FORGET = 0.15  # how fast the credit of patches and of the source follows their latest gains


@dataclass(frozen=True)
class Mix:
    """The weights in a proposal, against the estimated gradient's. A larger one measures more, and gains less."""

    patch: float
    point: float  # times up to 8, at random
    source: float  # against the point, and times 1/2 to 2


IN_CORNERS, ON_SPHERE = Mix(3.0, 0.1, 1.4), Mix(0.3, 0.5, 0.5)  # for L-inf, per pixel value; and for other norms


@dataclass(frozen=True)
class ScoreSearch:
    queries: int
    source: Oracle | None = None

    def cost(self) -> int:
        return self.queries

    def search(self, problem: Problem, start: Tensor | None = None) -> Found:
        """With a source and no start, the first query is what transfer would try."""
        problem, region = problem.fork("scores"), problem.region
        if start is None and self.source:
            start = transferred(replace(problem, oracle=self.source))
        if region.norm.sparse:  # a few values are better found by swapping them than from a smooth estimate
            return Square(self.queries, SPARSE_SHARE).search(problem, start)
        if start is None:
            start = region.along(stripes(problem.draws, region.clean), region.eps)
        found, flat = Found.nothing(problem), torch.zeros(len(problem), dtype=torch.bool, device=start.device)
        size = fitting(BLOCK_VALUES, GradientFilter.values_per_row(region.clean.shape[1:].numel()), len(problem) + 1)
        for rows in slices(len(problem), size):
            block = _Block(problem[rows], start[rows], self.source)
            best = block.run(self.queries)
            found.point[rows], found.margin[rows], flat[rows] = best.point, best.margin, block.flat
        if flat.any():
            by_labels = LabelSearch(self.queries - FLAT_AFTER, self.source).search(problem[flat])
            found.point[flat] = by_labels.point
            found.margin[flat] = torch.where(by_labels.margin < 0, -found.margin[flat].abs() - 1, found.margin[flat])
        return found


class _Block:
    """The walk's state holds each row's best point, with its image and margin, and what each kind of try has gained."""

    def __init__(self, problem: Problem, start: Tensor, source: Oracle | None) -> None:
        self.walk, self.source, self.prior = Walk(problem, start), source, Prior(problem.region)
        self.filter = GradientFilter(self.prior, start)
        self.flat = torch.zeros_like(self.walk.rows, dtype=torch.bool)

    def run(self, queries: int) -> Found:
        walk, random = self.walk, self.walk.problem.oracle.random
        images, margin = self._ask(0)
        gains = margin.abs()[:, None] * margin.new_tensor([0.0, 0.1])  # the source goes first
        walk.state.update(point=walk.point, images=images, margin=margin, gains=gains)
        self.filter.keep(walk.visit(margin))
        for step in range(1, queries):
            if step == FLAT_AFTER:
                flat = ~self.filter.gradient.flatten(1).any(1) & (walk.state["margin"] >= 0)
                self.flat[walk.rows] = flat
                self.filter.keep(walk.drop(flat))
            if not len(walk):
                break
            if random and step % 2:  # or one lucky draw would hold its place for ever
                walk.point = walk.state["point"]
                walk.state["margin"] = (walk.state["margin"] + self._ask(step)[1]) / 2
            else:
                self._try(step)
        if random:
            walk.found.point[walk.rows], walk.found.margin[walk.rows] = walk.state["point"], walk.state["margin"]
        return walk.found

    def _ask(self, step: int) -> tuple[Tensor, Tensor]:
        problem = self.walk.problem
        images = problem.region.render(self.walk.point)
        margin = problem.criterion.margin(problem.oracle.logits(images, problem.draws.fork("model", step)))
        return images, margin.to(images)

    def _try(self, step: int) -> None:
        walk, state = self.walk, self.walk.state
        walk.point, hinted = self._propose(step, walk.problem.draws.fork(step))
        images, margin = self._ask(step)
        rise = (state["margin"] - margin).nan_to_num(0.0).clamp(-LARGEST_RISE, LARGEST_RISE)
        self.filter.learn(images - state["images"], rise)
        state["gains"] += FORGET * F.one_hot(hinted.long(), 2) * (rise.clamp_min(0)[:, None] - state["gains"])
        for name, new in (("point", walk.point), ("images", images), ("margin", margin)):
            state[name] = choose(rise > 0, new, state[name])
        self.filter.keep(walk.visit(margin))

    def _propose(self, step: int, draws: Draws) -> tuple[Tensor, Tensor]:
        """The next points, and which of them the source suggested."""
        problem, gradient, point = self.walk.problem, self.filter.gradient, self.walk.state["point"]
        region, corners = problem.region, problem.region.norm.latent
        mix, patch = IN_CORNERS if corners else ON_SPHERE, self.prior.patch(draws, step, soft=not corners)
        hold, choice, stride = draws.fork("mix").uniform(3).to(point).unbind(1)
        if corners:
            push = gradient / per_row(self.filter.slope + 1e-12, point) + patch * (
                mix.patch / row_norm(patch, math.inf)
            )
        else:
            push = gradient / row_norm(gradient) + patch * (mix.patch * (1 + step / 10) ** -0.25 / row_norm(patch))
        here = point / row_norm(point, math.inf if corners else 2)
        direction = region.pull_back(push).addcmul(here, per_row(mix.point * 8**hold, point))

        gains = self.walk.state["gains"] + 1e-12
        hinted = (choice < (gains[:, 1] / gains.sum(1)).clamp(0.1, 0.9)) & (self.source is not None)
        if self.source and hinted.any():
            hint = source_gradient(replace(problem[hinted], oracle=self.source), point[hinted], step, SPREAD)
            length = mix.source * math.sqrt(point[0].numel() if corners else 1) * 4 ** (stride[hinted] - 0.5)
            direction[hinted] = here[hinted] + hint * per_row(length, hint)
        return region.project(region.steepest(direction) * region.eps), hinted
