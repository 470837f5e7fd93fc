"""Other people's checkpoints, read without running any code that they hold."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError, brief
from bandprobe.core.progress import log
from bandprobe.networks.weights import load_tensors

_HOLDERS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
_WRAPPERS = ("module", "_orig_mod")
# Plain data that training scripts store beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace, type(Path()), np.dtype, np.float64(0).__reduce__()[0],
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int64")),
]  # fmt: skip


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict in a file, and its description if bandprobe wrote it."""
    if path.suffix.lower() == ".safetensors":
        return load_tensors(path)
    with path.open("rb") as file:
        start = file.read(256).lstrip()
    if start.startswith((b"<", b"version https://git-lfs")):
        raise InputError(f"{path} is a web page or a Git LFS pointer, not a checkpoint. Download the raw file.")
    try:
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript program. Load it in a function of your own: --model file.py:function."
            ) from None
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading them would run code. "
                "Save only the weights: torch.save(model.state_dict(), FILE)."
            ) from None
        raise InputError(f"{path} is cut off or is no checkpoint ({type(error).__name__}). Copy it again.") from None
    return _state_dict_in(content, path), {}


def _state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        if content and all(isinstance(value, Tensor) for value in content.values()):
            return {str(key): value for key, value in content.items()}
        for holder in _HOLDERS:
            if isinstance(content.get(holder), Mapping):
                return _state_dict_in(content[holder], path)
    found = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise InputError(f"{path} holds {found}, but no weights. Save the state dict alone, or under 'state_dict'.")


def load_state(network: nn.Module, state: dict[str, Tensor], origin: object) -> int | None:
    """Load every weight or fail. Returns the new number of classes if the head had to be resized."""
    wanted = network.state_dict()
    state = _renamed(state, list(wanted))
    missing = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
    extra = [key for key in state if key not in wanted]
    if missing or extra:
        problem = f"lacks {len(missing)} of the model's weights" if missing else f"has {len(extra)} weights too many"
        raise InputError(f"{origin} {problem}, such as {(missing or extra)[0]!r}. Name the model it was saved from.")
    classes = None
    if head := last_layer(network):
        name, layer = head
        before, saved = layer.weight.shape, state[f"{name}.weight".lstrip(".")].shape
        if before[0] != saved[0] and before[1:] == saved[1:]:
            classes = saved[0]
            # Auxiliary heads change with the main one.
            for other_name, other in _layers(network):
                if len(other.weight) == before[0] and len(state[f"{other_name}.weight".lstrip(".")]) == classes:
                    resize_layer(other, classes)
    try:
        network.load_state_dict({**network.state_dict(), **state})
    except RuntimeError as error:
        detail = str(error).splitlines()[-1].strip().rstrip(".")
        raise InputError(
            f"{origin} does not fit ({detail or brief(error)}). Name the model it was saved from."
        ) from None
    return classes


def last_layer(network: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d] | None:
    return layers[-1] if (layers := _layers(network)) else None


def _layers(network: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and "weight" in layer._parameters
    ]


def resize_layer(layer: nn.Linear | nn.Conv2d, outputs: int) -> None:
    layer.weight = nn.Parameter(layer.weight.new_zeros(outputs, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_zeros(outputs))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)


def _renamed(state: dict[str, Tensor], wanted: list[str]) -> dict[str, Tensor]:
    """Match names across DataParallel, torch.compile and a wrapper's attribute such as `model.`."""

    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPERS)

    names = {bare(key): key for key in wanted}
    renamed = {bare(key): value for key, value in state.items()}
    first = next(iter(names), "")
    prefixes = {key.removesuffix(first) for key in renamed if key.endswith(f".{first}")}
    if first not in renamed and prefixes:
        prefix = "model." if "model." in prefixes else min(prefixes)
        if outside := [key for key in renamed if not key.startswith(prefix)]:
            log.info(
                "Loaded the weights under %r, and passed over %d others, such as %r.", prefix, len(outside), outside[0]
            )
        renamed = {key.removeprefix(prefix): value for key, value in renamed.items() if key.startswith(prefix)}
    return {names.get(key, key): value for key, value in renamed.items()}
