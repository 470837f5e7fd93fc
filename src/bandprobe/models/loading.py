"""`load_model`: every way of naming a model."""

import copy
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from bandprobe.core.errors import InputError, brief, quoted
from bandprobe.core.files import PathLike, existing_paths, user_path
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.core.specs import recorded
from bandprobe.core.usercode import import_reference, is_reference
from bandprobe.models.adapter import unwrapped
from bandprobe.models.checkpoints import load_state, read_checkpoint
from bandprobe.models.classifier import Classifier, Model, ModelInfo, info_of
from bandprobe.models.zoos import from_hub, from_torchvision
from bandprobe.networks.weights import load_tensors, locate, network_from

MAX_SIDE = 8192
Size = int | tuple[int, int]


def load_model(
    model: PathLike | Model,
    *,
    weights: PathLike | None = None,
    classes: int | PathLike | Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: Size | None = None,
    outputs: Literal["logits", "probabilities"] | None = None,
) -> Classifier:
    """A module from [0, 1] NCHW images to class scores.

    Args:
        model: a Hugging Face Hub id or local folder, `torchvision:NAME`, `builtin:NAME`, a folder from
            `bandprobe train`, `file.py:function`, `package.module:function`, or your own module or callable.
        weights: a checkpoint to load into it. The head is resized to fit. Your own module is copied first.
        classes: the class names in the model's order (a list, "cat,dog", or a file with one per line), or their number.
        mean, std: the normalisation that the network expects, in [0, 1] pixel units.
        size: the input size that the network needs. Other sizes are then resized inside the model.
        outputs: whether the network returns "logits" or "probabilities". Left out, it is found by probing.
    """
    if outputs not in (None, "logits", "probabilities"):
        raise InputError(f"outputs is {quoted(outputs)}. Use 'logits' or 'probabilities'.")
    if isinstance(model, type) or not (callable(model) or isinstance(model, str | os.PathLike)):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InputError(f"The model is {what}. Give a model that is built, a function on images, or a model's name.")
    checkpoint = read_checkpoint(locate(weights)) if weights is not None else None
    with kept_random_state(), torch.inference_mode(False):
        seed_globals(0)  # a function that builds an untrained network builds the same one each time
        if callable(model):
            loaded = _own(copy.deepcopy(model) if checkpoint else model, info_of(model).name)
        else:
            loaded = _named(str(model), pretrained=checkpoint is None)
        if checkpoint:
            loaded = _with_weights(loaded, *checkpoint, origin=weights)
    changes: dict[str, Any] = {"outputs": outputs} if outputs else {}
    if size is not None and (needed := as_size(size)) != loaded.info.size:
        changes.update(size=needed, prepare=None)
    if classes is not None:
        changes.update(_classes(classes, loaded.info.classes))
    given = {"weights": weights, "classes": classes, "mean": mean, "std": std, "size": size, "outputs": outputs}
    changes["options"] = {**loaded.info.options, **recorded(given)}
    changes["files"] = (*loaded.info.files, *existing_paths([model, weights, classes]))
    return _rebuilt(loaded, changes, mean, std)


def as_model(model: PathLike | Model) -> Model:
    return model if callable(model) and not isinstance(model, type) else load_model(model)


def as_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
        raise InputError(f"The size is {quoted(size)}. Give a whole number of pixels from 1 to {MAX_SIDE:,}.")
    return sides[0], sides[1]


def _from_zoo(name: str, pretrained: bool) -> Classifier:
    if name.startswith("torchvision:"):
        loaded = from_torchvision(name.removeprefix("torchvision:"), pretrained)
    else:
        loaded = from_hub(name, pretrained)
    loaded.architecture = {"kind": "named", "name": str(Path(name).resolve()) if Path(name).is_dir() else name}
    return loaded


def _named(name: str, pretrained: bool) -> Classifier:
    if name.startswith("torchvision:"):
        return _from_zoo(name, pretrained)
    path = user_path(name)
    if name.startswith("builtin:") or (path.is_dir() and not (path / "config.json").exists()):
        return _trained(name)
    if is_reference(name):
        return _own(import_reference(name), name)
    if path.suffix == ".safetensors" and load_tensors(locate(path))[1]:
        return _trained(name)
    if path.suffix == ".py":
        raise InputError(f"Name the function that builds the model too: {name}:FUNCTION.")
    if path.is_file():
        raise InputError(f"{name} does not say which network it is for. Use --model ARCHITECTURE --weights {name}.")
    if not path.is_dir() and (name.count("/") != 1 or name.startswith((".", "/"))):
        raise InputError(
            f"Cannot find the model {quoted(name)}. Give a Hub id such as timm/resnet18.a1_in1k, a folder, "
            "torchvision:NAME, builtin:NAME or file.py:function."
        )
    return _from_zoo(str(path) if path.is_dir() else name, pretrained)


def _own(network: Any, name: str) -> Classifier:
    if not callable(network):
        raise InputError(f"{name} gives a {type(network).__name__}. It must return the model.")
    if isinstance(network, Classifier):
        return network
    network = unwrapped(network)
    # A wrapper such as a defended model resizes and normalises inside itself.
    return Classifier(network, replace(info_of(network), name=name))


def _trained(name: str) -> Classifier:
    tensors, description = load_tensors(locate(name))
    architecture = description.get("architecture", {})
    if architecture.get("kind") == "named":
        # Only a zoo's name is followed: a weight file must not be able to name code to run.
        loaded = _with_weights(_from_zoo(str(architecture.get("name")), pretrained=False), tensors, description, name)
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
    if classes := load_state(loaded.network, state, origin):
        loaded = _rebuilt(loaded, {"classes": max(2, classes), "class_names": None})
    return _described(loaded, description) if description else loaded


def _described(loaded: Classifier, description: dict[str, Any]) -> Classifier:
    names, size = description["class_names"], tuple(description["size"])
    changes = {"classes": description["classes"], "class_names": tuple(names) if names else None}
    changes.update(channels=description["channels"])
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
        numbers = [float(value) for value in np.ravel(values)]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} is {quoted(values)}. Give one number per channel, such as 0.485,0.456,0.406.")
    if max(numbers) > 2:
        raise InputError(f"{name} is {quoted(values)}, but pixels run from 0 to 1. Divide it by 255.")
    return numbers


def _classes(classes: int | PathLike | Sequence[str], known: int | None) -> dict[str, Any]:
    changes: dict[str, Any]
    if isinstance(classes, int) or str(classes).isdecimal():
        changes = {"classes": int(str(classes))}
    else:
        names = tuple(str(name).strip() for name in _names_in(classes) if str(name).strip())
        changes = {"classes": len(names), "class_names": names}
    if changes["classes"] < 2 or known not in (None, changes["classes"]):
        raise InputError(
            f"--classes gives {changes['classes']}, but the model has {known or 'at least 2'} classes. "
            "Name every class in the order of the model's outputs, in a file one per line."
        )
    return changes


def _names_in(classes: Any) -> Sequence[str]:
    if isinstance(classes, Mapping):  # class_to_idx or id2label
        by_name = all(isinstance(index, int) for index in classes.values())
        names = (
            {str(index): name for name, index in classes.items()}
            if by_name
            else {str(k): v for k, v in classes.items()}
        )
        if set(names) != set(map(str, range(len(names)))):
            raise InputError(
                "The classes are not numbered 0, 1, 2 and so on. Give a list of names in the model's order."
            )
        return [names[str(index)] for index in range(len(names))]
    if isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str):
        return list(classes)
    if isinstance(classes, str) and "," in classes:
        return classes.split(",")
    try:
        text = (path := user_path(classes)).read_text(encoding="utf-8-sig")
        return _names_in(json.loads(text)) if path.suffix.lower() == ".json" else text.splitlines()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the class names ({brief(error)}). Give cat,dog or a UTF-8 text file.") from None
