"""Each kind of view, as an oracle. Whatever its scores, a view gives the judge's answer, so its wins are real."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bandprobe.attacks.problem import Oracle
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import straight_through
from bandprobe.defenses.contract import Defense, Pipeline, Preprocessor
from bandprobe.models.adapter import Adapter
from bandprobe.models.subsets import restricted
from bandprobe.views.accelerated import accelerated
from bandprobe.views.bfloat16 import in_bfloat16
from bandprobe.views.fast import FEWEST_PASSES, FEWEST_PIXELS, fast_copy
from bandprobe.views.inner_logits import by_image, combined, logit_sets
from bandprobe.views.replay import Replay, Style
from bandprobe.views.tape import Tape
from bandprobe.views.tested import TestedModel

# Draws of a random model per gradient (EOT), unless a defence already averages that many itself.
GRADIENT_DRAWS, SKETCH_DRAWS = 8, 4
LEAD = 0.01  # by how much the judge's answer is made to lead in a view that disagrees, in spreads of its logits
MAX_ZOOM = 0.15
Classify = Callable[[Tensor, Draws], Tensor]


def own_view(model: TestedModel, defenses: tuple[Defense, ...] | None = None, fast: bool = True) -> Oracle:
    """The pipeline with its own gradients, on the fast copy."""
    chain, probe = model.pipeline.defenses if defenses is None else defenses, model.probe[:2]
    network, slack = _fast(model)
    # A defence that calls the model may use its gradient, so that a rounded one would make it another defence.
    if not fast:
        network = model.pipeline.model
    elif all(isinstance(defense, Preprocessor) for defense in chain):
        network, more = model.once("accelerated", lambda: accelerated(network, probe, model.planned))
        slack += more
    slack += 3 * model.batch_effect
    averaged = math.prod(defense.passes for defense in chain if defense.random)
    draws = max(1, GRADIENT_DRAWS // averaged) if model.random else 1
    inside = network.model.modules() if isinstance(network.model, nn.Module) else ()
    costly = any(isinstance(each, Defense) and each.costly for each in (*chain, *inside))
    sketch = Pipeline(network, chain, SKETCH_DRAWS) if costly or averaged > SKETCH_DRAWS else None
    return Oracle(
        Pipeline(network, chain),
        model.limit,
        model.random,
        draws,
        slack,
        True,
        sketch,
        model.passes,
        averaged > SKETCH_DRAWS,
        costly=costly,
    )


def coarse_view(model: TestedModel, view: Oracle) -> Oracle | None:
    """The own view of a model with no defence, in bfloat16."""
    fast, _ = _fast(model)
    found = model.once("bfloat16", lambda: in_bfloat16(fast, model.probe[: model.trial_images]))
    return found and replace(view, classify=Pipeline(found[0]), slack=view.slack + found[1])


def _fast(model: TestedModel) -> tuple[Adapter, float]:
    pixels = model.probe.shape[-2:].numel()
    repaid = model.planned >= max(FEWEST_PASSES, FEWEST_PIXELS // pixels)
    probe = model.probe[:1] if model.first_scores is not None else model.probe[:2]
    return model.once("fast", lambda: fast_copy(model.pipeline.model, probe, repaid, model.first_scores))


def judged(model: TestedModel, scores: Classify, costly: bool = False) -> Oracle:
    """Any function from images to logits, as a view of the model. If the model is `costly`, searches go without it."""

    def classify(images: Tensor, draws: Draws) -> Tensor:
        with torch.no_grad():
            real = model.pipeline(images.detach(), draws)
        return following(scores(images, draws), real)

    return replace(own_view(model), classify=classify, guide=scores, sketch=scores if costly else None, exact=False)


def following(logits: Tensor, real: Tensor) -> Tensor:
    """`logits` with their gradient, but raised where needed for the top class to be that of `real`."""
    real = real.to(logits)
    if logits.shape[1] == real.shape[1] - 1:  # the view has no output for no answer
        gap = real[:, -1:] - real[:, :-1].amax(1, keepdim=True)
        logits = torch.cat([logits, logits.detach().amax(1, keepdim=True) + gap], 1)
    values, answer = logits.detach().nan_to_num(0.0), real.argmax(1, keepdim=True)
    top, spread = (
        values.amax(1, keepdim=True),
        values.amax(1, keepdim=True) - values.median(1, keepdim=True).values + 1e-6,
    )
    # The more that the view is fooled, the less the answer leads, so that a search still sees its progress.
    deficit = top - values.gather(1, answer)
    raised = torch.where(values.argmax(1, keepdim=True) == answer, top, top + LEAD * spread / (1 + deficit / spread))
    values = values.scatter(1, answer, raised).masked_fill(real.isnan().any(1, keepdim=True), torch.nan)
    return straight_through(values, logits)


@dataclass(frozen=True)
class Source:
    """Which scores of a pass a view gives: its output, or some of its inner sets of logits."""

    sets: slice | None = None
    ranked: bool = False  # count among the sets that are ranked, and not those that come first
    by_probability: bool = False


class Replayed(Defense):
    """Stands in a chain of defences. All that lies behind it is run for real, recorded, and differentiated."""

    passive = True

    def __init__(self, style: Style, source: Source, classes: int, follow: bool) -> None:
        super().__init__()
        self.style, self.source, self.classes, self.follow = style, source, classes, follow

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        source, passes = self.source, inner.model.passes
        if not images.requires_grad and source.sets is None and not self.style.width:
            return inner(images, draws)
        before, tape = passes["forward"], Tape(images.detach(), self.style.shortcut)
        real, output = tape.run(lambda x: inner(x, draws))
        sets = logit_sets(tape, self.classes)[source.ranked][source.sets] if source.sets else []
        if not (wanted := sets or ([output] if output else [])):
            return real + 0 * images.flatten(1)[:, :1].to(real)
        results = Replay(tape, self.style)(images, wanted)
        logits = results[0].to(real)
        if sets:
            logits = combined(torch.cat([by_image(each, len(images)) for each in results]), source.by_probability)
            logits = restricted(logits.to(real), inner.model.among) if inner.model.among else logits.to(real)
        logits = logits + 0 * images.flatten(1)[:, :1].to(real)  # a pass may take a branch that has no gradient
        passes["forward"] += (count := passes["forward"] - before)
        if logits.requires_grad:
            logits.register_hook(lambda _: passes.update(backward=count))
        return following(logits, real) if self.follow else logits


def declared_front(model: TestedModel) -> tuple[Defense, ...]:
    """The defences in front whose gradients are vouched for. They keep those in every view."""
    return tuple(itertools.takewhile(lambda each: not each.is_opaque(), model.pipeline.defenses))


def replayed(model: TestedModel, style: Style, source: Source) -> Oracle:
    front, network = declared_front(model), model.pipeline.model

    def pipeline(follow: bool, max_draws: int | None = None) -> Pipeline:
        recorder = Replayed(style, source, network.classes or 0, follow)
        return Pipeline(network, (*front, recorder, *model.pipeline.defenses[len(front) :]), max_draws)

    own = own_view(model)
    if all(isinstance(each, Preprocessor) and each.passes == 1 for each in front):
        return replace(own, classify=pipeline(True), guide=pipeline(False))
    # Behind a defence that combines several answers, the judge's is known only from a pass of its own.
    return replace(judged(model, pipeline(False)), sketch=pipeline(False, SKETCH_DRAWS) if own.sketch else None)


def guide(part: TestedModel) -> Classify:
    """Another classifier, whose fast copy is made only if it is used."""
    view = functools.cache(lambda: own_view(part))
    return lambda images, draws: (view().sketch or view().classify)(images, draws)


def ensemble(members: list[Classify]) -> Classify:
    def classify(images: Tensor, draws: Draws) -> Tensor:
        logits = [each(images, draws) for each in members]
        width = min(each.shape[1] for each in logits)
        return combined(torch.stack([each[:, :width] for each in logits]), by_probability=True)

    return classify


def moved(inner: Classify) -> Classify:
    """For an opaque step that moves pixels: what survives random crops and paddings will likely survive that too."""

    def classify(images: Tensor, draws: Draws) -> Tensor:
        zoom, down, right = (MAX_ZOOM * (2 * draws.fork("moved").uniform(3) - 1)).unbind(1)
        entries = torch.stack([1 + zoom, 0 * zoom, right, 0 * zoom, 1 + zoom, down], 1)
        grid = F.affine_grid(entries.view(-1, 2, 3).to(images), list(images.shape), False)
        return inner(F.grid_sample(images, grid, padding_mode="reflection", align_corners=False), draws)

    return classify
