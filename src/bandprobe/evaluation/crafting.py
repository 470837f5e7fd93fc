"""`craft`: adversarial images, with no verdict."""

from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks.problem import Attack
from bandprobe.core.memory import release_memory
from bandprobe.core.progress import progress_bar
from bandprobe.evaluation.attacker import blind_attacker
from bandprobe.evaluation.bench import as_attack, as_threat, set_up
from bandprobe.evaluation.targets import Targets
from bandprobe.threat.threat import Threat


def craft(
    model: Any,
    data: Any,
    threat: Threat,
    *,
    attack: str | Attack = "auto",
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
    threat, recipe = as_threat(threat), as_attack(attack)
    first, *others = model if isinstance(model, list | tuple) and model else [model]
    options = {"seed": seed, "batch_size": batch_size, "device": device, "keep_mode": keep_mode}
    with set_up(first, data, defense=defense, source=others or None, **options) as bench:  # type: ignore[arg-type]
        goals = Targets(targets, bench)
        attacker = blind_attacker([bench.target, *bench.sources], recipe, bench.classes, bench.prober(threat))
        crafted = []
        with progress_bar("Crafting", bench.data.count) as advance:
            for batch in bench.data.batches(bench.shard_size()):
                images, draws = batch.images.to(bench.device), bench.draws(batch.ids)
                labels = attacker.oracle.logits(images, draws).argmax(1) if batch.labels is None else batch.labels
                goal = goals.goal(batch, labels.to(bench.device))
                crafted.append(attacker.craft(threat, images, goal, draws).images.to(batch.images.device))
                release_memory()
                advance(len(batch))
        return torch.cat(crafted)
