"""`train`: from a recipe and data to a folder of weights."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bandprobe.attacks.own import as_attack
from bandprobe.core.batching import BatchLimit
from bandprobe.core.devices import CPU
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import FORMAT, PathLike, user_path, write_arrays, write_json
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import OUTPUTS, Folder, Identity, claimed_folder, identity_in
from bandprobe.core.memory import reusing_memory
from bandprobe.core.progress import log
from bandprobe.core.randomness import seed_globals
from bandprobe.core.registry import is_ours, resolved, spec_of
from bandprobe.data.loading import load_beside, load_data
from bandprobe.data.matching import check_apart, check_range, labels_of, matched
from bandprobe.data.overlap import TRAINING_HASHES, check_disjoint, training_hashes
from bandprobe.data.sources import IndexedData
from bandprobe.models.borrowing import borrowed
from bandprobe.models.classifier import Classifier, Model
from bandprobe.models.copying import copied
from bandprobe.models.identity import ingredients
from bandprobe.models.loading import Size, load_model
from bandprobe.models.placement import Settling, choose_device, placed
from bandprobe.models.subsets import check_among
from bandprobe.networks.weights import WEIGHTS_FILE, load_tensors, save_tensors
from bandprobe.tasks.training.cards import command, measured
from bandprobe.tasks.training.contract import Job, Recipe, Trainee
from bandprobe.tasks.training.hardening import before_and_after, check_holdout, default_holdout, split
from bandprobe.tasks.training.loop import Schedule, fit
from bandprobe.tasks.training.optimizers import FINE_TUNING_RATE, fine_tuning, from_scratch, hardening_rate
from bandprobe.tasks.training.recipes import Classification
from bandprobe.threat.threat import Threat

# Smaller batches give few images more updates, and batch norm noisier statistics.
UPDATES_PER_EPOCH, SMALLEST_BATCH = 30, 16
CHECKPOINT = "checkpoint.safetensors"
_ADDED = {"average", "fourier_noise", "holdout"}  # settings that an earlier training's record lacks
_CHANGE = ("figure", "first", "second", "difference", "interval", "p_mean", "outcome", "inconclusive")  # for the card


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
    average: bool = False,
    fourier_noise: float = 0.0,
    holdout: float | None = None,
    test: Any = None,
    test_threat: Threat | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Path:
    """Train with a recipe and return the folder that holds the weights. The same call resumes an interrupted run.

    If a model is hardened, the folder also gets the comparison of before and after, which `load_result` opens.

    Args:
        recipe: `standard`, `gaussian`, `mixup`, `adversarial`, `trades`, `interpolated`, `pixelcnn` or
            `denoiser`, as a spec.
        data: anything that `load_data` takes.
        model: the classifier to fine-tune (a copy is trained), or for `denoiser` the one that guides it.
            Left out, a small convolutional network is trained from scratch.
        threat, attack, source: for the recipes that attack. The default threat is L-inf 8/255.
        flip: whether to mirror images at random. The default is to mirror colour images only.
        average: keep a moving average of the weights in place of the last ones.
        fourier_noise: add noise in a random octave of frequencies, with a root mean square of up to this.
        holdout: the share of `data` to measure on and not train on. Left out, a fifth, and at most 1,000 images, if a
            model is hardened with no `test` data.
        test: data to measure the finished model on, for its card. Given by name, it is read with the options of `data`.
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
    if batch_size is not None:
        BatchLimit(batch_size)  # which refuses a fraction
    if isinstance(fourier_noise, bool) or not isinstance(fourier_noise, int | float) or not 0 <= fourier_noise <= 1:
        raise InputError(f"fourier_noise is {quoted(fourier_noise)}. Give pixel units from 0 to 1, such as 0.1.")
    if any(each is not None and getattr(each, "eps", None) is None for each in (threat, test_threat)):
        raise InputError("Training needs a threat with a budget. Give one such as Threat(eps=8/255).")
    check_holdout(holdout, test)
    if not (classifies := isinstance(plan, Classification)) and (fourier_noise or holdout):
        raise InputError(f"{plan.spec} trains no classifier. Leave out fourier_noise and holdout.")
    place = choose_device(device)
    sources: list[Any] = [] if source is None else list(source) if isinstance(source, list | tuple) else [source]

    with borrowed([], place), reusing_memory():
        seed_globals(seed % 2**32, [place])
        own = None if model is None else _private(model)
        others = [_private(each) for each in sources]
        code = fingerprint(ingredients(own, others, None if is_ours(plan) else plan))
        images = load_data(data, size=size, split="train")
        if own is not None and plan.needs_labels:
            own, images, place = _settled(own, images, place)
        elif own is None:
            images.check_sizes()
        else:
            own = placed(own, place)
        others = [placed(each, place) for each in others]
        images, classes = _labelled(images, own, plan)
        check_apart(images, out)
        tested, notes = _test_data(test, images, own, size)
        earlier = None if overwrite else identity_in(user_path(out))
        # A training from before the defaults went by the data's size must go on with those that it began with.
        dated = earlier is not None and earlier["command"] == "train" and "holdout" not in earlier
        # Only a model that keeps its classes has a "before".
        keeps_head = own is not None and classifies and own.info.classes == classes
        hardening = keeps_head and bool(plan.attacks or fourier_noise or test_threat)
        if holdout is None:
            holdout = default_holdout(len(images)) if hardening and tested is None and not dated else 0.0
        whole = images
        if holdout:
            images, tested = split(whole, holdout, seed)
            log.info("Holding out %d of the %d images, to measure on.", len(whole) - len(images), len(whole))
        shape = tuple(images.peek(1).images.shape[1:])
        recipe_attack = as_attack(plan.attack if attack is None else attack)
        job = Job(images, shape, classes, own, others, threat or Threat(8 / 255), recipe_attack, seed)
        inputs = _identity(job) | {"images": whole.content(), "code": fingerprint([code, *ingredients(recipe_attack)])}
        files = [*whole.files(), *(path for each in (own, *others) if each for path in each.info.files)]
        trainee = plan.start(job)
        if (scoring := trainee.classifier or own) and scoring.info.among:
            check_among(whole.all_labels(), scoring.info.among)
        (trainee.classifier or trainee.network).to(place)
        before = copied(own) if own and hardening and tested else None

        tuning = own is not None and trainee.classifier is not None
        if not rate and tuning:
            rate = hardening_rate(trainee.network) if plan.attacks and not dated else FINE_TUNING_RATE
        rate = rate or plan.rate
        batch_size = int(batch_size or _batch_size(plan, shape, None if dated else len(images)))
        schedule = Schedule(
            float(epochs or plan.epochs), batch_size, seed, shape[0] >= 3 if flip is None else flip, plan.shift,
            average, float(fourier_noise),
        )  # fmt: skip
        settings = {"recipe": plan.spec, **asdict(schedule), "rate": rate, "holdout": float(holdout)}
        settings = {name: value for name, value in settings.items() if value or not dated or name not in _ADDED}
        if plan.attacks:
            settings.update(attack=spec_of(recipe_attack), **job.threat.settings())

        identity = {"command": "train", **settings, **inputs}
        with claimed_folder(out, identity, overwrite, files, functools.partial(_continues, identity)) as folder:
            for name in OUTPUTS["compare"] if before else ():
                folder.check_free(name)
            key = fingerprint([identity])
            if not _is_restored(folder, trainee, key):
                optimizers = (fine_tuning if tuning else from_scratch)(trainee.network, rate)
                loss = functools.partial(plan.loss, job, trainee)
                fit(trainee.network, optimizers, loss, job.data, schedule, folder.new(CHECKPOINT), not (own or others))
                plan.finish(trainee, place)
            card = {"command": command(settings, job, size), "data": Path(images.name).name, "images": len(images)}
            card |= settings | ({"model": own.info.name, **own.info.options} if own else {})
            card |= {"notes": notes} if notes else {}
            _save(folder, job, trainee, key, card)
            if trainee.classifier:
                write_arrays(folder.new(TRAINING_HASHES), training_hashes(images))
            folder.remove([CHECKPOINT, *OUTPUTS["compare"]])
            if tested is not None:
                against = test_threat or (job.threat if plan.attacks else None)
                card["test"] = "held out" if holdout else Path(tested.name).name
                card["measured"] = figures = measured(folder.root, job, trainee, against, tested, place)
                if before and trainee.classifier:
                    models = before, trainee.classifier
                    change = before_and_after(models, tested, against, bool(holdout), device=place, seed=seed)
                    change.write(folder)
                    card["change"] = {name: change.summary[name] for name in _CHANGE}
                    log.info(
                        "Before and after training, %s: %s",
                        change.summary["figure"].lower(),
                        change.figures()[2][1].strip(),
                    )
                else:
                    log.info("Measured: %s", ", ".join(f"{name} {value}" for name, value in figures.items()))
                _save(folder, job, trainee, key, card)
    return user_path(out)


def _batch_size(plan: Recipe, shape: tuple[int, ...], count: int | None) -> int:
    """Few images get a batch that leaves an epoch enough updates, and large ones a batch that fits in memory."""
    enough = plan.batch_size if count is None else max(SMALLEST_BATCH, count // UPDATES_PER_EPOCH // 8 * 8)
    return min(plan.batch_size, enough, max(4, 2**21 // (shape[1] * shape[2])))


def _is_restored(folder: Folder, trainee: Trainee, key: str) -> bool:
    """Whether this run's finished weights were there. Under `overwrite`, another run's stay until replaced."""
    weights = folder.root / WEIGHTS_FILE
    tensors, description = load_tensors(weights) if folder.earlier and weights.exists() else ({}, {})
    if not tensors or not (description.get("run") == key or (folder.earlier or {})["format"] == 1):
        return False
    trainee.network.load_state_dict(tensors)
    trainee.network.eval()
    return True


def _continues(identity: Identity, earlier: Identity) -> bool:
    """Format 1 recorded less, and a training of that format is known by what it did record."""
    now = json.loads(json.dumps(identity))
    same = all(now.get(key) == value for key, value in earlier.items() if key != "format")
    return earlier["format"] == 1 and same and not now.keys() & _ADDED


def _private(model: PathLike | Model) -> Classifier:
    return load_model(copied(model) if callable(model) else model).eval()


def _settled(
    model: Classifier, images: IndexedData, device: torch.device
) -> tuple[Classifier, IndexedData, torch.device]:
    """The model on a device where it runs, the images framed for it, and that device."""
    adapter = Settling(model, device)
    images, info, _ = matched(images, adapter, CPU)
    assert isinstance(adapter.model, Classifier)
    adapter.model.info = info
    return adapter.model, images, adapter.device


def _test_data(
    test: Any, images: IndexedData, model: Classifier | None, size: Size | None
) -> tuple[IndexedData | None, list[str]]:
    """The test data, once it is known not to be the training data, and what the user must know about both."""
    tested, notes = None, list(images.notes)
    if test is not None:
        tested = load_beside(test, images, None, size=size)
        notes += [
            *tested.notes,
            *check_disjoint(tested.framed_for(model.info) if model else tested, images, "training"),
        ]
    for note in notes:
        log.warning("%s", note)
    return tested, notes


def _labelled(images: IndexedData, model: Classifier | None, plan: Recipe) -> tuple[IndexedData, int]:
    """The data and its number of classes. A classifier whose classes are not the data's will get a new head."""
    if not plan.needs_labels:
        return images, 0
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
    # Format 1 had neither `bgr` nor `among`, so they count only where they are used.
    weights = [
        fingerprint([*each.state_dict().values(), each.mean, each.std, *filter(None, (each.info.bgr, each.info.among))])
        for each in models
    ]
    return {"data": job.data.identity(), "shape": job.shape, "models": weights}


def _save(folder: Folder, job: Job, trainee: Trainee, run: str, card: dict[str, Any]) -> None:
    description = {"architecture": trainee.architecture, "channels": job.shape[0], "size": job.shape[1:], "card": card}
    description |= trainee.classifier.description() if trainee.classifier else {}
    save_tensors(folder.new(WEIGHTS_FILE), trainee.network.state_dict(), description | {"run": run})
    write_json(folder.new("card.json"), {"format": FORMAT, **card})
