"""`detect`: how well a detector tells attacked images from clean ones, also when the attacker knows of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike
from bandprobe.core.registry import spec_of
from bandprobe.data.loading import load_beside, load_data
from bandprobe.data.overlap import check_disjoint
from bandprobe.data.sources import IndexedData
from bandprobe.defenses.catalog import defend
from bandprobe.defenses.detectors import check_calibration
from bandprobe.engine.description import command_of, settings_of, typed
from bandprobe.engine.execute import executed
from bandprobe.engine.run import Run
from bandprobe.engine.session import Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats, listed
from bandprobe.models.loading import as_model
from bandprobe.results.detection import Detection, summarise_detection
from bandprobe.threat.threat import Threat

MAX_CALIBRATION_IMAGES = 1000


def detect(
    model: Any,
    data: Any,
    detector: Any,
    threat: Threat,
    *,
    attacks: Sequence[Any] = ("fgsm", "mim"),
    defense: Any = None,
    calibration: Any = None,
    false_positive_rate: float = 0.05,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    checks: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Detection:
    """Calibrate a copy of a detector, and test it against noise, `attacks`, and an attacker who knows it.

    Args:
        detector: a spec, a detector, or a function from images to a score for each, higher if more suspicious.
        calibration: clean images that the model was not trained on. Left out, they are held out of `data`: what
            `limit` leaves over, or else half. Given by name, they are read with the options of `data`.
        limit: test on this many images. The rest is as in `evaluate`.
    """
    model = as_model(model)
    tested, held_out = _split(load_data(data, model), calibration, model, limit, seed)
    check_calibration(len(held_out), false_positive_rate)
    tried = ("noise", *(each for each in listed(attacks) if each != "noise"))
    spec = RunSpec(
        ModelSpec(model), DataSpec(tested), as_threats([threat]), tried, listed(defense), detector=detector,
        calibration=(DataSpec(held_out), false_positive_rate), seed=seed, checks=checks,
    )  # fmt: skip
    with Session(device, batch_size) as session:
        run = Run(session, spec)
        if len(set(names := [spec_of(each) for each in run.attacks])) < len(names):
            raise InputError(f"Two of the attacks {names[1:]} have one name. Give each once, under a name of its own.")
        with executed(run, "detect", out, overwrite, workers) as (whole, folder):
            assert run.detector is not None and run.detector.threshold is not None
            own = {"attacks": names, "calibration_images": len(held_out), "false_positive_rate": false_positive_rate}
            flags = {
                "attack": tuple(map(typed, run.attacks[1:])),
                "detector": typed(run.detector),
                "false_positives": false_positive_rate,
            }
            flags |= {"calibration": None if calibration is None else held_out.name, "limit": limit}
            described = {"settings": settings_of(run) | own, "command": command_of(run, "detect", **flags)}
            defenses = [each for given in spec.defenses for each in session.defenses(given)]
            run.detector.model = defend(model, *defenses) if defenses else model
            result = Detection(
                summarise_detection(whole, threat, run.detector.threshold, described), whole.columns, run.detector
            )
            if folder:
                result.write(folder)
    return result


def _split(
    data: IndexedData, calibration: Any, model: Any, limit: int | None, seed: int
) -> tuple[IndexedData, IndexedData]:
    if calibration is not None:
        held_out = load_beside(calibration, data, model, split="train")
        if held_out.identity() == data.identity() and held_out.content() == data.content():
            raise InputError("The calibration data is the test data. Leave it out, and a part will be held out for it.")
        tested = load_data(data, limit=limit, seed=seed)
        held_out = held_out.subset(held_out.sample(MAX_CALIBRATION_IMAGES, seed))
        tested.notes = (*tested.notes, *check_disjoint(tested, held_out, "calibration"))
        return tested, held_out
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Give a whole number of 1 or more.")
    count = min(limit or len(data), len(data) - min(len(data) // 2, MAX_CALIBRATION_IMAGES))
    order = np.random.default_rng(seed).permutation(len(data))
    return data.subset(np.sort(order[:count])), data.subset(np.sort(order[count:][:MAX_CALIBRATION_IMAGES]))
