"""Attacks from outside the package, and images that were made elsewhere."""

import copy
import inspect
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.problem import Attack, Outcome, Problem
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.registry import is_ours, register, resolved
from bandprobe.core.usercode import ModelHandle, blamed, takes_model, with_model
from bandprobe.data.loading import load_data
from bandprobe.data.sources import Data, IndexedData
from bandprobe.models.classifier import ModelInfo


class OwnAttack(Attack):
    def is_users(self) -> bool:
        return True


class OwnSearch(OwnAttack):
    """A user's subclass of `Attack`. Only a latent point proves its band, so anything else is judged as images."""

    def __init__(self, attack: Attack, spec: str) -> None:
        self.attack, self.spec, self.needs_gradients = attack, spec, attack.needs_gradients

    def run(self, problem: Problem) -> Outcome:
        with blamed(f"The attack {self.spec}"):
            outcome = self.attack.run(problem)
        made = (
            outcome.images if isinstance(outcome, Outcome) and outcome.points is None else getattr(outcome, "points", 0)
        )
        if getattr(made, "shape", None) != problem.region.clean.shape:
            raise InputError(f"{self.spec}.run must return bandprobe.Outcome(points), with a point for each image.")
        if outcome.points is not None and not problem.region.latent:
            return replace(outcome, points=None, images=problem.region.render(outcome.points.detach()))
        return outcome

    def estimate(self) -> int:
        return self.attack.estimate()


class OwnFunction(OwnAttack):
    """`function(images, labels) -> images`, called a batch at a time. In a targeted run it is given the targets."""

    needs_gradients, own_budget = False, True

    def __init__(self, function: Any, spec: str) -> None:
        self.function, self.spec = function, spec
        self.uses_gradients = takes_model(function)

    def for_queries(self, queries: int) -> None:
        """None: its queries cannot be counted, as a call names no image, and it may hold the model itself."""

    def run(self, problem: Problem) -> Outcome:
        clean, criterion = problem.region.clean, problem.criterion
        classes = criterion.labels if criterion.aims is None else criterion.aims

        def attacked(rows: slice) -> Tensor:
            function = self.function
            if self.uses_gradients:
                function = with_model(function, ModelHandle().point_at(problem.oracle.classify, problem.draws[rows]))
            if criterion.targeted and hasattr(function, "set_mode_targeted_by_label"):  # torchattacks must be told
                (function := copy.copy(function)).set_mode_targeted_by_label(quiet=True)
            with torch.enable_grad():
                images = function(clean[rows].clone(), classes[rows].clone())
            if not isinstance(images, Tensor | np.ndarray) or tuple(images.shape) != clean[rows].shape:
                raise InputError(
                    f"The attack {self.spec} must return images of the shape that it is given, and no more."
                )
            return torch.as_tensor(images).detach().to(clean)

        with blamed(f"The attack {self.spec}"):
            return Outcome(images=torch.cat(problem.oracle.limit.map(attacked, len(clean))))


class GivenImages(OwnAttack):
    needs_gradients = uses_gradients = False
    own_budget = True
    content = ""

    def __init__(self, images: IndexedData, spec: str = "") -> None:
        self.images, self.spec = images, spec

    def for_data(self, data: Data) -> Attack:
        """Paired with the data by their names if those are all there, and otherwise by their order."""
        channels = data.peek(1).images.shape[1]
        images = self.images.framed_for(ModelInfo(channels=channels))
        if isinstance(data, IndexedData):
            theirs, wanted = (_stems(each) for each in (images, data))
            places = {name: place for place, name in enumerate(theirs)}
            if len(places) == len(theirs) and places.keys() >= set(wanted):
                images = images.subset(np.array([places[name] for name in wanted]))
            elif len(images) != len(data):
                raise InputError(f"{self.spec} has {len(images)} images and the data {len(data)}. Give one for each.")
        paired = GivenImages(images, self.spec)
        paired.files, paired.content = tuple(images.files()), images.content()
        return paired

    def run(self, problem: Problem) -> Outcome:
        assert problem.ids is not None
        clean = problem.region.clean
        if problem.ids.max() >= len(self.images):
            raise InputError(f"{self.spec} has {len(self.images)} images and the data more. Give one for each.")
        if (images := self.images.read(problem.ids.cpu()).images).shape != clean.shape:
            raise InputError(
                f"{self.spec} has images of shape {tuple(images.shape[1:])}, and the model sees "
                f"{tuple(clean.shape[1:])}. Give them as the model sees them."
            )
        images = images.to(clean)
        region, some = problem.region, slice(32)
        nearest = clean[torch.cdist(images[some].flatten(1), clean.flatten(1)).argmin(1)]
        own, other = (region.norm.size(images[some] - each) / region.budgets()[some] for each in (clean[some], nearest))
        if ((own > 2) & (other < 1.01)).any():
            raise InputError(
                f"Some images of {self.spec} lie within the budget of another image than their own. Give "
                "them the data's file names, or its order."
            )
        return Outcome(images=images)


def _stems(data: IndexedData) -> list[str]:
    return [str(PurePosixPath(name).with_suffix("")) for name in data.names()]


@register("attack")
def images(made: Any) -> Attack:
    """Adversarial images that were made elsewhere: a folder, an .npz or an array, with one for each image."""
    return GivenImages(load_data(made))


def as_attack(given: Any) -> Attack:
    if isinstance(given, Tensor | np.ndarray):
        return images(given)
    attack, spec = resolved(given, "attack")
    if isinstance(attack, Attack):
        return attack if is_ours(attack) else OwnSearch(attack, spec)
    if inspect.isclass(attack) and issubclass(attack, Attack):
        raise InputError(f"{spec} gets the model with each problem, as problem.oracle. Drop its parameter `model`.")
    if not callable(attack):
        raise InputError(f"{quoted(given)} is not an attack. Give a spec, or a function of images and labels.")
    return OwnFunction(attack, spec)
