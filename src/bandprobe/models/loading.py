"""`load_model`: every way of naming a model."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike, existing_paths, user_path
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.core.specs import recorded
from bandprobe.core.usercode import import_reference, is_reference
from bandprobe.models.adapter import unwrapped
from bandprobe.models.checkpoints import load_state, read_checkpoint
from bandprobe.models.class_names import described_classes, described_subset
from bandprobe.models.classifier import Classifier, Model, ModelInfo, info_of
from bandprobe.models.copying import copied
from bandprobe.models.lora import from_peft_folder, is_peft_folder, with_peft_weights
from bandprobe.models.opaque import Opaque
from bandprobe.models.program_files import program_kind
from bandprobe.models.programs import from_program, from_program_file, is_program
from bandprobe.models.zoos import from_hub, from_torchvision, in_current_names
from bandprobe.networks.weights import load_tensors, locate, network_from

MAX_SIDE = 8192
Size = int | tuple[int, int]
State = dict[str, torch.Tensor]
_MODEL_FILES = (".onnx", ".pt", ".pt2", ".pth")


def load_model(
    model: PathLike | Model,
    *,
    weights: PathLike | None = None,
    classes: int | PathLike | Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: Size | None = None,
    outputs: Literal["logits", "probabilities"] | None = None,
    bgr: bool | None = None,
    among: PathLike | Sequence[int | str] | None = None,
) -> Classifier:
    """A module from [0, 1] NCHW images to class scores.

    Args:
        model: a Hugging Face Hub id or local folder, `torchvision:NAME`, `builtin:NAME`, a folder from
            `bandprobe train`, a PEFT adapter folder, an ONNX, TorchScript or torch.export file, `file.py:function`,
            `package.module:function`, or your own module or callable.
        weights: a checkpoint or a PEFT adapter folder to load into it. The head is resized to fit. Your own module
            is copied first.
        classes: the class names in the model's order (a list, "cat,dog", or a file with one per line), or their number.
        mean, std: the normalisation that the network expects, in [0, 1] pixel units.
        size: the input size that the network needs. Other sizes are then resized inside the model.
        outputs: whether the network returns "logits" or "probabilities". Left out, it is found by probing.
        bgr: whether the network takes blue first. Images stay RGB; `mean` and `std` are in the network's order.
        among: the only classes that can win, by name, WordNet id or number (a list, "cat,dog", a file with one per
            line, or a folder of class folders). Every class keeps its number.
    """
    if outputs not in (None, "logits", "probabilities"):
        raise InputError(f"outputs is {quoted(outputs)}. Use 'logits' or 'probabilities'.")
    if bgr not in (None, False, True):
        raise InputError(f"bgr is {quoted(bgr)}. Use True or False.")
    if isinstance(model, type) or not (callable(model) or isinstance(model, str | os.PathLike)):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InputError(f"The model is {what}. Give a model that is built, a function on images, or a model's name.")
    adapter = user_path(weights) if weights is not None and is_peft_folder(user_path(weights)) else None
    checkpoint = read_checkpoint(locate(weights)) if weights is not None and not adapter else None
    with kept_random_state(), torch.inference_mode(False):
        seed_globals(0)  # a function that builds an untrained network builds the same one each time
        if callable(model):
            loaded = _own(model if weights is None else copied(model), info_of(model).name)
        else:
            loaded = _named(str(model), checkpoint[0] if checkpoint else None, needs_head=weights is None)
        if checkpoint:
            loaded = _with_weights(loaded, *checkpoint, origin=weights)
        if adapter:
            loaded = with_peft_weights(loaded, adapter)
    changes: dict[str, Any] = {"outputs": outputs} if outputs else {}
    if size is not None and (needed := as_size(size)) != loaded.info.size:
        changes.update(size=needed, prepare=None)
    if classes is not None:
        changes.update(described_classes(classes, loaded.info.classes))
    if among is not None:
        changes.update(described_subset(among, replace(loaded.info, **changes)))
    if bgr is not None:
        changes["bgr"] = bool(bgr)
    if (bgr or among is not None) and isinstance(getattr(loaded.network, "info", None), ModelInfo):
        raise InputError("bgr and among belong to the model inside the defences. Load it with them, then defend it.")
    given: dict[str, Any] = {
        "weights": weights,
        "classes": classes,
        "mean": mean,
        "std": std,
        "size": size,
        "outputs": outputs,
    }
    given.update(bgr=bgr, among=sorted(among, key=str) if isinstance(among, set | frozenset | range) else among)
    changes["options"] = {**loaded.info.options, **recorded(given)}
    changes["files"] = (*loaded.info.files, *existing_paths([model, weights, classes, among]))
    return _rebuilt(loaded, changes, mean, std)


def as_model(model: PathLike | Model) -> Model:
    return model if callable(model) and not isinstance(model, type) and not is_program(model) else load_model(model)


def as_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
        raise InputError(f"The size is {quoted(size)}. Give a whole number of pixels from 1 to {MAX_SIDE:,}.")
    return sides[0], sides[1]


def _from_zoo(name: str, state: State | None, needs_head: bool = False) -> Classifier:
    """The pretrained network, or one that is built for the weights in `state`."""
    if name.startswith("torchvision:"):
        loaded = from_torchvision(name.removeprefix("torchvision:"), state)
    elif is_peft_folder(Path(name)):
        loaded = from_peft_folder(Path(name))
    else:
        loaded = from_hub(name, pretrained=state is None, needs_head=needs_head)
    loaded.architecture = {"kind": "named", "name": str(Path(name).resolve()) if Path(name).is_dir() else name}
    return loaded


def _named(name: str, state: State | None, needs_head: bool) -> Classifier:
    if name.startswith("torchvision:"):
        return _from_zoo(name, state)
    path = user_path(name)
    if is_peft_folder(path):
        return _from_zoo(str(path), state)
    if name.startswith("builtin:") or (path.is_dir() and not (path / "config.json").exists()):
        return _trained(name)
    if is_reference(name):
        return _own(import_reference(name), name)
    if path.suffix == ".safetensors" and load_tensors(locate(path))[1]:
        return _trained(name)
    if path.suffix == ".py":
        raise InputError(f"Name the function that builds the model too: {name}:FUNCTION.")
    if path.is_file() and (kind := program_kind(path)):
        return from_program_file(path, kind, name)
    if path.is_file():
        raise InputError(f"{name} does not say which network it is for. Use --model ARCHITECTURE --weights {name}.")
    if path.suffix.lower() in _MODEL_FILES and not path.is_dir():
        raise InputError(f"There is no file {path}. Check the path.")
    if not path.is_dir() and (name.count("/") != 1 or name.startswith((".", "/"))):
        raise InputError(
            f"Cannot find the model {quoted(name)}. Give a Hub id such as timm/resnet18.a1_in1k, a folder, "
            "torchvision:NAME, builtin:NAME or file.py:function."
        )
    return _from_zoo(str(path) if path.is_dir() else name, state, needs_head)


def _own(network: Any, name: str) -> Classifier:
    if not callable(network):
        raise InputError(f"{name} gives a {type(network).__name__}. It must return the model.")
    if isinstance(network, Classifier):
        return network
    network = unwrapped(network)
    if is_program(network):
        return from_program(network, name)
    # A wrapper such as a defended model resizes, normalises and swaps channels inside itself.
    return Classifier(network, replace(info_of(network), name=name, bgr=False))


def _trained(name: str) -> Classifier:
    tensors, description = load_tensors(locate(name))
    architecture = description.get("architecture", {})
    if architecture.get("kind") == "named":
        # Only a zoo's name is followed: a weight file must not be able to name code to run.
        loaded = _with_weights(_from_zoo(str(architecture.get("name")), tensors), tensors, description, name)
    elif architecture.get("kind") == "own":
        raise InputError(
            f"{name} holds weights for a model of your own. Use --model FILE.py:FUNCTION --weights {name}."
        )
    else:
        loaded = _described(Classifier(network_from(tensors, description, "convnet", name), ModelInfo()), description)
        loaded.architecture = architecture
    return _rebuilt(loaded, {"name": name})


def _with_weights(loaded: Classifier, state: dict[str, Any], description: dict[str, Any], origin: object) -> Classifier:
    if not isinstance(loaded.network, nn.Module):
        raise InputError("Weights can only be loaded into a torch.nn.Module. Make the function return one.")
    if isinstance(loaded.network, Opaque):
        raise InputError(
            f"{loaded.info.name} holds its own weights. Leave out --weights, or name the original network."
        )
    if classes := load_state(loaded.network, in_current_names(loaded.network, state), origin):
        loaded = _rebuilt(loaded, {"classes": max(2, classes), "class_names": None, "among": None})
    return _described(loaded, description) if description else loaded


def _described(loaded: Classifier, description: dict[str, Any]) -> Classifier:
    names, size = description["class_names"], tuple(description["size"])
    changes = {"classes": description["classes"], "class_names": tuple(names) if names else None}
    changes.update(channels=description["channels"], bgr=description.get("bgr", loaded.info.bgr))
    changes.update(among=tuple(description.get("among") or ()) or None)
    if size != loaded.info.size:
        changes.update(size=size, prepare=None)
    loaded = _rebuilt(loaded, changes, description["mean"], description["std"])
    loaded.card = description["card"]
    return loaded


def _rebuilt(loaded: Classifier, changes: dict[str, Any], mean: Any = None, std: Any = None) -> Classifier:
    mean = loaded.mean.flatten().tolist() if mean is None else _statistics("mean", mean)
    std = loaded.std.flatten().tolist() if std is None else _statistics("std", std)
    if min(std) <= 0 or len({len(mean), len(std)} - {1}) > 1:
        raise InputError("mean and std need one value per channel, and std must be above 0. Check both.")
    rebuilt = Classifier(loaded.network, replace(loaded.info, **changes), mean, std)
    rebuilt.architecture, rebuilt.card = loaded.architecture, loaded.card
    return rebuilt


def _statistics(name: str, values: Any) -> list[float]:
    try:
        numbers = [float(value) for value in (values.split(",") if isinstance(values, str) else np.ravel(values))]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} is {quoted(values)}. Give one number per channel, such as 0.485,0.456,0.406.")
    if max(numbers) > 2:
        raise InputError(f"{name} is {quoted(values)}, but pixels run from 0 to 1. Divide it by 255.")
    return numbers
