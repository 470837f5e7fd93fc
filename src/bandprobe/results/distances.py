"""From each image's distance to the median, the curve and the budgets worth naming."""

from typing import Any

import numpy as np

from bandprobe.core.statistics import median_interval, rate_interval
from bandprobe.engine.shard import Columns

CURVE_POINTS, MARKS = 120, 6
_GREY_LEVELS = 2.0 ** np.arange(-6, 8) / 255
_ROUND_NUMBERS = np.array([float(f"{digit}e{power}") for power in range(-4, 7) for digit in (1, 2, 5)])


def accuracy_at(distance: np.ndarray, eps: float) -> float:
    return float(np.mean(holds(distance, eps)))


def holds(distance: np.ndarray, eps: float) -> np.ndarray:
    """Distances are float32, so one that equals the budget may look larger by a rounding."""
    return distance > eps * (1 + 1e-6)


def distance_figures(columns: Columns, distinct: np.ndarray, norm: str) -> dict[str, Any]:
    """The median is over the images that were attacked. JSON has no infinity, so None stands for it."""
    distance = columns["distance"].astype(np.float64)
    attacked = distance[distinct][columns["eligible"][distinct]]
    found = np.sort(distance[columns["eligible"] & np.isfinite(distance)])
    median, lower, upper = median_interval(attacked) if len(attacked) else (0.0, 0.0, 0.0)

    def points(budgets: np.ndarray) -> list[dict[str, Any]]:
        rates = {float(eps): accuracy_at(distance, eps) for eps in budgets}
        return [
            {"eps": eps, "accuracy": rate, "interval": rate_interval(holds(distance, eps), distinct)}
            for eps, rate in rates.items()
        ]

    steps = found[np.linspace(0, len(found) - 1, min(len(found), CURVE_POINTS)).round().astype(int)]
    return {
        "median": _finite(median), "interval": [_finite(lower), _finite(upper)],
        "attacked": int(columns["eligible"].sum()), "unfooled": int(columns["eligible"].sum()) - len(found),
        "curve": points(np.concatenate([[0], steps])), "marks": points(_marks(found, norm)),
    }  # fmt: skip


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None


def _marks(found: np.ndarray, norm: str) -> np.ndarray:
    """Round budgets, from where the first images fall to where nearly all have."""
    if not len(found):
        return found
    budgets = _GREY_LEVELS if norm == "linf" else _ROUND_NUMBERS[(norm == "l0") <= _ROUND_NUMBERS]
    first, last = np.searchsorted(budgets, np.quantile(found, [0.15, 0.9]))
    return budgets[max(0, first - 1) : last + 1][-MARKS:]
