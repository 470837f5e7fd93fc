"""What a defence is, and how defences join a model."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bandprobe.core.batching import BatchLimit, is_out_of_memory
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import is_ours, spec_of
from bandprobe.core.rows import slices, straight_through
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Model, ModelInfo, info_of, resized

# True while a model runs as an attacker's sketch. A costly defence then cuts corners, also from deep inside a module.
SKETCHING = ContextVar("sketching", default=False)


@dataclass(frozen=True)
class Pipeline:
    """A model behind its defences, outermost first. With `max_draws`, a cheap sketch of it for an attacker."""

    model: Adapter
    defenses: tuple["Defense", ...] = ()
    max_draws: int | None = None
    input_size: torch.Size | None = None

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        earlier = SKETCHING.set(SKETCHING.get() or self.max_draws is not None)
        try:
            return self._logits(images, draws)
        finally:
            SKETCHING.reset(earlier)

    def _logits(self, images: Tensor, draws: Draws) -> Tensor:
        if self.defenses:
            inner = replace(self, defenses=self.defenses[1:], input_size=self.input_size or images.shape[-2:])
            depth = sum(not each.passive for each in self.defenses)
            return self.defenses[0].classify(
                inner, images, draws if self.defenses[0].passive else draws.fork("defense", depth)
            )
        if self.input_size in (None, size := images.shape[-2:]):
            return self.model(images)
        # A defence changed the size. A model that only takes one size gets that size back.
        if size not in self.model.refused_sizes:
            try:
                return self.model(images)
            except (RuntimeError, AssertionError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                self.model.refused_sizes.add(size)
        assert self.input_size is not None
        return self.model(resized(images, self.input_size))

    def average(
        self, term: Callable[[Tensor, Tensor], Tensor], images: Tensor, count: int, passes_per_term: int = 1
    ) -> Tensor:
        """The logarithm of the sum of `count` terms, each given as log-probabilities by `term(rows, numbers)`.

        Terms are computed a batch at a time and again in the backward pass, so memory does not grow with `count`.
        """
        limit = self.model.limit or BatchLimit.for_images(images.shape, images.device)
        rows, numbers = (torch.arange(size, device=images.device) for size in (len(images), count))
        groups = slices(count, max(1, limit.size // len(images)))

        def partial_sum(group: Tensor) -> Tensor:
            terms = term(rows.repeat(len(group)), group.repeat_interleave(len(rows)))
            return terms.unflatten(0, (len(group), len(rows))).logsumexp(0)

        # Two batches' graphs may stand at once. Beyond that, replaying them is what keeps memory flat.
        if torch.is_grad_enabled() and len(groups) * passes_per_term > 2:
            sums = (checkpoint(partial_sum, numbers[group], use_reentrant=False) for group in groups)
        else:
            sums = (partial_sum(numbers[group]) for group in groups)
        return functools.reduce(torch.logaddexp, sums)

    def draws_for(self, wanted: int, passes_each: int = 1) -> int:
        return min(wanted, max(1, self.max_draws // passes_each)) if self.max_draws else wanted


class Defense(nn.Module):
    """Wraps a classifier. It declares whether it is `random`, and whether its `backward` pass is exact."""

    spec: str
    files: tuple[Path, ...] = ()  # that it reads
    random: bool = False
    backward: Literal["exact", "surrogate"] = "exact"
    passes: int = 1  # of the model, per image
    costly = False  # it takes far longer than the model, and less while `SKETCHING`
    abstains = False  # it adds a last output, which means no answer
    seed: int | None = None
    passive = False  # it only watches, so the other defences draw as they would without it

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        """Logits for the images. `inner(images, draws)` gives those of the classifier behind the defence."""
        raise NotImplementedError

    def is_opaque(self) -> bool:
        """Whether nobody has vouched for its gradient."""
        return not is_ours(self)

    def under_noise(self, sigma: float) -> "Defense":
        """What to run in its place on images that come with Gaussian noise of this spread."""
        return self

    def branches(self) -> Sequence["Defense"]:
        """For a defence with a hard gate: the defences that it switches between, which are attacked one by one."""
        return ()

    def review(self, inner: Pipeline, images: Tensor) -> list[str]:
        """Warnings about using this defence with this model."""
        return []

    def extra_repr(self) -> str:
        return getattr(self, "spec", "")

    def forward(self, images: Tensor) -> Tensor:
        raise InputError(f"{spec_of(self)} averages a model's outputs. Use it as bandprobe.defend(model, defense).")


class Preprocessor(Defense):
    """An image-to-image defence. With `passes` above 1, the model's probabilities are averaged over that many draws."""

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        raise NotImplementedError

    def surrogate(self, images: Tensor) -> Tensor:
        """What the backward pass goes through when `backward` is "surrogate" (BPDA)."""
        return images

    def process(self, images: Tensor, draws: Draws) -> Tensor:
        if self.backward == "exact":
            return self.transform(images, draws)
        with torch.no_grad():
            processed = self.transform(images.detach(), draws)
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        return straight_through(processed, self.surrogate(images)) if needs_gradient else processed

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        if (count := inner.draws_for(self.passes)) == 1:
            return inner(self.process(images, draws), draws)

        def term(rows: Tensor, numbers: Tensor) -> Tensor:
            own = draws[rows].split(numbers)
            return inner(self.process(images[rows], own), own).log_softmax(1)

        return inner.average(term, images, count).log_softmax(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.process(checked_batch(images), draws_for_call(images, self.seed))


class Defended(nn.Module):
    """A model behind defences, as an ordinary module from [0, 1] images to logits."""

    def __init__(self, model: Model, defenses: Iterable[Defense], seed: int | None = None) -> None:
        super().__init__()
        self.model, self.defenses = model, nn.ModuleList(defenses)
        self.training = getattr(model, "training", False)
        seeds = [seed, *(defense.seed for defense in self.chain)]
        self.seed = next((each for each in seeds if each is not None), None)

    @property
    def chain(self) -> tuple[Defense, ...]:
        return tuple(defense for defense in self.defenses if isinstance(defense, Defense))

    @property
    def info(self) -> ModelInfo:
        return replace(info_of(self.model), outputs="logits")

    def forward(self, images: Tensor) -> Tensor:
        return Pipeline(Adapter(self.model), self.chain)(checked_batch(images), draws_for_call(images, self.seed))


def draws_for_call(images: Tensor, seed: int | None) -> Draws:
    return Draws.of(seed, torch.arange(len(images), device=images.device))


def checked_batch(images: Tensor) -> Tensor:
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point() or not len(images):
        raise InputError("A defence takes a float tensor of shape (N, C, H, W) with values in [0, 1]. Convert it.")
    return images.to(torch.promote_types(images.dtype, torch.float32))
