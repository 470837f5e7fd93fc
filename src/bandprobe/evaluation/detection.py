"""`detect`: how well a detector tells attacked images from clean ones, also when the attacker knows of it."""

import copy
import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.catalog import mim
from bandprobe.attacks.evasion import evade
from bandprobe.attacks.losses import Goal, pick
from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike, claimed_folder
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import progress_bar
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import build, spec_of
from bandprobe.data.loading import load_data
from bandprobe.data.matching import check_apart
from bandprobe.data.sources import Batch, IndexedData
from bandprobe.defenses.contract import Pipeline
from bandprobe.defenses.detectors import Detector, MixupGap, check_calibration
from bandprobe.evaluation.attacker import Attacker, blind_attacker
from bandprobe.evaluation.bench import Bench, as_attack, as_threat, set_up
from bandprobe.evaluation.detection_result import ADAPTIVE, Detection, summarise_detection
from bandprobe.evaluation.gradients import choose_gradients
from bandprobe.evaluation.sanity import check_clean_accuracy
from bandprobe.models.adapter import predictions
from bandprobe.models.loading import as_model
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

MAX_CALIBRATION_IMAGES = 1000


def detect(
    model: Any,
    data: Any,
    detector: str | Detector,
    threat: Threat,
    *,
    attacks: Sequence[str | Attack] = ("fgsm", "mim"),
    calibration: Any = None,
    false_positive_rate: float = 0.05,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    checks: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Detection:
    """Calibrate a copy of a detector, and test it against noise, against `attacks`, and against one who knows it.

    Args:
        calibration: clean images that the model was not trained on. Left out, they are held out of `data`: what
            `limit` leaves over, or else half.
        limit: test on this many images.
    """
    threat, model = as_threat(threat), as_model(model)
    watcher: Detector = copy.deepcopy(detector) if isinstance(detector, Detector) else build(detector, "detector")
    recipes = {
        spec_of(each): each for each in map(as_attack, ["noise", *([attacks] if isinstance(attacks, str) else attacks)])
    }
    tested, held_out = _split(load_data(data, model), calibration, model, limit, seed)
    check_calibration(len(held_out), false_positive_rate)

    with set_up(model, tested, seed=seed, batch_size=batch_size, device=device) as bench:
        check_apart(tested, out)
        watcher.model = None
        trial = _Trial(bench, watcher.to(bench.device), threat)
        sample = bench.sample(threat)
        watcher.outputs(bench.target.pipeline, sample.region.clean[:1], sample.draws[:1])
        shift = check_clean_accuracy(bench).label_shift if checks else 0
        settings = {
            "model": bench.info.name, "defenses": [spec_of(each) for each in bench.target.pipeline.defenses],
            "detector": watcher.spec, "data": tested.name, "images": len(tested), "calibration_images": len(held_out),
            "false_positive_rate": false_positive_rate, **threat.settings(), "attacks": list(recipes), "seed": seed,
            "model_fingerprint": fingerprint([bench.model_identity(), *watcher.stored()[0].values()]),
            "data_fingerprint": fingerprint([tested.identity(), held_out.identity()]),
        }  # fmt: skip
        with (
            nullcontext()
            if out is None
            else claimed_folder(out, {"command": "detect", **settings}, overwrite) as folder
        ):
            trial.calibrate(held_out.framed_for(bench.info), false_positive_rate)
            gradients = choose_gradients(bench.target, sample)
            attackers = {
                name: blind_attacker([bench.target], each, bench.classes, lambda _: gradients)
                for name, each in recipes.items()
            }
            if gradients.peeled:
                attackers["mim on the inner logits"] = Attacker(mim(), bench.target.view(gradients.peeled), False)
            knowing = trial.knowing_oracle(gradients.oracle(bench.target))
            with progress_bar("Attacking", len(tested)) as advance:
                for batch in bench.data.batches(min(100, bench.shard_size())):
                    trial.run(batch, shift, attackers, knowing)
                    release_memory()
                    advance(len(batch))
            columns = {name: np.concatenate(parts) for name, parts in trial.columns.items()}
            watcher.model = model
            notes = [*bench.data.notes, *bench.target.notes, *gradients.notes]
            assert watcher.threshold is not None
            result = Detection(
                summarise_detection(columns, threat, watcher.threshold, settings, notes), columns, watcher
            )
            if folder:
                result.write(folder)
    return result


def _split(
    data: IndexedData, calibration: Any, model: Any, limit: int | None, seed: int
) -> tuple[IndexedData, IndexedData]:
    if calibration is not None:
        held_out = load_data(calibration, model, split="train")
        if held_out.identity() == data.identity():
            raise InputError("The calibration data is the test data. Leave it out, and a part will be held out for it.")
        return load_data(data, limit=limit, seed=seed), held_out.subset(held_out.sample(MAX_CALIBRATION_IMAGES, seed))
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Give a whole number of 1 or more.")
    count = min(limit or len(data), len(data) - min(len(data) // 2, MAX_CALIBRATION_IMAGES))
    order = np.random.default_rng(seed).permutation(len(data))
    return data.subset(np.sort(order[:count])), data.subset(np.sort(order[count:][:MAX_CALIBRATION_IMAGES]))


@dataclass
class _Trial:
    bench: Bench
    detector: Detector
    threat: Threat
    spread: float = 1.0

    def __post_init__(self) -> None:
        self.columns: dict[str, list[np.ndarray]] = defaultdict(list)

    def judged(self, images: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        seed_globals(draws.global_seed(), [images.device])
        oracle = Oracle(functools.partial(self.detector.outputs, self.bench.target.pipeline), self.bench.target.limit)
        outputs = oracle.logits(images, draws)
        return predictions(outputs[:, :-1]), outputs[:, -1]

    def calibrate(self, data: IndexedData, false_positive_rate: float) -> None:
        batches = (
            (each.images.to(self.bench.device), self.bench.draws(each.ids))
            for each in data.batches(self.bench.shard_size())
        )
        scores = torch.cat([self.judged(images, draws.fork("calibration"))[1] for images, draws in batches])
        self.detector.set_threshold(scores, false_positive_rate)
        self.spread = float(scores.std()) + 1e-12

    def knowing_oracle(self, oracle: Oracle) -> Oracle:
        inner = oracle.classify
        assert isinstance(inner, Pipeline)

        def classify(images: Tensor, draws: Draws) -> Tensor:
            outputs = self.detector.outputs(inner, images, draws)
            return torch.cat([outputs[:, :-1], (outputs[:, -1:] - (self.detector.threshold or 0.0)) / self.spread], 1)

        return replace(oracle, classify=classify, random=oracle.random or self.detector.random, sketch=None, slack=0.01)

    def run(self, batch: Batch, label_shift: int, attackers: dict[str, Attacker], knowing: Oracle) -> None:
        clean, draws = batch.images.to(self.bench.device), self.bench.draws(batch.ids)
        predicted, _ = (
            self.judged(clean, draws.fork("labels")) if batch.labels is None else (batch.labels + label_shift, None)
        )
        goal = Goal(predicted.to(clean.device).clamp_min(0))
        self.columns["name"].append(np.array(batch.names, dtype=str))
        self.columns["label"].append(goal.labels.cpu().numpy())
        self._add("clean", clean, clean, goal, draws)
        points = []
        for name, attacker in attackers.items():
            crafted = attacker.craft(self.threat, clean, goal, draws)
            points.append(crafted.point)
            self._add(name, crafted.images, clean, goal, draws)
        problem = Problem(Region(self.threat, clean), goal, knowing, draws.fork("evade"), not knowing.random)
        self._add(ADAPTIVE, problem.region.render(evade(problem, points)), clean, goal, draws)

    def _add(self, name: str, images: Tensor, clean: Tensor, goal: Goal, draws: Draws) -> None:
        predicted, scores = self.judged(images, draws.fork("judge", name))
        found = {"score": scores, "wrong": predicted != goal.labels}
        if isinstance(self.detector, MixupGap) and images is not clean:
            parts = self.detector.mixer.condition(self.bench.target.pipeline, clean, images, draws.fork("condition"))
            for part, values in parts.items():
                found.update(
                    {
                        f"true {part}": pick(values, goal.labels),
                        f"predicted {part}": pick(values, predicted.clamp_min(0)),
                    }
                )
        for key, values in found.items():
            self.columns[f"{name}/{key}"].append(values.cpu().numpy())
