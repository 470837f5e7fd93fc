"""Lower precision and compilation for the gradient passes of an attacker's copy on a GPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.randomness import seed_globals
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Model, scores_in

DEVICES = ("cuda",)
# Compiling takes about as long as passes over this many pixels, so a smaller job is better off without.
COMPILE_PIXELS = 400_000 * 224**2
FEWEST_PASSES = 100  # a job with fewer would spend on the check what half precision saves it
MAX_ERROR, MIN_COSINE = 0.005, 0.98  # in shares of the logits' spread, and between gradients


class Accelerated(nn.Module):
    """Passes that need no gradient stay exact, so searches by score and the checks of a search are not affected."""

    def __init__(self, model: Model, half: bool, compiled: bool) -> None:
        super().__init__()
        self.model, self.half_precision = model, half
        self.quick: Callable[..., object] = torch.compile(model, dynamic=True) if compiled else model

    def forward(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return scores_in(self.model(images), self.model)
        # float16 has eight times the resolution of bfloat16, and margins near zero need it.
        with torch.autocast(images.device.type, torch.float16, enabled=self.half_precision):
            return scores_in(self.quick(images), self.model).float()


def accelerated(exact: Adapter, probe: Tensor, passes: int) -> tuple[Adapter, float]:
    """The quickest form whose logits and gradients agree with `exact` on `probe`, and the slack that it adds."""
    forms = _forms(exact, probe.device, passes * probe.shape[-2:].numel()) if passes >= FEWEST_PASSES else []
    return agreeing(exact, probe, forms, MAX_ERROR, MIN_COSINE) or (exact, 0.0)


def agreeing(
    exact: Adapter, probe: Tensor, forms: list[Callable[[], Model]], most_error: float, least_cosine: float
) -> tuple[Adapter, float] | None:
    """The first form that is near enough, and how far its margins may be off."""
    for build in forms:
        try:
            wanted, slope = _logits_and_gradient(exact, probe)
            candidate = exact.around(build())
            logits, gradient = _logits_and_gradient(candidate, probe)
        except Exception as failure:
            if is_out_of_memory(failure):
                break
            continue
        error, spread = float((logits - wanted).abs().max()), float((wanted.amax(1) - wanted.amin(1)).mean())
        if error <= most_error * spread and torch.cosine_similarity(gradient, slope, eps=1e-30).min() >= least_cosine:
            return candidate, 3 * error
    return None


def _forms(exact: Adapter, device: torch.device, pixels: int) -> list[Callable[[], Model]]:
    if exact.like is None or exact.like.dtype != torch.float32 or not isinstance(exact.model, nn.Module):
        return []
    choices = [(True, True), (False, True)] * (pixels >= COMPILE_PIXELS) + [(True, False)]
    return [functools.partial(Accelerated, exact.model, *choice) for choice in choices if device.type in DEVICES]


def _logits_and_gradient(adapter: Adapter, probe: Tensor) -> tuple[Tensor, Tensor]:
    seed_globals(0, [probe.device])
    images = probe.detach().requires_grad_()
    with torch.enable_grad():
        logits = adapter(images)
        (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1:].logsumexp(1)).sum(), images)
    return logits.detach(), gradient.flatten(1)
