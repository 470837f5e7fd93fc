"""What a verdict must show to count as conclusive. Each check is made on a sample, and the real model scores it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.campaign import Campaign
from bandprobe.attacks.halving import Search
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.attacks.square import Square
from bandprobe.attacks.stages import STEADYING
from bandprobe.attacks.steppers import Cosine
from bandprobe.core.rows import choose, spread_out

MOST, FEWEST = 24, 3  # images in a sample
QUERIES, BISECTIONS = 40, 8
DRAWS = 4  # of a random model, for each measurement
DELIVERED = 1 / 3  # of the fall in the margin that the gradient predicts, how much the search must have found
STEPS, EXPLAINED = 12, 0.7  # how many random steps a guessed gradient must predict, and how well
ASTRAY = 0.4  # of its clean margin, how much a view may have left, or have overshot, at the real boundary
ASTRAY_IF_OVERRULED = 0.05  # another classifier for the same task passes the usual test
AGREEING = 0.7  # the share of survivors on which a view must pass that test, unless its gradient is the true one
MAX_VIEWS = 4  # that are examined in search of a sound one
MATERIAL = 0.15  # a share of the breaks
LONG_TRY = GradientAttack(25, Cosine(0.6), STEADYING)
HUGE = 0.5  # the largest budget that is tried, per pixel value
SETTLE = "A differentiable imitation of the model, given as surrogate, or an attack of your own would settle it."

# The rows of the table of evidence.
WHOLE, NOISE, ONE_STEP = "Broken by the whole attack", "Broken by random noise", "Broken by one step"
BLACK_BOX = f"Broken by {QUERIES} queries with no gradient"
PREDICTED = "Survivors whose margin fell as the gradient predicts"
AGREED = "Survivors whose boundary the attacker's view puts where the judge does"
WIDER = "Survivors broken by a larger budget"
EFFORT = "Survivors broken by the last doubling of effort"


def gather(campaign: Campaign, views: Mapping[str, Oracle], size: int | None = None) -> None:
    """Fills in the table of evidence from a sample of `size` images, and notes each doubt that it raises."""
    oracle, count = campaign.problem.oracle, len(campaign.problem)
    size = size or (FEWEST if oracle.costly else max(FEWEST, round(campaign.sampled_share() * min(MOST, count // 8))))
    if campaign.few_left():
        return
    if not oracle.differentiable:
        text = "The model has no gradient, and a search by scores alone misses many weak images."
        campaign.doubt("no_gradient", f"{text} {SETTLE}")
    _compare_weaker_attacks(campaign, spread_out(torch.arange(count, device=campaign.done.device), size))
    standing = (campaign.found.margin >= 0).nonzero()[:, 0]
    if oracle.differentiable and len(standing):
        _check_views(campaign, standing, max(FEWEST, size // 2), [each for each in views.values() if each.judges])
    _check_breaks(campaign, views)


def _real(campaign: Campaign, rows: Tensor) -> Problem:
    part = campaign.problem[rows]
    return replace(part, oracle=replace(part.judge or part.oracle, draws=DRAWS if campaign.random else 1), retire=False)


def _viewed(campaign: Campaign, rows: Tensor, view: Oracle) -> Problem:
    """With the view's own scores, which nothing makes agree with the judge."""
    oracle = replace(view, classify=view.guide or view.classify, draws=min(view.draws, DRAWS))
    return replace(campaign.problem[rows], oracle=oracle, retire=False)


def _compare_weaker_attacks(campaign: Campaign, rows: Tensor) -> None:
    """Noise, one step and a short black-box search must break nothing that the whole attack does not."""
    real, view = _real(campaign, rows), _viewed(campaign, rows, campaign.problem.oracle)
    region, stood = real.region, campaign.found.margin[rows] >= 0
    if not campaign.can_afford(len(rows) * (QUERIES + 8 * real.oracle.draws)):
        return
    with campaign.charging("evidence"):
        points = {NOISE: region.random_point(real.draws.fork("noise"), full=True)}
        if view.oracle.differentiable:
            gradient = view.probe(torch.zeros_like(region.clean), losses.log_odds).gradient
            points[ONE_STEP] = region.project(region.steepest(gradient) * region.eps)
        points[BLACK_BOX] = (
            Square(QUERIES, 0.2, 4 if campaign.nearly_linear else 1)
            .search(replace(real, oracle=real.oracle.held(), retire=True))
            .point
        )
        won = {name: real.margin(point, name) < 0 for name, point in points.items()}
    campaign.count(WHOLE, int((~stood).sum()), len(rows))
    for name, wins in won.items():
        campaign.count(name, int(wins.sum()), len(rows))
        campaign.offer("evidence", rows[wins & stood], points[name][wins & stood])
    if int((stood & (campaign.found.margin[rows] < 0)).sum()) > max(1 + campaign.random, MATERIAL * len(rows)):
        campaign.doubt(
            "weaker_attack_wins", f"Far weaker attacks broke images that the whole attack had left. {SETTLE}"
        )


def _check_breaks(campaign: Campaign, views: Mapping[str, Oracle]) -> None:
    """If no one gradient finds nearly all the breaks, there are likely more that nothing here found."""
    broken = (campaign.found.margin < 0).nonzero()[:, 0]
    finders = [campaign.second_opinions.get(campaign.stages[index]) for index in campaign.found_by[broken].tolist()]
    late = Counter(filter(None, finders))
    material = max(2, MATERIAL * len(broken), 0.03 * len(campaign.problem))
    if not campaign.problem.oracle.differentiable or late.total() <= material:
        return
    # A view that came second may be the complete one, if it also breaks what the first did.
    name, count = late.most_common(1)[0]
    rows = spread_out(broken[torch.tensor([each is None for each in finders], device=broken.device)], MOST // 2)
    if name in views and late.total() - count <= material:
        with campaign.charging("evidence"):
            point = LONG_TRY.search(_viewed(campaign, rows, views[name])).point if len(rows) else None
            if point is None or (_real(campaign, rows).margin(point, "complete") < 0).float().mean() >= 1 - MATERIAL:
                return
    text = f"Other views, or a search by scores, broke {late.total()} images that the best gradient had left."
    campaign.doubt("no_complete_view", f"{text} {SETTLE}")


@dataclass
class Soundness:
    """Per survivor of a sample, whether a view passes each test."""

    predicted: Tensor
    falls: Tensor
    agrees: Tensor  # for those that fall
    needed: float = 0.5  # the share of those that must agree

    def doubts(self) -> list[tuple[str, str]]:
        failed = {
            "poor_gradient": self.predicted.float().mean() < 0.5,
            "withstands_any_budget": int((~self.falls).sum()) > max(1, len(self.falls) // 4),
            "view_disagrees": len(self.agrees) and self.agrees.float().mean() < self.needed,
        }
        return [(code, f"{_DOUBTS[code]} {SETTLE}") for code, fails in failed.items() if fails]


_DOUBTS = {
    "poor_gradient": "Over a step of the budget's size, the model does not change as its best gradient predicts.",
    "withstands_any_budget": "Images withstood even a huge budget, so the search is blind.",
    "view_disagrees": "The scores that guided the attack do not tell where the model's decision boundary lies.",
}


def _check_views(campaign: Campaign, standing: Tensor, size: int, others: list[Oracle]) -> None:
    """One view must be sound, and must have been searched in full."""
    found: list[Soundness] = []
    for view in sorted([campaign.problem.oracle, *others], key=lambda each: each.echoes)[:MAX_VIEWS]:
        # A view of some other classifier passes on a few images by luck.
        rows = spread_out(standing, size if view.exact or view.costly or campaign.random else MOST)
        if not campaign.can_afford(len(rows) * 80 * min(view.draws, DRAWS)):
            return
        with campaign.charging("evidence"):
            found.append(_soundness(campaign, rows, view))
        if not found[-1].doubts():
            if view is not campaign.problem.oracle and view.name not in campaign.searched:
                Search(campaign, view, f"steps on {view.name}").run()
            break
    best = min(found, key=lambda each: len(each.doubts()))
    for name, passed in ((PREDICTED, best.predicted), (WIDER, best.falls), (AGREED, best.agrees)):
        campaign.count(name, int(passed.sum()), len(passed))
    for code, text in best.doubts():
        campaign.doubt(code, text)


def _soundness(campaign: Campaign, rows: Tensor, oracle: Oracle) -> Soundness:
    view, real = _viewed(campaign, rows, oracle), _real(campaign, rows)
    region, origin = view.region, torch.zeros_like(view.region.clean)
    probe = view.probe(origin, losses.margin, "slope")
    step = region.project(region.steepest(probe.gradient) * region.eps)
    # A noisy gradient overrates its own direction, so a second one rates it.
    slope = view.probe(origin, losses.margin, "again").gradient if campaign.random else probe.gradient
    predicted = (slope * step).flatten(1).sum(1) / view.oracle.draws
    at_best = view.margin(campaign.found.point[rows], "reached")
    reached = torch.minimum(view.margin(step, "reached"), at_best)
    delivered = (predicted > 0) & (probe.margin - reached >= DELIVERED * predicted)

    if oracle.guessed:
        delivered &= _explained(real, slope) >= EXPLAINED

    far, falls = _widened(view, real)
    if not falls.any():
        return Soundness(delivered, falls, falls[:0])
    view, real = (replace(each, region=region.without_band())[falls] for each in (view, real))
    near, far = origin[falls], far[falls]
    for number in range(BISECTIONS):
        right = real.margin(middle := (near + far) / 2, number) >= 0
        near, far = choose(right, middle, near), choose(right, far, middle)
    # Scores that jump at the boundary have much left there. A view of something else is long past it.
    share = ASTRAY_IF_OVERRULED if oracle.overruled else ASTRAY
    allowed = share * torch.maximum(probe.margin, probe.margin.median())[falls] + 2 * campaign.spread[rows][falls]
    # A view that the search has beaten by far, on an image that still stands, misses what protects that image.
    agrees = (view.margin(near, "boundary").abs() <= allowed) & (at_best[falls] >= -allowed)
    return Soundness(delivered, falls, agrees & (not oracle.echoes), 0.5 if oracle.exact else AGREEING)


def _explained(real: Problem, gradient: Tensor) -> Tensor:
    """Per row, the correlation between what random steps do to the real margin and what the gradient predicts.

    A guessed gradient may deliver all that it promises, and still miss most of what moves the model.
    """
    held = replace(real, oracle=replace(real.oracle.held(), draws=real.oracle.draws))
    steps = [real.region.random_point(real.draws.fork("explained", number), full=True) for number in range(STEPS)]
    actual = torch.stack([held.margin(-each) - held.margin(each) for each in steps])
    predicted = torch.stack([(gradient * each).flatten(1).sum(1) for each in steps])
    return torch.cosine_similarity(actual, predicted.to(actual), dim=0, eps=1e-30)


def _widened(view: Problem, real: Problem) -> tuple[Tensor, Tensor]:
    """Wins with no band, at a budget that grows until it could turn any image grey. Returns them, and which are."""
    clean = view.region.clean
    change, rows = torch.zeros_like(clean), torch.arange(len(clean), device=clean.device)
    oracle = replace(view.oracle, classify=view.oracle.sketch or view.oracle.classify, draws=min(view.oracle.draws, 2))
    factor, per_pixel = 1.0, float(torch.as_tensor(view.region.pixel_budget()).max())
    while len(rows) and (factor == 1 or factor * per_pixel < HUGE):
        factor *= 4
        # A sparse step does not grow with the budget by itself.
        attack = GradientAttack(8, Cosine(0.5 * (factor if view.region.norm.sparse else 1)), STEADYING)
        region = view.region[rows].scaled(clean.new_full((len(rows),), factor)).without_band()
        change[rows] = point = attack.search(replace(view[rows], region=region, oracle=oracle)).point
        rows = rows[replace(real[rows], region=region).margin(point, "wider") >= 0]
    return change, torch.ones_like(change[:, 0, 0, 0], dtype=torch.bool).index_fill(0, rows, False)
