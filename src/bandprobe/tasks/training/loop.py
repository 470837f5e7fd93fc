"""The training loop. Every random choice depends on the seed and the step alone, so a resumed run repeats them."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.core.devices import cpu_has_bfloat16
from bandprobe.core.errors import InputError
from bandprobe.core.progress import log, progress_bar
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.data.sources import IndexedData
from bandprobe.networks.weights import load_tensors, save_tensors
from bandprobe.tasks.training.augmentation import mirrored, shifted, with_fourier_noise

CHECKPOINT_SECONDS = 30.0
WARM_UP = 0.03
AVERAGED_SHARE = 0.2  # of the steps, that an average of the weights looks back over. More is smoother, and lags more

StepLoss = Callable[[Tensor, Tensor, Draws], Tensor]  # of images, labels and their draws


@dataclass(frozen=True)
class Schedule:
    epochs: float
    batch_size: int
    seed: int
    flip: bool
    shift: bool
    average: bool = False
    fourier_noise: float = 0.0


def fit(
    network: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    loss: StepLoss,
    data: IndexedData,
    schedule: Schedule,
    checkpoint: Path,
    ours: bool,
) -> None:
    """`ours` says that only the package's own networks take part, which are known to train well in bfloat16."""
    device = next(network.parameters()).device
    coarse = ours and device.type == "cpu" and cpu_has_bfloat16()
    per_epoch = max(1, len(data) // schedule.batch_size)
    steps = math.ceil(schedule.epochs * per_epoch)
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    floats = {name: value for name, value in network.state_dict().items() if value.is_floating_point()}
    averages = {name: value.float().clone() for name, value in floats.items() if schedule.average}
    start = _restore(checkpoint, network, optimizers, averages) if checkpoint.exists() else 0
    saved_at, losses = time.monotonic(), []

    with progress_bar("Training", steps) as advance:
        advance(start)
        for step, batch in enumerate(data.read_each(_order(len(data), schedule, per_epoch, start, steps)), start):
            draws = Draws.of(schedule.seed, batch.ids.to(device)).fork("step", step)
            seed_globals(draws.global_seed(), [device])
            labels = batch.ids if batch.labels is None else batch.labels
            network.train().zero_grad()
            images = _augmented(batch.images.to(device), schedule, draws)
            with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, enabled=coarse):
                value = loss(images, labels.to(device), draws)
            value.backward()
            losses.append(value.item())
            if not math.isfinite(losses[-1]):
                raise InputError(f"The loss became {losses[-1]} at step {step}. Train again with a lower --rate.")
            for group, rate in rates:
                group["lr"] = rate * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
            for optimizer in optimizers:
                optimizer.step()
            if averages:
                _average(averages, network, step, steps)

            advance(1)
            if (step + 1) % per_epoch == 0 or step + 1 == steps:
                log.info("Epoch %.3g of %g: loss %.4f", (step + 1) / per_epoch, schedule.epochs, np.mean(losses))
                losses = []
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                _save(checkpoint, network, optimizers, averages, step + 1)
                saved_at = time.monotonic()
    if averages:
        network.load_state_dict(averages, strict=False)
    network.eval().zero_grad()


def _order(count: int, schedule: Schedule, per_epoch: int, start: int, steps: int) -> Iterator[np.ndarray]:
    for step in range(start, steps):
        epoch, position = divmod(step, per_epoch)
        if position == 0 or step == start:
            shuffled = np.random.default_rng([schedule.seed, epoch]).permutation(count)
        yield shuffled[position * schedule.batch_size :][: schedule.batch_size]


def _augmented(images: Tensor, schedule: Schedule, draws: Draws) -> Tensor:
    images = shifted(images, draws.fork("shift")) if schedule.shift else images
    images = mirrored(images, draws.fork("flip")) if schedule.flip else images
    if schedule.fourier_noise:
        images = with_fourier_noise(images, draws.fork("fourier"), schedule.fourier_noise)
    return images.contiguous()


def _average(averages: dict[str, Tensor], network: nn.Module, step: int, steps: int) -> None:
    """A moving average of the weights and batch-norm statistics. Until it has enough steps, it is their plain mean."""
    weight = max(1 / (step + 1), min(1.0, 1 / (AVERAGED_SHARE * steps)))
    for name, value in network.state_dict().items():
        if name in averages:
            averages[name].lerp_(value.to(averages[name]), weight)


def _save(
    path: Path, network: nn.Module, optimizers: list[torch.optim.Optimizer], averages: dict[str, Tensor], step: int
) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    tensors |= {f"average/{name}": value for name, value in averages.items()}
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors.update({f"{number}/{index}/{name}": value for name, value in state.items()})
    save_tensors(path, tensors, {"step": step})


def _restore(
    path: Path, network: nn.Module, optimizers: list[torch.optim.Optimizer], averages: dict[str, Tensor]
) -> int:
    tensors, description = load_tensors(path)
    network.load_state_dict({name: tensors.pop(f"network/{name}") for name in network.state_dict()})
    for name, value in averages.items():
        value.copy_(tensors.pop(f"average/{name}"))
    for key, value in tensors.items():
        number, index, name = key.split("/")
        optimizer = optimizers[int(number)]
        weight = optimizer.param_groups[0]["params"][int(index)]
        # The memory layout decides the order of sums, and so the last bits.
        optimizer.state[weight][name] = torch.empty_like(weight).copy_(value) if value.ndim else value
    log.info("Resuming from step %d.", description["step"])
    return int(description["step"])
