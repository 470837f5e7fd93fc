"""Diffusion purification (Nie et al., 2022), and with one step, denoised smoothing (Carlini et al., 2023)."""

import copy
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bandprobe.core.devices import cpu_has_bfloat16
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import fitting, slices
from bandprobe.defenses.contract import SKETCHING, Defense, Preprocessor
from bandprobe.models.diffusion_models import load_diffusion_model

USUAL_SHARE, USUAL_STEPS = 0.1, 10  # of the whole diffusion, as in DiffPure on CIFAR-10
SKETCH_STEPS = 1  # in an attacker's search, which then ends on all of them
# The pixels whose activations are held at once. A U-Net keeps about 100 kB for each.
HELD_PIXELS = {"cpu": 2**13, "cuda": 2**16}


class Diffusion(Preprocessor):
    random = costly = True

    def __init__(self, model: Any, t: float | None, steps: int | None, any_size: bool, seed: int | None) -> None:
        super().__init__()
        self.unet, scheduler = load_diffusion_model(model)
        # At each timestep, the spread of the noise on an image that runs from -1 to 1.
        self.levels: list[float] = (1 / scheduler.alphas_cumprod.double() - 1).sqrt().tolist()
        self.prediction = scheduler.config.prediction_type
        self.clip = scheduler.config.clip_sample_range if scheduler.config.clip_sample else None
        if t is not None and t >= 1 and (t != int(t) or t > len(self.levels)):
            raise InputError(f"diffusion: t is {t}. Give a share below 1, or a timestep up to {len(self.levels)}.")
        self.t = t and max(1, round(t if t >= 1 else t * len(self.levels)))
        self.steps, self.any_size, self.seed = steps, any_size, seed
        self.carried = 0.0  # the noise that the images come with, in the units of `levels`
        self.eval()

    def train(self, mode: bool = True) -> "Diffusion":
        super().train(False)  # the U-Net has dropout
        return self

    def under_noise(self, sigma: float) -> Defense:
        twin = copy.copy(self)
        twin.carried = 2 * sigma
        return twin

    def timesteps(self) -> list[int]:
        """Evenly spaced, from the noisiest, and counted from 0 as in diffusers."""
        if self.carried:
            matching = next((t for t, level in enumerate(self.levels, 1) if level >= self.carried), len(self.levels))
            last, steps = max(self.t or 0, matching), self.steps or 1
        else:
            last, steps = self.t or round(USUAL_SHARE * len(self.levels)), self.steps or USUAL_STEPS
        steps = min(steps, last, SKETCH_STEPS if SKETCHING.get() else last)
        return [math.ceil(last * number / steps) - 1 for number in range(steps, 0, -1)]

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        self._check(images)
        timesteps, weight = self.timesteps(), next(self.unet.parameters())
        coarse = bool(SKETCHING.get()) and weight.is_cpu and weight.dtype == torch.float32 and cpu_has_bfloat16()
        held = fitting(HELD_PIXELS.get(weight.device.type, HELD_PIXELS["cpu"]), images.shape[2:].numel(), len(images))
        groups, x = slices(len(images), held), 2 * images.to(weight.device) - 1

        def noise(timestep: int) -> Tensor:
            return draws.fork("timestep", timestep).normal(*x.shape[1:]).to(x)

        def clean_guess(noisy: Tensor, timestep: int) -> Tensor:
            guess = functools.partial(self._clean_guess, timestep=timestep, coarse=coarse)
            # Each call is made again in the backward pass, so memory grows neither with the steps nor with the batch.
            if noisy.requires_grad and torch.is_grad_enabled() and len(groups) * len(timesteps) > 1:
                guess = functools.partial(checkpoint, guess, use_reentrant=False, preserve_rng_state=False)
            return torch.cat([guess(noisy[rows]) for rows in groups])

        x = x + math.sqrt(max(0.0, self.levels[timesteps[0]] ** 2 - self.carried**2)) * noise(timesteps[0])
        for now, later in itertools.pairwise(timesteps):
            # DDPM's posterior between two timesteps, for an image that is not scaled down as its noise grows.
            kept = (self.levels[later] / self.levels[now]) ** 2
            x = clean_guess(x, now).lerp(x, kept) + self.levels[later] * math.sqrt(1 - kept) * noise(later)
        return ((clean_guess(x, timesteps[-1]) + 1) / 2).to(images)

    def _clean_guess(self, x: Tensor, timestep: int, coarse: bool) -> Tensor:
        level = self.levels[timestep]
        scale = 1 / math.sqrt(1 + level**2)
        scaled = (scale * x).to(next(self.unet.parameters()).dtype, memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=coarse):
            output = self.unet(scaled, timestep).sample[:, : x.shape[1]].to(x)  # further channels hold a variance
        if self.prediction == "epsilon":
            output = x - level * output
        elif self.prediction == "v_prediction":
            output = scale * (scale * x - level * output)
        return output if self.clip is None else output.clamp(-self.clip, self.clip)

    def _check(self, images: Tensor) -> None:
        config, shape = self.unet.config, tuple(images.shape[1:])
        size = config.sample_size or shape[1:]
        trained = (config.in_channels, *([size] * 2 if isinstance(size, int) else size))
        if shape != trained and not (self.any_size and shape[0] == trained[0]):
            raise InputError(
                f"The diffusion model was trained on images of shape {trained}, not {shape}. Name one that suits "
                "them, as in diffusion(model='FOLDER_OR_HUB_ID')."
            )
