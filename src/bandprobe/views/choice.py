"""Finding the views of a model, dropping those that are useless or the same, and putting the best first."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.competition import ranked
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.rows import slices
from bandprobe.defenses.contract import Pipeline
from bandprobe.models.adapter import Adapter
from bandprobe.views import rules
from bandprobe.views.inner_logits import combined, logit_sets
from bandprobe.views.oracles import Classify, Replays, Source, judged, own_view
from bandprobe.views.replay import Replay, Style
from bandprobe.views.resemblance import LEFT_OVER_IF_SAME, is_pointwise, likeness
from bandprobe.views.submodules import classifiers_in
from bandprobe.views.tape import Tape, Value
from bandprobe.views.tested import TestedModel

OWN, REPLAY, SHORTCUT = "the model's own gradient", "the replayed pass", "the identity in place of all preprocessing"
SURROGATE, MOVED = "the surrogate", "a submodule on shifted and zoomed images"
WIDTHS = (0.5, 0.15, 0.07)
MAX_ZOOM = 0.15
SAME = 0.995  # the cosine from which two gradients are one
COSTLY = 5  # a pass that does this many times the work of a classifier inside it is too dear to search on
BATCH_BYTES = 4 * 2**30  # of all that a batch computes. A CPU does not report running out of memory, but dies of it
ASSUMED = {"exact-gradients": [OWN], "straight-through": [REPLAY], "bypass": [SHORTCUT], "no-gradients": []}


@dataclass
class Choice:
    """The names of the views that are worth an attack, the best first. With none, there is no gradient."""

    names: list[str]
    steps: list[str] = field(default_factory=list)  # the kinds of step that the replay had to lend a gradient
    tried: bool = True  # False if the user's word was taken

    def findings(self) -> list[Finding]:
        if not self.names:
            text = "No gradient could be had from the model, so it was attacked by its scores alone."
            return [Finding("scores_only", text)]
        if self.names[0] == OWN:
            return []
        cause = f" Its pass goes through {', '.join(self.steps)}." * bool(self.steps)
        text = f"The model's own gradient is missing or a poorer guide, so the attack followed {self.names[0]}.{cause}"
        return [Finding("gradient_repaired", text)]


class Views:
    """Every view that one real pass on a few images suggests. Each is built when it is first asked for."""

    def __init__(self, model: TestedModel, sample: Problem, surrogates: Sequence[TestedModel] = ()) -> None:
        self.model, self.surrogates = model, surrogates
        self.sample = sample[: max(2, 2**13 // model.probe.shape[-2:].numel())]  # of large images, two will do
        self.makers: dict[str, Callable[[], Oracle]] = {OWN: self._own}
        self.steps: list[str] = []
        self.costly = self.guessed = self.surveyed = False
        self.fits = True
        self.limit = model.limit
        self.get = functools.cache(self._make)

    def oracles(self, choice: Choice) -> tuple[Oracle, dict[str, Oracle]]:
        """The best view, and the others with the branches of any gated defence."""
        model, chain = self.model, self.model.pipeline.defenses
        if not choice.tried and choice.names == [OWN]:
            return replace(own_view(model), name=OWN), {}
        if set(choice.names) - {OWN} or choice.steps:
            self._survey()
        views = {name: self.get(name) for name in choice.names if name in self.makers}
        if not views:
            return replace(own_view(model, fast=False), differentiable=False), {}
        for position, defense in enumerate(chain):
            for branch in defense.branches():
                gated = own_view(model, (*chain[:position], branch, *chain[position + 1 :]))
                views[branch.spec] = replace(gated, exact=False, judges=False)
        return views.pop(next(iter(views))), views

    def choose(self, sample: Problem, assumed: str | None) -> Choice:
        if assumed:
            return Choice(ASSUMED[assumed], tried=False)
        self._survey()
        distinct: dict[str, Tensor] = {}
        for name in self.makers:
            gradient = self._gradient(lambda: self.get(name)) if self.fits or name != OWN else None  # noqa: B023
            if gradient is not None and (
                name in self.kept or not any(_same(gradient, each) for each in distinct.values())
            ):
                distinct[name] = gradient
        names = ranked(sample, {name: self.get(name) for name in distinct}) if len(distinct) > 1 else list(distinct)
        return Choice(names, self.steps)

    def _make(self, name: str) -> Oracle:
        return replace(self.makers[name](), name=name, costly=self.costly, guessed=self.guessed and name != SURROGATE)

    def _survey(self) -> None:
        if self.surveyed:
            return
        self.surveyed, self.kept = True, {SURROGATE}
        replays, images, draws = (
            Replays(self.model, self.model.limit),
            self.sample.region.clean[:2],
            self.sample.draws[:2],
        )
        inner = Pipeline(self.model.pipeline.model, replays.rest)
        seed_globals(0, [images.device])
        tape = Tape(images, find_iterates=True)
        try:
            _, output = tape.run(lambda x: inner(x, draws))
        except InputError:
            raise
        except Exception:  # the pass is known to work, so this is a tensor or an operation that cannot be recorded
            output, tape = None, Tape(images, False)
        if images.is_cpu and (fitting := BATCH_BYTES * len(images) // max(1, tape.bytes)) < self.model.limit.size:
            self.fits, self.limit = fitting > 0, BatchLimit(max(1, fitting))
        replays.limit = self.limit

        def add(name: str, style: Style = Style(), source: Source = Source()) -> None:  # noqa: B008 - both are frozen
            self.makers[name] = functools.partial(replays.view, style, source)

        firsts, later = logit_sets(tape, inner.model.classes or 0)
        soft = Replay(tape, Style(WIDTHS[0]))
        if wanted := [*filter(None, [output]), *firsts]:
            hard = {
                *rules.ROUNDINGS,
                *rules.SIGNS,
                *rules.COMPARISONS,
                *rules.SELECTIONS,
                *rules.SQUASHINGS,
                *rules.LOOKUPS,
                *rules.CASTS,
            }
            if any(
                step.kept or step.name in hard or step.name in ("div", "floor_divide", "remainder", "fmod", "frac")
                for step in tape.steps
            ):
                try:
                    soft(images, wanted)
                except Exception:
                    soft.softened.clear()
        self.steps = sorted(+soft.softened)
        self.makers[REPLAY] = lambda: replace(replays.view(Style(), Source()), exact=not self.steps)
        if set(self.steps) - {"an opaque step", "int8"}:
            for width in WIDTHS:
                add(f"soft steps of width {width}", Style(width))
        opaque = _opaque_results(tape)
        comparable = len(opaque) == 1 and opaque[0].shape == images.shape
        known = comparable and likeness(images, opaque[0], LEFT_OVER_IF_SAME)
        self.guessed = bool(opaque and not known) or not (output or firsts)
        if comparable and (spec := known or likeness(images, opaque[0])):
            add(f"{spec} in place of an opaque step", Style(like=spec))
        iterates = [value for step in tape.steps for value in step.outputs if value and value.near_input]
        purifies = any(value.real and not is_pointwise(images, value.real.tensor) for value in iterates)
        if purifies:
            add(SHORTCUT, Style(shortcut=True))
        if firsts != [_origin(output)]:
            self._add_logits(add, firsts, later, len(images), purifies)
        self._add_classifiers(inner, replays, tape.bytes, self.guessed)

    def _add_logits(
        self, add: Callable[..., None], firsts: list[Value], later: list[Value], count: int, purifies: bool
    ) -> None:
        several = len(firsts) > 1 or any(each.shape[:-1].numel() > count for each in firsts)
        if several:
            style = Style(shortcut=purifies and len(firsts) > 1)
            add("the mean of the inner logits", style, Source(slice(None)))
            add("the mean of the inner probabilities", style, Source(slice(None), by_probability=True))
        for number in sorted(
            {0, 1, len(firsts) - 2, len(firsts) - 1} & set(range(len(firsts) if len(firsts) <= 4 else 0))
        ):
            name = f"inner logits {number + 1}" if len(firsts) > 1 else "the inner logits"
            add(name, Style(), Source(slice(number, number + 1)))
            if not several:
                self.kept.add(name)  # scores that follow them on these images may saturate on others
        if later:
            add("the logits that are ranked first", Style(), Source(slice(1), ranked=True))

    def _add_classifiers(self, inner: Pipeline, replays: Replays, work: int, lost: bool) -> None:
        model, images, draws = self.model, self.sample.region.clean[:2], self.sample.draws[:2]
        found = classifiers_in(lambda x: inner(x, draws), inner.model.model, images, inner.model.classes or 0)
        guides: dict[str, Classify] = {}
        for name, module in found.items():
            part = TestedModel(Pipeline(Adapter(module, model.limit, model.passes), replays.front), model.probe)
            part.pipeline.model.among = inner.model.among
            tape = Tape(images, find_iterates=False)
            try:
                tape.run(part.pipeline.model)
            except Exception:
                continue
            self.costly |= work >= COSTLY * tape.bytes
            guides[f"the submodule {name}"] = _lazily(part)
        if len(guides) > 1:
            members = list(guides.values())
            guides["all the submodules"] = lambda x, draws: _mean_probabilities([each(x, draws) for each in members])
        if self.surrogates:
            twin = self.surrogates[0]
            guides[SURROGATE] = _lazily(twin.behind((*replays.front, *twin.pipeline.defenses)))
        if guides and lost:
            plain = next(iter(guides.values()))
            self.makers[MOVED] = lambda: replace(
                judged(model, plain), sketch=lambda x, draws: plain(_moved(x, draws), draws)
            )
        for name, guide in guides.items():
            self.makers[name] = functools.partial(judged, model, guide, self.costly)
        self.kept |= guides.keys() if self.costly else set()

    def _own(self) -> Oracle:
        """On the fast copy unless that loses the gradient, and behind the judge if autograd changes its scores."""
        fast = own_view(self.model)
        own = fast if self._gradient(lambda: fast) is not None else own_view(self.model, fast=False)
        own = replace(own, limit=self.limit, exact=not set(self.steps) - {"sorting"})
        if self.model.repeatable and not own.sketch:
            images = self.sample.region.clean[:2]
            seed_globals(0, [images.device])
            with torch.enable_grad():
                scores = own.classify(images.clone().requires_grad_(), self.model.fixed_draws(images)).detach()
            wanted = self.model.scores(images)
            if (scores - wanted).nan_to_num(0.0, 0.0, 0.0).abs().max() > 3 * own.slack + 1e-3 * wanted.std():
                return judged(self.model, own.classify)
        return own

    def _gradient(self, view: Callable[[], Oracle]) -> Tensor | None:
        """On the sample, if it exists, is finite and is not zero."""
        sample = self.sample[:2] if self.costly else self.sample

        def gradient_of(oracle: Oracle, rows: slice) -> Tensor:
            images = sample.region.clean[rows].detach().requires_grad_()
            seed_globals(0, [images.device])
            with torch.enable_grad():
                logits = (oracle.sketch or oracle.guide or oracle.classify)(images, sample.draws[rows])
                return torch.autograd.grad(losses.log_odds(logits, sample.criterion[rows]).sum(), images)[0]

        try:
            oracle = view()
            key = "gradient", oracle.classify if isinstance(oracle.classify, Pipeline) else id(oracle)
            gradient = self.model.once(
                key, lambda: torch.cat([gradient_of(oracle, rows) for rows in slices(len(sample), oracle.limit.size)])
            )
        except InputError:
            raise
        except Exception:  # the forward pass is known to work, so this view cannot be differentiated
            return None
        return gradient.flatten(1) if gradient.isfinite().all() and gradient.any() else None


def _origin(value: Value | None) -> Value | None:
    """The value that this one is a mere reshaping or cast of."""
    while value and value.step.name in rules.MOVES | rules.CASTS and (inputs := value.step.inputs()):
        value = inputs[0]
    return value


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(torch.cosine_similarity(a.cpu().double(), b.cpu().double(), eps=1e-300).min() >= SAME)


def _moved(images: Tensor, draws: Draws) -> Tensor:
    """For an opaque step that moves pixels: what survives random crops and paddings will likely survive that too."""
    zoom, down, right = (2 * draws.fork("moved").uniform(3) - 1).unbind(1)
    scale = 1 + MAX_ZOOM * zoom
    entries = [scale, 0 * zoom, MAX_ZOOM * right, 0 * zoom, scale, MAX_ZOOM * down]
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3).to(images), list(images.shape), False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _lazily(part: TestedModel) -> Classify:
    view = functools.cache(lambda: own_view(part))
    return lambda images, draws: (view().sketch or view().classify)(images, draws)


def _mean_probabilities(logits: list[Tensor]) -> Tensor:
    width = min(each.shape[1] for each in logits)
    return combined(torch.stack([each[:, :width] for each in logits]), by_probability=True)


def _opaque_results(tape: Tape) -> list[Tensor]:
    """The images that came out of opaque steps, unless those treat each value alone, which the identity suits."""
    values = (step.outputs[0] for step in tape.steps if step.name == "opaque")
    results = [each.real.tensor for each in values if each and each.real and len(each.shape) == 4]
    return [each for each in results if each.shape != tape.images.shape or not is_pointwise(tape.images, each)]
