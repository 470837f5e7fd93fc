"""Unconditional pixel-space diffusion models in the layout of the diffusers library."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.errors import InputError, brief, quoted
from bandprobe.core.files import user_path
from bandprobe.models.copying import copied
from bandprobe.models.zoos import hub_file

_CONFIG, _WEIGHTS, _SCHEDULE = "config.json", "diffusion_pytorch_model.safetensors", "scheduler_config.json"


def load_diffusion_model(model: Any) -> tuple[Any, Any]:
    """A private, frozen U-Net and its noise schedule, from a Hub id, a folder or a pipeline."""
    try:
        import diffusers
    except ImportError:
        raise InputError('diffusion needs the diffusers library. Run `pip install ".[diffusers]"`.') from None

    if isinstance(model, str | os.PathLike):
        unet, schedule = _from_files(diffusers, model)
    elif isinstance(getattr(model, "unet", None), diffusers.UNet2DModel) and not hasattr(model, "vqvae"):
        unet, schedule = copied(model.unet), dict(model.scheduler.config)
    else:
        raise InputError(f"diffusion: the model is {quoted(model)}. Give a Hub id, a folder or a DDPMPipeline.")
    if "beta_schedule" not in schedule or unet.class_embedding is not None:
        raise InputError("diffusion needs an unconditional model with a schedule of betas, as DDPM has.")
    scheduler = diffusers.DDPMScheduler.from_config(schedule)
    return unet.requires_grad_(False).to(memory_format=torch.channels_last), scheduler


def _from_files(diffusers: Any, name: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """Only JSON and safetensors files are read, so no code that comes with a model is run."""
    root = user_path(name)
    if not root.is_dir():
        from huggingface_hub import snapshot_download

        hub_file(str(name), "model_index.json", "diffusers pipeline")
        wanted = [_CONFIG, _WEIGHTS, _SCHEDULE, f"unet/{_CONFIG}", f"unet/{_WEIGHTS}", f"scheduler/{_SCHEDULE}"]
        root = Path(snapshot_download(str(name), allow_patterns=[*wanted, f"vqvae/{_CONFIG}"]))
    # The first pipelines were saved with all their files in one folder.
    unet, scheduler = (root / part if (root / part).is_dir() else root for part in ("unet", "scheduler"))
    for path in (unet / _CONFIG, unet / _WEIGHTS, scheduler / _SCHEDULE):
        if not path.is_file():
            raise InputError(f"{name} has no {path.name}. Save the pipeline with save_pretrained, and give its folder.")
    try:
        config, schedule = (json.loads(path.read_bytes()) for path in (unet / _CONFIG, scheduler / _SCHEDULE))
        if config["_class_name"] != "UNet2DModel" or (root / "vqvae").exists():
            raise ValueError("it is no diffusion model of pixels alone")
        return diffusers.UNet2DModel.from_pretrained(unet, use_safetensors=True, low_cpu_mem_usage=False), schedule
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot load {name} ({brief(error)}). Give one such as google/ddpm-cifar10-32.") from None
