"""The named attacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf

from bandprobe.attacks import minimum_norm, own  # noqa: F401 - they register attacks of their own
from bandprobe.attacks.auto import Auto
from bandprobe.attacks.loop import GradientAttack, Stage
from bandprobe.attacks.losses import as_loss
from bandprobe.attacks.minimal import CarliniWagner, DeepFool
from bandprobe.attacks.problem import Attack, Outcome, Problem
from bandprobe.attacks.queries import Boundary, SimBA
from bandprobe.attacks.square import Square
from bandprobe.attacks.stages import (
    NESTING,
    Diversity,
    Lookahead,
    Momentum,
    Scales,
    ShuffledBlocks,
    Smoothing,
    Spectra,
    VarianceTuning,
)
from bandprobe.attacks.steppers import Adaptive, Fixed
from bandprobe.core.errors import InputError
from bandprobe.core.registry import Count, Fraction, NonNegative, Positive, Share, build, register
from bandprobe.core.specs import Spec, parse_spec


@dataclass(frozen=True, repr=False)
class Noise(Attack):
    needs_gradients = uses_gradients = False

    def run(self, problem: Problem) -> Outcome:
        return Outcome(problem.region.random_point(problem.draws.fork("noise"), full=True))


@register("attack")
def noise() -> Attack:
    """Random noise that spends the whole budget: a control, not an attack."""
    return Noise()


@register("attack")
def fgsm(loss: Any = "ce") -> Attack:
    """Fast gradient sign method (Goodfellow et al., 2015)."""
    return GradientAttack(1, Fixed(1), loss=as_loss(loss))


@register("attack")
def bim(steps: Count = 10, step_size: Positive | None = None, loss: Any = "ce") -> Attack:
    """Basic iterative method (Kurakin et al., 2017). The step is eps / steps unless given, in pixel units."""
    return GradientAttack(steps, Fixed(1 / steps, step_size), loss=as_loss(loss))


@register("attack")
def pgd(steps: Count = 40, step_size: Positive | None = None, restarts: Count = 1, loss: Any = "ce") -> Attack:
    """Projected gradient descent from a random start (Madry et al., 2018). The step is eps x max(1/4, 2 / steps)."""
    stepper = Fixed(max(1 / 4, 2 / steps), step_size)
    return GradientAttack(steps, stepper, loss=as_loss(loss), random_start=True, restarts=restarts)


@register("attack")
def mim(steps: Count = 10, decay: NonNegative = 1.0, step_size: Positive | None = None, loss: Any = "ce") -> Attack:
    """Momentum iterative method (Dong et al., 2018). The step is eps / steps unless given."""
    return GradientAttack(steps, Fixed(1 / steps, step_size), stages=(Momentum(decay),), loss=as_loss(loss))


def _with_momentum(steps: int, decay: float, *stages: Stage) -> GradientAttack:
    """MIM with more stages, nested in the one order in which they all make sense together."""
    nested = sorted((Momentum(decay), *stages), key=lambda stage: NESTING.index(type(stage)))
    return GradientAttack(steps, Fixed(1 / steps), tuple(nested))


@register("attack")
def ni(steps: Count = 10, decay: NonNegative = 1.0) -> Attack:
    """MIM with Nesterov's look ahead (Lin et al., 2020)."""
    return _with_momentum(steps, decay, Lookahead(decay / steps))


@register("attack")
def di(steps: Count = 10, decay: NonNegative = 1.0, probability: Share = 0.5, smallest: Fraction = 0.9) -> Attack:
    """MIM on diverse inputs: randomly shrunk and padded (Xie et al., 2019)."""
    return _with_momentum(steps, decay, Diversity(probability, smallest))


@register("attack")
def ti(steps: Count = 10, decay: NonNegative = 1.0, size: Annotated[int, Field(ge=1, le=255)] = 15) -> Attack:
    """MIM with the gradient smoothed by a Gaussian of this many taps (Dong et al., 2019)."""
    return _with_momentum(steps, decay, Smoothing(size))


@register("attack")
def si(steps: Count = 10, decay: NonNegative = 1.0, scales: Annotated[int, Field(ge=1, le=32)] = 5) -> Attack:
    """MIM on the image at full, half, quarter... brightness (Lin et al., 2020)."""
    return _with_momentum(steps, decay, Scales(scales))


@register("attack")
def vmi(steps: Count = 10, decay: NonNegative = 1.0, samples: Count = 20, reach: Positive = 1.5) -> Attack:
    """MIM tuned by the gradient's variance within `reach` times eps (Wang and He, 2021)."""
    return _with_momentum(steps, decay, VarianceTuning(samples, reach))


@register("attack")
def ssa(steps: Count = 10, decay: NonNegative = 1.0, samples: Count = 20, spread: Share = 0.5) -> Attack:
    """MIM on copies whose DCT spectrum is randomly rescaled (Long et al., 2022)."""
    return _with_momentum(steps, decay, Spectra(samples, spread))


@register("attack")
def bsr(
    steps: Count = 10,
    decay: NonNegative = 1.0,
    samples: Count = 20,
    blocks: Annotated[int, Field(ge=1, le=32)] = 2,
    degrees: Annotated[float, Field(ge=0, le=180)] = 24.0,
) -> Attack:
    """MIM on copies whose blocks are shuffled and rotated (Wang et al., 2024)."""
    return _with_momentum(steps, decay, ShuffledBlocks(samples, blocks, degrees))


@register("attack")
def combine(attacks: Sequence[str | InstanceOf[Spec]], steps: Count = 10, decay: NonNegative = 1.0) -> Attack:
    """The stages of several of ni, di, ti, si, vmi, ssa and bsr in one attack: combine([di, ti(size=7), si])."""
    stages: list[Stage] = []
    for spec in (parse_spec(each) if isinstance(each, str) else each for each in attacks):
        if (
            spec.name not in ("ni", "di", "ti", "si", "vmi", "ssa", "bsr")
            or spec.args
            or {"steps", "decay"} & set(spec.options)
        ):
            raise InputError(
                f"Cannot combine {spec}. Use ni, di, ti, si, vmi, ssa or bsr, and give steps and decay once."
            )
        part = build(Spec(spec.name, (steps, decay), spec.options), "attack")
        stages += [stage for stage in part.stages if not isinstance(stage, Momentum)]
    return _with_momentum(steps, decay, *stages)


@register("attack")
def apgd(steps: Count = 100, loss: Any = "ce", restarts: Count = 1, rivals: Count | None = None) -> Attack:
    """PGD that adapts its step (Croce and Hein, 2020). With `rivals`, it aims at that many likely classes in turn."""
    return GradientAttack(steps, Adaptive(), loss=as_loss(loss), random_start=True, restarts=restarts, rivals=rivals)


@register("attack")
def square(queries: Count = 5000, share: Fraction = 0.8) -> Attack:
    """Random search by scores alone (Andriushchenko et al., 2020). `share` is the first window's area."""
    return Square(queries, share)


@register("attack")
def simba(queries: Count = 5000, step_size: Positive | None = None) -> Attack:
    """Tries one pixel at a time, or in a band one cosine, by scores alone (Guo et al., 2019)."""
    return SimBA(queries, step_size)


@register("attack")
def boundary(queries: Count = 5000) -> Attack:
    """Walks in along the decision boundary, by labels alone (Brendel et al., 2018; in a band, Guo et al., 2018)."""
    return Boundary(queries)


@register("attack")
def deepfool(steps: Count = 50, overshoot: NonNegative = 0.02, rivals: Count = 9) -> Attack:
    """Steps to the nearest linearised boundary, and stops just past it (Moosavi-Dezfooli et al., 2016)."""
    return DeepFool(steps, overshoot, rivals)


@register("attack")
def cw(steps: Count = 100, searches: Count = 5, confidence: NonNegative = 0.0) -> Attack:
    """The smallest L2 perturbation inside the budget that wins by `confidence` (Carlini and Wagner, 2017)."""
    return CarliniWagner(steps, searches, confidence)


@register("attack")
def auto(effort: Literal["default", "thorough"] = "default", passes: Count | None = None) -> Attack:
    """Spends passes where they can change the verdict, and more if gradients mislead. `passes` caps them per image."""
    return Auto(effort == "thorough", passes)
