"""Running a cell's shard without repeating what a neighbouring cell has done."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from bandprobe.attacks.loop import GradientAttack
from bandprobe.attacks.losses import Goal
from bandprobe.attacks.problem import Oracle, Probe, Problem
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import spec_of
from bandprobe.data.sources import Batch
from bandprobe.defenses.detectors import Detector
from bandprobe.evaluation.attacker import Crafted
from bandprobe.evaluation.shards import ShardRunner
from bandprobe.study.jobs import Job, Outcome, Task
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

T = TypeVar("T")


class Latest:
    """Remembers one value per slot, so memory stays at one shard's worth."""

    def __init__(self) -> None:
        self.slots: dict[str, tuple[Hashable, Any]] = {}

    def get(self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        if slot not in self.slots or self.slots[slot][0] != key:
            self.slots.pop(slot, None)
            self.slots[slot] = key, make()
        return self.slots[slot][1]


@dataclass
class CellRunner(ShardRunner):
    latest: Latest
    detector: Detector | None

    def work_on(self, batch: Batch, task: Task, job: Job, outcome: Outcome) -> None:
        self.task, self.job, self.outcome = task, job, outcome
        try:
            shard, adversarial, _ = self.run(batch, round_images=False)
            if self.detector:
                key = task.judge, task.cell.detector, task.cell.seed, job.first
                shard.columns["clean_score"] = self.latest.get("scores", key, lambda: self._scores(batch, batch.images))
                shard.columns["score"] = self._scores(batch, adversarial)
        finally:
            del self.job, self.outcome  # they hold images, and a runner lives as long as its worker
        if job.keep_images and self.attacker.white_box:
            outcome.images = adversarial.cpu().numpy()
        outcome.shards[task.key] = replace(shard, gallery={})

    def _clean_votes(self, batch: Batch, clean: Tensor, draws: Draws) -> Tensor:
        if (known := self.job.votes.get(self.task.judge)) is None:
            known = self.outcome.votes[self.task.judge] = super()._clean_votes(batch, clean, draws).cpu().numpy()
        return torch.tensor(known, device=clean.device)

    def _craft(
        self, threat: Threat, clean: Tensor, goal: Goal, draws: Draws, rows: Tensor, hint: Tensor | None
    ) -> Crafted:
        def craft(rows: Tensor) -> Crafted:
            problem = clean[rows], goal[rows], draws[rows]
            own_hint = None if hint is None else hint[rows]
            return self.attacker.craft(threat, *problem, own_hint, self._at_clean(rows, *problem))

        def craft_all() -> Tensor:
            # Also the images that this target gets wrong, so that no target has a say in another's images.
            if self.job.images is not None:
                return torch.tensor(self.job.images, device=clean.device)
            return craft(torch.arange(len(clean), device=clean.device)).images

        if self.attacker.white_box:
            return craft(rows)
        images = self.latest.get("crafted", (self.task.craft, self.job.first), craft_all)
        if self.job.keep_images and self.job.images is None:
            self.outcome.images = images.cpu().numpy()
        return Crafted(images[rows], images[:0], [spec_of(self.attacker.attack)] * len(rows), {})

    def _at_clean(self, rows: Tensor, clean: Tensor, goal: Goal, draws: Draws) -> Probe | None:
        attack, oracle = self.attacker.attack, self.attacker.oracle
        if not isinstance(attack, GradientAttack) or not attack.starts_at_clean():
            return None
        if oracle.random or self.attacker.others:
            return None
        problem = Problem(Region(Threat(0), clean), goal, oracle, draws)
        which = fingerprint([self.job.first, rows, goal.labels, goal.aims, self.task.probes["gradients"]])
        key = self.task.lane, which, attack.loss
        return self.latest.get("gradient", key, lambda: problem.probe(torch.zeros_like(clean), attack.loss))

    def _scores(self, batch: Batch, images: Tensor) -> Any:
        subject, draws = self.bench.target, self.bench.draws(batch.ids).fork("detector")
        detector = self.detector
        assert detector is not None
        seed_globals(draws.global_seed(), [self.bench.device])
        oracle = Oracle(lambda x, own: detector.outputs(subject.pipeline, x, own)[:, -1], subject.limit)
        return oracle.logits(images.to(self.bench.device), draws).cpu().numpy()
