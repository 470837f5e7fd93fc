"""A run's settings, and the command that repeats it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.registry import ObjectName, spec_of
from bandprobe.core.specs import command_line
from bandprobe.data.file_data import FileData
from bandprobe.engine.identity import content_of
from bandprobe.engine.run import Run
from bandprobe.engine.spec import ModelSpec, RunSpec
from bandprobe.models.classifier import Classifier, info_of


def settings_of(run: Run) -> dict[str, Any]:
    spec, model, session, info = run.spec, run.model.pipeline.model.model, run.session, run.images.info
    statistics = ("mean", "std") if isinstance(model, Classifier) and model.normalises() else ()
    return {
        "model": info.name, "weights": info.options.get("weights"),
        "normalisation": {name: getattr(model, name).flatten().tolist() for name in statistics} or None,
        "bgr": info.bgr, "among": info.among and len(info.among),
        "classes": run.classes, "defenses": [spec_of(each) for each in run.model.pipeline.defenses],
        "classifier": spec.model.classifier, "assume": sorted(spec.model.assume), "keep_mode": spec.model.keep_mode,
        "sources": [model_name(run, each) for each in spec.sources], "setting": run.setting, "data": run.data.name,
        "surrogate": spec.model.surrogate and model_name(run, spec.model.surrogate),
        "images": run.data.count, "image_shape": list(run.images.probe.shape[1:]),
        "folder_classes": run.data.folder_classes, **run.threat.settings(),
        "all_eps": _budgets(spec), "attack": " + ".join(map(spec_of, run.attacks)),
        "includes_auto": any(each.adaptive for each in run.attacks), "targets": run.targets.kind, "reject": spec.reject,
        "detector": run.detector and run.detector.spec, "seed": spec.seed, "judge_draws": run.judge.draws,
        "shard_size": run.shard_size, "save_images": spec.save_images,
        "model_fingerprint": session.fingerprint(session.model(spec.model).given),
        **_fingerprints(run),
        "data_fingerprint": session.once(("identity", run.images), run.data.identity),
        "queries": spec.queries,
        "files_fingerprint": content_of(run) if isinstance(run.data, FileData) else None,
        "batch_size": run.model.limit.size, "device": str(run.device),
    }  # fmt: skip


def _fingerprints(run: Run) -> dict[str, str | None]:
    """Of the settings whose names do not tell two of them apart."""
    session, info = run.session, run.images.info
    parts: dict[str, Sequence[object]] = {
        "sources": [session.fingerprint(session.model(each).given) for each in run.spec.sources],
        "attack": [session.fingerprint(each) for each in run.attacks if each.is_users()],
        "among": sorted(each - (info.classes == 1001) for each in info.among or ()),  # less a background class
    }
    return {f"{name}_fingerprint": fingerprint(each) if each else None for name, each in parts.items()}


def _budgets(spec: RunSpec) -> list[float]:
    return [each.eps for each in spec.threats if each.eps is not None]


def class_names(run: Run) -> Sequence[str]:
    """The model's, or else those of class folders that were matched by their order."""
    return run.images.info.class_names or (run.data.class_names if "order" in run.data.rule else None) or ()


def label_names(run: Run, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The column of that name, if the classes have names."""
    names = class_names(run)
    return {"label_name": np.array(names, dtype=str)[labels]} if names and labels.max() < len(names) else {}


def model_name(run: Run, spec: ModelSpec) -> str:
    """With the options that it was loaded with."""
    info = info_of(run.session.model(spec).given)
    options = {**info.options, "classifier": spec.classifier, "assume": list(spec.assume), "keep_mode": spec.keep_mode}
    details = "; ".join(f"{name} {value}" for name, value in options.items() if value)
    return f"{info.name} ({details})" if details else info.name


def typed(part: object) -> str:
    """As a command names it. A Python object's bare name might be taken for another part's spec."""
    spec = getattr(part, "spec", None)
    return spec_of(part) if spec and not isinstance(spec, ObjectName) else f"<{spec_of(part)}>"


def command_of(run: Run, name: str, **more: Any) -> str:
    """What was handed over as a Python object stands there as <its name>."""
    spec, info = run.spec, run.images.info
    twin = spec.model.surrogate and model_name(run, spec.model.surrogate)
    options = {
        **info.flags(), "classifier": spec.model.classifier, "assume": tuple(spec.model.assume),
        "keep_mode": spec.model.keep_mode, "defense": tuple(map(typed, run.model.pipeline.defenses)),
        "reject": spec.reject, "data": run.data.name, **run.data.options, "eps": _budgets(spec) or None,
        "norm": run.threat.norm, "band": run.threat.band, "strict": run.threat.strict,
        "no_strict": bool(run.threat.band) and not run.threat.strict, "surrogate": twin,
        "attack": tuple(map(typed, run.attacks)), "source": tuple(model_name(run, each) for each in spec.sources),
        "grey_box": run.grey_box, "targets": run.targets.kind, "save_images": spec.save_images,
        "queries": spec.queries, "labels_only": spec.labels_only,
        "shard": spec.shard, "no_checks": not spec.checks, "seed": spec.seed,
    }  # fmt: skip
    return command_line([name], options | more)
