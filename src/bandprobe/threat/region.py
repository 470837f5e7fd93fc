"""The images that a threat allows around a batch, and how an optimiser moves among them."""

import copy

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, row_norm
from bandprobe.threat.threat import Threat

STRICT_LEAK = 5e-4
STRICT_ITERATIONS = 1000
NEARING_ITERATIONS = 10  # of those, how many seek the nearest allowed point and not just any
DWINDLED = 1e-4  # of the energy that a row began with
# A strict step follows the gradient, not its sign, and must overshoot for the projection to reach the corners.
STRICT_GAIN = 4.0


class Region:
    """Optimisers hold a *point*, one perturbation per row, and `render` turns it into an allowed image.

    In an L-inf band the point is the latent of Sharma et al., which the band filters on the way to the image.
    Everywhere else the point is the perturbation itself, and steps are filtered instead.
    """

    def __init__(self, threat: Threat, clean: Tensor) -> None:
        self.clean, self.eps, self.linf = clean, threat.eps, threat.norm == "linf"
        self.band = threat.band.maps(clean) if threat.band else None
        self.strict = threat.strict and self.band is not None
        self.latent = self.band is not None and self.linf and not self.strict

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        part = copy.copy(self)
        part.clean = self.clean[rows]
        return part

    def render(self, point: Tensor) -> Tensor:
        if self.band and self.latent:
            return self.band.apply(point).clamp_(-self.eps, self.eps).add_(self.clean).clamp_(0, 1)
        return (self.clean + point).clamp_(0, 1)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """The gradient at the point, from the gradient at its image. Clipping counts as the identity."""
        return self.band.adjoint(gradient) if self.band else gradient

    def steepest(self, gradient: Tensor) -> Tensor:
        """The direction of a step, scaled so that a step size of eps spends the budget."""
        if self.linf and not self.strict:
            return gradient.sign()
        if self.band and self.band.apply is not self.band.inside:
            gradient = self.band.apply(gradient)
        if self.linf:
            return gradient / row_norm(gradient, 1) * (STRICT_GAIN * gradient.shape[1:].numel())
        return gradient / row_norm(gradient)

    def project(self, point: Tensor) -> Tensor:
        """The nearest allowed point. It may reuse the memory of its argument."""
        if self.strict:
            return self._project_strictly(point)
        if self.latent:
            return point.clamp_(-self.eps, self.eps)
        return self._into_ball_and_box(point)

    def admit(self, perturbation: Tensor) -> Tensor:
        """An allowed point near any perturbation, for searches that do not step along filtered gradients."""
        return self.project(self.band.apply(perturbation) if self.band and not self.latent else perturbation)

    def random_point(self, draws: Draws, full: bool = False) -> Tensor:
        """A random point inside the budget, or with `full` one that spends it."""
        shape = self.clean.shape[1:]
        if self.linf and not full:
            return self.admit(draws.uniform(*shape).to(self.clean).mul_(2 * self.eps).sub_(self.eps))
        radius = self.eps if full else self.eps * draws.fork("radius").uniform(1, 1, 1)
        return self.along(draws.normal(*shape).to(self.clean), radius)

    def along(self, direction: Tensor, length: float | Tensor) -> Tensor:
        """The point one step of this length away from the clean image, in a direction given in pixels."""
        return self.project(self.steepest(self.pull_back(direction)) * length)

    def pixel_budget(self) -> float:
        """The size per pixel value of a perturbation that spreads the budget evenly."""
        return self.eps if self.linf else self.eps / self.clean.shape[1:].numel() ** 0.5

    def leak(self, images: Tensor) -> Tensor:
        """The share of each perturbation's energy that lies outside the band."""
        if self.band is None:
            return images.new_zeros(len(images))
        change = images - self.clean
        return _energy(change - self.band.inside(change)) / _energy(change).clamp_min(torch.finfo(change.dtype).tiny)

    def _into_ball_and_box(self, point: Tensor) -> Tensor:
        point = point.clamp_(-self.eps, self.eps) if self.linf else point * (self.eps / row_norm(point)).clamp_max(1)
        return point.add_(self.clean).clamp_(0, 1).sub_(self.clean)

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
