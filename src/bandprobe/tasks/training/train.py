"""`train`: from a recipe and data to a folder of weights."""

import copy
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bandprobe.attacks.own import as_attack
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import FORMAT, PathLike, user_path, write_json
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import Folder, Identity, claimed_folder
from bandprobe.core.memory import reusing_memory
from bandprobe.core.progress import log
from bandprobe.core.randomness import seed_globals
from bandprobe.core.registry import is_ours, resolved, spec_of
from bandprobe.data.loading import load_data
from bandprobe.data.matching import check_apart, check_range, labels_of, matched
from bandprobe.data.sources import IndexedData
from bandprobe.models.adapter import Adapter
from bandprobe.models.borrowing import borrowed, choose_device
from bandprobe.models.classifier import Classifier, Model
from bandprobe.models.identity import ingredients
from bandprobe.models.loading import Size, load_model
from bandprobe.networks.weights import WEIGHTS_FILE, load_tensors, save_tensors
from bandprobe.tasks.training.cards import command, measured
from bandprobe.tasks.training.loop import Schedule, fit
from bandprobe.tasks.training.optimizers import fine_tuning, from_scratch
from bandprobe.tasks.training.recipes import Classification, Job, Recipe, Trainee
from bandprobe.threat.threat import Threat

FINE_TUNING_RATE = 5e-4
CHECKPOINT = "checkpoint.safetensors"


def train(
    recipe: str | Recipe,
    data: Any,
    out: PathLike,
    *,
    model: PathLike | Model | None = None,
    size: Size | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    threat: Threat | None = None,
    attack: Any = None,
    source: PathLike | Model | Sequence[PathLike | Model] | None = None,
    flip: bool | None = None,
    test: Any = None,
    test_threat: Threat | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Path:
    """Train with a recipe and return the folder that holds the weights. The same call resumes an interrupted run.

    Args:
        recipe: `standard`, `mixup`, `adversarial`, `interpolated`, `pixelcnn` or `denoiser`, with options if wanted.
        data: anything that `load_data` takes.
        model: the classifier to fine-tune (a copy is trained), or for `denoiser` the one that guides it.
            Left out, a small convolutional network is trained from scratch.
        threat, attack, source: for the recipes that attack. The default threat is L-inf 8/255.
        flip: whether to mirror images at random. The default is to mirror colour images only.
        test: data to measure the finished model on, for its card.
        test_threat: the threat to measure under. The default is the one trained against.
    """
    plan, spec = resolved(recipe, "recipe")
    if not isinstance(plan, Recipe):
        raise InputError(f"{quoted(recipe)} is not a recipe. See `bandprobe list recipes`.")
    plan.spec = spec
    if not plan.attacks and any(value is not None for value in (threat, attack, source)):
        raise InputError(f"{plan.spec} does not attack. Leave out the threat, attack and source, or use adversarial.")
    for name, value in (("epochs", epochs), ("batch_size", batch_size), ("rate", rate)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{name} is {quoted(value)}. Give a number above 0.")
    place = choose_device(device)
    sources: list[Any] = [] if source is None else list(source) if isinstance(source, list | tuple) else [source]

    with borrowed([], place), reusing_memory():
        seed_globals(seed % 2**32, [place])
        own = None if model is None else _private(model, place)
        others = [_private(each, place) for each in sources]
        code = fingerprint(ingredients(own, others, None if is_ours(plan) else plan))
        images, classes = _training_data(data, own, size, plan, place)
        check_apart(images, out)
        tested = None if test is None else load_data(test, size=size)
        shape = tuple(images.peek(1).images.shape[1:])
        recipe_attack = as_attack(plan.attack if attack is None else attack)
        job = Job(images, shape, classes, own, others, threat or Threat(8 / 255), recipe_attack, seed)
        inputs = _identity(job) | {"images": images.content(), "code": fingerprint([code, *ingredients(recipe_attack)])}
        files = [*images.files(), *(path for each in (own, *others) if each for path in each.info.files)]
        trainee = plan.start(job)
        (trainee.classifier or trainee.network).to(place)

        tuning = own is not None and trainee.classifier is not None
        rate = rate or (FINE_TUNING_RATE if tuning else plan.rate)
        # Large images get a batch that fits in memory.
        batch_size = int(batch_size or min(plan.batch_size, max(4, 2**21 // (shape[1] * shape[2]))))
        schedule = Schedule(
            float(epochs or plan.epochs), batch_size, seed, shape[0] >= 3 if flip is None else flip, plan.shift
        )
        settings = {"recipe": plan.spec, **asdict(schedule), "rate": rate}
        if plan.attacks:
            settings.update(attack=spec_of(recipe_attack), **job.threat.settings())

        identity = {"command": "train", **settings, **inputs}
        with claimed_folder(out, identity, overwrite, files, functools.partial(_continues, identity)) as folder:
            weights, key = folder.root / WEIGHTS_FILE, fingerprint([identity])
            # Under `overwrite`, another run's weights stay in place until these are finished.
            tensors, description = load_tensors(weights) if folder.earlier and weights.exists() else ({}, {})
            if tensors and (description.get("run") == key or (folder.earlier or {})["format"] == 1):
                trainee.network.load_state_dict(tensors)
                trainee.network.eval()
            else:
                optimizers = (fine_tuning if tuning else from_scratch)(trainee.network, rate)
                loss = functools.partial(plan.loss, job, trainee)
                fit(trainee.network, optimizers, loss, job.data, schedule, folder.new(CHECKPOINT))
                plan.finish(trainee, place)
            card = {"command": command(settings, job, size), "data": Path(images.name).name, "images": len(images)}
            card |= settings | ({"model": own.info.name, **own.info.options} if own else {})
            _save(folder, job, trainee, key, card)
            folder.remove([CHECKPOINT])
            if tested is not None:
                against = test_threat or (job.threat if plan.attacks else None)
                figures = measured(folder.root, job, trainee, against, tested, place)
                log.info("Measured: %s", ", ".join(f"{name} {value}" for name, value in figures.items()))
                _save(folder, job, trainee, key, card | {"test": Path(tested.name).name, "measured": figures})
    return user_path(out)


def _continues(identity: Identity, earlier: Identity) -> bool:
    """Format 1 recorded less, and a training of that format is known by what it did record."""
    now = json.loads(json.dumps(identity))
    return earlier["format"] == 1 and all(now.get(key) == value for key, value in earlier.items() if key != "format")


def _private(model: PathLike | Model, device: torch.device) -> Classifier:
    return load_model(copy.deepcopy(model) if callable(model) else model).to(device).eval()


def _training_data(
    data: Any, model: Classifier | None, size: Size | None, plan: Recipe, device: torch.device
) -> tuple[IndexedData, int]:
    """The data and its number of classes. A classifier whose classes are not the data's will get a new head."""
    images = load_data(data, size=size, split="train")
    if not plan.needs_labels:
        return images, 0
    if model is not None:
        images, model.info = matched(images, Adapter(model), device)
    labels_of(images.peek(1), f"The recipe {plan.spec}")
    labels = images.all_labels()
    assert labels is not None
    classes = max(int(labels.max()) + 1, len(images.class_names or ()))
    if model is not None and (classes == model.info.classes or not isinstance(plan, Classification)):
        classes = model.info.classes or classes
        images = images.labelled_for(model.info)
    elif classes < 2 or classes > max(1001, len(images)):
        raise InputError(f"The labels run up to {classes - 1}. Number at least two classes from 0, without large gaps.")
    check_range(images.all_labels(), classes)
    return images, classes


def _identity(job: Job) -> dict[str, Any]:
    models = [each for each in (job.model, *job.sources) if each is not None]
    weights = [fingerprint([*each.state_dict().values(), each.mean, each.std]) for each in models]
    return {"data": job.data.identity(), "shape": job.shape, "models": weights}


def _save(folder: Folder, job: Job, trainee: Trainee, run: str, card: dict[str, Any]) -> None:
    description = {"architecture": trainee.architecture, "channels": job.shape[0], "size": job.shape[1:], "card": card}
    if model := trainee.classifier:
        description.update(
            classes=job.classes, class_names=model.info.class_names, channels=model.info.channels, size=model.info.size,
            mean=model.mean.flatten().tolist(), std=model.std.flatten().tolist(),
        )  # fmt: skip
    save_tensors(folder.new(WEIGHTS_FILE), trainee.network.state_dict(), description | {"run": run})
    write_json(folder.new("card.json"), {"format": FORMAT, **card})
