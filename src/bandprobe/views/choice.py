"""Listing the views of a model, dropping those that are useless or the same, and putting the best first."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.competition import ranked
from bandprobe.attacks.problem import Oracle, Problem
from bandprobe.core.batching import BatchLimit
from bandprobe.core.devices import as_float64
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import seed_globals
from bandprobe.core.rows import slices
from bandprobe.defenses.contract import Pipeline
from bandprobe.models.adapter import Adapter
from bandprobe.views.oracles import (
    Classify,
    Source,
    coarse_view,
    declared_front,
    ensemble,
    guide,
    judged,
    moved,
    own_view,
    replayed,
)
from bandprobe.views.replay import Style
from bandprobe.views.survey import Survey, surveyed
from bandprobe.views.tested import TestedModel

OWN, REPLAY, SHORTCUT = "the model's own gradient", "the replayed pass", "the identity in place of all preprocessing"
INNER, NUMBERED, SURROGATE = "the inner logits", "inner logits {}", "the surrogate"
ASSUMED = {"exact-gradients": [OWN], "straight-through": [REPLAY], "bypass": [SHORTCUT], "no-gradients": []}
WIDTHS = (0.5, 0.15, 0.07)
MAX_SETS = 4  # of inner logits that each get a view
SAME = 0.995  # the cosine from which two gradients are one
BATCH_BYTES = 4 * 2**30  # of all that a batch computes. A CPU does not report running out of memory, but dies of it


@dataclass
class Choice:
    """The names of the views that are worth an attack, the best first. With none, there is no gradient."""

    names: list[str]
    steps: list[str] = field(default_factory=list)  # the kinds of step that have no useful gradient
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


class _Tried(NamedTuple):
    logits: Tensor
    gradient: Tensor


class Views:
    """Every view that a survey of the model suggests. Each is built when it is first asked for."""

    def __init__(self, model: TestedModel, sample: Problem, surrogate: TestedModel | None) -> None:
        self.model, self.surrogate = model, surrogate
        self.sample = sample[: model.trial_images]
        self.get, self._tried = functools.cache(self._make), functools.cache(self._try)

    def choose(self, sample: Problem, assumed: str | None) -> Choice:
        if assumed:
            return Choice(ASSUMED[assumed], tried=False)
        # These may differ on other images, where scores saturate or a purifier acts, and cost little to keep.
        kept = {INNER, SURROGATE, *(self.guides if self.survey.costly else ())}
        kept |= {NUMBERED.format(1)} if self.survey.overruled else set()
        distinct: dict[str, Tensor] = {}
        for name in self.makers:
            if name == OWN and self.survey.bytes_per_image > BATCH_BYTES:
                continue  # only a replay in pieces fits in memory
            view = self.get(name)
            if tried := self._tried(view.sketch or view.guide or view.classify):
                cosines = (torch.cosine_similarity(tried.gradient, each, eps=1e-300) for each in distinct.values())
                if name in kept or not any(each.min() >= SAME for each in cosines):
                    distinct[name] = tried.gradient
        names = ranked(sample, {name: self.get(name) for name in distinct}) if len(distinct) > 1 else list(distinct)
        return Choice(names, self.survey.steps)

    def oracles(self, choice: Choice) -> tuple[Oracle, dict[str, Oracle]]:
        """The best view, and the others with the branches of any gated defence."""
        model, chain = self.model, self.model.pipeline.defenses
        if not choice.names:
            return replace(own_view(model, fast=False), differentiable=False), {}
        if choice.names == [OWN] and not choice.tried:
            views = {OWN: replace(own_view(model), name=OWN)}
        else:
            views = {name: self.get(name) for name in choice.names if name in self.makers} or {REPLAY: self.get(REPLAY)}
        for position, defense in enumerate(chain):
            for branch in defense.branches():
                gated = own_view(model, (*chain[:position], branch, *chain[position + 1 :]))
                views[branch.spec] = replace(gated, name=branch.spec, exact=False, judges=False)
        return views.pop(next(iter(views))), views

    @functools.cached_property
    def survey(self) -> Survey:
        pipeline, few = self.model.pipeline, self.sample[:2]
        behind = pipeline.defenses[len(declared_front(self.model)) :]
        return surveyed(Pipeline(pipeline.model, behind), few.region.clean, few.draws)

    @functools.cached_property
    def limit(self) -> BatchLimit:
        fitting = max(1, BATCH_BYTES // max(1, self.survey.bytes_per_image))
        return BatchLimit(fitting) if self.model.probe.is_cpu and fitting < self.model.limit.size else self.model.limit

    @functools.cached_property
    def guides(self) -> dict[str, Classify]:
        """The classifiers that may stand in for the whole, each behind the declared defences."""
        model, front, guides = self.model, declared_front(self.model), {}
        for name, module in self.survey.classifiers.items():
            adapter = Adapter(module, model.limit, model.passes)
            adapter.among = model.pipeline.model.among
            guides[f"the submodule {name}"] = guide(TestedModel(Pipeline(adapter, front), model.probe, model.planned))
        if len(guides) > 1:
            guides["all the submodules"] = ensemble(list(guides.values()))
        if twin := self.surrogate:
            guides[SURROGATE] = guide(twin.behind((*front, *twin.pipeline.defenses)))
        return guides

    @functools.cached_property
    def makers(self) -> dict[str, Callable[[], Oracle]]:
        """By name, the cheapest and most exact first."""
        model, survey, plain = self.model, self.survey, Style()
        replays = {REPLAY: (plain, Source())}
        if set(survey.steps) - {"an opaque step", "int8"}:
            replays |= {f"soft steps of width {width}": (Style(width), Source()) for width in WIDTHS}
        if survey.like:
            replays[f"{survey.like} in place of an opaque step"] = Style(like=survey.like), Source()
        if survey.purifies:
            replays[SHORTCUT] = Style(shortcut=True), Source()
        if survey.votes:
            style = Style(shortcut=survey.purifies and survey.logit_sets > 1)
            replays["the mean of the inner logits"] = style, Source(slice(None))
            replays["the mean of the inner probabilities"] = style, Source(slice(None), by_probability=True)
        for number in range(survey.logit_sets if survey.logit_sets <= MAX_SETS else 0):
            replays[NUMBERED.format(number + 1) if survey.votes else INNER] = plain, Source(slice(number, number + 1))
        if survey.logit_sets and survey.ranks_later:
            replays["the logits that are ranked first"] = plain, Source(slice(1), ranked=True)

        makers: dict[str, Callable[[], Oracle]] = {OWN: self._own}
        makers |= {name: functools.partial(replayed, model, *how) for name, how in replays.items()}
        makers |= {name: functools.partial(judged, model, each, survey.costly) for name, each in self.guides.items()}
        if survey.guessed and survey.classifiers:
            first = next(iter(self.guides.values()))
            makers["a submodule on shifted and zoomed images"] = lambda: replace(
                judged(model, first), sketch=moved(first)
            )
        return makers

    def _make(self, name: str) -> Oracle:
        view, survey = self.makers[name](), self.survey
        exact = (name == OWN and view.exact and set(survey.steps) <= {"sorting"}) or (
            name == REPLAY and not survey.steps
        )
        guessed = survey.guessed and name != SURROGATE
        costly = view.costly or survey.costly
        view = replace(view, name=name, limit=self.limit, exact=exact, costly=costly, guessed=guessed)
        if name == OWN and exact and not (view.guide or self.model.pipeline.defenses or self.model.random):
            view = replace(view, coarse=functools.partial(coarse_view, self.model, view))
        if not survey.overruled or self.model.random or name == SURROGATE:
            return view
        return replace(view, exact=False, overruled=True, echoes=name not in (INNER, NUMBERED.format(1), *self.guides))

    def _own(self) -> Oracle:
        """On the fast copy unless that loses the gradient, and held to the judge if autograd changes its scores."""
        own = own_view(self.model)
        if self.survey.bytes_per_image > BATCH_BYTES:
            return own
        own = own if self._tried(own.sketch or own.classify) else own_view(self.model, fast=False)
        if self.model.repeatable and not own.sketch and (tried := self._tried(own.classify)):
            few = self.sample[: len(tried.logits)]
            wanted = torch.cat(
                [self._seeded(self.model.pipeline, few[rows]) for rows in slices(len(few), self.limit.size)]
            )
            if (tried.logits - wanted).nan_to_num(0.0, 0.0, 0.0).abs().max() > 3 * own.slack + 1e-3 * wanted.std():
                return judged(self.model, own.classify)
        return own

    def _seeded(self, classify: Classify, part: Problem, images: Tensor | None = None) -> Tensor:
        seed_globals(0, [part.region.clean.device])
        return classify(part.region.clean if images is None else images, part.draws)

    def _try(self, classify: Classify) -> _Tried | None:
        """On the sample, if the gradient exists, is finite and is not zero."""
        sample = self.sample[:2] if self.survey.costly else self.sample

        def on(part: Problem) -> _Tried:
            with torch.enable_grad():
                logits = self._seeded(classify, part, images := part.region.clean.clone().requires_grad_())
                (gradient,) = torch.autograd.grad(losses.log_odds(logits, part.criterion).sum(), images)
            return _Tried(logits.detach(), as_float64(gradient.flatten(1)))

        try:
            parts = [on(sample[rows]) for rows in slices(len(sample), self.limit.size)]
        except InputError:
            raise
        except Exception:  # the forward pass is known to work, so this view cannot be differentiated
            return None
        tried = _Tried(*map(torch.cat, zip(*parts, strict=True)))
        return tried if tried.gradient.isfinite().all() and tried.gradient.any() else None
