"""What a norm must provide, and the two whose perturbations are spread over the image."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row, row_norm

Budget = float | Tensor  # one for all rows, or one for each, shaped (rows, 1, 1, 1)
# An L-inf step in a band follows the gradient, not its sign, and must overshoot to be projected into the corners.
BAND_GAIN = 4.0
NEWTON_STEPS = 8  # in `least`. Each one settles all the values that have met the edge of the pixel range so far


def room(direction: Tensor, clean: Tensor) -> Tensor:
    """How far each value can move in this direction before it leaves the pixel range."""
    return torch.where(direction > 0, 1 - clean, clean)


class Constraint(ABC):
    """All that attacks and the judge need to know about a norm."""

    title: str
    latent = False  # in a band, steps are taken before the filter and not after it
    sparse = False  # few values change, so the best ones have to be found
    discrete = False  # sizes are whole numbers

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def size_of_ones(self, shape: torch.Size) -> float:
        """Of one image's shape. No two images are further apart."""

    def usual_budget(self, shape: torch.Size) -> float:
        """Where to try things first when no budget is given: about that of the CIFAR-10 literature."""
        return self.size_of_ones(shape) * 2.3 / 255

    @abstractmethod
    def project(self, point: Tensor, eps: Budget) -> Tensor:
        """The nearest point of the ball. It may reuse the memory of its argument."""

    def project_in_box(self, point: Tensor, eps: Budget, clean: Tensor) -> Tensor:
        """A point of the ball that keeps the image in the pixel range. It may reuse the memory of its argument."""
        return self.project(point, eps).add_(clean).clamp_(0, 1).sub_(clean)

    def paced(self, direction: Tensor, eps: Budget) -> Tensor:
        """A step's direction, scaled so that eps times as much is a full step."""
        return direction

    def least(self, gradient: Tensor, gain: Tensor, clean: Tensor) -> Tensor:
        """The smallest change within the pixel range whose product with the gradient is `gain`, or comes nearest."""
        direction, limits = self.step(gradient).abs(), room(gradient, clean)
        slopes, length = gradient.abs(), torch.zeros_like(per_row(gain, clean))
        for _ in range(NEWTON_STEPS):
            moved = length * direction
            missing = gain - (slopes * moved.minimum(limits)).flatten(1).sum(1)
            slope = (slopes * direction * (moved < limits)).flatten(1).sum(1)
            length = length + per_row((missing / slope).nan_to_num(0.0, 0.0, 0.0), clean)
        return (length * direction).clamp_min_(0).minimum(limits).copysign_(gradient)

    @abstractmethod
    def step(self, gradient: Tensor) -> Tensor:
        """The direction of unit size that gains most along the gradient."""

    @abstractmethod
    def step_in_band(self, gradient: Tensor) -> Tensor:
        """A multiple of the gradient, which stays in its band."""

    @abstractmethod
    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        """A random start, made of noise that has passed through the band's filter."""

    def rounded(self, origin: Tensor, change: Tensor, eps: Budget) -> Tensor:
        """Whole numbers near `origin + change` and within eps of `origin`, where there are any."""
        # Rounding changes the norm, so bisect for the largest scale of the perturbation that still fits.
        levels, fits, step = origin.round(), torch.zeros_like(change[:, 0, 0, 0]), 1.0
        for _ in range(16):
            scale = (fits + step).clamp_max(1)
            candidate = (origin + change * per_row(scale, change)).round()
            inside = (per_row(self.size(candidate - origin), change) <= eps).flatten()
            levels, fits, step = choose(inside, candidate, levels), torch.where(inside, scale, fits), step / 2
        return levels


class Linf(Constraint):
    title, latent = "L-inf", True

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def size_of_ones(self, shape: torch.Size) -> float:
        return 1.0

    def usual_budget(self, shape: torch.Size) -> float:
        return 8 / 255

    def project(self, point: Tensor, eps: Budget) -> Tensor:
        return point.clamp_(-eps, eps)  # type: ignore[arg-type]

    def step(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def step_in_band(self, gradient: Tensor) -> Tensor:
        return gradient / row_norm(gradient, 1) * (BAND_GAIN * gradient.shape[1:].numel())

    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        return filtered(draws.uniform(*like.shape[1:]).to(like).mul_(2 * eps).sub_(eps))

    def rounded(self, origin: Tensor, change: Tensor, eps: Budget) -> Tensor:
        lowest, highest = (origin - eps).ceil(), (origin + eps).floor()
        return torch.where(lowest <= highest, (origin + change).round().clamp(lowest, highest), origin.round())


class L2(Constraint):
    title = "L2"

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).norm(dim=1)

    def size_of_ones(self, shape: torch.Size) -> float:
        return float(shape.numel() ** 0.5)

    def project(self, point: Tensor, eps: Budget) -> Tensor:
        return point * (eps / row_norm(point)).clamp_max(1)

    def step(self, gradient: Tensor) -> Tensor:
        return gradient / row_norm(gradient)

    step_in_band = step

    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        radius = eps * draws.fork("radius").uniform(1, 1, 1)
        return self.step(filtered(draws.normal(*like.shape[1:]).to(like))) * radius
