"""Optimisers: Muon for networks that bandprobe builds itself, AdamW for everyone else's."""

import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

FINE_TUNING_RATE = 5e-4
# Of a typical weight, per step. More gains robustness sooner, and forgets more of what the model knew.
HARDENING_SHARE, HIGHEST_RATE = 0.03, 0.01


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalised updates (Jordan et al., 2024).

    torch's own takes only matrices and works in bfloat16, which most CPUs emulate very slowly.
    """

    def __init__(self, weights: Iterable[Tensor], rate: float, unit_norm: bool) -> None:
        super().__init__(weights, {"lr": rate})
        self.unit_norm = unit_norm

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                update = weight.grad.lerp(velocity.lerp_(weight.grad, 0.15), 0.85).reshape(len(weight), -1)
                if self.unit_norm:  # under batch norm only a weight's direction matters
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.sub_(_orthogonalised(update).view(weight.shape), alpha=group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    """A few Newton-Schulz steps, which push every singular value towards 1."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def from_scratch(network: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden convolutions, and Adam at a fraction of the rate for all the rest."""
    normalised = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    hidden: list[Tensor] = []
    rest: list[Tensor] = []
    for name, weight in network.named_parameters():
        (hidden if weight.ndim > 2 and not name.startswith(("head.", "first.")) else rest).append(weight)
    return [Muon(hidden, rate, normalised), torch.optim.Adam(rest, rate / 6, betas=(0.9, 0.99))]


def hardening_rate(network: nn.Module) -> float:
    """Hardening must change a model's features, so Adam's steps must suit the scale of its weights.

    Networks with layer norm, such as transformers, are known to diverge at high rates, and keep the usual one.
    """
    sizes = [float(each.detach().float().square().mean().sqrt()) for each in network.parameters() if each.ndim > 1]
    if not sizes or any(isinstance(module, nn.LayerNorm) for module in network.modules()):
        return FINE_TUNING_RATE
    return min(max(float(f"{HARDENING_SHARE * statistics.median(sizes):.1g}"), FINE_TUNING_RATE), HIGHEST_RATE)


def fine_tuning(network: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], rate)]
