"""`evaluate`: joins a model, data, a threat and an attack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike
from bandprobe.core.folders import Folder
from bandprobe.core.progress import log
from bandprobe.data.pictures import MODES
from bandprobe.data.sources import ArrayData
from bandprobe.engine.description import class_names, command_of, settings_of
from bandprobe.engine.execute import executed
from bandprobe.engine.run import Run
from bandprobe.engine.saved_images import write_images, write_labels
from bandprobe.engine.session import Session
from bandprobe.engine.shard import Shard
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats, listed
from bandprobe.results.evaluation import KeptImages, Result
from bandprobe.results.figures import summarise
from bandprobe.threat.threat import Threat


def evaluate(
    model: Any,
    data: Any,
    threat: Threat | Sequence[Threat] | None = None,
    *,
    attack: Any = "auto",
    defense: Any = None,
    source: Any = None,
    queries: int | None = None,
    labels_only: bool = False,
    targets: Any = None,
    reject: int | None = None,
    surrogate: Any = None,
    adaptive: bool = True,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    classifier: str | None = None,
    assume: str | Sequence[str] = (),
    keep_mode: bool = False,
    checks: bool = True,
    out: PathLike | None = None,
    save_images: bool = False,
    keep_images: bool = True,
    overwrite: bool = False,
    workers: int | None = None,
    shard: int | None = None,
    title: str | None = None,
) -> Result:
    """Attack a model and judge the result. The model is left exactly as it came.

    Args:
        model: a module or callable from [0, 1] NCHW images to class scores, or a name that `load_model` takes.
        data: `(x, y)`, a Dataset, a DataLoader, or what `load_data` returns or takes.
        threat: what the attacker may do. With no eps, or left out, the run finds each image's least distance.
            Several that differ only in eps give a curve.
        attack: a spec, an attack, a function of images and labels, or images that were made elsewhere. With a list,
            each image gets the worst case. In a transfer or grey-box run, "auto" is the recipe for transfer.
        defense: a spec, a defence or a function on images, or a list of them in the order in which they act.
        source: craft on this model, or on this list as one ensemble, and judge on `model` (transfer).
        queries: the attacker sees only the model's scores, and may ask this many times about each image. A `source`
            then guides the queries.
        labels_only: with `queries`, the attacker is told only the top class.
        targets: a class per image, "data" or "random". Success then means reaching the target.
        reject: the output that means no answer. The attacker then wins only with a wrong answer that is accepted.
        surrogate: a differentiable twin of the model, to take gradients from too. `model` stays the judge.
        adaptive: False crafts on the bare model and judges the defended one (grey-box).
        seed: decides the random numbers of attacks, targets and defences.
        batch_size: the most images in any one model call. The default suits the device.
        device: where to run, such as "cpu" or "cuda:1". Left out, CUDA is used if it is there.
        classifier: the dotted path of the bare network inside a model that holds its own defence.
        assume: what to take for granted about the model, in place of testing it: "random", "deterministic",
            "exact-gradients", "straight-through", "bypass" or "no-gradients".
        keep_mode: run a model that is in training mode as it is, for Monte Carlo dropout.
        checks: False goes on even if the clean accuracy suggests that model and data do not match.
        out: write the results here as they come. The same call resumes; another needs `overwrite`.
        save_images: also write the adversarial images to `out` as PNG files, and score those.
        keep_images: False drops `Result.adversarial`, which saves its memory or temporary file.
        overwrite: replace a different run that `out` holds.
        workers: how many processes share this machine's cores or GPUs.
        shard: how many images are attacked and stored together. The default is the same on every device.
        title: the heading of the report.
    """
    if save_images and out is None:
        raise InputError("save_images needs a folder to write to. Give out=DIR too.")
    if source is not None and not listed(source):
        raise InputError("The list of sources is empty. Give at least one model, or leave it out.")
    threats = as_threats(Threat() if threat is None else threat)
    twin = None if surrogate is None else ModelSpec(surrogate)
    spec = RunSpec(
        ModelSpec(model, {}, classifier, listed(assume), keep_mode, surrogate=twin), DataSpec(data), threats,
        listed(attack), listed(defense), tuple(ModelSpec(each, keep_mode=keep_mode) for each in listed(source)),
        adaptive, targets, reject, queries=queries, labels_only=labels_only, seed=seed, shard=shard,
        checks=checks, save_images=save_images, keep_images=keep_images,
    )  # fmt: skip
    with Session(device, batch_size) as session:
        run = Run(session, spec)
        if save_images and run.images.probe.shape[1] not in MODES:
            raise InputError("PNG files hold at most 4 channels. Leave out save_images and use Result.adversarial.")
        _announce_classes(run)
        kept = KeptImages(in_memory=isinstance(run.data, ArrayData) or not keep_images)

        def deliver(shard: Shard, folder: Folder | None) -> None:
            if shard.adversarial is not None:
                kept.add(shard.first, shard.adversarial)
            if folder and shard.rounded is not None:
                write_images(
                    folder, shard.rounded, run.data.levels, *(shard.columns[key].tolist() for key in ("id", "name"))
                )

        with executed(run, "evaluate", out, overwrite, workers, deliver) as (whole, folder):
            if kept.count < len(whole.columns["id"]):
                kept.drop("the run was resumed from its folder" if keep_images else "keep_images was False")
            result = _result(run, whole, kept, title)
            if folder and save_images:
                write_labels(folder, *(whole.columns[name].tolist() for name in ("id", "name", "label")))
            if folder:
                result.write(folder)
    return result


def _result(run: Run, whole: Shard, kept: KeptImages, title: str | None) -> Result:
    names = class_names(run)

    def name_of(index: int) -> str:
        abstains = index == run.classes and any(each.abstains for each in run.model.pipeline.defenses)
        if abstains or index == run.spec.reject:
            return "no answer"
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def named(classes: np.ndarray) -> np.ndarray:
        return np.array(list(map(name_of, classes)), dtype=str)

    described = {"settings": settings_of(run), "command": command_of(run, "evaluate"), "title": title and str(title)}
    columns = whole.columns | {f"{key}_name": named(whole.columns[key]) for key in ("label", "prediction") if names}
    gallery = whole.gallery | {key: named(whole.gallery[key]) for key in ("label", "clean_prediction", "prediction")}
    return Result(
        summarise(replace(whole, columns=columns), run.spec.threats, described).as_json(), columns, gallery, kept
    )


def _announce_classes(run: Run) -> None:
    data, names = run.data, run.images.info.class_names or ()
    if (mapping := data.folder_classes) and data.class_names != names:
        pairs = [
            f"{folder} -> {index}" + (f" ({names[index].split(',')[0]})" if index < len(names) else "")
            for folder, index in list(mapping.items())[:20]
        ]
        rest = f", and {len(mapping) - 20} more in summary.json" if len(mapping) > 20 else ""
        log.info("Classes, matched by %s: %s%s", data.rule, ", ".join(pairs), rest)
