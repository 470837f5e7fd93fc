"""`evaluate`: joins a model, data, a threat and an attack."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bandprobe.attacks.problem import Attack
from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike, claimed_folder
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import log, progress_bar
from bandprobe.core.registry import spec_of
from bandprobe.core.version import VERSION
from bandprobe.data.matching import check_apart
from bandprobe.data.pictures import MODES
from bandprobe.data.sources import ArrayData
from bandprobe.evaluation.attacker import Attacker, Baselines, blind_attacker, knowing_attackers
from bandprobe.evaluation.bench import Bench, as_attack, as_threat, set_up
from bandprobe.evaluation.result import KeptImages, Result
from bandprobe.evaluation.sanity import Checked, check_clean_accuracy
from bandprobe.evaluation.saved_images import write_images, write_labels
from bandprobe.evaluation.shards import Shard, ShardRunner, merged
from bandprobe.evaluation.store import Store, content_of
from bandprobe.evaluation.summary import summarise
from bandprobe.evaluation.targets import Targets
from bandprobe.models.classifier import Classifier, info_of
from bandprobe.threat.threat import Threat


def evaluate(
    model: Any,
    data: Any,
    threat: Threat | Sequence[Threat],
    *,
    attack: str | Attack = "auto",
    defense: Any = None,
    source: Any = None,
    targets: Any = None,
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
) -> Result:
    """Attack a model and judge the result. The model is left exactly as it came.

    Args:
        model: a module or callable from [0, 1] NCHW images to class scores, or a name that `load_model` takes.
        data: `(x, y)`, a Dataset, a DataLoader, or what `load_data` returns or takes.
        threat: what the attacker may do. Several that differ only in eps give a curve; the largest is the headline.
        attack: a spec or an attack. In a transfer or grey-box run, "auto" means MIM.
        defense: a spec, a defence or a function on images, or a list of them in the order in which they act.
        source: craft on this model, or on this list as one ensemble, and judge on `model` (transfer).
        targets: a class per image, "data" or "random". Success then means reaching the target.
        adaptive: False crafts on the bare model and judges the defended one (grey-box).
        batch_size: the most images in any one model call. The default suits the device.
        classifier: the dotted path of the bare network inside a model that holds its own defence.
        assume: overrides a probe: "random", "deterministic", "exact-gradients", "straight-through", "bypass" or
            "no-gradients".
        keep_mode: run a model that is in training mode as it is, for Monte Carlo dropout.
        checks: False goes on even if the clean accuracy suggests that model and data do not match.
        out: write the results here as they come. The same call resumes; another needs `overwrite`.
        save_images: also write the adversarial images to `out` as PNG files, and score those.
        keep_images: False drops `Result.adversarial`, which saves its memory or temporary file.
    """
    threats, recipe = _by_rising_eps(threat), as_attack(attack)
    if save_images and out is None:
        raise InputError("save_images needs a folder to write to. Give out=DIR too.")
    with set_up(
        model, data, defense=defense, source=source, seed=seed, batch_size=batch_size, device=device,
        keep_mode=keep_mode, classifier=classifier, assume=assume,
    ) as bench:  # fmt: skip
        if threats[0].band:
            threats[0].band.maps(bench.target.probe)
        if save_images and bench.target.probe.shape[1] not in MODES:
            raise InputError("PNG files hold at most 4 channels. Leave out save_images and use Result.adversarial.")
        check_apart(bench.data, out)
        goals = Targets(targets, bench)
        setting = "transfer" if bench.sources else "white-box" if adaptive or not bench.target.bare() else "grey-box"
        settings = _settings(bench, threats, recipe, setting, goals)
        settings.update(assume=[assume] if isinstance(assume, str) else sorted(assume), keep_mode=keep_mode)
        identity = {"command": "evaluate", "bandprobe": VERSION, "save_images": save_images, **settings}
        _announce_classes(bench)
        checked = check_clean_accuracy(bench) if checks else Checked()
        attacker, baselines = _attackers(bench, recipe, threats[-1], setting, goals)
        runner = ShardRunner(bench, attacker, threats, goals, checked, baselines)

        # Only now, when no check can fail any more, may `overwrite` clear the folder.
        with nullcontext() if out is None else claimed_folder(out, identity, overwrite) as folder:
            kept = KeptImages(in_memory=isinstance(bench.data, ArrayData) or not keep_images)
            if not keep_images:
                kept.drop("keep_images was False")
            whole = merged(_run(runner, folder, save_images, kept))

            columns = whole.columns
            notes = [*bench.data.notes, *checked.notes, *bench.target.notes, *attacker.notes]
            settings.update(
                attack=spec_of(attacker.attack), batch_size=bench.target.limit.size, device=str(bench.device)
            )
            summary = summarise(whole, threats, settings, notes)
            own_names = bench.data.class_names if "order" in bench.data.rule else None
            names = bench.info.class_names or own_names
            result = Result(summary, columns, whole.gallery, names, kept)
            if folder and save_images:
                write_labels(folder, *(columns[name].tolist() for name in ("id", "name", "label")))
            if folder:
                result.write(folder)
    return result


def _by_rising_eps(threat: Threat | Sequence[Threat]) -> list[Threat]:
    given = [as_threat(each) for each in (threat if isinstance(threat, list | tuple) and threat else [threat])]
    if any({**each.settings(), "eps": 0} != {**given[0].settings(), "eps": 0} for each in given):
        raise InputError("The threats of one run may differ only in eps. Evaluate each norm and band on its own.")
    return sorted({each.eps: each for each in given}.values(), key=lambda each: each.eps)


def _settings(bench: Bench, threats: list[Threat], attack: Attack, setting: str, goals: Targets) -> dict[str, Any]:
    """Everything that decides the results."""
    model = bench.target.pipeline.model.model
    normalised = isinstance(model, Classifier) and model.normalises()
    return {
        "model": bench.info.name,
        "normalisation": {name: getattr(model, name).flatten().tolist() for name in ("mean", "std")}
        if normalised
        else None,
        "classes": bench.classes,
        "defenses": [spec_of(defense) for defense in bench.target.pipeline.defenses],
        "classifier": bench.target.classifier,
        "sources": [info_of(source.pipeline.model.model).name for source in bench.sources],
        "setting": setting,
        "data": bench.data.name,
        "images": bench.data.count,
        "image_shape": list(bench.target.probe.shape[1:]),
        "folder_classes": bench.data.folder_classes,
        **threats[-1].settings(),
        "all_eps": [each.eps for each in threats],
        "attack": spec_of(attack),
        "targets": goals.kind,
        "seed": bench.seed,
        "judge_draws": bench.target.judge_draws,
        "shard_size": bench.shard_size(),
        "model_fingerprint": bench.model_identity(),
        "data_fingerprint": fingerprint([bench.data.identity(), goals.classes]),
    }


def _announce_classes(bench: Bench) -> None:
    unchanged = bench.data.class_names is not None and bench.data.class_names == bench.info.class_names
    if (mapping := bench.data.folder_classes) and not unchanged:
        names = bench.info.class_names or ()
        pairs = [
            f"{folder} -> {index}" + (f" ({names[index].split(',')[0]})" if index < len(names) else "")
            for folder, index in list(mapping.items())[:20]
        ]
        rest = f", and {len(mapping) - 20} more in summary.json" if len(mapping) > 20 else ""
        log.info("Classes, matched by %s: %s%s", bench.data.rule, ", ".join(pairs), rest)


def _attackers(
    bench: Bench, attack: Attack, threat: Threat, setting: str, goals: Targets
) -> tuple[Attacker, Baselines | None]:
    if setting == "white-box":
        return knowing_attackers(bench.target, attack, bool(goals.kind), bench.prober(threat))
    if not (sources := bench.sources):
        bare = bench.target.bare()
        assert bare is not None
        bare.find_randomness(None)
        sources = [bare]
    return blind_attacker(sources, attack, bench.classes, bench.prober(threat)), None


def _run(runner: ShardRunner, folder: Path | None, save_images: bool, kept: KeptImages) -> list[Shard]:
    bench, store, shards = runner.bench, None if folder is None else Store(folder / "store"), []
    if store and not bench.target.random and not store.fits_model(bench.target.scores(bench.target.probe[:2])):
        raise _changed(folder, "a model that gives other scores")
    with progress_bar("Attacking", bench.data.count) as advance:
        for batch in bench.data.batches(bench.shard_size()):
            first, content = int(batch.ids[0]), content_of(batch) if store else ""
            if shard := store and store.load(first):
                if shard.content != content:
                    raise _changed(folder, "other images or labels")
                kept.drop("the run was resumed from its folder")
            else:
                shard, adversarial, rounded = runner.run(batch, save_images)
                kept.add(adversarial)
                if folder and rounded is not None:
                    write_images(folder, rounded, batch.ids.tolist(), batch.names)
                if store:
                    store.save(replace(shard, content=content))
            shards.append(shard)
            release_memory()
            advance(len(batch))
    return shards


def _changed(folder: Path | None, what: str) -> InputError:
    return InputError(f"{folder} holds a run on {what}. Choose another, or use --overwrite (overwrite=True in Python).")
