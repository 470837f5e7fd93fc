"""`craft`: adversarial images, with no verdict."""

from typing import Any

import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import log, progress_bar
from bandprobe.engine.crafting import Crafter
from bandprobe.engine.run import Run
from bandprobe.engine.session import Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats, listed
from bandprobe.tasks.craft_files import FileFormat, write_crafted
from bandprobe.threat.threat import Threat


def craft(
    model: Any,
    data: Any,
    threat: Threat,
    *,
    attack: Any = "auto",
    defense: Any = None,
    targets: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    keep_mode: bool = False,
    out: PathLike | None = None,
    jpeg: int | None = None,
    overwrite: bool = False,
) -> Tensor:
    """One adversarial image per input, NCHW, on the device that the input came on.

    Every step is run, so the images use their whole budget, and "auto" is the recipe for transfer. A list of models is
    attacked as one ensemble, each behind the defences. Without labels, the attack moves away from the model's own
    predictions.

    The random draws depend on `seed` and on each image's content and position, so a loop over batches gets different
    starts. For a loop, use `attacker`, which checks the model only once. Other arguments are as in `evaluate`.

    Args:
        out: also write the images to this folder, as PNG files, and return what the files hold.
        jpeg: with `out`, write JPEG files of this quality instead.
    """
    if jpeg is not None and out is None:
        raise InputError("jpeg needs a folder to write to. Give out=DIR too, or craft through defense='jpeg'.")
    files, crafted = FileFormat(jpeg), list[Tensor]()
    with Session(device, batch_size) as session:
        crafter = set_up(
            session, model, data, threat, files, attack=attack, defense=defense, targets=targets, seed=seed,
            keep_mode=keep_mode, recorded=out is not None,
        )  # fmt: skip
        if out is not None:
            for line in str(write_crafted(crafter, files, out, overwrite, crafted.append)).splitlines():
                log.info("%s", line)
            return torch.cat(crafted)
        with progress_bar("Crafting", crafter.run.data.count) as advance:
            for batch in crafter.run.data.batches(crafter.run.shard_size):
                crafted.append(crafter.images(crafter.problem(batch)).to(batch.images.device))
                release_memory()
                advance(len(batch))
        return torch.cat(crafted)


def set_up(
    session: Session,
    model: Any,
    data: Any,
    threat: Threat,
    files: FileFormat,
    *,
    attack: Any,
    defense: Any,
    targets: Any,
    seed: int,
    keep_mode: bool,
    checks: bool = False,
    recorded: bool = True,
) -> Crafter:
    if as_threats(threat)[-1].eps is None:
        raise InputError("craft needs a budget, such as Threat(eps=8/255). For the least ones, use evaluate.")
    first, *others = (ModelSpec(each, keep_mode=keep_mode) for each in listed(model) or [model])
    spec = RunSpec(
        first, DataSpec(data), as_threats([threat]), (attack,), listed(defense), targets=targets, seed=seed,
        checks=checks, judged=False, recorded=recorded,
    )  # fmt: skip
    return Crafter(Run(session, spec), others, files.codec)
