"""The named defences, users' own, and `defend`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import Count, Fraction, Positive, Seed, Share, register, resolved
from bandprobe.core.usercode import ModelHandle, takes_model, with_model
from bandprobe.defenses.averaging import PostAverage
from bandprobe.defenses.contract import Defended, Defense, Pipeline, Preprocessor
from bandprobe.defenses.diffusion import Diffusion
from bandprobe.defenses.distortions import Crop, GaussianNoise, ResizePad, Rotation, Warp
from bandprobe.defenses.learned import Denoiser
from bandprobe.defenses.mixup import MixupInference, Mode, Pool
from bandprobe.defenses.pixeldefend import Method, PixelDefend
from bandprobe.defenses.smoothing import Smoothing
from bandprobe.defenses.squeezing import BitDepth, Jpeg, Lowpass, Median
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Classifier, Model
from bandprobe.models.loading import as_model

AnyDefense = str | Defense | Callable[[Tensor], Tensor]
PIXELCNN = "builtin:cifar10-pixelcnn"


@register("defense")
def resize_pad(draws: Count = 1, mirror: bool | None = None, seed: Seed | None = None) -> Defense:
    """Random enlargement and padding (Xie et al., 2018). Colour images are also mirrored at random."""
    return ResizePad(draws, mirror, seed)


@register("defense")
def warp(draws: Count = 1, seed: Seed | None = None) -> Defense:
    """A small shear, shift, zoom and rotation, from the NeurIPS 2017 competition."""
    return Warp(draws, seed)


@register("defense")
def median(size: Annotated[int, Field(ge=1, le=31)] = 2) -> Defense:
    """A median filter, by default that of the NeurIPS 2017 competition."""
    return Median(size)


@register("defense")
def jpeg(quality: Annotated[int, Field(ge=1, le=100)] = 75) -> Defense:
    """JPEG compression (Dziugaite et al., 2016)."""
    return Jpeg(quality)


@register("defense")
def bit_depth(bits: Annotated[int, Field(ge=1, le=16)] = 4) -> Defense:
    """Rounding to fewer bits per channel (Xu et al., 2018)."""
    return BitDepth(bits)


@register("defense")
def lowpass(n: Count | None = None) -> Defense:
    """Keeps the n x n lowest DCT frequencies; by default 128/299 of the side."""
    return Lowpass(n)


@register("defense")
def denoiser(weights: str | Path = "builtin:cifar10-denoiser", any_size: bool = False) -> Defense:
    """The guided denoiser (Liao et al., 2018)."""
    return Denoiser(weights, any_size)


@register("defense")
def pixeldefend(
    eps: Share = 16 / 255,
    weights: str | Path = PIXELCNN,
    method: Method = "greedy",
    adaptive: bool = False,
    spare: Fraction = 0.9,
    steps: Count = 20,
    any_size: bool = False,
) -> Defense:
    """Purification by a PixelCNN (Song et al., 2018). `adaptive` spares the likeliest 90% of clean images."""
    return PixelDefend(eps, weights, method, spare if adaptive else 0.0, steps, any_size)


@register("defense")
def diffusion(
    model: Any = "google/ddpm-cifar10-32",
    t: Positive | None = None,
    steps: Count | None = None,
    any_size: bool = False,
    seed: Seed | None = None,
) -> Defense:
    """Noise up to time `t` (0.1), removed by a diffusion model in `steps` (10) steps (Nie et al., 2022)."""
    return Diffusion(model, t, steps, any_size, seed)


@register("defense")
def smoothing(sigma: Positive = 0.25, draws: Count = 100, alpha: Fraction = 0.001, seed: Seed | None = None) -> Defense:
    """The majority under Gaussian noise, or no answer if it is in doubt (Cohen et al., 2019). See `certify`."""
    return Smoothing(sigma, draws, alpha, seed)


@register("defense")
def post_average(
    method: Literal["random", "approx"] = "random",
    directions: Count = 15,
    radius: Fraction = 6 / 255,
    seed: Seed | None = None,
) -> Defense:
    """Probabilities averaged along lines through the image (Lin et al., 2019). `radius` is an RMS per pixel value."""
    return PostAverage(directions, radius, method == "random", seed)


@register("defense")
def mixup_inference(
    mode: Mode = "ol",
    pool: Any = None,
    lam: Fraction | None = None,
    draws: Count | None = None,
    threshold: Annotated[float, Field(ge=-1, le=1)] = 0.2,
    pool_size: Count = 10_000,
    seed: Seed | None = None,
) -> Defense:
    """Probabilities averaged over blends with clean images (Pang et al., 2020). `lam` is the input's weight."""
    if pool is None:
        raise InputError("Mixup Inference needs clean labelled training images. Add pool='cifar10:train' or your own.")
    return MixupInference(Pool(pool, pool_size), mode, lam, draws, threshold, seed)


@register("defense")
def gaussian_noise(sigma: Fraction = 0.025, draws: Count = 30, seed: Seed | None = None) -> Defense:
    """Gaussian noise, not clipped: a baseline of Pang et al. (2020)."""
    return GaussianNoise(sigma, draws, seed)


@register("defense")
def rotation(degrees: Positive = 20.0, draws: Count = 30, seed: Seed | None = None) -> Defense:
    """Rotation by up to `degrees` either way: a baseline of Pang et al. (2020)."""
    return Rotation(degrees, draws, seed)


@register("defense")
def crop_pad(smallest: Fraction = 0.75, draws: Count = 30, seed: Seed | None = None) -> Defense:
    """A random crop, padded back with black: the "Xie" baseline of Pang et al. (2020)."""
    return Crop(smallest, False, draws, seed)


@register("defense")
def crop_resize(smallest: Fraction = 0.75, draws: Count = 30, seed: Seed | None = None) -> Defense:
    """A random crop, stretched back to size: the "Guo" baseline of Pang et al. (2020)."""
    return Crop(smallest, True, draws, seed)


class OwnPreprocessor(Preprocessor):
    """A user's function from images to images. It may declare `random`, `backward` and `surrogate` as attributes."""

    def __init__(self, function: Callable[[Tensor], Tensor], name: str) -> None:
        super().__init__()
        self.function, self.spec = function, name
        self.random = getattr(function, "random", False) is True
        if getattr(function, "backward", "exact") in ("surrogate", "identity") or hasattr(function, "surrogate"):
            self.backward = "surrogate"

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        output = self.function(images.clone())
        if getattr(output, "ndim", 0) != 4 or len(output) != len(images):
            raise InputError(
                f"The defence {self.spec} must return images of shape (N, C, H, W). Check what it returns."
            )
        return torch.as_tensor(output).to(images)

    def is_opaque(self) -> bool:
        return self.backward != "surrogate"

    def surrogate(self, images: Tensor) -> Tensor:
        return self.function.surrogate(images) if hasattr(self.function, "surrogate") else images


class OwnWrapper(Defense):
    """A user's class or function whose first parameter is `model`, and which goes on to map images to scores."""

    def __init__(self, wrapper: Callable[..., Any], name: str) -> None:
        super().__init__()
        self.handle, self.spec = ModelHandle(), name
        self.function = with_model(wrapper, self.handle)
        self.random = getattr(self.function, "random", False) is True

    def is_opaque(self) -> bool:
        return True

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        self.handle.point_at(inner, draws)
        try:
            return Adapter(self.function)(images)
        finally:
            del self.handle.classify  # the model is no part of the defence, nor of its fingerprint


def as_defenses(defenses: AnyDefense | Sequence[AnyDefense] | None) -> tuple[Defense, ...]:
    if defenses is None:
        return ()
    if isinstance(defenses, list | tuple):
        return tuple(each for item in defenses for each in as_defenses(item))
    defense, name = resolved(defenses, "defense")
    if not callable(defense):
        raise InputError(f"{quoted(defense)} is not a defence. Give a spec such as 'jpeg', or a function on images.")
    if isinstance(defense, Defense):
        if isinstance(defenses, str):
            defense.spec = name
        return (defense,)
    return (OwnWrapper(defense, name) if takes_model(defense) else OwnPreprocessor(defense, name),)


def defend(model: Model | str, *defenses: AnyDefense, seed: int | None = None) -> Defended:
    """The model behind the defences, which act in the order given. Without a seed, each call draws afresh."""
    bare, earlier = split_defenses(as_model(model))
    return Defended(bare, as_defenses(defenses) + earlier, seed)


def split_defenses(model: Model) -> tuple[Model, tuple[Defense, ...]]:
    """The bare model and the declared defences of something that `defend` made, or `load_model` made of that."""
    if isinstance(model, Classifier) and isinstance(model.network, Defended) and not model.normalises():
        model = model.network
    return (model.model, model.chain) if isinstance(model, Defended) else (model, ())
