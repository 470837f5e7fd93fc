"""`auto` where another model will judge: many small steps, each on one random view of the image and of the network."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.features import STRENGTH, InnerFeatures, strength_of
from bandprobe.attacks.loop import Gradient, GradientAttack
from bandprobe.attacks.losses import log_odds
from bandprobe.attacks.problem import Attack, Outcome, Probe, Problem, Transform, Walk
from bandprobe.attacks.stages import STEADYING, Momentum
from bandprobe.attacks.steppers import Cosine, Fixed
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row
from bandprobe.models.subsets import GAP

PASSES_PER_STEP = 3  # a gradient, and the clean image's features
DEFAULT_PASSES, THOROUGH_PASSES = 50 * PASSES_PER_STEP, 200 * PASSES_PER_STEP
FEWEST_STEPS = 8  # with fewer, random views are mostly noise, and MIM does better
FINISH = 0.1  # the share of the steps that is kept back for images that do not fool the source
STEP = 1.0  # in budgets, over the root of the number of steps. Longer ones reach the ball's edge sooner, and jitter

# How far a linear model says that the budget moves the loss, in spreads of the logits. Up to the first figure the
# source needs the whole budget and gets plain gradients. From the second on it has plenty to spare for other models.
SCARCE, PLENTY = 0.5, 8.0
FAINT = 0.05  # views of less strength change next to nothing, and their passes are better spent on the source

# A view at full strength. Wider ranges transfer further, and need more steps to average out.
DEGREES, ZOOM = 18.0, 1.35
SHIFT, BEND, MESH = 0.15, 0.1, 6  # in half sides: of the whole image, and of each of MESH x MESH points
ROLLED = 0.15  # the share of views that are shifted by any amount, wrapping round
NOISE = 1.0  # in budgets per pixel
DARKEST, BRIGHTEST = 0.6, 1.2
# How much the network is bent: see `Bender`.
SOFTNESS, SKIP = 0.2, 0.7
RIVAL = 0.5  # the weight of the likeliest wrong class against all classes alike. Other models may prefer another


@dataclass(frozen=True)
class RandomView:
    """Adds noise, warps the image and changes its brightness, by as much as the row's strength says."""

    def __call__(self, inner: Gradient, walk: Walk, transforms: tuple[Transform, ...]) -> Probe:
        problem = walk.problem
        draws, strength = problem.draws.fork("view", walk.step), per_row(strength_of(walk), walk.point)
        noise = _either_way(draws.fork("noise"), *walk.point.shape[1:]) * (
            NOISE * strength * problem.region.pixel_budget()
        )
        gain = 1 + strength * (DARKEST - 1 + (BRIGHTEST - DARKEST) * draws.fork("brightness").uniform(1, 1, 1))
        grid = _warp(draws, strength, walk.point.shape[1:])

        def view(images: Tensor, rows: slice) -> Tensor:
            warped = F.grid_sample(images + noise[rows], grid[rows], padding_mode="border", align_corners=False)
            return warped * gain[rows]

        return inner(walk, (*transforms, view))


def _either_way(draws: Draws, *shape: int) -> Tensor:
    return draws.uniform(*shape).mul_(2).sub_(1)


def _warp(draws: Draws, strength: Tensor, shape: torch.Size) -> Tensor:
    """A grid for `grid_sample`. It is worked out on a coarse mesh, between whose points an affine map is exact."""
    channels, height, width = shape
    turn, zoom = (_either_way(draws.fork("turn"), 2, 1, 1) * strength).split(1, 1)
    mirror, roll = draws.fork("choices").uniform(2, 1, 1).split(1, 1)
    cos, sin = (ZOOM**zoom * each(math.radians(DEGREES) * turn) for each in (torch.cos, torch.sin))
    line = torch.linspace(-1, 1, MESH).to(strength)
    x, y = line * (1 - 1 / width), line[:, None] * (1 - 1 / height)  # the centres of the outermost pixels
    # Digits, letters and scans do not mean the same in a mirror, and they are seldom in colour.
    x = torch.where(mirror < strength / 2, -x, x) if channels >= 3 else x
    mesh = torch.cat([cos * x - sin * y * height / width, sin * x * width / height + cos * y], 1)
    shift = _either_way(draws.fork("shift"), 2, 1, 1) * torch.where(roll < ROLLED * strength, 1, SHIFT * strength)
    mesh = mesh + shift + _either_way(draws.fork("bend"), 2, MESH, MESH) * (BEND * strength)
    grid = F.interpolate(mesh, (height, width), mode="bilinear", align_corners=True)
    return grid.sub_(grid.div(2).round_(), alpha=2).permute(0, 2, 3, 1)


def away_from_label(logits: Tensor, criterion: Criterion) -> Tensor:
    """The log-odds, with part of the push towards the likeliest wrong class spread over all classes."""
    if criterion.aims is not None:
        return log_odds(logits, criterion)
    spread = _mean_logit(logits) - criterion.safe(logits).logsumexp(1)
    return RIVAL * log_odds(logits, criterion) + (1 - RIVAL) * spread


def _mean_logit(logits: Tensor) -> Tensor:
    """Without the classes that `among` rules out, which all lie together far below the others."""
    lowest = logits.amin(1, keepdim=True)
    above = logits > lowest
    apart = logits.masked_fill(~above, torch.inf).amin(1, keepdim=True) - lowest >= GAP
    counted = above | ~apart | (above.sum(1, keepdim=True) < 2)
    return logits.masked_fill(~counted, 0).sum(1) / counted.sum(1)


@dataclass(frozen=True, repr=False)
class Transfer(Attack):
    passes: int = DEFAULT_PASSES  # per image and source, forward and backward

    def estimate(self) -> int:
        return self.passes

    def run(self, problem: Problem) -> Outcome:
        # The momentum averages over a random model's draws, as it does over views.
        problem = replace(problem, oracle=replace(problem.oracle, draws=1), retire=False, at_clean=None)
        if (steps := self.passes // PASSES_PER_STEP) < FEWEST_STEPS:
            steps = max(1, self.passes // 2)
            return GradientAttack(steps, Fixed(1 / steps), (Momentum(),)).run(problem)
        strength, point = _strength(problem), torch.zeros_like(problem.region.clean)
        if len(rows := (strength >= FAINT).nonzero()[:, 0]):
            point[rows] = _varied(problem[rows], steps - 1, strength[rows])
        if len(rows := (strength < FAINT).nonzero()[:, 0]):
            point[rows] = _plain(problem[rows], steps - 1)
        return Outcome(point)


def _varied(problem: Problem, steps: int, strength: Tensor) -> Tensor:
    steps -= (finishing := max(2, round(FINISH * steps)))
    stages = Momentum(), RandomView(), InnerFeatures(softness=SOFTNESS, skip=SKIP, required=False)
    attack = GradientAttack(steps, Fixed(STEP / math.sqrt(steps)), stages, away_from_label)
    point = attack.search(problem, None, **{STRENGTH: strength}).point
    return _finished(problem, point, point, finishing)


def _plain(problem: Problem, steps: int) -> Tensor:
    """Where the budget barely fools the source, half of the steps are kept for a second try."""
    steps //= 2
    point = GradientAttack(steps, Fixed(STEP / math.sqrt(steps)), (Momentum(),)).search(problem).point
    return _finished(problem, point, torch.zeros_like(point), steps)


def _finished(problem: Problem, point: Tensor, start: Tensor, steps: int) -> Tensor:
    """Where `point` does not fool the source, a plain search from `start` takes its place if that does."""
    if not problem.oracle.random and len(rows := (~problem.fooled(problem.margin(point))).nonzero()[:, 0]):
        part = replace(problem[rows], retire=True)
        found = GradientAttack(steps, Cosine(0.6), STEADYING).search(part, start[rows])
        point[rows] = choose(problem.fooled(found.margin), found.point, point[rows])
    return point


def _strength(problem: Problem) -> Tensor:
    """Per image, how much of the budget is to spare once the source is fooled, from 0 to 1."""
    region = problem.region
    logits = problem.oracle.logits(region.clean, problem.draws.fork("spread"))
    spread = logits.amax(1) - _mean_logit(logits)
    gradient = problem.probe(torch.zeros_like(region.clean), log_odds, "reach").gradient
    reach = (gradient * region.project(region.steepest(gradient) * region.eps)).flatten(1).sum(1) / spread
    return ((reach / SCARCE).log() / math.log(PLENTY / SCARCE)).nan_to_num(1.0).clamp(0, 1).to(region.clean)
