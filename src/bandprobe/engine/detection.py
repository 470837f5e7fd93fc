"""One shard of a detection run: every attack at its full budget, and then `auto` against model and detector as one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.catalog import auto
from bandprobe.attacks.criterion import Criterion, pick
from bandprobe.core.findings import joined
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.data.sources import Batch
from bandprobe.defenses.detectors import Rejecting
from bandprobe.engine.attacker import Attacker
from bandprobe.engine.judge import Judge
from bandprobe.engine.run import Run
from bandprobe.engine.shard import Shard
from bandprobe.models.adapter import predictions

ADAPTIVE = "knows the detector"


def knowing_attacker(run: Run) -> tuple[Judge, Attacker]:
    """Calibrates the run's detector, and gives the judge and attacker of a model that rejects what it flags."""

    def make() -> tuple[Judge, Attacker]:
        assert run.detector is not None and run.spec.calibration is not None
        clean, run.detector.false_positive_rate = run.spec.calibration
        if run.decisions.calibration is None:
            batches = run.session.data(clean, run.spec.model).data.batches(run.shard_size)
            outputs = torch.cat(
                [_outputs(run, each.images, run.draws(each.ids).fork("calibration")) for each in batches]
            )
            run.detector.set_threshold(outputs[:, -1], run.detector.false_positive_rate)
            # One standard deviation of the scores counts as much as a typical margin.
            margin = Criterion(outputs[:, :-1].argmax(1)).margin(outputs[:, :-1]).median()
            run.decisions.calibration = run.detector.threshold or 0.0, float(margin / (outputs[:, -1].std() + 1e-12))
        run.detector.threshold, gain = run.decisions.calibration
        model = run.model.behind((Rejecting(run.detector, gain), *run.model.pipeline.defenses))
        model.find_randomness(run.model.random or None)
        return Judge(model, model.judge_draws), run.white_box(auto(), "detector", model)

    return run.session.once(("knowing", run), make)


def detection_shard(run: Run, batch: Batch) -> Shard:
    judge, knowing = knowing_attacker(run)
    clean, draws, detector = batch.images.to(run.device), run.draws(batch.ids), run.detector
    assert detector is not None
    if batch.labels is None:
        labels = predictions(_outputs(run, clean, draws.fork("labels"))[:, :-1]).clamp_min(0)
    else:
        labels = batch.labels.to(run.device) + run.decisions.label_shift
    problem = run.problem(run.threat, clean, run.targets.criterion(batch, labels, draws), batch.ids)
    columns, findings, starts = {"id": batch.ids, "label": labels}, [run.findings], {"clean": torch.zeros_like(clean)}

    def record(name: str, images: Tensor) -> Tensor:
        outputs = _outputs(run, images, draws.fork("judge", name))
        predicted = predictions(outputs[:, :-1])
        columns.update({f"{name}/score": outputs[:, -1], f"{name}/wrong": predicted != labels})
        parts = (
            {} if images is clean else detector.explained(run.model.pipeline, clean, images, draws.fork("condition"))
        )
        for part, values in parts.items():
            columns[f"{name}/true {part}"] = pick(values, labels)
            columns[f"{name}/predicted {part}"] = pick(values, predicted.clamp_min(0))
        return (predicted != labels) & ~(outputs[:, -1] > (detector.threshold or 0.0))

    missed, worst = record("clean", clean), clean.clone()
    for attacker in run.attackers:
        crafted = attacker.craft(problem)
        won = record(attacker.attack.spec, crafted.images) & ~missed & (not judge.model.random)
        worst[won], missed = crafted.images[won], missed | won
        findings.append(crafted.findings)
        starts |= {} if crafted.points is None else {attacker.attack.spec: crafted.points}
    if len(rows := (~missed | judge.model.random).nonzero()[:, 0]):
        reject = run.model.scores(clean[:1]).shape[1]
        verdicts = judge.tried(
            knowing, replace(problem, criterion=Criterion(labels, reject=reject), starts=starts)[rows]
        )
        worst[rows] = verdicts.images
        findings += [each.findings for each in verdicts.crafted]
    record(ADAPTIVE, worst)
    arrays = {"name": np.array(batch.names, dtype=str), **{name: each.cpu().numpy() for name, each in columns.items()}}
    return Shard(arrays, batch.labels is not None, joined(findings))


def _outputs(run: Run, images: Tensor, draws: Draws) -> Tensor:
    assert run.detector is not None
    seed_globals(draws.global_seed(), [run.device])
    return run.model.detected(run.detector, images.to(run.device), draws)
