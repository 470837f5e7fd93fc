"""A trained model's card: how to make it again, and how good it is."""

import shlex
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.specs import show_pixels
from bandprobe.data.sources import IndexedData
from bandprobe.defenses.catalog import defend, denoiser
from bandprobe.defenses.detectors import Likelihood
from bandprobe.evaluation.evaluate import evaluate
from bandprobe.threat.threat import Threat
from bandprobe.training.recipes import Job, Trainee

ATTACK = "pgd(steps=20)"


def command(settings: dict[str, Any], job: Job, size: object) -> str:
    options = [("data", Path(job.data.name).name), ("model", job.model and job.model.info.name), ("size", size)]
    options += [("source", each.info.name) for each in job.sources]
    options += [(name, settings.get(name)) for name in ("epochs", "batch_size", "rate", "seed", "attack", "band")]
    if "eps" in settings:
        options += [("eps", show_pixels(settings["eps"])), ("norm", settings["norm"])]
    words = [
        word for name, value in options if value is not None for word in (f"--{name.replace('_', '-')}", str(value))
    ]
    flags = ["--flip" if settings["flip"] else "--no-flip", *(["--strict"] if settings.get("strict") else [])]
    return shlex.join(["bandprobe", "train", settings["recipe"], *words, *flags, "--out", "DIR"])


def measured(
    folder: Path, job: Job, trainee: Trainee, threat: Threat | None, test: IndexedData, device: torch.device
) -> dict[str, Any]:
    """Figures on test data for the weights in `folder`, under attack too if a threat is given."""
    if trainee.architecture["kind"] == "pixelcnn":
        density = Likelihood(folder, any_size=False).density.to(device)
        bits = torch.cat([density.bits_per_dim(batch.images.to(device)) for batch in test.batches(64)])
        return {"test_images": len(test), "bits_per_dim": round(float(bits.mean()), 4)}
    model = trainee.classifier or job.model
    assert model is not None
    guarded = model if trainee.classifier else defend(model, denoiser(folder))
    budget, attack = (threat, ATTACK) if threat else (Threat(0), "noise")
    result = evaluate(
        guarded, test, budget, attack=attack, adaptive=False, device=device, checks=False, keep_images=False
    )
    figures = {"test_images": len(test), "clean_accuracy": round(result.clean_accuracy, 4)}
    name = "accuracy_under_pgd20" if trainee.classifier else "accuracy_under_pgd20_on_the_bare_model"
    return figures | ({name: round(result.robust_accuracy, 4), "threat": str(threat)} if threat else {})
