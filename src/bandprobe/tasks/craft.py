"""`craft`: adversarial images, with no verdict."""

from typing import Any

import torch
from torch import Tensor

from bandprobe.core.memory import release_memory
from bandprobe.core.progress import log, progress_bar
from bandprobe.engine.run import Run
from bandprobe.engine.session import Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats, listed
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
) -> Tensor:
    """One adversarial image per input, NCHW, on the device that the input came on.

    Every step is run, so the images use their whole budget, and "auto" means MIM. A list of models is attacked as one
    ensemble. Without labels, the attack moves away from the model's own predictions. The rest is as in `evaluate`.
    """
    first, *others = (ModelSpec(each, keep_mode=keep_mode) for each in listed(model) or [model])
    spec = RunSpec(
        first,
        DataSpec(data),
        as_threats([threat]),
        (attack,),
        listed(defense),
        targets=targets,
        seed=seed,
        checks=False,
        judged=False,
    )
    with Session(device, batch_size) as session:
        run, crafted = Run(session, spec), []
        (attacker,) = run.blind(run.attacks, [run.model, *run.tested_sources(others)])
        with progress_bar("Crafting", run.data.count) as advance:
            for batch in run.data.batches(run.shard_size):
                images, draws = batch.images.to(run.device), run.draws(batch.ids)
                labels = attacker.oracle.logits(images, draws).argmax(1) if batch.labels is None else batch.labels
                criterion = run.targets.criterion(batch, labels.to(run.device), draws)
                outcome = attacker.craft(run.problem(threat, images, criterion, batch.ids))
                for finding in outcome.findings:
                    log.warning("%s", finding)
                crafted.append(outcome.images.to(batch.images.device))
                release_memory()
                advance(len(batch))
        return torch.cat(crafted)
