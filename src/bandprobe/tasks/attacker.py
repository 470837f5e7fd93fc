"""`attacker`: an attack that is set up once, for a training loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.own import as_attack
from bandprobe.attacks.problem import Problem
from bandprobe.core.devices import CPU
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.randomness import Draws, kept_random_state, seed_globals
from bandprobe.data.arrays import as_labels
from bandprobe.data.matching import check_range
from bandprobe.defenses.catalog import as_defenses
from bandprobe.engine.attacker import Attacker
from bandprobe.engine.run import Run
from bandprobe.engine.session import Plan, Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import first_weight
from bandprobe.models.loading import as_model
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat
from bandprobe.views.bfloat16 import InBfloat16, in_bfloat16
from bandprobe.views.fast import TOLERANCE, Rewrite, checked_rewrite
from bandprobe.views.randomness import differ

# From passes over so many pixels in a call, it pays to make the fast copy anew, and to convert that to bfloat16.
FAST_PIXELS, COARSE_PIXELS = 32 * 32**2, 96 * 32**2
CHECKED_PASSES = 24


def attacker(
    model: Any, threat: Threat, attack: Any = "pgd(steps=10)", *, defense: Any = None, seed: int | None = None
) -> "LoopAttack":
    """A function of images and labels that attacks the model as it is at each call, for a training loop.

    The first call checks the model, as `craft` does, and so does one after its layers or hooks have changed.
    Every call uses the weights and the mode of the moment, runs
    every step from a fresh start, and leaves the model's statistics and gradients alone.

    Args:
        attack: as in `craft`.
        defense: as in `evaluate`. The attack goes through it.
        seed: makes the sequence of calls repeatable. Left out, each call takes a number from torch's generator.
    """
    (threat,) = as_threats([threat])
    if threat.eps is None:
        raise InputError("attacker needs a budget, such as Threat(eps=8/255).")
    parts = (as_attack(attack),), as_defenses(defense)
    spec = RunSpec(ModelSpec(as_model(model)), DataSpec(None), (threat,), *parts, seed=seed or 0, checks=False)
    return LoopAttack(replace(spec, judged=False), None if seed is None else torch.Generator().manual_seed(seed))


class LoopAttack:
    def __init__(self, spec: RunSpec, generator: torch.Generator | None) -> None:
        self.spec, self.generator = spec, generator
        self.ready: dict[object, _Ready] = {}  # by the kind of image

    def __call__(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Adversarial images, detached. Without labels, the attack moves away from the model's own predictions."""
        if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point() or not len(images):
            raise InputError(f"The images are {quoted(images)}. Give a float tensor of shape (N, C, H, W).")
        lowest, highest = map(float, images.detach().aminmax())
        if not 0 <= lowest <= highest <= 1:
            raise InputError(
                f"The images run from {lowest:.3g} to {highest:.3g}. Give values in [0, 1], and normalise inside the "
                "model, as bandprobe.load_model(model, mean=..., std=...) does."
            )
        key = images.shape[1:], images.dtype, images.device
        if key not in self.ready or self.ready[key].is_stale():
            self.ready[key] = _Ready(self.spec, images)
        ready = self.ready[key]
        run = ready.run
        ids = torch.arange(len(images), device=run.device)
        draws = Draws.of(int(torch.randint(2**62, (), generator=self.generator, device=CPU)), ids)

        with torch.inference_mode(False), torch.no_grad(), ready.at_present(images, draws) as attacker:
            clean = images.detach().to(run.device, torch.promote_types(images.dtype, torch.float32), copy=True)
            classes = attacker.oracle.logits(clean, draws).argmax(1) if labels is None else as_labels(labels)
            if len(classes) != len(images):
                raise InputError(f"There are {len(images)} images and {len(classes)} labels. Give one per image.")
            check_range(classes, run.classes)
            criterion = Criterion(classes.to(run.device).clone())
            problem = Problem(Region(run.threat, clean), criterion, attacker.oracle, draws, ids=ids)
            outcome = attacker.attack.run(problem)
            if outcome.points is None or outcome.budgets is not None or attacker.attack.is_users():
                return outcome.as_images(problem.region)[0].to(images)
            return problem.region.render(outcome.points).to(images)


class _Ready:
    """All that the checks found out, for images of one kind."""

    def __init__(self, spec: RunSpec, images: Tensor) -> None:
        weight = first_weight(spec.model.model)
        # A copy, on another device or a faster one, would stop following the weights. A batch stays whole, since
        # batch norm in training mode reads all of it.
        with Session(weight.device if weight.numel() else images.device, 2**20) as session:
            session.plan = Plan(passes_per_image=0, judged=False, adaptive=False, recorded=False)
            self.run = run = Run(session, replace(spec, data=DataSpec(images.detach()[:8].cpu())))
            (self.attacker,) = run.blind(run.attacks, [run.model])
            self.modules = list(session.model(spec.model).borrowed.modules.values())
            self.rewrite: Rewrite | None = None
            self.coarse, network, probe = False, run.model.pipeline.model, run.model.probe
            if run.model.ordinary and (found := checked_rewrite(network, probe[:2], network(probe[:2]))):
                self.rewrite, self.coarse = found[0], in_bfloat16(found[1], probe[:2]) is not None
        self.structure = _structure(self.modules)

    def is_stale(self) -> bool:
        return _structure(self.modules) != self.structure

    @contextmanager
    def at_present(self, images: Tensor, draws: Draws) -> Iterator[Attacker]:
        """The attacker for the model's weights and mode of the moment."""
        attacker, training = self.attacker, [each for each in self.modules if getattr(each, "training", False)]
        with _statistics_kept(training), ExitStack() as stack:
            if self.run.model.random:  # an attack may then seed the global generators
                stack.enter_context(kept_random_state([self.run.device]))
                seed_globals(draws.global_seed(), [self.run.device])
            if quick := self._fast_copy(images, bool(training)):
                attacker = replace(attacker, oracle=replace(attacker.oracle, classify=lambda x, _: quick(x)))
            yield attacker

    def _fast_copy(self, images: Tensor, training: bool) -> Adapter | None:
        network, passes = self.run.model.pipeline.model, len(images) * self.attacker.attack.estimate()
        pixels = passes * images.shape[-2:].numel()
        if not self.rewrite or pixels < FAST_PIXELS:
            return None
        # Which layer feeds which was traced in eval mode, and a flag may have changed it since. So layers are joined
        # only in that mode, and only if a check pays and passes.
        model = None if training or passes < CHECKED_PASSES else self.rewrite(network.model)
        if model is None or differ(network(images[:1]), network.around(model)(images[:1]), TOLERANCE):
            model = replace(self.rewrite, pairs=[])(network.model)
        return network.around(InBfloat16(model) if self.coarse and pixels >= COARSE_PIXELS else model)


def _structure(modules: list[nn.Module]) -> list[object]:
    """What the checks rest on: which layers there are, and their hooks."""
    return [
        (*each._modules.values(), *each._forward_hooks, *each._forward_pre_hooks, type(each))
        for each in modules
        if not isinstance(each, torch.jit.ScriptModule)
    ]


@contextmanager
def _statistics_kept(modules: list[nn.Module]) -> Iterator[None]:
    saved = [(each, name, own, own.clone()) for each in modules for name, own in each.named_buffers(recurse=False)]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            buffer.data.copy_(values)  # unseen by autograd, so a graph that holds the buffer stays valid
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
