"""The norms that a budget can be measured in."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row, row_norm

Budget = float | Tensor  # one for all rows, or one for each, shaped (rows, 1, 1, 1)
# An L-inf step in a band follows the gradient, not its sign, and must overshoot to be projected into the corners.
BAND_GAIN = 4.0


class Constraint(ABC):
    """All that attacks and the judge need to know about a norm."""

    title: str
    latent = False  # in a band, steps are taken before the filter and not after it

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def size_of_ones(self, values: int) -> float: ...

    @abstractmethod
    def project(self, point: Tensor, eps: Budget) -> Tensor:
        """The nearest point of the ball. It may reuse the memory of its argument."""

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

    def size_of_ones(self, values: int) -> float:
        return 1.0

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

    def size_of_ones(self, values: int) -> float:
        return float(values**0.5)

    def project(self, point: Tensor, eps: Budget) -> Tensor:
        return point * (eps / row_norm(point)).clamp_max(1)

    def step(self, gradient: Tensor) -> Tensor:
        return gradient / row_norm(gradient)

    step_in_band = step

    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        radius = eps * draws.fork("radius").uniform(1, 1, 1)
        return self.step(filtered(draws.normal(*like.shape[1:]).to(like))) * radius


NORMS: dict[str, Constraint] = {"linf": Linf(), "l2": L2()}
