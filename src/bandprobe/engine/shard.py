"""The rows of some consecutive images: the unit of work, of storage and of resuming."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from bandprobe.attacks.problem import Evidence
from bandprobe.core.findings import Finding, joined
from bandprobe.engine.gallery import joined_gallery

Columns = dict[str, np.ndarray]


@dataclass
class Shard:
    columns: Columns  # one value per image
    labelled: bool
    findings: list[Finding] = field(default_factory=list)
    stages: Counter[str] = field(default_factory=Counter)  # passes per stage of the attack, in order
    passes: Counter[str] = field(default_factory=Counter)  # forward and backward
    seconds: float = 0.0
    gallery: Columns = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Counter)
    content: str = ""  # a fingerprint of a stream's images, which cannot be read ahead
    # These go to whoever asked for them, and are not stored with the rows.
    adversarial: Tensor | None = None
    rounded: Tensor | None = None

    @property
    def first(self) -> int:
        return int(self.columns["id"][0])

    @property
    def inconclusive(self) -> bool:
        return any(each.inconclusive for each in self.findings)


def merged(shards: list[Shard]) -> Shard:
    whole = Shard(
        {name: np.concatenate([each.columns[name] for each in shards]) for name in shards[0].columns},
        shards[0].labelled, joined(each.findings for each in shards),
    )  # fmt: skip
    whole.gallery = joined_gallery([each.gallery for each in shards])
    for each in shards:
        whole.stages.update(each.stages)
        whole.passes.update(each.passes)
        whole.evidence.update(each.evidence)
        whole.seconds += each.seconds
    return whole
