"""The available devices, and workarounds for what some of them lack."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


def default_device() -> torch.device:
    return torch.device("cuda") if torch.cuda.is_available() else CPU


def accelerators() -> list[torch.device]:
    gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    return gpus + [torch.device("mps", 0)] * torch.backends.mps.is_available()


def cpu_has_bfloat16() -> bool:
    # Torch can be told to use narrower instructions than the CPU has, and older releases cannot list them.
    listed: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(listed.get("avx512_bf16")) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def holds(device: torch.device, dtype: torch.dtype) -> bool:
    """Apple's MPS has no float64."""
    return device.type != "mps" or dtype != torch.float64


def converted(x: Tensor, device: torch.device, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """`x.to(device, dtype)`, in an order that puts no type on a device that lacks it."""
    if not holds(x.device, dtype):
        x = x.to(device)
    elif not holds(device, x.dtype):
        x = x.to(dtype)
    return x.to(device, dtype, copy=copy)


def as_float64(x: Tensor) -> Tensor:
    """A detached float64 tensor on the CPU, as not every device has that type."""
    return converted(x.detach(), CPU, torch.float64)


def commonest(answers: Tensor) -> Tensor:
    """Each image's most frequent answer, from (draws, images). On the CPU, as MPS may lack `mode`."""
    return answers[0] if len(answers) == 1 else answers.cpu().mode(0).values.to(answers.device)
