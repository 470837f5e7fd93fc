"""Crafted images as PNG or JPEG files, which are read back and scored again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike, write_atomically
from bandprobe.core.findings import Finding
from bandprobe.core.folders import Folder, claimed_folder
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import progress_bar
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import spec_of
from bandprobe.data.encoding import encode_png
from bandprobe.data.matching import check_apart
from bandprobe.data.pictures import MODES, Framing
from bandprobe.data.ranges import BYTE_LEVELS
from bandprobe.data.sources import Batch, IndexedData
from bandprobe.engine.crafting import Crafter
from bandprobe.engine.description import model_name
from bandprobe.engine.identity import identify
from bandprobe.engine.judge import Judge, share
from bandprobe.engine.saved_images import FOLDER, encode_jpeg, file_name, write_labels
from bandprobe.engine.shard import Shard, merged
from bandprobe.engine.store import Store
from bandprobe.models.classifier import ModelInfo, info_of
from bandprobe.results.crafting import CraftedFiles
from bandprobe.threat.region import ALLOWED_LEAK


@dataclass(frozen=True)
class FileFormat:
    quality: int | None = None  # of a JPEG file. None means PNG

    def __post_init__(self) -> None:
        if self.quality is not None and (type(self.quality) is not int or not 1 <= self.quality <= 100):
            raise InputError(f"The JPEG quality is {quoted(self.quality)}. Give a whole number from 1 to 100.")

    @property
    def suffix(self) -> str:
        return "png" if self.quality is None else "jpg"

    @property
    def codec(self) -> tuple[str, ...]:
        """The defence that does to an image what saving it will, for the attack to go through."""
        return () if self.quality is None else (f"jpeg(quality={self.quality})",)

    def check(self, channels: int, levels: int) -> None:
        if channels not in MODES:
            raise InputError("Image files hold at most 4 channels. Use bandprobe.craft, which returns a tensor.")
        if self.quality is not None and (channels not in (1, 3) or levels != BYTE_LEVELS):
            raise InputError("JPEG files hold 8-bit grey or RGB images, and these are not. Save them as PNG.")

    def encode(self, image: Tensor, levels: int) -> bytes:
        return encode_png(image, levels) if self.quality is None else encode_jpeg(image, self.quality)


def write_crafted(
    crafter: Crafter, files: FileFormat, out: PathLike, overwrite: bool, keep: Callable[[Tensor], None] | None = None
) -> CraftedFiles:
    """The same call resumes. `keep` is given each shard's images, as their files hold them."""
    run, store, session = crafter.run, Store(out, overwrite), crafter.run.session
    files.check(run.images.probe.shape[1], run.data.levels)
    if run.threat.norm == "linf" and 0 < (run.threat.eps or 0) * run.data.levels < 1 - 1e-6:
        raise InputError(
            f"{run.threat} is less than one of the files' {run.data.levels + 1:,} levels, so they would hold the clean "
            "images. Give a larger budget, or use bandprobe.craft with no folder."
        )
    check_apart(run.data, store.root)
    identity, keys = identify(run, store)
    others = [session.model(each).given for each in crafter.specs[1:]]
    identity |= {"command": "craft", "other models": list(map(session.fingerprint, others)), "quality": files.quality}
    inputs = [*run.inputs(), *(path for each in others for path in info_of(each).files)]
    with (
        claimed_folder(out, identity, overwrite, inputs) as folder,
        progress_bar("Crafting", run.data.count) as advance,
    ):
        store.open(folder)
        # A stream may give other images this time.
        done, shards = store.shards(keys.rows) if isinstance(run.data, IndexedData) else {}, []
        for batch in run.data.batches(run.shard_size):
            names = _file_names(batch, files)
            if (stored := done.get(int(batch.ids[0]))) and all((folder.root / name).is_file() for name in names):
                shards.append(store.read(stored))
            else:
                shards.append(_shard(crafter, batch, files, folder))
                store.save(keys.rows, shards[-1])
            if keep:
                keep(_read_back(folder, names, batch.images))
            release_memory()
            advance(len(batch))
        result = CraftedFiles(rows := merged(shards), _settings(crafter, files))
        ids, image_names, labels = (rows.columns[name].tolist() for name in ("id", "name", "label"))
        write_labels(folder, ids, image_names, labels, suffix=files.suffix)
        result.write(folder)
    return result


def _file_names(batch: Batch, files: FileFormat) -> list[str]:
    return [f"{FOLDER}/{file_name(*each, files.suffix)}" for each in zip(batch.ids.tolist(), batch.names, strict=True)]


def _read_back(folder: Folder, names: list[str], like: Tensor) -> Tensor:
    framing = Framing(ModelInfo(channels=like.shape[1]), surveyed=True)
    images = torch.stack([framing.read(folder.root / name) for name in names])
    return images.to(like) if images.is_floating_point() else images.to(like) / BYTE_LEVELS


def _shard(crafter: Crafter, batch: Batch, files: FileFormat, folder: Folder) -> Shard:
    run, names = crafter.run, _file_names(batch, files)
    started, before = time.perf_counter(), run.session.passes.copy()
    problem = crafter.problem(batch)
    region, criterion, crafted = problem.region, problem.criterion, crafter.images(problem)
    for image, name in zip(region.on_grid(crafted, run.data.levels), names, strict=True):
        write_atomically(folder.new(name), files.encode(image, run.data.levels))
    saved = _read_back(folder, names, region.clean)

    columns = {"label": criterion.labels} | ({} if criterion.aims is None else {"target": criterion.aims})
    for when, images in (("clean", region.clean), ("crafted", crafted), ("saved", saved)):
        columns[f"prediction_{when}"], columns[f"fooled_{when}"] = _scored(crafter, images, criterion, problem.draws)
    columns |= {"distance": region.norm.size(saved - region.clean), "outside_budget": region.held(saved, False)[1]}
    findings = list(dict.fromkeys(run.findings))
    if region.band:
        columns["leak"] = region.leak(saved)
        if region.strict and columns["leak"].max() > ALLOWED_LEAK:
            text = (
                "Saving put more than 0.1% of some perturbations' energy outside the strict band: see the column leak."
            )
            findings.append(Finding("saved_outside_band", text))
    arrays = {"id": batch.ids.numpy(), "name": np.array(batch.names, dtype=str), "file": np.array(names)}
    arrays |= {name: values.cpu().numpy() for name, values in columns.items()}
    passes, seconds = run.session.passes - before, time.perf_counter() - started
    return Shard(arrays, batch.labels is not None, findings, passes=passes, seconds=seconds)


def _scored(crafter: Crafter, images: Tensor, criterion: Criterion, draws: Draws) -> tuple[Tensor, Tensor]:
    """The first model's answer, and the share of all models and draws that are fooled."""
    answers = []
    for model in crafter.models:
        # Of two ImageNet models, one may have a background class in front.
        shift = crafter.run.classes - (model.pipeline.model.classes or crafter.run.classes)
        answers.append(Judge(model, model.judge_draws).answers(images, draws) + shift)
    return answers[0][0], torch.stack([share(criterion.won(each)) for each in answers]).mean(0)


def _settings(crafter: Crafter, files: FileFormat) -> dict[str, object]:
    run = crafter.run
    return {
        "models": [model_name(run, each) for each in crafter.specs], "data": run.data.name, **run.threat.settings(),
        "defenses": list(map(spec_of, run.model.pipeline.defenses)), "attack": repr(run.attacks[0]),
        "targets": run.targets.kind, "seed": run.spec.seed, "quality": files.quality,
    }  # fmt: skip
