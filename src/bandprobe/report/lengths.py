"""Measured sizes of perturbations, as people read them."""

import math
from collections.abc import Sequence

import numpy as np


def _rounded(value: float) -> str:
    return np.format_float_positional(float(f"{value:.3g}"), trim="-")


def show_length(size: float | None, norm: str) -> str:
    """To three digits. None is infinite."""
    if size is None or size == math.inf:
        return "infinity"
    if norm == "l0":
        return "1 pixel" if size == 1 else f"{size:g} pixels"
    return f"{_rounded(255 * size)}/255" if norm == "linf" and size else _rounded(size)


def axis_unit(norm: str) -> tuple[float, str]:
    """The factor from sizes to an axis, and the unit there."""
    return {"linf": (255.0, "grey levels of 255, L-inf"), "l0": (1.0, "pixels, L0")}.get(norm, (1.0, norm.upper()))


def meaning(size: float, norm: str, shape: Sequence[int]) -> str:
    """What a change of this size can do to an image of this shape."""
    values, pixels = math.prod(shape), math.prod(shape[-2:])
    if norm == "linf":
        return f"no pixel changes by more than {_rounded(255 * size)} of its 255 grey levels"
    if norm == "l0":
        return f"{size:g} of the {pixels:,} pixels may take any colour"
    if norm == "l1":
        return f"the changes add up to as much as turning {_rounded(size)} of the {values:,} values from black to white"
    return f"pixels change by {_rounded(255 * size / values**0.5)} of their 255 grey levels, as a root mean square"
