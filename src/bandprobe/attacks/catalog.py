"""The named attacks."""

from dataclasses import dataclass

from torch import Tensor

from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.losses import LOSSES, LossName
from bandprobe.attacks.problem import Attack, Problem
from bandprobe.attacks.stages import Momentum
from bandprobe.attacks.steppers import Adaptive, Fixed
from bandprobe.core.registry import Count, NonNegative, Positive, register


@dataclass(frozen=True, repr=False)
class Noise(Attack):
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
def apgd(steps: Count = 100, loss: LossName = "ce", restarts: Count = 1) -> Attack:
    """PGD that adapts its own step size (Croce and Hein, 2020)."""
    return GradientAttack(steps, Adaptive(), loss=LOSSES[loss], random_start=True, restarts=restarts)
