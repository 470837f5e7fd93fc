"""The norms whose perturbations change few values, and change those by much."""

from collections.abc import Callable

import torch
from torch import Tensor

from bandprobe.core.randomness import Draws
from bandprobe.core.rows import per_row, row_norm
from bandprobe.threat.norms import Budget, Constraint, room

BISECTIONS = 14  # for the L1 threshold. The sum is piecewise linear, so one interpolation then finishes the job
# An L0 step must be so long that the pixels which it favours can push out those that are changed already.
L0_STRIDE = 30.0


class _Sparse(Constraint):
    sparse = True

    def step(self, gradient: Tensor) -> Tensor:
        """The gradient with its largest value at 1. Projection then picks the few values to change."""
        return gradient / row_norm(gradient, torch.inf)

    step_in_band = step


class L1(_Sparse):
    title = "L1"

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def size_of_ones(self, shape: torch.Size) -> float:
        return float(shape.numel())

    def usual_budget(self, shape: torch.Size) -> float:
        return 12 * (shape.numel() / 3072) ** 0.5

    def paced(self, direction: Tensor, eps: Budget) -> Tensor:
        return direction / torch.as_tensor(eps).clamp_min(1)  # a step of size eps moves no value by more than 1

    def project(self, point: Tensor, eps: Budget) -> Tensor:
        return self._shrunk(point, eps, point.abs())

    def project_in_box(self, point: Tensor, eps: Budget, clean: Tensor) -> Tensor:
        return self._shrunk(point, eps, room(point, clean))

    def _shrunk(self, point: Tensor, eps: Budget, limits: Tensor) -> Tensor:
        """Every value less one threshold, and within its limit (Croce and Hein, 2021)."""
        sizes, dims = point.abs(), tuple(range(1, point.ndim))

        def kept(threshold: Tensor) -> Tensor:
            return (sizes - threshold).clamp_min_(0).clamp_max_(limits)

        high = sizes.amax(dims, keepdim=True)
        low = torch.zeros_like(high)
        for _ in range(BISECTIONS):
            over = kept(middle := (low + high) / 2).sum(dims, keepdim=True) > eps
            low, high = torch.where(over, middle, low), torch.where(over, high, middle)
        most, least = kept(low), kept(high)
        above, below = most.sum(dims, keepdim=True), least.sum(dims, keepdim=True)
        share = ((eps - below) / (above - below)).nan_to_num(1.0).clamp(0, 1)
        return least.lerp_(most, share).copysign_(point)

    def least(self, gradient: Tensor, gain: Tensor, clean: Tensor) -> Tensor:
        limits = room(gradient, clean).flatten(1)
        shares = _greedy_shares(gradient.abs().flatten(1), gradient.abs().flatten(1) * limits, gain)
        return (shares * limits).view_as(clean).copysign_(gradient)

    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        noise = filtered(draws.normal(*like.shape[1:]).to(like))
        return self.project(noise, eps * draws.fork("radius").uniform(1, 1, 1))


class L0(_Sparse):
    """Counts pixels, each with all its channels."""

    title, discrete = "L0", True

    def size(self, change: Tensor) -> Tensor:
        return (change != 0).any(1).flatten(1).sum(1).to(change.dtype)

    def size_of_ones(self, shape: torch.Size) -> float:
        return float(shape[-2:].numel())

    def usual_budget(self, shape: torch.Size) -> float:
        return max(1, round(shape[-2:].numel() ** 0.5 / 4))

    def paced(self, direction: Tensor, eps: Budget) -> Tensor:
        return direction * (L0_STRIDE / torch.as_tensor(eps).clamp_min(1))

    def project(self, point: Tensor, eps: Budget) -> Tensor:
        return point * best_pixels(point.square().sum(1), eps)

    def project_in_box(self, point: Tensor, eps: Budget, clean: Tensor) -> Tensor:
        # Keeping a pixel brings the result nearer by this much (Croce and Hein, 2019).
        clipped = (clean + point).clamp_(0, 1).sub_(clean)
        return clipped * best_pixels((clipped * (2 * point - clipped)).sum(1), eps)

    def least(self, gradient: Tensor, gain: Tensor, clean: Tensor) -> Tensor:
        change = room(gradient, clean) * gradient.sign()
        gains = (change * gradient).sum(1).flatten(1)
        return change * (_greedy_shares(gains, gains, gain) > 0).view_as(clean[:, :1])

    def sample(self, draws: Draws, like: Tensor, eps: Budget, filtered: Callable[[Tensor], Tensor]) -> Tensor:
        return draws.signs(*like.shape[1:]).to(like) * best_pixels(draws.fork("pixels").uniform(*like.shape[2:]), eps)

    def rounded(self, origin: Tensor, change: Tensor, eps: Budget) -> Tensor:
        return (origin + change).round()


def best_pixels(scores: Tensor, count: Budget) -> Tensor:
    """A mask, shaped for images, of each row's `count` highest scores."""
    flat = scores.flatten(1)
    counts = torch.as_tensor(count, device=flat.device).reshape(-1, 1) + 1e-3  # a budget that was scaled may fall short
    best = flat.topk(min(flat.shape[1], int(counts.max()))).indices
    wanted = (torch.arange(1, best.shape[1] + 1, device=flat.device) <= counts).expand_as(best)
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, best, wanted).view_as(scores[:, None])


def _greedy_shares(merits: Tensor, gains: Tensor, wanted: Tensor) -> Tensor:
    """How much of each item to take, the most meritorious first, for their gains to add up to `wanted`."""
    order = merits.argsort(dim=1, descending=True)
    gains = gains.gather(1, order)
    shares = ((per_row(wanted, gains) - gains.cumsum(1) + gains) / gains).nan_to_num(0.0, 0.0, 0.0).clamp(0, 1)
    return torch.zeros_like(shares).scatter_(1, order, shares)
