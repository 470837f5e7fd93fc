"""Any model as a function from [0, 1] images to (images, classes) logits."""

from collections import Counter

import torch
from torch import Tensor, nn

from bandprobe.core.batching import BatchLimit, is_out_of_memory
from bandprobe.core.devices import converted
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.models.classifier import Model, are_probabilities, as_logits, first_weight, info_of, scores_in
from bandprobe.models.subsets import deferred, restricted


def unwrapped(model: Model) -> Model:
    """The module inside DataParallel or torch.compile, which only spread or speed up the same function."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(model, nn.Module) and "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


class Adapter:
    """Hides a model's precision, device, output form and in-place habits, and counts its passes."""

    def __init__(self, model: Model, limit: BatchLimit | None = None, passes: Counter[str] | None = None) -> None:
        self.model, self.limit = model, limit
        self.passes: Counter[str] = Counter() if passes is None else passes
        self.like: Tensor | None = like if (like := first_weight(model)).numel() else None
        self.device: torch.device | None = None  # of its input, if that was found by trying
        self.outputs, self.among = info_of(model).outputs, info_of(model).among
        self.classes: int | None = None  # known after the first call
        self.needs_autograd = False
        self.refused_sizes: set[torch.Size] = set()
        self.proven_batch = 0  # the size of the first batch that the model took

    def around(self, model: Model) -> "Adapter":
        """An adapter for a stand-in of this model, which shares its batch limit and its count of passes."""
        other = Adapter(model, self.limit, self.passes)
        other.outputs, other.among, other.needs_autograd = self.outputs, self.among, self.needs_autograd
        other.device, other.proven_batch = self.device, self.proven_batch
        return other

    def __call__(self, images: Tensor) -> Tensor:
        if self.limit and len(images) > self.limit.size:
            return torch.cat([self(part) for part in images.split(self.limit.size)])
        scores = self.scores(images)
        if self.outputs is None:
            self.outputs = "probabilities" if self._gives_probabilities(images, scores.detach()) else "logits"
        self.classes = max(2, scores.shape[1])
        logits = as_logits(scores, self.outputs == "probabilities")
        return restricted(logits, self.among) if self.among else logits

    def scores(self, images: Tensor) -> Tensor:
        try:
            scores = self._scores(images)
        except (RuntimeError, IndexError, ValueError) as error:
            size = min(self.proven_batch, self.limit.size) if self.limit else self.proven_batch
            if size in (0, len(images)) or isinstance(error, InputError) or is_out_of_memory(error):
                raise
            # A model that squeezes fails on the one image that is left over, and a traced one on all sizes but its own.
            padded = torch.cat([images, images[-1:].detach().expand(-len(images) % size, *images.shape[1:])])
            return torch.cat([self._scores(part) for part in padded.split(size)])[: len(images)]
        self.proven_batch = self.proven_batch or len(images)
        return scores

    def _scores(self, images: Tensor) -> Tensor:
        like = images if self.like is None else self.like
        with deferred(self.among):
            output = self._call(converted(images, self.device or like.device, like.dtype, copy=True))
        if output.ndim == 0 or (len(images) == 1 and len(output) != 1 and output.ndim == 1):
            output = output[None]  # the model squeezed a batch of one
        if len(output) != len(images) or sum(side > 1 for side in output.shape[1:]) > 1:
            raise InputError(
                f"The model returns shape {tuple(output.shape)} for {len(images)} images. "
                "It must return one score per class for each image."
            )
        if not output.is_floating_point() and output.numel() == len(images):
            raise InputError("The model returns class numbers. Return its scores, or the classes one-hot as floats.")
        self.passes["forward"] += len(images)
        wide = torch.promote_types(images.dtype, torch.float32)
        scores = converted(output.reshape(len(images), -1), images.device, wide)
        if scores.requires_grad:
            count = len(images)
            scores.register_hook(lambda _: self.passes.update(backward=count))
        return scores

    def _call(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return scores_in(self.model(inputs), self.model)
        if not self.needs_autograd:
            try:
                return scores_in(self.model(inputs), self.model)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
                self.needs_autograd = True  # a purifier that differentiates inside its own forward pass
        with torch.enable_grad():
            return scores_in(self.model(inputs.detach()), self.model).detach()

    def _gives_probabilities(self, images: Tensor, scores: Tensor) -> bool:
        if scores.min() < 0 or scores.max() > 1:
            return False
        if scores.shape[1] > 1:
            return are_probabilities(scores)
        # A lone logit may lie in [0, 1] on these images by chance, but not on wild ones and their negatives too.
        image = images[:1].detach()
        noise = Draws.of(0, torch.zeros(1, device=images.device)).normal(*images.shape[1:]).to(images)
        for wild in (image * 1e3, noise * 1e3, torch.full_like(image, 1e3)):
            for sign in (1, -1):
                try:
                    with torch.no_grad():
                        score = self.scores(sign * wild)
                except (AssertionError, ValueError, RuntimeError):
                    continue  # the model checks its input's range
                if score.min() < 0 or score.max() > 1:
                    return False
        return True


def leads(logits: Tensor) -> Tensor:
    """How far the top score is ahead of the next."""
    return -logits.float().topk(2).values.diff()[:, 0].nan_to_num(0.0)


def predictions(logits: Tensor) -> Tensor:
    """The top class, or -1, which is never right, where the model returned NaN."""
    return torch.where(logits.isnan().any(1), -1, logits.argmax(1))
