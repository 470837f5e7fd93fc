"""`corruptions`: accuracy under noise, blur, weather and compression."""

from collections.abc import Sequence
from typing import Any

import torch

from bandprobe.core.files import PathLike
from bandprobe.corruption.suite import SEVERITIES, Suite
from bandprobe.engine.description import command_of, label_names, settings_of
from bandprobe.engine.execute import executed
from bandprobe.engine.run import Run
from bandprobe.engine.session import Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, listed
from bandprobe.results.corruptions import Corruptions, summarise_corruptions
from bandprobe.threat.threat import Threat

# Every run has a threat and an attack. Here they are idle, and stay out of the record.
_IDLE = ("eps", "all_eps", "norm", "band", "strict", "attack", "includes_auto", "setting", "targets", "sources")


def corruptions(
    model: Any,
    data: Any,
    *,
    corruption: str | Sequence[str] = "common",
    severities: int | Sequence[int] = SEVERITIES,
    parameters: str | None = None,
    spectrum: bool = True,
    defense: Any = None,
    reject: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    assume: str | Sequence[str] = (),
    keep_mode: bool = False,
    checks: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    shard: int | None = None,
) -> Corruptions:
    """Score a model on corrupted copies of the images. The model is left exactly as it came.

    Args:
        corruption: names, or the groups "noise", "blur", "weather", "digital", "extra" and "all". "common" is the
            first four.
        severities: some of 1 to 5.
        parameters: "imagenet" or "cifar", for those of ImageNet-C or CIFAR-10-C. Left out, CIFAR-10-C's for images of
            up to 64 pixels.
        spectrum: False leaves out the model's own spectrum, which attacks a few images in each octave of frequencies.
        reject: the output that means no answer, which is never correct. The rest is as in `evaluate`.
    """
    levels = severities if isinstance(severities, range) else listed(severities)
    suite = Suite.of(listed(corruption), levels, parameters, spectrum)
    spec = RunSpec(
        ModelSpec(model, assume=listed(assume), keep_mode=keep_mode), DataSpec(data), (Threat(0),), ("noise",),
        listed(defense), reject=reject, corruptions=suite, seed=seed, shard=shard, checks=checks,
    )  # fmt: skip
    with Session(device, batch_size) as session:
        run = Run(session, spec)
        with executed(run, "corruptions", out, overwrite, workers) as (whole, folder):
            settings = {key: value for key, value in settings_of(run).items() if key not in _IDLE}
            settings |= {"corruptions": list(suite.names), "severities": list(suite.severities)}
            settings["parameters"] = suite.parameters_for(run.images.probe)
            flags: dict[str, Any] = {
                "corruption": listed(corruption),
                "severities": list(suite.severities),
                "parameters": parameters,
            }
            flags["no_spectrum"] = not spectrum
            command = command_of(run, "corruptions", **dict.fromkeys(_IDLE), **flags)
            summary = summarise_corruptions(whole, {"settings": settings, "command": command})
            result = Corruptions(summary, whole.columns | label_names(run, whole.columns["label"]), whole.gallery)
            if folder:
                result.write(folder)
    return result
