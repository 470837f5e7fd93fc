"""The classifiers inside a model: each submodule that maps images to logits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.models.classifier import resized, scores_in
from bandprobe.views.resemblance import ALIKE, correlation

MAX_CLASSIFIERS = 4
NORMALISED = 0.3  # a submodule's input counts as rescaled if it lies this far from the images, in their spreads


class Rescaled(nn.Module):
    """A submodule on the raw images, brought to the size and scale in which the model hands them to it."""

    shift: Tensor
    gain: Tensor

    def __init__(self, module: nn.Module, images: Tensor, seen: Tensor) -> None:
        super().__init__()
        self.module, self.size, self.training = module, seen.shape[-2:], False
        (spread, mean), (own_spread, own_mean) = (
            torch.std_mean(each.float(), (0, 2, 3), keepdim=True) for each in (seen, images.to(seen.device))
        )
        rescaled = ((mean - own_mean).abs() / own_spread).max() > NORMALISED or not 0.5 < (
            spread / own_spread
        ).median() < 2
        gain = spread / own_spread.clamp_min(1e-12) if rescaled else torch.ones_like(spread)
        self.register_buffer("gain", gain.to(seen))
        self.register_buffer("shift", ((mean - gain * own_mean) * rescaled).to(seen))

    def forward(self, images: Tensor) -> Tensor:
        images = images if images.shape[-2:] == self.size else resized(images, self.size)
        return scores_in(self.module(images.to(self.gain) * self.gain + self.shift), self.module)


@dataclass
class Call:
    module: nn.Module
    images: Tensor
    scores: Tensor
    rows: int


@contextmanager
def watching_submodules(root: object, images: Tensor, classes: int) -> Iterator[dict[str, nn.Module]]:
    """Yields a dict that ends up with each classifier that was called inside, by name and ready for raw images.

    A part that does all the work of a larger one is left out.
    """
    found: dict[str, nn.Module] = {}
    calls: dict[nn.Module, Call] = {}
    thread = threading.get_ident()

    def note(module: nn.Module, args: tuple[object, ...], output: object) -> None:
        seen, scores = args[0] if args else None, getattr(output, "logits", output)
        if threading.get_ident() != thread or not isinstance(seen, Tensor) or not isinstance(scores, Tensor):
            return
        takes_images = seen.ndim == 4 and seen.shape[1] == images.shape[1] and seen.is_floating_point()
        if takes_images and scores.ndim == 2 and max(2, scores.shape[1]) in (classes, classes - 1):
            calls.setdefault(module, Call(module, seen.detach().clone(), scores.detach().clone(), 0)).rows += len(seen)

    with nn.modules.module.register_module_forward_hook(note):
        yield found
    names = {module: name for name, module in root.named_modules()} if isinstance(root, nn.Module) else {}
    kept: list[Call] = []
    for each in reversed(calls.values()):  # a module's call ends after those of its parts
        inside = [other for other in kept if any(part is each.module for part in other.module.modules())]
        same_work = any(
            other.rows == each.rows
            and torch.equal(other.scores, each.scores)
            and _only_rescales(other.images, each.images)
            for other in inside
        )
        kept.append(each)
        if not same_work and each.module is not root and len(found) < MAX_CLASSIFIERS:
            name = (names.get(each.module) or f"{type(each.module).__name__} {len(found) + 1}").removeprefix("network.")
            found[name] = Rescaled(each.module, images, each.images)


def _only_rescales(outer: Tensor, inner: Tensor) -> bool:
    return len(outer) == len(inner) and correlation(outer, inner) > max(ALIKE, 1 - 1e-6)


def submodule(model: object, path: str) -> nn.Module:
    """The module at a dotted path, looking through the wrapper that `load_model` adds."""
    roots = [root for root in (getattr(model, "network", None), model) if isinstance(root, nn.Module)]
    for root in roots:
        if path and (found := dict(root.named_modules(remove_duplicate=False)).get(path)) is not None:
            return found
    known = [name for root in roots[:1] for name, _ in root.named_modules() if name]
    raise InputError(f"The model has no submodule {quoted(path)}. {suggest(path, known)}")
