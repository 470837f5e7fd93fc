"""PEFT adapter folders, such as LoRA's, merged into the network that they adapt."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bandprobe.core.errors import InputError, brief
from bandprobe.core.files import existing_paths
from bandprobe.models.checkpoints import read_checkpoint
from bandprobe.models.classifier import Classifier
from bandprobe.models.heads import layers_of, resize_layer
from bandprobe.models.processors import with_processor
from bandprobe.models.zoos import from_hub, is_transformers

_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."


def is_peft_folder(path: Path) -> bool:
    return bool(existing_paths([path / _CONFIG]))


def from_peft_folder(folder: Path) -> Classifier:
    """The base model that the folder names, adapted."""
    if not (name := _config(folder).get("base_model_name_or_path")):
        raise InputError(
            f"{folder} is a PEFT adapter that does not name its base model. Use --model BASE --weights {folder}."
        )
    try:
        base = from_hub(str(name), pretrained=True, needs_head=False)
    except InputError as error:
        raise InputError(
            f"{folder} is a PEFT adapter, and its base model does not load. {error} "
            f"To name the base yourself, use --model BASE --weights {folder}."
        ) from None
    base.info = replace(base.info, name=str(folder), files=existing_paths([name]))
    return with_peft_weights(base, folder)


def with_peft_weights(base: Classifier, folder: Path) -> Classifier:
    """Changes the network of `base` in place."""
    network, info = base.network, base.info
    if not isinstance(network, nn.Module):
        raise InputError("A PEFT adapter can only be merged into a torch.nn.Module. Make the function return one.")
    if _config(folder).get("megatron_config"):
        raise InputError(f"The PEFT adapter {folder} names a module to import. Load it in a function of your own.")
    files = existing_paths([folder / "adapter_model.safetensors", folder / "adapter_model.bin"])
    if not files:
        raise InputError(f"The PEFT adapter {folder} has no adapter_model.safetensors. Copy the whole folder.")
    state = read_checkpoint(files[0])[0]
    if classes := _fit_heads(network, state):
        info = replace(info, classes=max(2, classes), class_names=None, among=None)
    network = _merged(network, state, folder)
    if untrained := [name for name, weight in network.named_parameters() if weight.isnan().all()]:
        raise InputError(
            f"Neither the PEFT adapter {folder} nor its base model holds {untrained[0]!r}. "
            "Train and save the adapter with the head in modules_to_save."
        )
    if (folder / "preprocessor_config.json").exists() and is_transformers(network):
        adapted = with_processor(network, replace(info, channels=info.channels or 3), str(folder))
    else:
        adapted = Classifier(network, info, *base.statistics())
    adapted.architecture = base.architecture
    return adapted


def _config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _CONFIG).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the PEFT adapter's {folder / _CONFIG} ({brief(error)}). Copy it again."
        ) from None


def _fit_heads(network: nn.Module, state: dict[str, Tensor]) -> int | None:
    """Resize the heads that the adapter replaces, and return the new number of classes if there is one."""
    classes = None
    for name, layer in layers_of(network):
        saved = state.get(f"{_PREFIX}{name}.weight", layer.weight)
        if len(saved) != len(layer.weight):
            resize_layer(layer, classes := len(saved))
    return classes


def _in_current_names(network: nn.Module, state: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """A LoRA from transformers 4 names layers that transformers 5 has renamed. Also retargets `config`."""
    layers = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in state if ".lora_" in key}
    if layers <= dict(network.named_modules()).keys() or not is_transformers(network):
        return state
    if config.rank_pattern or config.alpha_pattern:
        raise ValueError("it sets ranks for layers that this version of transformers names otherwise")
    from transformers.core_model_loading import revert_weight_conversion

    weights = network.state_dict()
    names = {id(weight): key.rpartition(".")[0] for key, weight in weights.items()}
    saved = revert_weight_conversion(network, dict(weights))
    current = {key.rpartition(".")[0]: names[id(weight)] for key, weight in saved.items() if id(weight) in names}
    config.target_modules, config.layers_to_transform = {current[layer] for layer in layers}, None
    parts = {key: key.removeprefix(_PREFIX).partition(".lora_") for key in state}
    return {_PREFIX + current.get(layer, layer) + mark + rest: state[key] for key, (layer, mark, rest) in parts.items()}


def _merged(network: nn.Module, state: dict[str, Tensor], folder: Path) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise InputError(f"{folder} is a PEFT adapter. Install that library: pip install peft") from None
    training = network.training
    try:
        with warnings.catch_warnings(action="ignore"):  # of missing weights, which are an error below
            config = peft.PeftConfig.from_pretrained(str(folder))
            state = _in_current_names(network, state, config)
            adapted = peft.PeftModel(network, config)
            loading = peft.set_peft_model_state_dict(adapted, state)
            missing = [key for key in loading.missing_keys if "default" in key.split(".")]  # the adapter's own
            if unmatched := [*missing, *loading.unexpected_keys]:
                raise ValueError(f"{unmatched[0]} is in only one of them")
            merged = adapted.merge_and_unload()
    except Exception as error:
        raise InputError(
            f"The PEFT adapter {folder} does not fit the model ({brief(error)}). Name the model it was trained on."
        ) from None
    return merged.requires_grad_().train(training)  # PEFT froze it, and `train` tunes only what is not frozen
