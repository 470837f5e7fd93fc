"""The images that a threat allows around a batch, and how an optimiser moves among them."""

import copy

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row
from bandprobe.threat.norms import Budget
from bandprobe.threat.threat import Threat

STRICT_LEAK = 5e-4
STRICT_ITERATIONS = 1000
NEARING_ITERATIONS = 10  # of those, how many seek the nearest allowed point and not just any
DWINDLED = 1e-4  # of the energy that a row began with
GRID_SLACK = 1e-4  # of a grey level, for float32's rounding
ALLOWED_LEAK = 2 * STRICT_LEAK  # in an image that is said to lie in the band


class Region:
    """Optimisers hold a *point*, one perturbation per row, and `render` turns it into an allowed image.

    In an L-inf band the point is the latent of Sharma et al., which the band filters on the way to the image.
    Everywhere else the point is the perturbation itself, and steps are filtered instead.
    `eps` replaces the threat's budget with one per row. With `levels`, every image is rounded to that grid.
    A threat with no budget gives the norm's usual one, from which a search for distances starts.
    """

    def __init__(self, threat: Threat, clean: Tensor, eps: Tensor | None = None, levels: int = 0) -> None:
        self.clean, self.norm, self.levels = clean, threat.constraint, levels
        budget = self.norm.usual_budget(clean.shape[1:]) if threat.eps is None else threat.eps
        self.eps: Budget = budget if eps is None else per_row(eps, clean).to(clean)
        self.band = threat.band.maps(clean) if threat.band else None
        self.strict = bool(threat.strict) and self.band is not None
        self.latent = self.band is not None and self.norm.latent and not self.strict

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        part = copy.copy(self)
        part.clean, part.eps = self.clean[rows], self.eps[rows] if isinstance(self.eps, Tensor) else self.eps
        return part

    def scaled(self, factors: Tensor) -> "Region":
        """With each row's budget multiplied."""
        return self.with_budgets(self.budgets() * factors)

    def with_budgets(self, budgets: Tensor) -> "Region":
        region = copy.copy(self)
        region.eps = per_row(budgets, self.clean).to(self.clean)
        return region

    def widest(self) -> "Region":
        """With a budget that rules nothing out."""
        region = copy.copy(self)
        region.eps = self.diameter()
        return region

    def diameter(self) -> float:
        return self.norm.size_of_ones(self.clean.shape[1:])

    def without_band(self) -> "Region":
        region = copy.copy(self)
        region.band, region.strict, region.latent = None, False, False
        return region

    def strictly(self) -> "Region":
        region = copy.copy(self)
        region.strict, region.latent = self.band is not None, False
        return region

    def budgets(self) -> Tensor:
        """The budget of each row."""
        return self.eps.flatten() if isinstance(self.eps, Tensor) else self.clean.new_full((len(self.clean),), self.eps)

    def render(self, point: Tensor) -> Tensor:
        if self.band and self.latent:
            images = self.norm.project(self.band.apply(point), self.eps).add_(self.clean).clamp_(0, 1)
        else:
            images = (self.clean + point).clamp_(0, 1)
        return self.on_grid(images, self.levels) if self.levels else images

    def change(self, point: Tensor) -> Tensor:
        """What an allowed point adds to the clean image."""
        return self.render(point).sub_(self.clean) if self.latent or self.levels else point

    def on_grid(self, images: Tensor, levels: int) -> Tensor:
        """Near images that a file of so many levels can hold, inside the budget where there are any."""
        origin = self.clean * levels
        steps = self.norm.rounded(origin, images * levels - origin, self.eps * levels + GRID_SLACK * levels / 255)
        return steps.clamp_(0, levels).div_(levels)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """The gradient at the point, from the gradient at its image. Clipping counts as the identity."""
        return self.band.adjoint(gradient) if self.band else gradient

    def steepest(self, gradient: Tensor) -> Tensor:
        """The direction of a step, scaled so that a step size of eps spends the budget."""
        if self.band is None or self.latent:
            return self.norm.paced(self.norm.step(gradient), self.eps)
        filtered = gradient if self.band.apply is self.band.inside else self.band.apply(gradient)
        return self.norm.paced(self.norm.step_in_band(filtered), self.eps)

    def project(self, point: Tensor) -> Tensor:
        """The nearest allowed point. It may reuse the memory of its argument."""
        if self.strict:
            return self._project_strictly(point)
        return self.norm.project(point, self.eps) if self.latent else self._into_ball_and_box(point)

    def approach(self, point: Tensor, dual: Tensor, move: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Make a move in a strict band by `steps` of ADMM, and return the new point and dual variable.

        The point obeys ball and box at once, and the band only as a search's calls add up, each with the last one's
        dual. That reaches the best point of the band, where `project` stops at the first that leaks little.
        """
        assert self.band is not None
        for _ in range(steps):
            wanted = self.band.inside(point - dual + move / steps).add_(dual)
            point = self._into_ball_and_box(wanted.clone())
            dual = wanted.sub_(point)
        return point, dual

    def admit(self, perturbation: Tensor) -> Tensor:
        """An allowed point near any perturbation, for searches that do not step along filtered gradients."""
        return self.project(self._filtered(perturbation))

    def random_point(self, draws: Draws, full: bool = False) -> Tensor:
        """A random point inside the budget, or with `full` one that spends it."""
        if full:
            return self.along(draws.normal(*self.clean.shape[1:]).to(self.clean), self.eps)
        return self.project(self.norm.sample(draws, self.clean, self.eps, self._filtered))

    def along(self, direction: Tensor, length: Budget) -> Tensor:
        """The point one step of this length away from the clean image, in a direction given in pixels."""
        return self.project(self.steepest(self.pull_back(direction)) * length)

    def pixel_budget(self) -> Budget:
        """The size per pixel value of a perturbation that spreads the budget evenly."""
        return self.eps / self.diameter()

    def leak(self, images: Tensor) -> Tensor:
        """The share of each perturbation's energy that lies outside the band."""
        if self.band is None:
            return images.new_zeros(len(images))
        change = images - self.clean
        return _energy(change - self.band.inside(change)) / _energy(change).clamp_min(torch.finfo(change.dtype).tiny)

    def held(self, images: Tensor, strictly: bool) -> tuple[Tensor, Tensor]:
        """The images, with those that break the budget, the range or (`strictly`) the band brought back; and which."""
        size, flat = self.norm.size(images - self.clean), images.flatten(1)
        rounding = max(torch.finfo(images.dtype).eps, 2**-23) * self.diameter()
        inside = (size <= self.budgets() * (1 + 1e-5) + rounding) & (flat.amin(1) >= 0) & (flat.amax(1) <= 1)
        if strictly and self.band:
            inside &= (self.leak(images) <= ALLOWED_LEAK) | (size <= 100 * rounding)
        if inside.all():
            return images, ~inside
        part = self[rows := (~inside).nonzero()[:, 0]]
        change = (images[rows].clamp(0, 1) - part.clean).nan_to_num(0.0)
        change = part._project_strictly(change) if strictly and self.band else part._into_ball_and_box(change)
        return images.index_copy(0, rows, change.add_(part.clean).clamp_(0, 1)), ~inside

    def _filtered(self, perturbation: Tensor) -> Tensor:
        return self.band.apply(perturbation) if self.band and not self.latent else perturbation

    def _into_ball_and_box(self, point: Tensor) -> Tensor:
        return self.norm.project_in_box(point, self.eps, self.clean)

    def _project_strictly(self, point: Tensor) -> Tensor:
        """Dykstra's projections in their accelerated dual form, and then plain ones, which cut their slow tail short.

        Every iterate obeys ball and box. A row that dwindles or never settles has no room in the band (a black image,
        say) and gets no perturbation.
        """
        assert self.band is not None
        result, region = torch.zeros_like(point), self
        rows = torch.arange(len(point), device=point.device)
        shifted = ahead = self.band.inside(point)
        floor = DWINDLED * _energy(self._into_ball_and_box(ahead.clone()))
        for iteration in range(STRICT_ITERATIONS):
            allowed = region._into_ball_and_box(ahead.clone())
            outside = allowed - self.band.inside(allowed)
            energy = _energy(allowed)
            settled = _energy(outside) <= STRICT_LEAK * energy
            done = settled | (energy < floor)
            late = iteration - NEARING_ITERATIONS
            anchor, age = (ahead, iteration) if late < 0 else (allowed, late)
            before, shifted = shifted, anchor - outside
            ahead = torch.lerp(before, shifted, 1 + age / (age + 3))
            if done.any():
                result[rows] = choose(settled, allowed, result[rows])
                if not len(rest := (~done).nonzero()[:, 0]):
                    break
                rows, region, shifted, ahead, floor = rows[rest], region[rest], shifted[rest], ahead[rest], floor[rest]
        return result


def _energy(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.flatten(1), dim=1).square()
