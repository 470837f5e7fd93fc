"""What makes two runs the same: all that decides their rows, and nothing about where or how fast they run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bandprobe.attacks.problem import Attack
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import seed_globals
from bandprobe.core.registry import spec_of
from bandprobe.core.version import VERSION
from bandprobe.data.sources import Data, IndexedData
from bandprobe.defenses.detectors import Detector
from bandprobe.engine.run import Run
from bandprobe.engine.session import Matched
from bandprobe.engine.spec import ModelSpec
from bandprobe.engine.store import Store
from bandprobe.models.classifier import info_of
from bandprobe.models.identity import files_read
from bandprobe.views.tested import TestedModel


@dataclass(frozen=True)
class Keys:
    """A fingerprint for each thing that a run may share with others."""

    rows: str = ""
    images: str = ""  # of all that decides its adversarial images
    source: str = ""  # of its clean images and the models attacked, whose first gradient is the same
    inputs: str = ""  # of the data and weights, by which a worker tells that it has the same files


def identify(run: Run, store: Store) -> tuple[dict[str, Any], Keys]:
    """The identity in named parts, so that a refusal can say what differs, and the keys made of those."""
    session, spec = run.session, run.spec
    model = _version(run, store, spec.model, run.model, spec.defenses)
    owners = spec.sources or (spec.model,)
    sources = [_version(run, store, *each) for each in zip(owners, run.sources, strict=False)]
    surrogate = spec.model.surrogate
    twin = surrogate and _version(run, store, surrogate, session.tested(surrogate, run.images))
    images, labelled = session.once(("images", run.images), lambda: _images(run.images))
    # Labels that are a model's own predictions make the adversarial images its own too.
    owner = None if labelled else _version(run, store, spec.model, run.model.network())
    source = fingerprint([images, run.classes, run.checked.label_shift, owner, sources or model, twin, run.shard_size])
    crafting = {
        "release": VERSION, **run.threat.settings(), "all_eps": [each.eps for each in spec.threats],
        "attacks": [_attack_version(run, store, each) for each in run.attacks],
        "targets": fingerprint([run.targets.kind, run.targets.given]), "reject": spec.reject, "seed": spec.seed,
        "setting": run.setting,
    }  # fmt: skip
    clean = spec.calibration and (_images(session.data(spec.calibration[0], spec.model)), spec.calibration[1])
    judging = {
        "model, defences or their code": model, "draws": spec.draws, "calibration": fingerprint([clean]),
        "detector": run.detector and _detector_version(run, store, run.detector),
        "save_images": spec.save_images,
    }  # fmt: skip
    judging |= {"corruptions": str(spec.corruptions)} if spec.corruptions else {}
    judging |= {"alpha or draws": str(spec.certification)} if spec.certification else {}
    crafting |= {"queries": spec.queries} if spec.queries else {}
    adversarial = fingerprint([source, crafting, judging if len(run.attacks) > 1 or spec.queries else None])
    keys = Keys(fingerprint([adversarial, judging]), adversarial, source, inputs_of(run))
    named = {
        "images or labels": images,
        "sources": sources,
        "surrogate": twin,
        "checks": run.checked.label_shift,
        "shard": run.shard_size,
    }
    return crafting | judging | named, keys


def inputs_of(run: Run) -> str:
    """Unlike the identity, which holds code and state, this is the same in every process."""
    session = run.session

    def weights(spec: ModelSpec) -> str:
        _, parts = session.parts[id(session.model(spec).given)]
        return fingerprint(each for each in parts if isinstance(each, nn.Parameter))

    models = [session.once(("weights", each), lambda: weights(each)) for each in (run.spec.model, *run.spec.sources)]  # noqa: B023
    return fingerprint([content_of(run), models])


def content_of(run: Run) -> str:
    return run.session.once(("content", run.images), run.data.content)


def _images(images: Matched) -> tuple[str, bool]:
    data: Data = images.data
    parts = [
        data.content(),
        data.identity() if isinstance(data, IndexedData) else None,
        data.folder_classes,
        images.probe,
    ]
    return fingerprint(parts), data.peek(1).labels is not None


def _version(run: Run, store: Store, spec: ModelSpec, model: TestedModel, defenses: tuple[Any, ...] = ()) -> str:
    """The weights, settings and code, the files that a call reads, and last the scores on two images."""

    def version() -> str:
        session = run.session
        parts: list[Any] = [
            session.model(spec).given,
            *(each for given in defenses for each in session.defenses(given)),
        ]
        with files_read() as contents:
            scores = model.repeatable_scores()
        info, chain = info_of(parts[0]), [spec_of(each) for each in model.pipeline.defenses]
        options = dict(info.options), info.size, spec.classifier, sorted(spec.assume), spec.keep_mode
        identity = fingerprint(
            [*map(session.fingerprint, parts), *contents, chain, options, model.role, model.probe[:2]]
        )
        if scores is not None:
            return store.version(identity, scores, model.random)
        # Nothing shows how two such models differ, so they are never taken for one.
        twins = session.once(("twins", identity), list[TestedModel])
        twins.append(model)
        return f"{identity}-{len(twins)}"

    return run.session.once(("version", model), version)


def _attack_version(run: Run, store: Store, attack: Attack) -> str:
    """A user's attack is also tried on two images, which shows a broken one before anything is replaced."""

    def sizes() -> Tensor:
        attacker = next(each for each in run.decide().attackers if each.attack is attack)
        sample = run.sample(run.threat)[:2]
        labels = run.model.scores(sample.region.clean).argmax(1)
        change = attacker.craft(replace(sample, criterion=replace(sample.criterion, labels=labels))).images
        change = (change - sample.region.clean).flatten(1)
        return torch.stack([0 * change[:, 0], change.abs().mean(1), change.abs().amax(1)], 1)

    return _part_version(run, store, attack, sizes if attack.is_users() else None)


def _detector_version(run: Run, store: Store, detector: Detector) -> str:
    def scores() -> Tensor:
        seed_globals(0, [run.device])
        values = run.model.detected(detector, images := run.images.probe[:2], run.model.fixed_draws(images))[:, -1:]
        return torch.cat([0 * values, values], 1)

    return _part_version(run, store, detector, scores if not detector.random else None)


def _part_version(run: Run, store: Store, part: object, trial: Callable[[], Tensor] | None) -> str:
    def version() -> str:
        identity = run.session.fingerprint(part)
        if trial is None:
            return identity
        with files_read() as contents:
            first = trial()
        identity = fingerprint([identity, *contents, str(run.threat), run.images.probe[:2]])
        return store.version(identity, first, True) if torch.allclose(first, trial(), rtol=1e-3) else identity

    return f"{spec_of(part)} {run.session.once(('version', id(part), run.model, str(run.threat)), version)}"
