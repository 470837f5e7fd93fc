"""The threat model."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.registry import resolved
from bandprobe.core.specs import parse_number, show_pixels
from bandprobe.threat.bands import Band, MaskBand, mask
from bandprobe.threat.norms import L2, Constraint, Linf
from bandprobe.threat.sparse import L0, L1

NORMS: dict[str, Constraint] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}


@dataclass(frozen=True, init=False)
class Threat:
    """What the attacker may add to an image.

    `eps` is the budget in [0, 1] pixel units; without one, each image's least distance is sought. `norm` is "linf",
    "l2", "l1" or "l0", which counts pixels. `band` confines the perturbation to some frequencies: a spec such as
    "low(96)", a band, or a DCT mask. Clipping to the budget lets a little energy leak out of a band; `strict=True`
    keeps that under 0.1%. Left out, it is True for distances and a white-box verdict of `auto`, and False elsewhere.
    """

    eps: float | None
    norm: str
    band: Band | None
    strict: bool | None

    def __init__(
        self,
        eps: float | str | None = None,
        norm: str = "linf",
        band: str | Band | Tensor | np.ndarray | None = None,
        strict: bool | None = None,
    ) -> None:
        known_norm = "l" + str(norm).lower().replace("-", "").replace("_", "").removeprefix("l")
        if known_norm not in NORMS:
            raise InputError(f"Unknown norm {quoted(norm)}. Use one of {', '.join(NORMS)}.")
        if band is not None and NORMS[known_norm].discrete:
            raise InputError(
                "An L0 threat cannot have a band: a change to a few pixels has energy at all frequencies. "
                "Leave out the band, or use l1."
            )
        if band is not None and not isinstance(band, Band):
            made, name = (band, None) if isinstance(band, Tensor | np.ndarray) else resolved(str(band), "band")
            band = made if isinstance(made, Band) else mask(made)
            band.spec = name or band.spec
        values = {
            "eps": None if eps is None else _budget(eps, known_norm),
            "norm": known_norm,
            "band": band,
            "strict": None if strict is None else bool(strict),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @property
    def constraint(self) -> Constraint:
        return NORMS[self.norm]

    def with_default(self, strict: bool) -> "Threat":
        if self.strict is not None:
            return self
        return Threat(self.eps, self.norm, self.band, (strict or self.eps is None) and self.band is not None)

    def __str__(self) -> str:
        band = f" in {'strict ' if self.strict else ''}band {self.band}" if self.band else ""
        budget = "" if self.eps is None else f" {show_pixels(self.eps)}"
        return f"{self.constraint.title}{budget}{band}"

    def settings(self) -> dict[str, Any]:
        own_mask = {"mask": fingerprint([self.band.kept])} if isinstance(self.band, MaskBand) else {}
        band = self.band.spec if self.band else None
        return {"eps": self.eps, "norm": self.norm, "band": band, "strict": bool(self.strict), **own_mask}


def _budget(eps: Any, norm: str) -> float:
    if isinstance(eps, str):
        eps = parse_number(eps)
    elif isinstance(eps, Tensor | np.ndarray) and eps.ndim == 0:
        eps = eps.item()
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real) or not math.isfinite(eps) or eps < 0:
        raise InputError(f"eps is {quoted(eps)}. Give a number of 0 or more, such as 8/255.")
    value = float(eps)
    if norm == "linf" and value > 1:
        raise InputError(f"eps is {value:g}, but pixels run from 0 to 1. Did you mean {value:g}/255?")
    if NORMS[norm].discrete and not value.is_integer():
        raise InputError(f"eps is {value:g}, but {NORMS[norm].title} counts pixels. Give a whole number.")
    return value
