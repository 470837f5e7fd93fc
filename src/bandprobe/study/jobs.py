"""What passes between the planner and the workers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bandprobe.evaluation.shards import Shard
from bandprobe.study.cells import Cell


@dataclass
class Task:
    """A cell, with a fingerprint for each thing that it may share with others."""

    cell: Cell
    key: str  # of all that decides its rows
    craft: str  # of all that decides its adversarial images
    lane: str  # of its images and the models attacked, whose clean gradient it can share
    judge: str  # of all that decides its clean predictions
    models: list[str]  # of the target and each source
    bounds: list[int]  # where each shard starts, and where the last ends
    contents: list[str]  # of each shard's images
    probes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Job:
    """One shard of the cells that share their adversarial images."""

    tasks: list[Task]
    first: int
    stop: int
    content: str
    votes: dict[str, np.ndarray]  # the clean predictions that are known already, by judge
    keep_images: bool
    images: np.ndarray | None  # the adversarial images, if an earlier run kept them


@dataclass
class Outcome:
    shards: dict[str, Shard] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    votes: dict[str, np.ndarray] = field(default_factory=dict)
    images: np.ndarray | None = None
