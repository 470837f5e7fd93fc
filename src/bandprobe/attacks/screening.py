"""Choosing the (image, rival class) pairs that are worth a search, from a linear model of each.

A pair's *fall* is how far one full step would lower the gap between the label and the rival, were the model linear.
A search gets a multiple of that, its *yield*, which is measured as the pairs are searched and not assumed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle, input_gradient
from bandprobe.attacks.steppers import Fixed
from bandprobe.core.rows import slices, spread_out

STAGE = "linear steps"
RIVALS = 9
# A pair is searched if its gap is within so many falls, at first. Less saves passes, and leans more on `widen`.
FIRST_REACH = 1.5
SAFETY = 1.15  # by which the reach stays beyond the yields that were seen
NEARLY_LINEAR = 1.35  # with no larger yields the later checks are smaller. More risks missing a rough model
HOPELESS = 3.0  # with such yields the linear model says nothing, and every pair is searched
ALWAYS = 2  # rivals that every image gets linearised
UNSEEN = 1.5  # a further rival's fall may be at least so many times theirs
SURE, LIKELY = 0.6, 0.9  # with a gap of fewer falls, the step itself may well win, and needs no gradient at its end
MOSTLY = 0.6  # with such a share of a batch, its other rivals wait for the outcome. Weak models end there
AUDITED = 8  # images out of reach that are searched all the same, to show what is missed
_MEASURE = GradientAttack(0, Fixed(0))


@dataclass
class Pairs:
    rows: Tensor
    aims: Tensor
    points: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: Tensor | slice) -> "Pairs":
        return Pairs(self.rows[kept], self.aims[kept], self.points[kept])

    @classmethod
    def joined(cls, parts: list["Pairs"]) -> "Pairs":
        return cls(*(torch.cat([getattr(each, name) for each in parts]) for name in ("rows", "aims", "points")))


class Screen:
    """Tables of (images, rivals), with the rivals in the order of their logits."""

    def __init__(self, campaign: Campaign, view: Oracle | None, stage: str | None) -> None:
        self.campaign, self.view, self.stage = campaign, view, stage or STAGE
        criterion, logits = campaign.problem.criterion, campaign.clean_logits
        self.rivals = criterion.rivals(logits, RIVALS)
        gaps = [-losses.margin(logits, campaign.problem.aimed(aims).criterion) for aims in self.rivals.T]
        self.gaps = torch.stack(gaps, 1).to(campaign.scale).nan_to_num(torch.inf, torch.inf)
        self.falls = torch.zeros_like(self.gaps)
        self.known, self.searched = (torch.zeros_like(self.gaps, dtype=torch.bool) for _ in range(2))
        self.reach = torch.full_like(campaign.scale, FIRST_REACH)
        self.audited = False

    def pairs(self) -> Iterator[Pairs]:
        """Those that have come within reach, a few batches at a time, each after its first step."""
        campaign, size = self.campaign, 4 * (self.view or self.campaign.problem.oracle).limit.size
        rows = (wanted := self._wanted()).any(1).nonzero()[:, 0]
        # Images that need as many gradients share a forward pass.
        rows = rows[wanted[rows].sum(1).argsort(descending=True, stable=True)]
        for some in slices(len(rows), size):
            if not campaign.can_afford((2 + int(wanted[rows[some]].sum(1).max())) * len(rows[some])):
                self.searched[:], self.known[:] = True, True
                return
            with campaign.charging(self.stage):
                pairs, first = self._linearised(rows[some], wanted[rows[some]])
            campaign.attempt(self.stage, _MEASURE, first.rows, None, first.points, view=self.view, coarse=True)
            yield pairs[~campaign.done[pairs.rows]]
        if not self.audited:
            self.audited, rows = True, (~self.searched.any(1) & ~campaign.done).nonzero()[:, 0]
            rows = spread_out(rows, AUDITED)
            nearest = (self.gaps[rows] / self.falls[rows]).nan_to_num(torch.inf).argmin(1)
            yield Pairs(rows, self.rivals[rows, nearest], campaign.found.point[rows])

    def widen(self) -> bool:
        """Sets the reach by the yields so far. Returns whether that leaves more pairs to search."""
        campaign = self.campaign
        # A win ends its search, so it shows no more than the yield that it took.
        yields = ((self.gaps - campaign.found.margin.clamp_min(0)[:, None]) / self.falls).where(self.known, torch.inf)
        yields = yields.nan_to_num(0.0, HOPELESS, 0.0).amin(1).clamp(0, HOPELESS)
        if not len(seen := yields[self.known.any(1)]):
            return False
        # One image may be odd. Two say something about the model.
        common = float(seen.topk(min(2, len(seen))).values[-1])
        # The less linear a model is, the further its rare pairs outdo the others.
        self.reach = self.reach.maximum(SAFETY * yields).clamp_min(common * max(SAFETY, common))
        self.reach[self.reach >= HOPELESS] = torch.inf
        campaign.nearly_linear = common < NEARLY_LINEAR and float(seen.median()) > 0.4
        return bool(self._wanted().any())

    def _wanted(self) -> Tensor:
        """The pairs to linearise now: the likeliest rivals, and then those that their falls put within reach."""
        falls, seen = self.falls, self.known.any(1)
        if seen.any():
            # The likeliest rivals may be so like the label that their falls are unusually small.
            usual = self.falls[:, :ALWAYS].amax(1, keepdim=True)
            usual = usual.clamp_min(usual[seen].median())
            excess = (self.falls / usual)[:, ALWAYS:][self.known[:, ALWAYS:]].nan_to_num(0.0)
            unseen = max(UNSEEN, float(excess.quantile(0.98))) if len(excess) else UNSEEN
            falls = falls.where(self.known, (unseen * usual).maximum(SAFETY * falls.amax(1, keepdim=True)))
        wanted = self._within_reach(self.gaps, falls, self.reach) & ~self.searched & seen[:, None]
        wanted[:, :ALWAYS] |= ~self.known[:, :ALWAYS] & self.gaps[:, :ALWAYS].isfinite()
        wanted[:, 0] |= ~seen
        return wanted & ~self.campaign.done[:, None]

    @staticmethod
    def _within_reach(gaps: Tensor, falls: Tensor, reach: Tensor) -> Tensor:
        return ((gaps <= reach[:, None] * falls) | reach.isinf()[:, None]) & gaps.isfinite()

    def _linearised(self, rows: Tensor, wanted: Tensor) -> tuple[Pairs, Pairs]:
        """The wanted pairs that are within reach, and each new image's first step if no search will measure it."""
        problem, fresh = self.campaign.problem, ~self.known[rows, 0]
        oracle = self.view or self.campaign.coarse
        order = wanted.to(torch.uint8).argsort(dim=1, descending=True, stable=True)

        def work(some: slice) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
            part, counts, results = problem[rows[some]], wanted[some].sum(1), []
            region, inputs = part.region, part.region.clean.detach().requires_grad_()
            with torch.enable_grad():
                logits = oracle.classify(inputs, part.draws.fork("linear"))
            for number, places in enumerate(order[some].T[: int(counts.max())]):
                with torch.enable_grad():
                    total = losses.margin(logits, part.aimed(self.rivals[rows[some], places]).criterion).sum()
                gradient, asked = input_gradient(total, inputs, again=True), (counts > number).nonzero()[:, 0]
                step = region[asked].along(gradient := gradient[asked], region[asked].eps)
                fall = torch.linalg.vecdot(gradient.flatten(1), region[asked].change(step).flatten(1))
                results.append((asked + some.start, places[asked], step, fall))
                sure = self.gaps[rows[some][asked], places[asked]] < SURE * fall
                if not number and (sure & fresh[some]).float().mean() > MOSTLY:
                    break
            return results

        parts = [each for batch in oracle.limit.map(work, len(rows)) for each in batch]
        own, places, steps, falls = map(torch.cat, zip(*parts, strict=True))
        images, falls = rows[own], falls.clamp_min(0).to(self.falls)
        self.falls[images, places], self.known[images, places] = falls, True
        gaps = self.gaps[images, places]
        near = self._within_reach(gaps[:, None], falls[:, None], self.reach[images])[:, 0]
        self.searched[images, places] = near
        pairs = Pairs(images, self.rivals[images, places], steps)
        nearest = (self.gaps / self.falls).nan_to_num(1e30).where(self.known, torch.inf)[images].argmin(1) == places
        return pairs[near], pairs[fresh[own] & nearest & (~near | (gaps < LIKELY * falls))]
