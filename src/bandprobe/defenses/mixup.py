"""Mixup Inference (Pang et al., 2020)."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.attacks.criterion import pick
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.data.arrays import as_floats
from bandprobe.data.loading import load_data
from bandprobe.data.matching import check_range, labels_of
from bandprobe.data.sources import IndexedData
from bandprobe.defenses.contract import Defense, Pipeline
from bandprobe.models.classifier import info_of, resized

Mode = Literal["pl", "ol", "combined"]
# The mean total variation between the prediction on a blend and the blend of predictions, above which we warn.
MAX_NONLINEARITY = 0.4


class Pool(nn.Module):
    """Clean labelled images, sorted by class. They are read once the model's classes and input are known."""

    def __init__(self, data: Any, size: int) -> None:
        super().__init__()
        self.size = size
        self.data: IndexedData | None = None if data is None else load_data(data, split="train")
        if self.data:
            labels_of(self.data.read([0]), "The pool of Mixup Inference")
        self.images = self.counts = torch.zeros(0)

    def extra_repr(self) -> str:
        return f"{self.data.identity()} {self.data.content()}" if self.data else ""

    def fill(self, inner: Pipeline, like: Tensor, classes: int) -> None:
        if len(self.counts) or self.data is None:
            return
        info = replace(info_of(inner.model.model), classes=classes, channels=like.shape[1])
        data = self.data.framed_for(info).labelled_for(info)
        labels = data.all_labels()
        assert labels is not None
        check_range(labels, classes, "pool's labels")
        if missing := (labels.bincount(minlength=classes) == 0).nonzero()[:, 0].tolist():
            raise InputError(
                f"The pool has no image of class {missing[0]} ({len(missing)} of {classes} classes are missing). "
                "Give a pool with every class."
            )
        chosen = [(labels == label).nonzero()[: max(1, self.size // classes), 0].numpy() for label in range(classes)]
        with torch.inference_mode(False):
            parts = [_compact(batch.images, like) for batch in data.subset(np.concatenate(chosen)).batches(256)]
            exact = all(part.dtype == torch.uint8 for part in parts)
            self.images = torch.cat(parts if exact else [as_floats(part) for part in parts]).to(like.device)
            self.counts = torch.tensor([len(ids) for ids in chosen], device=like.device)

    def draw(self, classes: Tensor, draws: Draws, like: Tensor) -> Tensor:
        if self.images.shape[1:] != like.shape[1:]:
            raise InputError(
                f"The pool's images have shape {tuple(self.images.shape[1:])} and the input "
                f"{tuple(like.shape[1:])}. Give a pool of the same kind of images."
            )
        counts, classes = self.counts, classes.to(self.counts.device)
        rows = (counts.cumsum(0) - counts)[classes] + (draws.uniform().to(counts.device) * counts[classes]).long()
        return as_floats(self.images[rows]).to(like)


def _compact(images: Tensor, like: Tensor) -> Tensor:
    """At the input's size, and as bytes if that loses nothing."""
    images = images if images.shape[-2:] == like.shape[-2:] else resized(images, like.shape[-2:])
    levels = (images * 255).round().to(torch.uint8)
    return levels if torch.equal(as_floats(levels), images) else images


class MixupInference(Defense):
    random = True

    def __init__(
        self, pool: Pool, mode: Mode, lam: float | None, draws: int | None, threshold: float, seed: int | None
    ) -> None:
        super().__init__()
        self.pool, self.mode, self.threshold, self.seed = pool, mode, threshold, seed
        combined = mode == "combined"
        # For each kind of partner, the input's weight and the number of draws. Combined's gate keeps the paper's.
        self.settings = {
            "pl": (0.5, 5) if combined else (lam or 0.5, draws or 10),
            "ol": (lam or (0.4 if combined else 0.5), draws or (15 if combined else 30)),
        }
        self.passes = 1 + sum(count for kind, (_, count) in self.settings.items() if combined or kind == mode)
        self.reviewed = False

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.mode == "combined"):
            plain = inner(images, draws).log_softmax(1)
        if not self.reviewed:
            for message in self.review(inner, images):
                warnings.warn(message, stacklevel=2)
        if self.mode != "combined":
            return self.mixed(self.mode, inner, images, plain, draws)
        with torch.no_grad():
            rows = (self.gap("pl", inner, images, plain, draws) >= self.threshold).nonzero()[:, 0]
        if not len(rows):
            return plain
        return plain.index_copy(0, rows, self.mixed("ol", inner, images[rows], plain[rows], draws[rows]))

    def mixed(self, kind: str, inner: Pipeline, images: Tensor, plain: Tensor, draws: Draws) -> Tensor:
        """Log-probabilities averaged over blends with images of the predicted class ("pl") or of others ("ol")."""
        (weight, count), predicted, classes = self.settings[kind], plain.argmax(1), plain.shape[1]

        def term(rows: Tensor, numbers: Tensor) -> Tensor:
            own = draws[rows].fork(kind).split(numbers)
            return inner(
                self.partners(kind, predicted[rows], classes, own, images).lerp(images[rows], weight), own
            ).log_softmax(1)

        self.pool.fill(inner, images, classes)
        return inner.average(term, images, inner.draws_for(count)).log_softmax(1)

    def partners(self, kind: str, predicted: Tensor, classes: int, draws: Draws, like: Tensor) -> Tensor:
        wanted = predicted if kind == "pl" else (predicted + 1 + draws.fork("class").integers(classes - 1)) % classes
        return self.pool.draw(wanted, draws.fork("partner"), like)

    def gap(self, kind: str, inner: Pipeline, images: Tensor, plain: Tensor, draws: Draws) -> Tensor:
        """How much probability the predicted class loses by mixing."""
        return pick(plain.exp() - self.mixed(kind, inner, images, plain, draws).exp(), plain.argmax(1))

    def condition(self, inner: Pipeline, clean: Tensor, attacked: Tensor, draws: Draws) -> dict[str, Tensor]:
        """The change that mixing makes to an attacked image's probabilities, as three parts that add up to it."""
        (weight, count), change = self.settings[self.mode], attacked - clean

        def probabilities(images: Tensor) -> Tensor:
            return inner(images, draws).softmax(1)

        at_clean, at_attacked = probabilities(clean), probabilities(attacked)
        totals = at_clean.new_zeros(3, *at_clean.shape)
        for number in range(count):
            partners = self.partners(self.mode, at_attacked.argmax(1), at_clean.shape[1], draws.fork(number), clean)
            blend = partners.lerp(clean, weight)
            totals += torch.stack([probabilities(blend + share * change) for share in (0, 1, weight)]) / count
        blended, transferred, shrunk = totals
        return {
            "mixing": blended - at_clean,
            "input_transfer": (transferred - blended) - (at_attacked - at_clean),
            "perturbation_shrinkage": shrunk - transferred,
        }

    def branches(self) -> Sequence[Defense]:
        if self.mode != "combined":
            return ()
        # Beating the PL average keeps the gate shut on a wrong prediction; beating the OL average wins if it opens.
        kinds: tuple[Mode, ...] = ("pl", "ol")
        branches = [copy.copy(self) for _ in kinds]
        for branch, kind in zip(branches, kinds, strict=True):
            branch.mode, branch.spec = kind, f"the {kind.upper()} branch"
        return branches

    @torch.no_grad()
    def review(self, inner: Pipeline, images: Tensor) -> list[str]:
        self.reviewed = True
        draws = Draws.of(0, torch.arange(64, device=images.device))
        classes = inner(images[:1], draws[:1]).shape[1]
        self.pool.fill(inner, images, classes)
        labels = draws.integers(classes)
        first, second = (self.partners(kind, labels, classes, draws.fork(kind), images) for kind in ("pl", "ol"))
        a, b, blend = (inner(part, draws).softmax(1) for part in (first, second, (first + second) / 2))
        distance = float((blend - (a + b) / 2).abs().sum(1).mean() / 2)
        if distance <= MAX_NONLINEARITY:
            return []
        return [
            f"The model is far from linear between images (total variation {distance:.2f}, where 0 is linear), so "
            "Mixup Inference will cost much accuracy. Train the model with the mixup or interpolated recipe."
        ]
