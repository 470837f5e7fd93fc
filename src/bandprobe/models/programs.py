"""Whole models in ONNX, TorchScript or torch.export form, as classifiers."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.errors import InputError, brief
from bandprobe.models.classifier import Classifier, ModelInfo
from bandprobe.models.exported import Export, Exported, example_input
from bandprobe.models.opaque import Opaque, Runtime
from bandprobe.models.program_files import Kind
from bandprobe.models.torchscript import Script, saved


def is_program(model: Any) -> bool:
    """Whether a module has a fixed shape, or is frozen and so hides its weights and has no mode."""
    frozen = isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "training")
    return frozen or isinstance(model, torch.export.ExportedProgram) or example_input(model) is not None


def from_program(program: Any, name: str) -> Classifier:
    if isinstance(program, torch.jit.ScriptModule):
        try:
            return _classifier(Script(saved(program)), name)
        except RuntimeError as error:
            raise InputError(
                f"Cannot copy the frozen model ({brief(error)}). Give the module that it was made from."
            ) from None
    network = Exported(program.module() if isinstance(program, torch.export.ExportedProgram) else program)
    return Classifier(network, ModelInfo(name, channels=network.shape.channels, size=network.shape.size))


def from_program_file(path: Path, kind: Kind, name: str) -> Classifier:
    if kind == "ONNX" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnx2torch"))):
        raise InputError(f"{name} is an ONNX model. Install what runs it: pip install onnx onnxruntime onnx2torch")
    try:
        if kind == "ONNX":
            from bandprobe.models.onnx_files import Onnx, read_onnx

            content, files = read_onnx(path)
            return _classifier(Onnx(content), name, files)
        return _classifier((Script if kind == "TorchScript" else Export)(path.read_bytes()), name)
    except InputError:
        raise
    except Exception as error:
        # PyTorch can save the result of optimize_for_inference, but cannot load it.
        how = ", without torch.jit.optimize_for_inference if you used that" if kind == "TorchScript" else ""
        raise InputError(
            f"Cannot load the {kind} model {name} ({brief(error)}). Copy or export it again{how}."
        ) from None


def _classifier(runtime: Runtime, name: str, files: tuple[Path, ...] = ()) -> Classifier:
    shape = runtime.shape
    info = ModelInfo(name, channels=shape.channels, size=shape.size, outputs=runtime.outputs, files=files)
    return Classifier(Opaque(runtime), info)
