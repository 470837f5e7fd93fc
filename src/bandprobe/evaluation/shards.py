"""One shard of an evaluation: judge the clean images, attack them, and judge again."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.auto import Auto
from bandprobe.attacks.losses import Goal
from bandprobe.core.randomness import Draws
from bandprobe.data.sources import Batch
from bandprobe.evaluation.attacker import OBLIVIOUS, Attacker, Baselines, Crafted
from bandprobe.evaluation.bench import Bench
from bandprobe.evaluation.sanity import Checked
from bandprobe.evaluation.saved_images import rounded_into_budget
from bandprobe.evaluation.subject import Subject
from bandprobe.evaluation.targets import Targets
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

GALLERY_IMAGES = 4


@dataclass
class Shard:
    """`columns` hold one value per image; `facts` are plain JSON values about the shard as a whole."""

    columns: dict[str, np.ndarray]
    facts: dict[str, Any]
    gallery: dict[str, np.ndarray] = field(default_factory=dict)
    content: str = ""  # a fingerprint of the images and labels


def merged(shards: list[Shard]) -> Shard:
    """Consecutive shards as one."""
    facts = dict(shards[0].facts)
    for key in ("findings", "doubts"):
        facts[key] = list(dict.fromkeys(text for shard in shards for text in shard.facts[key]))
    for key in ("passes", "stages"):
        facts[key] = sum((Counter(shard.facts[key]) for shard in shards), Counter[str]())
    for key in ("seconds", "unreadable"):
        facts[key] = sum(shard.facts[key] for shard in shards)
    columns = {name: np.concatenate([shard.columns[name] for shard in shards]) for name in shards[0].columns}
    return Shard(columns, facts, shards[0].gallery)


@dataclass
class _Standing:
    """The most harmful image so far for each input, and the judge's votes on it."""

    images: Tensor
    votes: Tensor
    found_by: np.ndarray


@dataclass
class ShardRunner:
    bench: Bench
    attacker: Attacker
    threats: list[Threat]  # by rising eps
    targets: Targets
    checked: Checked
    baselines: Baselines | None

    def run(self, batch: Batch, round_images: bool) -> tuple[Shard, Tensor, Tensor | None]:
        """The shard, its adversarial images, and on request those images rounded to 8 bits."""
        subject, threat = self.bench.target, self.threats[-1]
        started, passes_before = time.perf_counter(), subject.passes.copy()
        clean, draws = batch.images.to(self.bench.device), self.bench.draws(batch.ids)
        votes = self._clean_votes(batch, clean, draws)
        if batch.labels is not None:
            labels = batch.labels.to(clean.device) + self.checked.label_shift
        else:
            bare = subject.bare() if subject.pipeline.defenses and not subject.classifier else None
            labels = (bare.judge(clean, draws) if bare else votes).mode(0).values.clamp_min(0)
        goal = self.targets.goal(batch, labels)
        right = _share(votes, labels)
        eligible = right > 0 if goal.aims is None else (right > 0) & (goal.aims != labels)

        facts: dict[str, Any] = {"stages": Counter(), "findings": [], "doubts": []}
        columns = {"id": batch.ids, "label": labels, "clean": right, "clean_prediction": votes.mode(0).values}
        hint = self._baselines(clean, goal, draws, eligible, columns, facts) if self.baselines else None
        standing = _Standing(clean.clone(), votes.clone(), np.full(len(clean), "", dtype=object))
        curve = self._attack(standing, clean, goal, draws, eligible, hint, facts)

        change = (standing.images - clean).flatten(1)
        columns.update(
            robust=curve[:, -1], curve=curve, eligible=eligible, prediction=standing.votes.mode(0).values,
            distance=change.abs().amax(1) if threat.norm == "linf" else change.norm(dim=1),
            leak=Region(threat, clean).leak(standing.images),
        )  # fmt: skip
        if goal.aims is not None:
            columns.update(target=goal.aims, reached=_share(standing.votes, goal.aims) * eligible)
        rounded = None
        if round_images:
            rounded, columns["outside_budget"] = rounded_into_budget(standing.images, clean, threat)
            columns["saved"] = _share(subject.judge(rounded.to(clean) / 255, draws), labels)

        arrays = {name: value.cpu().numpy() for name, value in columns.items()}
        arrays.update(name=np.array(batch.names, dtype=str), found_by=standing.found_by.astype(str))
        facts.update(
            passes=subject.passes - passes_before, seconds=time.perf_counter() - started,
            labelled=batch.labels is not None, unreadable=int((standing.votes < 0).any(0).sum()),
        )  # fmt: skip
        gallery = _gallery(arrays, clean, standing.images) if batch.ids[0] == 0 else {}
        return Shard(arrays, facts, gallery), standing.images.to(batch.images.device), rounded

    def _clean_votes(self, batch: Batch, clean: Tensor, draws: Draws) -> Tensor:
        subject = self.bench.target
        if subject.random or subject.pipeline.defenses:
            return subject.judge(clean, draws)
        votes = torch.tensor([[self.checked.predictions.get(id, -1) for id in batch.ids.tolist()]], device=clean.device)
        if (unknown := votes[0] < 0).any():
            votes[:, unknown] = subject.judge(clean[unknown], draws[unknown])
        return votes

    def _attack(
        self,
        standing: _Standing,
        clean: Tensor,
        goal: Goal,
        draws: Draws,
        eligible: Tensor,
        hint: Tensor | None,
        facts: dict[str, Any],
    ) -> Tensor:
        """Attack at every eps, and return the share of right draws as (images, eps). `standing` ends at the largest."""
        attacker, subject = self.attacker, self.bench.target
        was_right = _share(standing.votes, goal.labels) > 0
        # What withstands auto at one eps withstands a smaller one, and survivors are what costs, so go downwards.
        # Any other attack may fail at a larger eps where it won at a smaller one, so go upwards and keep the wins.
        downwards = isinstance(attacker.attack, Auto) and not subject.random and not goal.targeted
        rows = eligible.nonzero()[:, 0]
        curve: list[Tensor] = []
        for threat in reversed(self.threats) if downwards else self.threats:
            final = threat is self.threats[-1]
            shares = _share(standing.votes, goal.labels) * was_right if not curve else curve[-1].clone()
            if len(rows):
                crafted = self._craft(threat, clean, goal, draws, rows, hint if final else None)
                facts["stages"].update(crafted.passes if final or not downwards else {})
                facts["findings"] += crafted.findings
                facts["doubts"] += crafted.doubts
                votes = subject.judge(crafted.images, draws[rows])
                wins = _wins(votes, goal[rows])
                kept = wins >= (_wins(standing.votes[:, rows], goal[rows]) if curve and not downwards else 0)
                shares[rows[kept]] = _share(votes, goal.labels[rows])[kept]
                if final or not downwards:
                    standing.images[rows[kept]], standing.votes[:, rows[kept]] = crafted.images[kept], votes[:, kept]
                    standing.found_by[rows[kept].cpu().numpy()] = np.array(crafted.found_by)[kept.cpu().numpy()]
                rows = rows[wins == 1] if downwards else rows[wins < 1]
            curve.append(shares)
        return torch.stack(curve[::-1] if downwards else curve, 1)

    def _craft(
        self, threat: Threat, clean: Tensor, goal: Goal, draws: Draws, rows: Tensor, hint: Tensor | None
    ) -> Crafted:
        return self.attacker.craft(threat, clean[rows], goal[rows], draws[rows], None if hint is None else hint[rows])

    def _baselines(
        self,
        clean: Tensor,
        goal: Goal,
        draws: Draws,
        eligible: Tensor,
        columns: dict[str, Tensor],
        facts: dict[str, Any],
    ) -> Tensor | None:
        """Adds the columns for no defence and for an attacker who does not know it. Returns that attacker's points."""
        assert self.baselines is not None

        def survival(judge: Subject, attacker: Attacker, rows: Tensor) -> tuple[Tensor, Tensor]:
            shares, points = torch.zeros_like(columns["clean"]), torch.zeros_like(clean)
            if rows.any():
                crafted = attacker.craft(self.threats[-1], clean[rows], goal[rows], draws[rows])
                shares[rows] = _share(judge.judge(crafted.images, draws[rows]), goal.labels[rows])
                points[rows] = crafted.point
                if not attacker.white_box:
                    facts["stages"][OBLIVIOUS] += sum(crafted.passes.values())
            return shares, points

        bare = self.baselines.bare
        if self.baselines.white_box:
            columns["undefended_clean"] = _share(bare.judge(clean, draws), goal.labels)
            columns["undefended"], _ = survival(bare, self.baselines.white_box, columns["undefended_clean"] > 0)
        if self.baselines.oblivious is None:
            return None
        columns["oblivious"], points = survival(self.bench.target, self.baselines.oblivious, eligible)
        return points


def _share(votes: Tensor, classes: Tensor) -> Tensor:
    return (votes == classes).float().mean(0)


def _wins(votes: Tensor, goal: Goal) -> Tensor:
    return 1 - _share(votes, goal.labels) if goal.aims is None else _share(votes, goal.aims)


def _gallery(columns: dict[str, np.ndarray], clean: Tensor, adversarial: Tensor) -> dict[str, np.ndarray]:
    """A few attacked images of different classes, the fooled ones first."""
    order = np.argsort(np.where(columns["eligible"], columns["robust"], 2), kind="stable")
    order = order[columns["eligible"][order]]
    first_of_class = np.isin(np.arange(len(order)), np.unique(columns["label"][order], return_index=True)[1])
    rows = np.concatenate([order[first_of_class], order[~first_of_class]])[:GALLERY_IMAGES]
    pictures = {"original": clean, "adversarial": adversarial}
    gallery = {name: images[torch.from_numpy(rows)].float().cpu().numpy() for name, images in pictures.items()}
    return gallery | {name: columns[name][rows] for name in ("name", "label", "clean_prediction", "prediction")}
