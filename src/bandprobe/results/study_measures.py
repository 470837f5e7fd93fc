"""What a study's cells are compared by, and the paired test of two of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bandprobe.core.errors import printable
from bandprobe.core.statistics import (
    SIGN,
    mean_method,
    mean_test,
    paired_interval,
    paired_test,
    rate_interval,
    sign_test,
)
from bandprobe.engine.shard import Columns
from bandprobe.report.lengths import show_length
from bandprobe.report.wording import p_value, percent
from bandprobe.results.distances import distance_figures

RATES = {"success": "attack success", "accuracy": "accuracy under attack", "distance": "median distance"}
SAME_DISTANCE = 0.01  # a search is no more exact than this share, so nearer distances are a tie


def success_of(columns: Columns) -> np.ndarray:
    """Success as the papers count it: any wrong answer, clean errors included, or else reaching the target."""
    return (columns["reached"] if "reached" in columns else 1 - columns["robust"]).astype(np.float64)


def measure_of(labels: Mapping[str, Any]) -> str:
    return "distance" if labels["eps"] is None else "accuracy" if labels["targets"] == "none" else "success"


def per_image(cells: list[Columns], measure: str) -> np.ndarray:
    """Each image's mean over some cells. A distance may be infinite, so it takes the lower median."""
    if measure == "distance":
        return np.sort([each["distance"] for each in cells], 0)[(len(cells) - 1) // 2].astype(np.float64)
    return np.asarray(
        np.mean([success_of(each) if measure == "success" else each["robust"] for each in cells], 0, float)
    )


def worst(values: list[np.ndarray], measure: str) -> np.ndarray:
    """For each image, what does the model most harm."""
    return np.asarray((np.max if measure == "success" else np.min)(values, 0))


def estimate(values: np.ndarray, rows: np.ndarray, measure: str, norm: str) -> dict[str, Any]:
    """Distances count the wrong images too, as 0, or a model would gain by getting the near ones wrong."""
    if measure != "distance":
        return {"value": float(values.mean()), "interval": list(rate_interval(values, rows))}
    found = distance_figures({"distance": values, "eligible": np.ones(len(values), bool)}, rows, norm)
    curve = [[point["eps"], point["accuracy"], *point["interval"]] for point in found["curve"]]
    return {"value": found["median"], "interval": found["interval"], "curve": curve}


def tested(values: np.ndarray, others: np.ndarray, rows: np.ndarray, measure: str) -> dict[str, Any]:
    """On the distinct images. Rates are tested by the difference of `values` from the `others`, distances by sign."""
    ours, theirs = values[rows], others[rows]
    if measure == "distance":
        test = paired_test(*((a > b * (1 + SAME_DISTANCE)).astype(float) for a, b in ((ours, theirs), (theirs, ours))))
        return {"higher": test.wins, "lower": test.losses, "p": test.p, "method": SIGN, "difference": None}
    test = paired_test(ours, theirs)
    return {
        "higher": test.wins, "lower": test.losses, "p": mean_test(theirs, ours), "method": mean_method(theirs, ours),
        "difference": test.first - test.second, "interval": list(paired_interval(theirs, ours)),
    }  # fmt: skip


@dataclass(frozen=True, repr=False)
class CellComparison:
    """`rate` says what `first` and `second` are. It is higher for the first on `wins` images, and lower on `losses`."""

    rate: str
    names: tuple[str, str]
    first: float
    second: float
    wins: int
    losses: int
    p: float  # of the difference in the rates, or of the sign test on the distances
    norm: str
    interval: tuple[float, float] | None  # of the first rate minus the second

    @property
    def p_sign(self) -> float:
        """Of the sign test, which only counts the images. It is `p` unless an image's score is a share."""
        return sign_test(self.wins, self.losses)

    def __repr__(self) -> str:
        first, second = self.names
        ours, theirs = (
            show_length(each, self.norm) if self.rate == RATES["distance"] else percent(each)
            for each in (self.first, self.second)
        )
        better = "Lower" if self.rate == RATES["success"] else "Higher"
        return printable(
            f"{self.rate.capitalize()} is {ours} for {first}, and {theirs} for {second} "
            f"({p_value(self.p)}). It is higher for the first on {self.wins:,} images, and for the second on "
            f"{self.losses:,}. {better} is better for the model."
        )
