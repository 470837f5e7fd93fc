"""What an attack is handed, what it hands back, and the row bookkeeping that all attacks share."""

import copy
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.losses import Loss
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import is_ours
from bandprobe.data.sources import Data
from bandprobe.threat.region import Region

Evidence = Counter[tuple[str, bool]]  # for each check, on how many images it came out true and false
Transform = Callable[[Tensor, slice], Tensor]  # of some images, and which rows they are


@dataclass(frozen=True)
class Oracle:
    """The model as the attacker sees it."""

    classify: Callable[[Tensor, Draws], Tensor]
    limit: BatchLimit
    random: bool = False
    draws: int = 1  # how many draws of a random model each query averages
    slack: float = 0.0  # how far past the boundary an image must be for the judge to agree
    differentiable: bool = True
    sketch: Callable[[Tensor, Draws], Tensor] | None = None  # a far cheaper stand-in to search on
    passes: Counter[str] = field(default_factory=Counter)  # through the underlying network, kept up to date by it
    averages: bool = False  # each answer is already a mean over many draws
    name: str = ""
    exact: bool = True  # its gradient is the true one
    judges: bool = True  # its top class is the real model's
    guide: Callable[[Tensor, Draws], Tensor] | None = None  # its own scores, before they are made to agree with that
    guessed: bool = False  # part of the pass is out of sight, and its gradient there is a guess
    overruled: bool = False  # scores from out of sight may decide, so it must show that its own do
    echoes: bool = False  # its scores take those in, so their agreement with the judge shows nothing
    costly: bool = False  # a pass of the real model costs many of its classifier's
    coarse: Callable[[], "Oracle | None"] | None = None  # makes a quicker form, with more slack, if there is one

    @property
    def shortened(self) -> bool:
        """Whether its sketch is a costly defence that cuts corners, so that the real thing must be asked sparingly."""
        return self.costly and self.exact and self.sketch is not None

    def held(self) -> "Oracle":
        """With the same draws in every call, as far as a seed decides them."""

        def classify(images: Tensor, draws: Draws) -> Tensor:
            seed_globals(0, [images.device])
            return self.classify(images, Draws(draws.keys))

        return replace(self, classify=classify, draws=1)

    def logits(self, images: Tensor, draws: Draws) -> Tensor:
        with torch.no_grad():
            return torch.cat(self.limit.map(lambda rows: self.classify(images[rows], draws[rows]), len(images)))


class Probe(NamedTuple):
    loss: Tensor
    margin: Tensor
    gradient: Tensor

    def rows(self, rows: Tensor | slice) -> "Probe":
        return Probe(*(part[rows] for part in self))


@dataclass(frozen=True)
class Problem:
    """With `retire`, the model attacked is also the judge, so an attack may drop an image once it is fooled.

    `at_clean` is the attack's first probe, at the clean images and in no band, if another run has made it already.
    `views` are further ways to see the model, each worth an attack. `starts` are points that other attacks found.
    """

    region: Region
    criterion: Criterion
    oracle: Oracle
    draws: Draws
    retire: bool = False
    at_clean: Probe | None = None
    views: Mapping[str, Oracle] = field(default_factory=dict)
    starts: Mapping[str, Tensor] = field(default_factory=dict)
    ids: Tensor | None = None  # the images' positions in the data
    judge: Oracle | None = None  # the real model, on draws of the attacker's own

    def __len__(self) -> int:
        return len(self.region.clean)

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        return Problem(
            self.region[rows], self.criterion[rows], self.oracle, self.draws[rows], self.retire,
            self.at_clean.rows(rows) if self.at_clean else None, self.views,
            {name: points[rows] for name, points in self.starts.items()}, None if self.ids is None else self.ids[rows],
            self.judge,
        )  # fmt: skip

    def fork(self, *labels: str | int) -> "Problem":
        return replace(self, draws=self.draws.fork(*labels))

    def aimed(self, aims: Tensor) -> "Problem":
        """The same problem, with the loss steered towards these classes."""
        return replace(self, criterion=replace(self.criterion, aims=aims))

    def fooled(self, margin: Tensor) -> Tensor:
        return margin < -self.oracle.slack

    def margin(self, point: Tensor, step: int | str = 0) -> Tensor:
        return self.margins(point, step).mean(0)

    def margins(self, point: Tensor, step: int | str = 0) -> Tensor:
        """The margin under each of the oracle's draws, as (draws, rows)."""
        images = self.region.render(point)
        return torch.stack(
            [self.criterion.margin(self.oracle.logits(images, draws)) for draws in self._model_draws(step)]
        )

    def probe(self, point: Tensor, loss: Loss, step: int | str = 0, transforms: tuple[Transform, ...] = ()) -> Probe:
        """Loss, margin and the loss's gradient at a point, averaged over the draws of a random model.

        `transforms` transform the image on its way to the model. The point's own margin is then unknown, and infinite.
        """
        images = self.region.render(point)
        first, *others = self._model_draws(step)
        total = self._probe_once(images, loss, first, transforms)
        for draws in others:
            total = Probe(
                *(a + b for a, b in zip(total, self._probe_once(images, loss, draws, transforms), strict=True))
            )
        count = self.oracle.draws
        margin = torch.full_like(total.margin, torch.inf) if transforms else total.margin / count
        return Probe(total.loss / count, margin, self.region.pull_back(total.gradient))

    def _model_draws(self, step: int | str) -> list[Draws]:
        return [self.draws.fork("model", step, draw) for draw in range(self.oracle.draws)]

    def _probe_once(self, images: Tensor, loss: Loss, draws: Draws, transforms: tuple[Transform, ...]) -> Probe:
        def work(rows: slice) -> Probe:
            criterion, inputs = self.criterion[rows], images[rows].detach().requires_grad_()
            with torch.enable_grad():
                seen = functools.reduce(lambda seen, transform: transform(seen, rows), transforms, inputs)
                logits = self.oracle.classify(seen, draws[rows])
                values = loss(logits, criterion)
                gradient = input_gradient(values.sum(), inputs)
            return Probe(values.detach(), criterion.margin(logits.detach()), gradient)

        parts = self.oracle.limit.map(work, len(images))
        return parts[0] if len(parts) == 1 else Probe(*map(torch.cat, zip(*parts, strict=True)))


def input_gradient(total: Tensor, inputs: Tensor, again: bool = False) -> Tensor:
    """With `again`, the same forward pass can give further gradients."""
    gradient = None
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, inputs, allow_unused=True, retain_graph=again)
    if gradient is None:
        raise InputError(
            "The model's output has no gradient. Use the attack auto or square, and assume nothing about it."
        )
    return gradient.contiguous().nan_to_num(0.0, 0.0, 0.0)


@dataclass
class Outcome:
    """What an attack returns: a point for each row or, in their place, finished images. The judge checks both."""

    points: Tensor | None = None
    images: Tensor | None = None
    claimed: Tensor | None = None  # the rows on which the attack believes that it has won
    found_by: list[str] = field(default_factory=list)  # the stage that found each row's point
    cost: dict[str, int] = field(default_factory=dict)  # model passes per stage, in order
    findings: list[Finding] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Counter)
    budgets: Tensor | None = None  # those that the points belong to, if the attack chose its own

    def as_images(self, region: Region) -> tuple[Tensor, list[Finding]]:
        """The images, held to the threat, and the findings. Only clipping a point may let energy out of a band."""
        region = region if self.budgets is None else region.with_budgets(self.budgets.minimum(region.budgets()))
        images = self.images if self.points is None else region.render(self.points.detach())
        assert images is not None
        images = images.detach().to(region.clean)
        held, outside = region.held(images, (region.strict or self.points is None) and not region.levels)
        if not outside.any():
            return held, list(self.findings)
        sizes = region.norm.size(images - region.clean)[outside].nan_to_num(torch.inf)
        text = (
            f"The attack returned {int(outside.sum())} of {len(images)} images outside the budget, the pixel range or "
            f"the band, at distances up to {float(sizes.max()):.3g}. Each was moved to the nearest allowed image "
            "before it was judged. Give the attack the same threat."
        )
        # What is left of an image from far outside the threat says little about the attack, or the model.
        far = bool((sizes > 2 * region.budgets()[outside]).any())
        return held, [*self.findings, Finding("outside_threat", text, inconclusive=far)]

    def as_points(self, region: Region) -> tuple[Tensor, list[Finding]]:
        images, findings = self.as_images(region)
        return images - region.clean if self.points is None else region.project(self.points.clone()), findings


@dataclass
class Found:
    """The best point per row so far, and its margin."""

    point: Tensor
    margin: Tensor

    @classmethod
    def nothing(cls, problem: Problem) -> "Found":
        clean = problem.region.clean
        return cls(torch.zeros_like(clean), clean.new_full((len(clean),), torch.inf))

    def record(self, rows: Tensor, point: Tensor, margin: Tensor) -> None:
        """Keep the points that beat their row's best. No row may be named twice."""
        better = (margin < self.margin[rows]).nonzero()[:, 0]
        self.point.index_copy_(0, rows[better], point.index_select(0, better))
        self.margin[rows[better]] = margin[better].to(self.margin)

    def outcome(self, problem: Problem) -> Outcome:
        return Outcome(self.point, claimed=problem.fooled(self.margin) if problem.retire else None)


class Attack(ABC):
    """An attack holds no model and no budget: both come with the problem."""

    spec: str
    files: tuple[Path, ...] = ()  # that it reads
    needs_gradients = True
    uses_gradients = True  # if there are any
    adaptive = False  # it chooses among the problem's views itself, and goes on until more effort stops paying
    own_budget = False  # it finds one itself, or has its own, so a search for distances runs it only once

    def __repr__(self) -> str:
        return getattr(self, "spec", type(self).__name__)

    @abstractmethod
    def run(self, problem: Problem) -> Outcome: ...

    def named_like(self, other: "Attack") -> "Attack":
        """For an attack that runs in another's place, and is reported under its name."""
        object.__setattr__(self, "spec", repr(other))
        return self

    def is_users(self) -> bool:
        """Whether it runs code or reads images from outside the package."""
        return not is_ours(self)

    def for_data(self, data: Data) -> "Attack":
        return self

    def for_transfer(self) -> "Attack":
        """What to run when another model, or none, will judge the images."""
        return self

    def for_queries(self, queries: int) -> "Attack | None":
        """What to run when the model may be asked only so often about each image. None if it must be seen into."""
        if self.needs_gradients or (self.uses_gradients and not self.is_users()):
            return None
        if not hasattr(self, "queries") or self.is_users():
            return self
        attack = copy.copy(self)
        object.__setattr__(attack, "queries", min(self.queries, queries))
        return attack

    def for_distances(self) -> "Attack | None":
        """What finds each image's least distance in one run. With None, this attack is run at budget after budget."""
        return self if self.own_budget else None

    def shared_loss(self) -> Loss | None:
        """The loss of its first probe, if that is at the clean images and so the same in every band and budget."""
        return None

    def estimate(self) -> int:
        """Roughly the model passes per image, if none is fooled early."""
        return int(getattr(self, "queries", 0))


class Walk:
    """The rows that an iterative attack still works on, with whatever it remembers about each."""

    def __init__(self, problem: Problem, point: Tensor) -> None:
        self.problem, self.point, self.step = problem, point, 0
        self.rows = torch.arange(len(problem), device=point.device)
        self.state: dict[str, Tensor] = {}
        self.found = Found.nothing(problem)

    def __len__(self) -> int:
        return len(self.rows)

    def visit(self, margin: Tensor) -> Tensor | slice:
        """Record the current point and retire fooled rows where that is sound. Returns the rows that go on."""
        self.found.record(self.rows, self.point, margin)
        return self.drop(self.problem.fooled(margin)) if self.problem.retire else slice(None)

    def drop(self, done: Tensor) -> Tensor | slice:
        if not done.any():
            return slice(None)
        going_on = (~done).nonzero()[:, 0]
        self.problem, self.point, self.rows = self.problem[going_on], self.point[going_on], self.rows[going_on]
        self.state = {name: value[going_on] for name, value in self.state.items()}
        return going_on
