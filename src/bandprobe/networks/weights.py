"""bandprobe's own weight files: safetensors that carry their architecture, normalisation and card."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import FORMAT, PathLike, user_path, write_atomically
from bandprobe.core.fingerprints import fingerprint
from bandprobe.networks.convolutional import ConvNet, UNet
from bandprobe.networks.pixelcnn import PixelCNN

SHIPPED = Path(__file__).with_name("shipped")
WEIGHTS_FILE = "model.safetensors"
NETWORKS: dict[str, type[nn.Module]] = {"convnet": ConvNet, "denoiser": UNet, "pixelcnn": PixelCNN}


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.safetensors"))


def locate(weights: PathLike) -> Path:
    """The file behind `builtin:NAME`, a training folder or a file name."""
    if (name := str(weights)).startswith("builtin:"):
        name = name.removeprefix("builtin:")
        if name not in shipped_names():
            raise InputError(f"There is no built-in model {quoted(name)}. {suggest(name, shipped_names())}")
        return SHIPPED / f"{name}.safetensors"
    path = user_path(weights)
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path; `bandprobe train` writes it when it finishes.")
    return path


def save_tensors(path: Path, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
    stored = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    text = json.dumps({**description, "format": FORMAT})
    metadata = {"bandprobe": text, "checksum": _checksum(stored, text)}
    write_atomically(path, safetensors.torch.save(stored, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors in a safetensors file, and bandprobe's description of them, which is empty in others' files."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            description = json.loads(metadata.get("bandprobe", "{}"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dict
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({brief(error)}). Restore it from a copy, or delete it and make "
            "it again."
        ) from None
    if description.get("format", FORMAT) > FORMAT:
        raise InputError(f"{path} was written by a newer bandprobe. Upgrade it.")
    if description and not _is_intact(tensors, description, metadata):
        raise InputError(
            f"{path} is damaged: it is not as bandprobe wrote it. Restore it from a copy, or delete it and train again."
        )
    return tensors, description


def _is_intact(tensors: dict[str, Tensor], description: dict[str, Any], metadata: dict[str, str]) -> bool:
    if description.get("format") == 1:  # which has no checksum
        return all(bool(tensor.isfinite().all()) for tensor in tensors.values())
    return metadata.get("checksum") == _checksum(tensors, metadata["bandprobe"])


def _checksum(tensors: dict[str, Tensor], description: str) -> str:
    parts = (part for name in sorted(tensors) for part in (name, tuple(tensors[name].shape), tensors[name]))
    return fingerprint([description, *parts])


def network_from(tensors: dict[str, Tensor], description: dict[str, Any], kind: str, origin: object) -> nn.Module:
    """One of bandprobe's own networks, in eval mode."""
    architecture = dict(description.get("architecture", {}))
    if (found := architecture.pop("kind", "model from elsewhere")) != kind:
        recipe = "standard" if kind == "convnet" else kind
        raise InputError(f"{origin} holds a {found}, not a {kind}. Make one with `bandprobe train {recipe}`.")
    try:
        # On the meta device a description cannot claim more memory than the file really holds.
        if architecture.get("depth", 0) > len(tensors):
            raise ValueError("it describes more layers than it holds")
        with torch.device("meta"):
            network = NETWORKS[kind](**architecture)
        network.load_state_dict(tensors, assign=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is damaged ({brief(error)}). Copy or train it again.") from None
    return network.eval()
