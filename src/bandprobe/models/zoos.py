"""Pretrained models from timm, transformers and torchvision, each with its own preprocessing."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.models.classifier import Classifier, ModelInfo
from bandprobe.models.imagenet import imagenet_names


def from_hub(name: str, pretrained: bool) -> Classifier:
    """A Hugging Face Hub id, or a local folder laid out like a Hub repository."""
    local = Path(name).is_dir()
    try:
        config = json.loads((Path(name) / "config.json" if local else _download_config(name)).read_bytes())
        if "architecture" in config:
            return _from_timm(name, f"local-dir:{name}" if local else f"hf-hub:{name}", pretrained)
        return _from_transformers(name)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load the model {quoted(name)} ({brief(error)}). It must be a timm or transformers image "
            "classifier whose config and weights are whole."
        ) from None


def _download_config(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"{quoted(name)} is neither a folder nor a model on the Hub. Check the spelling.") from None
    except Exception as error:
        raise InputError(
            f"Cannot get {quoted(name)} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the connection, or give a local folder."
        ) from None


def _from_timm(name: str, location: str, pretrained: bool) -> Classifier:
    import timm

    network = timm.create_model(location, pretrained=pretrained)
    config = timm.data.resolve_model_data_config(network)
    classes, (channels, height, width) = network.num_classes, config["input_size"]
    names = network.pretrained_cfg.get("label_names") or (imagenet_names(classes) if classes in (1000, 1001) else None)
    prepare = timm.data.create_transform(**config, normalize=False)
    info = ModelInfo(name, classes, tuple(names) if names else None, channels, (height, width), prepare, "logits")
    return Classifier(network.eval(), info, config["mean"], config["std"])


def _from_transformers(name: str) -> Classifier:
    try:
        import transformers
    except ImportError:
        raise InputError(f"{name} is a transformers model. Install that library: pip install transformers") from None
    from PIL import Image as pillow

    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if any(not key.endswith("num_batches_tracked") for key in loading["missing_keys"]):
        raise InputError(f"{name} has no trained classification head. Name an image classifier, not a backbone.")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    prepare = functools.partial(_process, processor)
    channels = getattr(network.config, "num_channels", 3)
    _, height, width = prepare(pillow.new("RGB", (64, 64))).shape
    labels = tuple(network.config.id2label[index] for index in range(network.config.num_labels))
    names = None if labels[0] == "LABEL_0" or len(labels) == 1 else labels
    info = ModelInfo(name, max(2, len(labels)), names, channels, (height, width), prepare, "logits")
    return Classifier(network.eval(), info, *_normalisation(processor, channels))


def _process(processor: Any, image: Image) -> Tensor:
    pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
    return pixels.float().round().clamp(0, 255).to(torch.uint8)


def _normalisation(processor: Any, channels: int) -> tuple[list[float], list[float]]:
    """Read off what the processor does to black and to white, which covers every way of configuring it."""
    from PIL import Image as pillow

    mode = "RGB" if channels == 3 else "L"
    plain = [pillow.new(mode, (64, 64), colour) for colour in ("black", "white")]
    pixels = processor(plain, return_tensors="pt")["pixel_values"].double()
    black, white = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    return (-black / (white - black)).tolist(), (1 / (white - black)).tolist()


def from_torchvision(name: str, pretrained: bool) -> Classifier:
    from torchvision import models, transforms

    known = models.list_models(models)
    if name not in known:
        raise InputError(f"torchvision has no classifier {quoted(name)}. {suggest(name, known)}")
    weights = models.get_model_weights(name).DEFAULT
    try:
        network = models.get_model(name, weights=weights if pretrained else None)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download torchvision's {name} ({brief(error)}). Check the connection, or pass --weights FILE."
        ) from None
    preset = weights.transforms()
    resize = transforms.Resize(preset.resize_size, preset.interpolation)
    prepare = transforms.Compose([resize, transforms.CenterCrop(preset.crop_size[0]), transforms.PILToTensor()])
    size = (preset.crop_size[0],) * 2
    info = ModelInfo(f"torchvision:{name}", 1000, imagenet_names(), 3, size, prepare, "logits")
    return Classifier(network.eval(), info, preset.mean, preset.std)
