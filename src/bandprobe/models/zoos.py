"""Pretrained models from timm, transformers and torchvision, each with its own preprocessing."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.models.classifier import Classifier, ModelInfo
from bandprobe.models.heads import heads_of
from bandprobe.models.imagenet import imagenet_names
from bandprobe.models.processors import with_processor


def from_hub(name: str, pretrained: bool, needs_head: bool) -> Classifier:
    """A Hugging Face Hub id, or a local folder laid out like a Hub repository. A missing head is filled with NaN."""
    local = Path(name).is_dir()
    try:
        hint = "If it holds an ONNX file or a PEFT adapter, download that and give its path."
        path = (
            Path(name) / "config.json" if local else hub_file(name, "config.json", "timm or transformers model", hint)
        )
        config = json.loads(path.read_bytes())
        if "architecture" in config:
            return _from_timm(name, f"local-dir:{name}" if local else f"hf-hub:{name}", pretrained, needs_head)
        return _from_transformers(name, needs_head)
    except InputError:
        raise
    except Exception as error:
        _refuse_if_gated(name, error)
        raise InputError(
            f"Cannot load the model {quoted(name)} ({brief(error)}). It must be a timm or transformers image "
            "classifier whose config and weights are whole."
        ) from None


def hub_file(name: str, file: str, kind: str, hint: str = "") -> Path:
    """Downloads the file that every model of this kind has."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        _refuse_if_gated(name, error)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise InputError(
                f"{quoted(name)} is neither a folder nor a public model on the Hub. "
                "Check the spelling, or if it is private, set HF_TOKEN to your access token."
            ) from None
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            raise InputError(f"{quoted(name)} has no {file}, so it is no {kind}. {hint}".strip()) from None
        raise InputError(
            f"Cannot get {quoted(name)} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the connection, or give a local folder."
        ) from None


def _refuse_if_gated(name: str, error: BaseException | None) -> None:
    from huggingface_hub.errors import GatedRepoError

    while error is not None:  # timm and transformers wrap the Hub's error in their own
        if isinstance(error, GatedRepoError):
            raise InputError(
                f"{quoted(name)} is a gated model. Ask for access at https://huggingface.co/{name}, "
                "then set HF_TOKEN to your access token."
            ) from None
        error = error.__cause__


def _headless(name: str) -> InputError:
    return InputError(f"{name} has no trained classification head. Name an image classifier, not a backbone.")


def _from_timm(name: str, location: str, pretrained: bool, needs_head: bool) -> Classifier:
    import timm

    network = timm.create_model(location, pretrained=pretrained)
    config = timm.data.resolve_model_data_config(network)
    classes, (channels, height, width) = network.num_classes, config["input_size"]
    names = network.pretrained_cfg.get("label_names") or (imagenet_names(classes) if classes in (1000, 1001) else None)
    prepare = timm.data.create_transform(**config, normalize=False)
    if needs_head and not classes:
        raise _headless(name)
    if not classes:
        network.reset_classifier(2)
        for layer in heads_of(network):
            layer.weight.data.fill_(math.nan)
    classes = max(2, classes)  # one logit tells two classes apart
    names = [names[key] for key in sorted(names, key=int)] if isinstance(names, Mapping) else names
    info = ModelInfo(
        name,
        classes,
        tuple(names) if names and len(names) == classes else None,
        channels,
        (height, width),
        prepare,
        "logits",
    )
    return Classifier(network.eval(), info, config["mean"], config["std"])


def _from_transformers(name: str, needs_head: bool) -> Classifier:
    try:
        import transformers
    except ImportError:
        raise InputError(f"{name} is a transformers model. Install that library: pip install transformers") from None

    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    untrained = sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked"))
    if untrained and needs_head:
        raise _headless(name)
    for key, weight in network.named_parameters():
        if key in untrained:
            weight.data.fill_(math.nan)
    labels = tuple(network.config.id2label[index] for index in range(network.config.num_labels))
    names = None if labels[0] == "LABEL_0" or len(labels) == 1 or untrained else labels
    channels = getattr(network.config, "num_channels", 3)
    info = ModelInfo(name, max(2, len(labels)), names, channels, outputs="logits")
    return with_processor(network.eval(), info, name)


def is_transformers(network: object) -> bool:
    return type(network).__module__.startswith("transformers.")


def in_current_names(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers saves some weights under other names than its networks use, and renames them as it loads."""
    if not is_transformers(network):
        return state
    known = state.keys() & network.state_dict().keys()
    if not 0 < len(known) < len(state):
        return state
    read, loading = type(network).from_pretrained(
        None, config=network.config, state_dict=dict(state), ignore_mismatched_sizes=True, output_loading_info=True
    )
    if loading["missing_keys"] or loading["unexpected_keys"] or {key for key, *_ in loading["mismatched_keys"]} - known:
        return state  # for `load_state` to say what is wrong
    return read.state_dict() | {key: state[key] for key in known}


def from_torchvision(name: str, state: Mapping[str, Tensor] | None) -> Classifier:
    """The network that torchvision builds for its own weights: with them, or ready for those in `state`."""
    from torchvision import models, transforms

    known, (architecture, _, tag) = models.list_models(models), name.partition(".")
    if architecture not in known:
        raise InputError(f"torchvision has no classifier {quoted(architecture)}. {suggest(architecture, known)}")
    published = models.get_model_weights(architecture).__members__
    if tag and tag not in published:
        raise InputError(f"torchvision's {architecture} has no weights {quoted(tag)}. {suggest(tag, published)}")
    weights, settings = published[tag or "DEFAULT"], dict[str, Any]()
    if state is not None and architecture in ("googlenet", "inception_v3"):
        auxiliary = architecture == "inception_v3" or any("aux1." in key for key in state)
        settings = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    if state is not None and architecture.startswith("vit_"):
        side = _vit_side(state, patch=int(architecture.rpartition("_")[2])) or weights.meta["min_size"][0]
        fitting = (each for each in (weights, *published.values()) if each.meta["min_size"][0] == side)
        weights, settings = next(fitting, weights), {"image_size": side}
    try:
        network = models.get_model(architecture, weights=weights if state is None else None, **settings)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download torchvision's {name} ({brief(error)}). Check the connection, or pass --weights FILE."
        ) from None
    preset = weights.transforms()
    side = settings.get("image_size", preset.crop_size[0])
    resize = transforms.Resize(preset.resize_size[0] * side // preset.crop_size[0], preset.interpolation)
    prepare = transforms.Compose([resize, transforms.CenterCrop(side), transforms.PILToTensor()])
    info = ModelInfo(f"torchvision:{name}", 1000, imagenet_names(), 3, (side, side), prepare, "logits")
    return Classifier(network.eval(), info, preset.mean, preset.std)


def _vit_side(state: Mapping[str, Tensor], patch: int) -> int | None:
    """A ViT has one position for each patch of its images, and one for the class token."""
    tables = (value for key, value in state.items() if key.endswith("encoder.pos_embedding") and value.ndim == 3)
    return next((patch * math.isqrt(table.shape[1] - 1) for table in tables), None)
