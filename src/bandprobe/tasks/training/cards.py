"""A trained model's card: how to make it again, and how good it is."""

from pathlib import Path
from typing import Any

import torch

from bandprobe.core.specs import command_line
from bandprobe.data.sources import IndexedData
from bandprobe.defenses.catalog import defend, denoiser
from bandprobe.defenses.detectors import Likelihood
from bandprobe.defenses.distortions import GaussianNoise
from bandprobe.tasks.evaluate import evaluate
from bandprobe.tasks.training.contract import Job, Trainee
from bandprobe.threat.threat import Threat

ATTACK = "pgd(steps=20)"


def command(settings: dict[str, Any], job: Job, size: object) -> str:
    options: dict[str, Any] = {"data": job.data.name, **job.data.options}
    if job.model:
        options |= job.model.info.flags()
    options |= {"size": size or options.get("size"), "source": tuple(each.info.name for each in job.sources)}
    names = "epochs", "batch_size", "rate", "seed", "attack", "band", "eps", "norm", "strict"
    options |= {name: settings.get(name) for name in names} | {"flip" if settings["flip"] else "no_flip": True}
    options |= {name: settings.get(name) or None for name in ("average", "fourier_noise")}
    options["holdout"] = settings.get("holdout") or (0 if job.model and "attack" in settings else None)
    return command_line(["train", settings["recipe"]], options)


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
    guarded = defend(model, GaussianNoise(trainee.sigma, 1, None)) if trainee.sigma else guarded
    budget, attack = (threat, ATTACK) if threat else (Threat(0), "noise")
    result = evaluate(
        guarded, test, budget, attack=attack, adaptive=False, device=device, checks=False, keep_images=False
    )
    plain = "accuracy_under_its_noise" if trainee.sigma else "clean_accuracy"
    figures = {"test_images": len(test), plain: round(result.clean_accuracy, 4)}
    name = "accuracy_under_pgd20" if trainee.classifier else "accuracy_under_pgd20_on_the_bare_model"
    return figures | ({name: round(result.robust_accuracy, 4), "threat": str(threat)} if threat else {})
