"""The smallest win so far for each image, in a search for distances."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from bandprobe.attacks.problem import Evidence, Outcome, Problem
from bandprobe.core.findings import Finding
from bandprobe.core.rows import per_row

DRAWS, DRAWS_OF_AVERAGE = 15, 3  # of a random model, most of which a win must fool
# A win must be this far past the boundary, in shares of the largest logit, to survive in another batch.
ROUNDING = 2e-6
WIDENING = 3  # by which the steps along a ray grow, until it crosses the boundary
MAX_TRIES = 16  # along one ray


class Wins:
    """A point belongs to its budget, since in a clipped band the two together make the image."""

    def __init__(self, problem: Problem, blind: bool = False, passes_per_image: int | None = None) -> None:
        self.allowance = None if passes_per_image is None else passes_per_image * len(problem)
        self.blind = blind  # the gradients come from another model than the judge
        self.problem = replace(problem, views={}, starts={}, at_clean=None)
        clean = problem.region.clean
        self.point, self.budget = torch.zeros_like(clean), clean.new_zeros(len(clean))
        self.size = torch.full_like(self.budget, torch.inf)
        self.found_by = [""] * len(clean)
        self.spent: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self.evidence: Evidence = Counter()
        self.stage, self.asked = "", 0

    def everyone(self) -> Tensor:
        return torch.arange(len(self.size), device=self.size.device)

    def part(self, rows: Tensor, budgets: Tensor) -> Problem:
        part = self.problem[rows]
        return replace(part, region=part.region.with_budgets(budgets.clamp_max(part.region.diameter())))

    def outcome(self) -> Outcome:
        """A win beyond the problem's own budget is cut down to that, and not claimed."""
        region, point = self.problem.region, self.point
        inside = self.size <= region.budgets()
        if len(rows := (~inside & self.size.isfinite()).nonzero()[:, 0]):
            point = point.index_copy(0, rows, region[rows].project(point[rows]))
        cost = dict(self.spent)
        return Outcome(point, None, inside, self.found_by, cost, self.findings, self.evidence, budgets=self.budget)

    def may_go_on(self) -> bool:
        """Whether there are passes left to begin another stage with."""
        if self.allowance is None or self.spent.total() < self.allowance:
            return True
        self.findings.append(Finding("out_of_passes", "The pass budget ran out before the search had finished.", True))
        return False

    @contextmanager
    def charging(self, stage: str) -> Iterator[None]:
        """Put the passes and the wins down to this stage."""
        self.stage, before = stage, self.problem.oracle.passes.total()
        yield
        self.spent[stage] += self.problem.oracle.passes.total() - before

    def record(self, rows: Tensor, point: Tensor, budgets: Tensor) -> None:
        """These points are wins. Rows may repeat."""
        region = self.part(rows, budgets).region
        sizes = region.norm.size(region.render(point) - region.clean)
        least = self.size.scatter_reduce(0, rows, sizes, "amin")
        better = ((sizes == least[rows]) & (sizes < self.size[rows])).nonzero()[:, 0]
        chosen = dict(zip(rows[better].tolist(), better.tolist(), strict=True))  # one for each image, if they tie
        better = rows.new_tensor(list(chosen.values()))
        self.size, self.point[rows[better]], self.budget[rows[better]] = least, point[better], budgets[better]
        for row in chosen:
            self.found_by[row] = self.stage

    def test(self, rows: Tensor, point: Tensor, budgets: Tensor) -> Tensor:
        """Ask the real model about these points, and record those that win."""
        won = self.ask(rows, point, budgets)
        self.record(rows[won], point[won], budgets[won])
        return won

    def ask(self, rows: Tensor, point: Tensor, budgets: Tensor) -> Tensor:
        part, self.asked = self.part(rows, budgets), self.asked + 1
        judge, images = part.judge or part.oracle, part.region.render(point)
        count = (DRAWS_OF_AVERAGE if part.oracle.averages else DRAWS) if judge.random else 1
        votes = torch.zeros_like(budgets)
        for draw in range(count):
            logits = judge.logits(images, part.draws.fork("test", self.asked, draw))
            votes += part.criterion.margin(logits) < -ROUNDING * logits.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
        return votes > count / 2

    def along_rays(self, rows: Tensor, point: Tensor, budgets: Tensor, step: float, tolerance: float) -> None:
        """Scale each point to where it crosses the boundary, which is thought to be within a share `step` of it."""
        if not len(rows):
            return
        factor, stride = torch.ones_like(budgets), torch.full_like(budgets, step)
        lost, won = torch.zeros_like(budgets), torch.full_like(budgets, torch.inf)
        region, going = self.problem.region, torch.arange(len(rows), device=rows.device)
        size = region.norm.size(self.part(rows, budgets).region.render(point) - region.clean[rows])
        for number in range(1 if region.norm.discrete else MAX_TRIES):
            part = self.part(rows[going], budgets[going] * factor[going]).region
            scaled = part.project(point[going] * per_row(factor[going], point)) if number else point
            wins = self.test(rows[going], scaled, part.budgets())
            won[going[wins]], lost[going[~wins]] = factor[going[wins]], factor[going[~wins]]
            outwards = torch.where(won.isinf(), lost * (1 + stride), won / (1 + stride))
            factor = torch.where(won.isinf() | (lost == 0), outwards, (lost * won).sqrt())
            stride *= WIDENING
            # A ray is left once it could only win further out than the image's best.
            open_ = (won > lost * (1 + 1.01 * tolerance)) & (lost * size * (1 + tolerance / 2) < self.size[rows])
            if not len(going := (open_ & (size > 0) & (lost * size < region.diameter())).nonzero()[:, 0]):
                break
