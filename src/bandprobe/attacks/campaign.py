"""The state of an `auto` run on one batch: the best point per image, who found it, and what it cost."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from bandprobe.attacks.problem import Attack, Evidence, Found, Oracle, Outcome, Problem
from bandprobe.core.findings import Finding

# How many draws of a random model judge a candidate. An average over many draws is steadier, and needs fewer.
CHECK_DRAWS, CHECK_DRAWS_OF_AVERAGE = 6, 2
CONFIRMING_DRAWS = 24
FEW_LEFT = 0.04
COARSE_IMAGES = 24
# On a nearly linear model, samples have their usual size from so many images, and never less than this share of it.
FULL_SAMPLES, LEAST_SHARE = 2000, 0.3


class Search(Protocol):
    def search(self, problem: Problem, start: Tensor | None = None) -> Found: ...

    def cost(self) -> int:
        """Model passes per row and draw, at most."""


class Campaign:
    def __init__(self, problem: Problem, passes_per_image: int | None = None) -> None:
        self.problem, self.random = replace(problem, views={}, starts={}, at_clean=None), problem.oracle.random
        self.found = Found.nothing(problem)
        self.done = torch.zeros_like(self.found.margin, dtype=torch.bool)
        self.spread = torch.zeros_like(self.found.margin)  # of the best margin, over a random model's draws
        self.stages: list[str] = []
        self.found_by = torch.zeros_like(self.found.margin, dtype=torch.long)  # an index into `stages`
        self.spent: Counter[str] = Counter()
        self.tries: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self.evidence: Evidence = Counter()
        self.searched: set[str] = set()  # the views that have had a whole search
        self.second_opinions: dict[str, str] = {}  # the stages that do not follow the best gradient, with their views
        self.nearly_linear = False  # its gradient foretold what searches then found, so smaller checks will do
        self.allowance = None if passes_per_image is None else passes_per_image * len(problem)

        with self.charging("probes"):
            self.clean_logits = self.coarse.logits(problem.region.clean, problem.draws.fork("clean"))
        margin = problem.criterion.margin(self.clean_logits)
        # Margins are compared in this unit. The floor keeps images that start at the boundary from looking remote.
        self.scale = margin.abs() + 0.1 * margin.abs().median() + 1e-12
        for stage, points in problem.starts.items():
            self.offer(stage, rows := self.survivors(), points[rows])

    def outcome(self) -> Outcome:
        found_by = [self.stages[index] for index in self.found_by.tolist()] if self.stages else []
        # A doubt is about the survivors, and says little if there are hardly any.
        findings = [each for each in self.findings if each.code == "outside_threat" or not self.few_left()]
        return Outcome(self.found.point, None, self.done, found_by, dict(self.spent), findings, self.evidence)

    def take_over(self, other: "Campaign") -> None:
        """Go on from where another campaign on the same images ended."""
        self.found, self.found_by, self.stages, self.second_opinions = (
            other.found,
            other.found_by,
            other.stages,
            other.second_opinions,
        )
        self.spent.update(other.spent)
        self.findings += other.findings
        self.evidence.update(other.evidence)
        self.searched |= other.searched

    def few_left(self) -> bool:
        """With so few survivors, no better attack could lower the figure by much."""
        left = self.expected_survivors() if self.random else len(self.survivors())
        return left <= max(0.5, FEW_LEFT * len(self.problem))

    def sampled_share(self) -> float:
        """Of their usual size, for the samples that test the search."""
        return min(1.0, max(LEAST_SHARE, len(self.problem) / FULL_SAMPLES)) if self.nearly_linear else 1.0

    def count(self, check: str, hits: int, images: int) -> None:
        self.evidence.update({(check, True): hits, (check, False): images - hits})

    def count_views(self) -> None:
        """Enter each view in the evidence, with the images that it broke."""
        best = self.problem.oracle.name
        views = [
            self.second_opinions.get(self.stages[index], best)
            for index in self.found_by[self.found.margin < 0].tolist()
        ]
        for view in dict.fromkeys([best, *self.second_opinions.values()]):
            self.count(f"Broken through {view or 'scores alone'}", views.count(view), len(self.problem))

    def survivors(self) -> Tensor:
        return (~self.done).nonzero()[:, 0]

    def distance(self, rows: Tensor) -> Tensor:
        """How much of its clean margin each image has left, allowing for a random model's spread."""
        return (self.found.margin[rows] - 2 * self.spread[rows]) / self.scale[rows]

    def expected_survivors(self) -> float:
        return float(torch.special.ndtr(self.found.margin / (self.spread + 1e-12)).sum())

    def attempt(
        self,
        stage: str,
        search: Search,
        rows: Tensor,
        aims: Tensor | None = None,
        start: Tensor | None = None,
        draws: int = 1,
        view: Oracle | None = None,
        coarse: bool = False,
    ) -> Found:
        """Run a search on rows, which may repeat, and keep each image's best point. `draws` is for random models."""
        self.tries[stage] += 1
        part = self.problem[rows].fork(stage, self.tries[stage])
        part = replace(part, draws=part.draws.split(torch.arange(len(rows), device=rows.device)))
        part = part if aims is None else part.aimed(aims)
        oracle = view or (self.coarse if coarse else part.oracle)
        oracle = replace(oracle, classify=oracle.sketch or oracle.classify, draws=draws if self.random else 1)
        part = replace(part, oracle=oracle, retire=part.retire and oracle.judges and not oracle.sketch)
        if not len(rows) or not self.can_afford(len(rows) * search.cost() * oracle.draws):
            return Found(Found.nothing(part).point if start is None else start, self.found.margin[rows])
        with self.charging(stage):
            result = search.search(part, start)
            if coarse and view is None and len(near := self._near_misses(result, oracle)):
                result.margin[near] = self.problem[rows[near]].margin(result.point[near]).to(result.margin)
            return self._record(stage, rows, part, result, measured=part.retire and view is None)

    @functools.cached_property
    def coarse(self) -> Oracle:
        """The oracle's quicker form, if it has one and the images are enough to repay making it."""
        oracle = self.problem.oracle
        return (oracle.coarse and len(self.problem) >= COARSE_IMAGES and oracle.coarse()) or oracle

    @staticmethod
    def _near_misses(result: Found, oracle: Oracle) -> Tensor:
        """The rows that seem fooled, but by too little to go by this oracle's word."""
        return ((result.margin < 0) & (result.margin >= -oracle.slack)).nonzero()[:, 0]

    def offer(self, stage: str, rows: Tensor, point: Tensor) -> None:
        """Consider points that were found some other way."""
        if len(rows):
            with self.charging(stage):
                self._record(stage, rows, self.problem[rows].fork(stage), Found(point, self.found.margin[rows]), False)

    def confirm(self, rows: Tensor) -> None:
        """Measure a random model's best points afresh, and reopen the images that were only fooled by luck."""
        oracle = self.problem.oracle
        draws = CONFIRMING_DRAWS // (4 if oracle.averages else 1)
        part = replace(self.problem[rows], oracle=replace(oracle, draws=draws))
        self.tries["confirming"] += 1
        with self.charging("probes"):
            margins = part.margins(self.found.point[rows], f"confirm {self.tries['confirming']}").to(self.spread)
        self.found.margin[rows], self.spread[rows] = margins.mean(0), margins.std(0)
        self.done[rows] = self.problem.fooled(margins.amax(0))

    def _record(self, stage: str, rows: Tensor, part: Problem, result: Found, measured: bool) -> Found:
        spread = torch.zeros_like(result.margin)
        if not measured:
            oracle = self.problem.oracle
            draws = (CHECK_DRAWS_OF_AVERAGE if oracle.averages else CHECK_DRAWS) if self.random else 1
            margins = replace(part, oracle=replace(oracle, draws=draws)).margins(result.point, "check")
            result = Found(result.point, margins.mean(0).to(result.margin))
            if self.random:
                # A few draws may agree by luck, so no row counts as steadier than the typical one.
                spread = margins.std(0).to(spread)
                spread = spread.clamp_min(spread.median())
        if stage not in self.stages:
            self.stages.append(stage)
        # The best attempt per image: sort by margin, and take each image's first.
        order = result.margin.argsort(stable=True)
        order = order[rows[order].argsort(stable=True)]
        best = order[torch.cat([rows.new_ones(1, dtype=torch.bool), rows[order].diff() != 0])]
        best = best[result.margin[best] < self.found.margin[rows[best]]]
        images = rows[best]
        # A random model's image keeps the name of the stage that first tipped it, not of one that polished it.
        self.found_by[images[self.found.margin[images] >= 0]] = self.stages.index(stage)
        self.found.point[images], self.found.margin[images] = result.point[best], result.margin[best]
        self.spread[images] = spread[best]
        self.done[images] = self.problem.fooled(self.found.margin + 3 * self.spread)[images]
        return result

    @contextmanager
    def charging(self, stage: str) -> Iterator[None]:
        before = self.problem.oracle.passes.total()
        yield
        self.spent[stage] += self.problem.oracle.passes.total() - before

    def can_afford(self, passes: int) -> bool:
        if self.allowance is None or self.spent.total() + passes <= self.allowance:
            return True
        self.doubt("out_of_passes", "The pass budget ran out before the search had finished.")
        return False

    def doubt(self, code: str, reason: str) -> None:
        """Note a reason why the figure may still be too high."""
        self.findings.append(Finding(code, reason, inconclusive=True))


class InEveryView(Attack):
    """Runs an attack on the model, and then on each further view of it for the images that stood."""

    def __init__(self, attack: Attack, spec: str) -> None:
        self.attack, self.spec = attack, spec

    def run(self, problem: Problem) -> Outcome:
        campaign = Campaign(problem)
        for view, oracle in {"": problem.oracle, **problem.views}.items():
            stage, rows = f"{self.spec} on {view}" if view else self.spec, campaign.survivors()
            if not len(rows):
                break
            part = replace(campaign.problem[rows], oracle=oracle, retire=problem.retire and oracle.judges)
            with campaign.charging(stage):
                outcome = self.attack.run(part)
            points, findings = outcome.as_points(part.region)
            campaign.findings += findings
            campaign.offer(stage, rows, points)
        return campaign.outcome()


class Strictly(Attack):
    """An attack that is held strictly to its band, though the threat would allow what clipping leaks."""

    def __init__(self, attack: Attack) -> None:
        self.attack, self.spec, self.needs_gradients, self.adaptive = (
            attack,
            attack.spec,
            attack.needs_gradients,
            attack.adaptive,
        )

    def for_distances(self) -> Attack | None:
        return (inner := self.attack.for_distances()) and Strictly(inner)

    def run(self, problem: Problem) -> Outcome:
        region = problem.region.strictly()
        outcome = self.attack.run(replace(problem, region=region, starts={}))
        # The search that follows, in all that the threat allows, has the last word on the evidence.
        return replace(outcome, points=None, images=outcome.as_images(region)[0], findings=[], evidence=Counter())
