"""What a study's cells are compared by, and the paired test of two of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bandprobe.core.errors import printable
from bandprobe.core.statistics import paired_interval, paired_test, wilson_interval
from bandprobe.engine.shard import Columns
from bandprobe.report.wording import p_value, percent


def success_of(columns: Columns) -> np.ndarray:
    """Success as the papers count it: any wrong answer, clean errors included, or else reaching the target."""
    return (columns["reached"] if "reached" in columns else 1 - columns["robust"]).astype(np.float64)


def per_image(columns: Columns, measure: str) -> np.ndarray:
    return success_of(columns) if measure == "success" else columns["robust"].astype(np.float64)


def worst(values: list[np.ndarray], measure: str) -> np.ndarray:
    """For each image, what does the model most harm."""
    return np.asarray((np.max if measure == "success" else np.min)(values, 0))


def distinct(columns: Columns) -> np.ndarray:
    """The first row of each image. A repeated image is no new evidence."""
    return np.unique(columns.get("digest", np.arange(len(columns["clean"]))), return_index=True)[1]


def estimate(values: np.ndarray, rows: np.ndarray, measure: str) -> dict[str, Any]:
    return {"value": float(values.mean()), "interval": list(wilson_interval(float(values.mean()), len(rows)))}


def tested(values: np.ndarray, others: np.ndarray, rows: np.ndarray, measure: str) -> dict[str, Any]:
    """The sign test on the distinct images, and the difference of `values` from the `others`."""
    test = paired_test(values[rows], others[rows])
    change = {"difference": test.first - test.second, "interval": list(paired_interval(others[rows], values[rows]))}
    return {"higher": test.wins, "lower": test.losses, "p": test.p, **change}


@dataclass(frozen=True, repr=False)
class CellComparison:
    """`rate` says what `first` and `second` are. It is higher for the first on `wins` images, and lower on `losses`."""

    rate: str
    names: tuple[str, str]
    first: float
    second: float
    wins: int
    losses: int
    p: float

    def __repr__(self) -> str:
        first, second = self.names
        better = "Lower" if self.rate == "attack success" else "Higher"
        return printable(
            f"{self.rate.capitalize()} is {percent(self.first)} for {first}, and {percent(self.second)} for {second} "
            f"({p_value(self.p)}). It is higher for the first on {self.wins:,} images, and for the second on "
            f"{self.losses:,}. {better} is better for the model."
        )
