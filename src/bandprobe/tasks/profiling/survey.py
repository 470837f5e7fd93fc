"""What the two kinds of profile share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from bandprobe.engine.run import Run
from bandprobe.results.study import Study
from bandprobe.tasks.study.cells import NONE, Cell
from bandprobe.threat.threat import Threat


@dataclass
class Survey(ABC):
    """A kind of profile: it chooses the cells of the study, and makes the figures from them."""

    IMAGES: ClassVar[tuple[int, int]]  # by default, of small and of large ones
    STEPS: ClassVar[int]

    cells: list[Cell]  # one per model and defence
    runs: list[Run]  # of those
    setting: str
    steps: int
    eps: float | str | None
    threat: Threat = field(init=False)
    attack: str = field(init=False)

    @abstractmethod
    def __post_init__(self) -> None:
        """Sets the threat and the attack."""

    @abstractmethod
    def grid(self) -> dict[str, Any]:
        """The budgets, attacks and bands of the study."""

    @abstractmethod
    def figures(self, results: Study) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Its part of the summary, and the gallery."""

    @abstractmethod
    def text(self, summary: dict[str, Any]) -> str: ...


def subject_of(cell: Cell) -> tuple[str, str, str | None]:
    """Its name, its model, and its defence if it has one."""
    model, defense = cell.labels["model"], cell.labels["defense"]
    return (model, model, None) if defense == NONE else (f"{model} behind {defense}", model, defense)


def is_small(run: Run) -> bool:
    """Whether its images are small enough for the larger samples."""
    return run.images.probe.shape[-2:].numel() <= 64**2


def columns_by_band(results: Study, cell: Cell) -> dict[str, dict[str, np.ndarray]]:
    """The per-image columns of this model and defence."""
    entries = results.select({key: cell.labels[key] for key in ("model", "defense")})
    return {entry["labels"]["band"]: shard.columns for entry, shard in results.finished(entries)}
