"""Where a model runs. Its code may hold it to a device, so this is found by trying."""

import re
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bandprobe.core import devices
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError, brief, quoted
from bandprobe.core.progress import log
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Model, first_weight, info_of
from bandprobe.models.copying import copied

M = TypeVar("M")
_ABOUT_DEVICES = re.compile(r"device|cuda|mps|\.cpu\(\)", re.IGNORECASE)


def choose_device(device: str | torch.device | None, model: Model | None = None) -> torch.device:
    """The device asked for; or else the model's accelerator, or CUDA if it is there and the model can be moved."""
    if device is None:
        own = devices.CPU if model is None else first_weight(model).device
        movable = model is None or isinstance(model, nn.Module)
        device = devices.default_device() if own.type == "cpu" and movable else own
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {quoted(str(device))} ({brief(error)}). Try --device cpu.") from None


def placed(model: M, device: torch.device) -> M:
    """The model itself if autograd can use it on `device`, and otherwise a copy there."""
    if not isinstance(model, nn.Module):
        return model
    tensors = [*model.parameters(), *model.buffers()]
    plain = any(_has_tensor(value) for module in model.modules() for value in vars(module).values())
    is_there = all(tensor.device == device and not tensor.is_inference() for tensor in tensors)
    if is_there and (tensors or not plain or device.type == "cpu"):
        return model
    moved = copied(model)
    for module in moved.to(device).modules():  # which leaves behind the tensors that are plain attributes
        state = {name: value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")}
        vars(module).update({name: _moved(value, device) for name, value in state.items() if _has_tensor(value)})
    return moved


def _has_tensor(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return isinstance(value, Tensor) or any(map(_has_tensor, items))


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) is dict:
        return {key: _moved(each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value


class Settling(Adapter):
    """Runs a model on `wanted` if that works, and else as it came. The first call that works settles it."""

    device: torch.device

    def __init__(
        self, model: Model, wanted: torch.device, limit: BatchLimit | None = None, passes: Counter[str] | None = None
    ) -> None:
        super().__init__(model, limit, passes)
        self.wanted, self.setback = wanted, ""
        # Only weights say where a model is. A function may want NumPy's CPU, or the device of what it closes over.
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        homes = [devices.CPU, *devices.accelerators()] if weight is None else [weight.device]
        self.places = [(model, home) for home in homes if home != wanted]
        try:
            self.places.insert(0, (placed(model, wanted), wanted))
        except Exception as error:
            if not self.places:
                raise
            self.setback = brief(error)
        self._use(*self.places[0])

    def _use(self, model: Model, device: torch.device) -> None:
        self.model, self.device, self.like = model, device, Adapter(model).like

    def scores(self, images: Tensor) -> Tensor:
        if not self.places:
            return super().scores(images)
        failures = []
        for place in self.places:
            self._use(*place)
            try:
                scores = super().scores(images)
            except InputError:
                raise
            except Exception as error:
                failures.append((place, error))
                continue
            if self.device != self.wanted:
                name, why = info_of(self.model).name, self.setback or brief(failures[0][1])
                log.info("The model %s runs on %s, as it fails on %s (%s).", name, self.device, self.wanted, why)
            self.places = []
            return scores
        # Where the device was right, the error is about what else is wrong.
        place, cause = min(failures, key=lambda failure: bool(_ABOUT_DEVICES.search(str(failure[1]))))
        self._use(*place)
        raise cause
