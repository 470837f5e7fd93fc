"""A network together with what it expects of its input."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from bandprobe.core.errors import InputError
from bandprobe.models.heads import last_weight
from bandprobe.models.subsets import is_deferred, restricted

Model = Callable[..., Any]
SCORE_NAMES = ("logits", "logit", "out", "output", "outputs", "scores", "probs", "probabilities", "pred")


@dataclass(frozen=True)
class ModelInfo:
    """What is known about a model. A field is None when nobody has said."""

    name: str = "model"
    classes: int | None = None
    class_names: tuple[str, ...] | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    prepare: Callable[[Image], Tensor] | None = None  # the model's own resize and crop, to uint8 CHW
    outputs: str | None = None  # "logits" or "probabilities"
    options: Mapping[str, Any] = field(default_factory=dict)  # that `load_model` was given, for a run's record
    files: tuple[Path, ...] = ()  # that it was read from, which no run may replace
    bgr: bool = False  # the network takes blue first, so the model swaps the channels of its RGB input
    among: tuple[int, ...] | None = None  # the only classes that can win, in rising order

    def flags(self) -> dict[str, Any]:
        """The command's options that load this model."""
        return {"model": self.name, **self.options, "no_bgr": self.options.get("bgr") is False}


class Classifier(nn.Module):
    """[0, 1] NCHW images to scores: resizes to the network's size, normalises, and unwraps the output."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: Model, info: ModelInfo, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__()
        self.network, self.info = network, info
        self.architecture: dict[str, Any] = {"kind": "own"}  # how a weight file says to rebuild the network
        self.card: dict[str, Any] = {}
        self.training = getattr(network, "training", False)
        if info.bgr or info.among:
            self._conventions = info.bgr, info.among  # a model's fingerprint reads this, and not `info`
        like = first_weight(network)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, like.new_tensor(values).view(-1, 1, 1), persistent=False)

    def normalises(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def statistics(self) -> tuple[list[float], list[float]]:
        """The mean and std, as the constructor takes them."""
        return self.mean.flatten().tolist(), self.std.flatten().tolist()

    def forward(self, x: Tensor) -> Tensor:
        if self.info.size and x.shape[-2:] != self.info.size:
            x = resized(x, self.info.size)
        if x.shape[1] == 1 and self.info.channels:
            x = x.expand(-1, self.info.channels, -1, -1)
        if self.info.bgr and x.shape[1] >= 3:
            x = x[:, [2, 1, 0, *range(3, x.shape[1])]]
        scores = scores_in(self.network((x - self.mean.to(x.device)) / self.std.to(x.device)), self.network)
        if not self.info.among or is_deferred(self.info.among):
            return scores
        scores = scores.reshape(len(x), -1)
        if self.info.outputs == "probabilities" or (self.info.outputs is None and are_probabilities(scores)):
            return restricted(as_logits(scores, True), self.info.among).softmax(1)
        return restricted(scores, self.info.among)

    def description(self) -> dict[str, Any]:
        """What a weight file must say for `load_model` to put the same model round its network."""
        fields = ("classes", "class_names", "channels", "size", "bgr", "among")
        mean, std = self.statistics()
        return {name: getattr(self.info, name) for name in fields} | {"mean": mean, "std": std}


def are_probabilities(scores: Tensor) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1 and ((scores.sum(1) - 1).abs() < 0.02).all())


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if probabilities else torch.zeros_like(scores), scores], 1)
    if not probabilities:
        return scores
    # Scores that passed for probabilities may dip below zero on other images, and must keep their order there.
    return (scores.clamp_min(0) + torch.finfo(scores.dtype).tiny).log() + (scores - scores.clamp_min(0))


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.interpolate(wide, tuple(size), mode="bilinear", antialias=x.shape[-1] > size[-1]).to(x.dtype)


def first_weight(model: Model) -> Tensor:
    """A tensor with the model's precision and device."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else []
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))


def info_of(model: Model) -> ModelInfo:
    info = getattr(model, "info", None)
    return info if isinstance(info, ModelInfo) else ModelInfo(getattr(model, "__name__", type(model).__name__))


def scores_in(output: Any, model: object = None) -> Tensor:
    """The class scores in whatever a model returned: a tensor, an array, a transformers object, a dict or a tuple."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return scores_in(output.logits)
    if isinstance(output, Mapping):
        names = {str(key).lower(): key for key in output}
        for name in SCORE_NAMES:
            if name in names:
                return scores_in(output[names[name]])
        if len(output) == 1:
            return scores_in(*output.values())
        raise InputError(f"The model returns a dict with the keys {list(output)}. Name the class scores 'logits'.")
    if isinstance(output, tuple | list) and output:
        if isinstance(output[0], list | float):
            return torch.tensor(output)
        # The first item that can be scores: not a loss, a feature map, or the features that enter the last layer.
        items = [item for item in output if getattr(item, "ndim", 0) in (1, 2)]
        if len(items) > 1 and isinstance(model, nn.Module) and (head := last_weight(model)) is not None:
            classes, features = head.shape[:2]
            if items[0].shape[-1] == features != classes:
                items = [item for item in items if item.shape[-1] == classes] or items
        return scores_in((items or output)[0])
    if hasattr(output, "__array__"):
        return torch.as_tensor(output)
    if isinstance(output, nn.Module):
        raise InputError("That builds a model but is not one. Give the model, or a function that takes no arguments.")
    raise InputError(f"The model returns a {type(output).__name__}. It must return one score per class.")
