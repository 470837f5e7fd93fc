"""A model made ready for a run: its real pipeline, checked on a few images."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from bandprobe.attacks.problem import Oracle
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError, located
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import spec_of
from bandprobe.defenses.contract import Defense, Pipeline
from bandprobe.defenses.detectors import Detector
from bandprobe.models.adapter import Adapter
from bandprobe.views.randomness import Behaviour, behaviour_of, differ
from bandprobe.views.submodules import submodule

DEPENDS_ON_BATCH = Finding(
    "depends_on_batch",
    "An image's scores depend on the others in its batch, which an attacker could choose too. A batch size of 1 would "
    "settle it.",
    inconclusive=True,
)
T = TypeVar("T")


@dataclass(eq=False)
class TestedModel:
    __test__ = False  # for pytest, which goes by the name

    pipeline: Pipeline
    probe: Tensor  # a few clean images
    planned: int = 1000  # roughly the passes that attacks will make
    classifier: str | None = None  # the path of the bare network inside the model
    role: str = "model"
    first_scores: Tensor | None = None  # on the first image, if the network is known to be smooth and deterministic
    random: bool = False
    repeatable: bool = True
    draws_numbers: bool = False
    batch_effect: float = 0.0
    judge_draws: int = 1
    findings: list[Finding] = field(default_factory=list)
    shared: dict[Hashable, Any] = field(default_factory=dict)  # by all that stand in front of the same network

    @property
    def limit(self) -> BatchLimit:
        assert self.pipeline.model.limit is not None
        return self.pipeline.model.limit

    @property
    def passes(self) -> Counter[str]:
        return self.pipeline.model.passes

    @property
    def ordinary(self) -> bool:
        return self.first_scores is not None and not self.pipeline.defenses

    @property
    def trial_images(self) -> int:
        """How many to try a view on. Of large images, two will do."""
        return max(2, 2**13 // self.probe.shape[-2:].numel())

    def behind(self, defenses: tuple[Defense, ...]) -> "TestedModel":
        """The same network behind other defences."""
        return replace(self, pipeline=Pipeline(self.pipeline.model, defenses), findings=[])

    def network(self) -> "TestedModel":
        """The model without its declared defences."""
        return self.once("network", lambda: _probed(self.behind(()))) if self.pipeline.defenses else self

    def bare(self) -> "TestedModel | None":
        """The model without any defence, if that is a different thing and is known."""
        if not self.classifier:
            return self.network() if self.pipeline.defenses else None
        model = self.pipeline.model
        inner = Pipeline(Adapter(submodule(model.model, self.classifier), model.limit, model.passes))
        return self.once("bare", lambda: _probed(TestedModel(inner, self.probe, self.planned, role="bare")))

    def detected(self, detector: Detector, images: Tensor, draws: Draws) -> Tensor:
        """The logits, with the detector's score as one more column."""
        return Oracle(functools.partial(detector.outputs, self.pipeline), self.limit).logits(images, draws)

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        if name not in self.shared:
            self.shared[name] = make()
        return self.shared[name]

    def find_randomness(self, assumed: bool | None) -> None:
        """Decide whether the pipeline is random, and on how many draws to score it."""
        defenses = self.pipeline.defenses
        declared = any(defense.random for defense in defenses)
        seen = behaviour_of(self.scores, self.few_images()) if assumed is None else Behaviour(assumed, not assumed)
        if seen.stateful:
            raise InputError(
                "The model keeps state between calls: its scores depend on the images that came before. Reset that "
                "state at the start of its forward pass, or to score it as a random model, assume 'random'."
            )
        self.random, self.repeatable, self.judge_draws = declared or seen.random, seen.repeatable, 1
        self.batch_effect, self.draws_numbers = seen.batch_effect, seen.draws
        if seen.depends_on_batch:
            self.findings.append(DEPENDS_ON_BATCH)
        if not self.random:
            return
        self.judge_draws = max(2, min(16, 64 // math.prod(defense.passes for defense in defenses)))
        if not declared:
            twins = self.scores(self.probe[:1].repeat(2, 1, 1, 1))
            shared = (
                self.limit.size > 1
                and not differ(twins[:1], twins[1:])
                and differ(twins[:1], self.scores(self.probe[:1], 1))
            )
            # One draw for a whole batch makes the images' errors move together, and only more draws average that out.
            self.judge_draws = 64 if shared else self.judge_draws
            text = (
                f"The model is random{', with one draw per batch' if shared else ''}, which it did not declare. "
                f"Each image was scored on {self.judge_draws} fresh draws."
            )
            self.findings.append(Finding("random", text))

    def few_images(self) -> Tensor:
        """Some clean images and, as a model may behave otherwise where it is unsure, blends of them."""
        cost = self.probe.shape[-2:].numel() * math.prod(each.passes for each in self.pipeline.defenses)
        images = self.probe[: min(4, 1 + 2**13 // cost)]
        return torch.cat([images, (images + self.probe.roll(1, 0)[: len(images)]) / 2])

    def fixed_draws(self, images: Tensor) -> Draws:
        return Draws.of(0, torch.arange(len(images), device=images.device))

    def scores(self, images: Tensor, seed: int = 0) -> Tensor:
        seed_globals(seed, [images.device])
        return Oracle(self.pipeline, self.limit).logits(images, self.fixed_draws(images))

    def repeatable_scores(self) -> Tensor | None:
        """Scores on two images, which tell one model from another, unless it draws from entropy of its own."""
        scores = self.scores(self.probe[:2])
        return scores if self.repeatable else None

    def check_defenses(self) -> None:
        """Run each defence once, so that one that cannot work fails before any long work."""
        for position, defense in enumerate(self.pipeline.defenses):
            inner = replace(self.pipeline, defenses=self.pipeline.defenses[position + 1 :])
            self.findings += [Finding("defense", text) for text in defense.review(inner, self.probe[:1])]
            if defense.random and defense.seed is not None:
                text = (
                    f"{spec_of(defense)} was scored on fresh draws. Deployed with a seed that the attacker knows, "
                    "it is weaker than this."
                )
                self.findings.append(Finding("known_seed", text))
        try:
            if self.pipeline.defenses:
                self.scores(self.probe[:1], 0)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The defended model fails ({located(error)}). Check the defence on a few images."
            ) from error


def _probed(model: TestedModel) -> TestedModel:
    model.find_randomness(None)
    return model
