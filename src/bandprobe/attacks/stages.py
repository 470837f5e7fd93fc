"""Stages: wrappers around the loop's gradient call."""

from dataclasses import dataclass

from torch import Tensor

from bandprobe.attacks.loop import Gradient
from bandprobe.attacks.problem import Probe, Walk
from bandprobe.core.rows import row_norm


@dataclass(frozen=True)
class Momentum:
    """Accumulates L1-normalised gradients (Dong et al., 2018)."""

    decay: float = 1.0

    def __call__(self, inner: Gradient, walk: Walk, point: Tensor) -> Probe:
        probe = inner(walk, point)
        velocity = probe.gradient / row_norm(probe.gradient, 1)
        if "velocity" in walk.state:
            velocity.add_(walk.state["velocity"], alpha=self.decay)
        walk.state["velocity"] = velocity
        return probe._replace(gradient=velocity)
