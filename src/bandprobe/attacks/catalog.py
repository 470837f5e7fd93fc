"""The named attacks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from bandprobe.attacks.auto import Auto
from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.losses import LOSSES, LossName
from bandprobe.attacks.minimal import CarliniWagner, DeepFool
from bandprobe.attacks.problem import Attack, Problem
from bandprobe.attacks.square import Square
from bandprobe.attacks.stages import Momentum
from bandprobe.attacks.steppers import Adaptive, Fixed
from bandprobe.core.registry import Count, NonNegative, Positive, register


@dataclass(frozen=True, repr=False)
class Noise(Attack):
    needs_gradients = False

    def run(self, problem: Problem) -> Tensor:
        return problem.region.random_point(problem.draws.fork("noise"), full=True)


@register("attack")
def noise() -> Attack:
    """Random noise that spends the whole budget: a control, not an attack."""
    return Noise()


@register("attack")
def fgsm(loss: LossName = "ce") -> Attack:
    """Fast gradient sign method (Goodfellow et al., 2015)."""
    return GradientAttack(1, Fixed(1), loss=LOSSES[loss])


@register("attack")
def bim(steps: Count = 10, step_size: Positive | None = None, loss: LossName = "ce") -> Attack:
    """Basic iterative method (Kurakin et al., 2017). The step is eps / steps unless given, in pixel units."""
    return GradientAttack(steps, Fixed(1 / steps, step_size), loss=LOSSES[loss])


@register("attack")
def pgd(steps: Count = 40, step_size: Positive | None = None, restarts: Count = 1, loss: LossName = "ce") -> Attack:
    """Projected gradient descent from a random start (Madry et al., 2018). The step is eps x max(1/4, 2 / steps)."""
    stepper = Fixed(max(1 / 4, 2 / steps), step_size)
    return GradientAttack(steps, stepper, loss=LOSSES[loss], random_start=True, restarts=restarts)


@register("attack")
def mim(steps: Count = 10, decay: NonNegative = 1.0, step_size: Positive | None = None) -> Attack:
    """Momentum iterative method (Dong et al., 2018). The step is eps / steps unless given."""
    return GradientAttack(steps, Fixed(1 / steps, step_size), stages=(Momentum(decay),))


@register("attack")
def apgd(steps: Count = 100, loss: LossName = "ce", restarts: Count = 1, rivals: Count | None = None) -> Attack:
    """PGD that adapts its step (Croce and Hein, 2020). With `rivals`, it aims at that many likely classes in turn."""
    return GradientAttack(steps, Adaptive(), loss=LOSSES[loss], random_start=True, restarts=restarts, rivals=rivals)


@register("attack")
def square(queries: Count = 5000, share: Annotated[float, Field(gt=0, le=1)] = 0.8) -> Attack:
    """Random search by scores alone (Andriushchenko et al., 2020). `share` is the first window's area."""
    return Square(queries, share)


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
