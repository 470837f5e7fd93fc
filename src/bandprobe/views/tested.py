"""A model made ready for a run: the real pipeline for the judge, and the best view of it for the attacker."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.attacks.problem import Oracle
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError, located, quoted, suggest
from bandprobe.core.findings import Finding
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.registry import spec_of
from bandprobe.defenses.catalog import OwnPreprocessor
from bandprobe.defenses.contract import Defense, Pipeline, Preprocessor
from bandprobe.defenses.detectors import Detector
from bandprobe.models.adapter import Adapter
from bandprobe.views.accelerated import accelerated
from bandprobe.views.fast import fast_copy
from bandprobe.views.likeness import known_step
from bandprobe.views.repairs import Evidence, Repair, Repaired

# Draws of a random model per gradient (EOT), unless a defence already averages that many itself.
GRADIENT_DRAWS = 8
SKETCH_DRAWS = 4
T = TypeVar("T")


@dataclass(eq=False)
class TestedModel:
    __test__ = False  # for pytest, which goes by the name

    pipeline: Pipeline
    probe: Tensor  # a few clean images
    pixels: int = 0  # in all the images that it will be attacked on, as far as is known
    classifier: str | None = None  # the path of the bare network inside the model
    role: str = "model"
    random: bool = False
    judge_draws: int = 1
    findings: list[Finding] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)  # by all that stand in front of the same network

    @property
    def limit(self) -> BatchLimit:
        assert self.pipeline.model.limit is not None
        return self.pipeline.model.limit

    @property
    def passes(self) -> Counter[str]:
        return self.pipeline.model.passes

    def behind(self, defenses: tuple[Defense, ...]) -> "TestedModel":
        """The same network behind other defences."""
        return replace(self, pipeline=Pipeline(self.pipeline.model, defenses), findings=[])

    def network(self) -> "TestedModel":
        """The model without its declared defences."""
        return self._once("network", lambda: _probed(self.behind(()))) if self.pipeline.defenses else self

    def bare(self) -> "TestedModel | None":
        """The model without any defence, if that is a different thing and is known."""
        if not self.classifier:
            return self.network() if self.pipeline.defenses else None
        model = self.pipeline.model
        inner = Pipeline(Adapter(submodule(model.model, self.classifier), model.limit, model.passes))
        return self._once("bare", lambda: _probed(TestedModel(inner, self.probe, role="bare")))

    def detected(self, detector: Detector, images: Tensor, draws: Draws) -> Tensor:
        """The logits, with the detector's score as one more column."""
        return Oracle(functools.partial(detector.outputs, self.pipeline), self.limit).logits(images, draws)

    def _once(self, name: str, make: Callable[[], T]) -> T:
        if name not in self.shared:
            self.shared[name] = make()
        return self.shared[name]

    def find_randomness(self, assumed: bool | None) -> None:
        """Decide whether the pipeline is random, and on how many draws to score it."""
        declared = any(defense.random for defense in self.pipeline.defenses)
        hidden = assumed if assumed is not None else self._varies()
        self.random = declared or hidden
        if not self.random:
            self.judge_draws = 1
            return
        cost = int(np.prod([defense.passes for defense in self.pipeline.defenses]))
        self.judge_draws = max(2, min(16, 64 // cost))
        if hidden and not any(isinstance(each, OwnPreprocessor) and each.random for each in self.pipeline.defenses):
            twins = self.scores(self.probe[:1].repeat(2, 1, 1, 1), 0)
            shared = self.limit.size > 1 and not declared and torch.allclose(twins[0], twins[1], atol=1e-5)
            # One draw for a whole batch makes the images' errors move together, and only more draws average that out.
            self.judge_draws = 64 if shared else self.judge_draws
            text = (
                f"The model is random{', with one draw per batch' if shared else ''}, which it did not declare. "
                f"Gradients were averaged over draws, and each image was scored on {self.judge_draws} fresh ones."
            )
            self.findings.append(Finding("random", text))

    def scores(self, images: Tensor, seed: int = 0) -> Tensor:
        seed_globals(seed, [images.device])
        return Oracle(self.pipeline, self.limit).logits(
            images, Draws.of(0, torch.arange(len(images), device=images.device))
        )

    def repeatable_scores(self) -> Tensor | None:
        """Scores on two images, which tell one model from another, unless it draws from entropy of its own."""
        scores = self.scores(self.probe[:2])
        repeatable = not self.random or torch.allclose(scores, self.scores(self.probe[:2]), equal_nan=True)
        return scores if repeatable else None

    def _varies(self) -> bool:
        images = self.probe[:1]
        seed_globals(0, [images.device])
        untouched = _random_state(images.device)
        first = self.scores(images, 0)
        # A model that drew from a global generator may be random only now and then, so it gets more chances.
        for seed in range(1, 2 if _random_state(images.device) == untouched else 32):
            tolerance = 1e-5 * float(first.nan_to_num(0.0, 0.0, 0.0).abs().max())
            if not torch.allclose(first, self.scores(images, seed), rtol=0, atol=tolerance, equal_nan=True):
                return True
        return False

    def view(
        self, repair: Repair | None, evidence: Evidence | None = None, defenses: Sequence[Defense] | None = None
    ) -> Oracle:
        """The pipeline as an attacker sees it: on the fast copy, and with gradients repaired."""
        model, slack = self._once("fast", lambda: fast_copy(self.pipeline.model, self.probe[:2]))
        chain = tuple(self.pipeline.defenses if defenses is None else defenses)
        # Repairs watch every operation, which autocast and a compiler would hide from them. And a defence that calls
        # the model may use its gradient, so that a rounded one would make it another defence than the judge's.
        if repair is None and all(isinstance(defense, Preprocessor) for defense in chain):
            model, more = self._once("accelerated", lambda: accelerated(model, self.probe[:2], self.pixels))
            slack += more
        elif repair is not None:
            evidence = evidence or Evidence()
            if self.classifier:
                repair = replace(repair, classifier=submodule(model.model, self.classifier))
            model = model.around(Repaired(model.model, repair, evidence, known_step))
            model.outputs = "logits" if repair.unsquash or repair.peel else model.outputs
            chain = tuple(_repaired(defense, repair, evidence) for defense in chain)
        averaged = int(np.prod([defense.passes for defense in chain if defense.random]))
        draws = max(1, GRADIENT_DRAWS // averaged) if self.random else 1
        sketch = Pipeline(model, chain, SKETCH_DRAWS) if averaged > SKETCH_DRAWS else None
        return Oracle(Pipeline(model, chain), self.limit, self.random, draws, slack, True, sketch, self.passes)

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


def submodule(model: object, path: str) -> nn.Module:
    """The module at a dotted path, looking through the wrapper that `load_model` adds."""
    roots = [root for root in (getattr(model, "network", None), model) if isinstance(root, nn.Module)]
    for root in roots:
        if path and (found := dict(root.named_modules(remove_duplicate=False)).get(path)) is not None:
            return found
    known = [name for root in roots[:1] for name, _ in root.named_modules() if name]
    raise InputError(f"The model has no submodule {quoted(path)}. {suggest(path, known)}")


def _repaired(defense: Defense, repair: Repair, evidence: Evidence) -> Defense:
    if not isinstance(defense, OwnPreprocessor) or defense.backward == "surrogate":
        return defense
    repaired = OwnPreprocessor(
        Repaired(defense.function, replace(repair, classifier=None, peel=False), evidence, known_step), defense.spec
    )
    repaired.random = defense.random
    return repaired


def _random_state(device: torch.device) -> object:
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return (
        [state.numpy().tobytes() for state in generators],
        np.random.get_state(legacy=False)["state"]["pos"],
        random.getstate(),
    )
