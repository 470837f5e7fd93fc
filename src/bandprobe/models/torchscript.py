"""TorchScript programs. PyTorch's own interpreter runs them, and Python's `pickle` never sees them."""

import io
import re
import warnings
import zipfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import fingerprint
from bandprobe.models.classifier import first_weight, scores_in
from bandprobe.models.opaque import Runtime

_FILE_OPERATORS = re.compile(rb"\.\s*(save|from_file)\b")


class Script(Runtime):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                if name.endswith(".py") and (found := _FILE_OPERATORS.search(archive.read(name))):
                    raise InputError(
                        f"The TorchScript program calls {found[1].decode()}, which reaches other files. "
                        "If you trust it, load it in a function of your own: --model FILE.py:FUNCTION."
                    )
        self.modules: dict[torch.device, Any] = {}
        module = self._on(torch.device("cpu"))
        self.dtype = (first_weight(module) if hasattr(module, "training") else _first_constant(module)).dtype

    def _on(self, device: torch.device) -> Any:
        """A frozen program's weights are constants, which only loading can put on a device."""
        if device not in self.modules:
            with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.inference_mode(False):
                self.modules[device] = torch.jit.load(io.BytesIO(self.content), map_location=device)
            for weight in self.modules[device].parameters():
                weight.requires_grad_(False)
        return self.modules[device]

    def run(self, images: Tensor, training: bool) -> Tensor:
        module = self._on(images.device)
        if getattr(module, "training", training) != training:
            module.train(training)
        # Optimising starts after a few calls and changes the rounding, so that a result would depend on its turn.
        with torch.jit.optimized_execution(False):
            try:
                return scores_in(module.forward(images.to(self.dtype)), module)
            except RuntimeError as error:
                if "TorchScript" not in str(error):
                    raise
                # The interpreter puts the cause last, below a traceback of its own.
                raise type(error)(str(error).strip().splitlines()[-1].removeprefix("RuntimeError: ")) from error

    def digest(self) -> str:
        """Of the code and the weights, without the source lines and the id that each saving adds."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            names = [name for name in archive.namelist() if not name.endswith((".debug_pkl", "serialization_id"))]
            return fingerprint(np.frombuffer(archive.read(name), np.uint8) for name in names)


def _first_constant(module: Any) -> Tensor:
    constants = module.code_with_constants[1].const_mapping.values()
    weights = (each for each in constants if isinstance(each, Tensor) and each.is_floating_point() and each.ndim > 1)
    return next(weights, torch.zeros(0))


def saved(module: torch.jit.ScriptModule) -> bytes:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.jit.save(module, content := io.BytesIO())
    return content.getvalue()
