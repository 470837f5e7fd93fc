"""Setting up a run: borrowed models on a device, data matched to them, and every cheap check made."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bandprobe.attacks.losses import Goal
from bandprobe.attacks.problem import Attack, Oracle, Problem
from bandprobe.core.batching import BatchLimit
from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.memory import reusing_memory
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import build
from bandprobe.core.usercode import is_reference
from bandprobe.data.loading import as_data
from bandprobe.data.matching import check_range, matched
from bandprobe.data.sources import ArrayData, Data, FileData
from bandprobe.defenses.catalog import as_defenses, split_defenses
from bandprobe.defenses.contract import Defense, Pipeline
from bandprobe.evaluation.gradients import Gradients, choose_gradients
from bandprobe.evaluation.subject import Subject
from bandprobe.models.adapter import Adapter, unwrapped
from bandprobe.models.borrowing import Loan, borrowed, choose_device, placed
from bandprobe.models.classifier import Model, ModelInfo, info_of
from bandprobe.models.identity import ingredients
from bandprobe.models.loading import as_model
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

ASSUMPTIONS = ("random", "deterministic", "exact-gradients", "straight-through", "bypass", "no-gradients")
PROBE_IMAGES = 8


@dataclass
class Bench:
    target: Subject
    data: Data
    info: ModelInfo
    device: torch.device
    loan: Loan
    seed: int
    assumed_gradients: str | None
    sources: list[Subject]
    made_of: list[object]

    @property
    def classes(self) -> int:
        assert self.info.classes is not None
        return self.info.classes

    def draws(self, ids: Tensor) -> Draws:
        return Draws.of(self.seed, ids.to(self.device))

    def sample(self, threat: Threat) -> Problem:
        """A small problem to try things on, with arbitrary labels."""
        images = self.target.probe
        ids = torch.arange(len(images), device=self.device)
        oracle = Oracle(self.target.pipeline, self.target.limit)
        return Problem(Region(threat, images), Goal(0 * ids), oracle, self.draws(ids).fork("probe"))

    def prober(self, threat: Threat) -> Callable[[Subject], Gradients]:
        """Finds the best gradient of any subject of this run."""
        sample = self.sample(threat)
        return lambda subject: choose_gradients(
            subject, sample, self.assumed_gradients if subject is self.target else None
        )

    def shard_size(self) -> int:
        """How many images are worked on, and stored, together. The batch size has no say in it."""
        values = 5_000_000 * (1 if self.device.type == "cpu" else 8)
        most = 250 if self.target.pipeline.defenses else 1000
        return max(1, min(most, max(4, values // self.target.probe[0].numel() // 8 * 8)))

    def weights_identity(self) -> str:
        """Of every module that took part. Unlike `model_identity`, it is the same in any process."""
        return fingerprint(self._weights())

    def model_identity(self) -> str:
        """Changes with the weights, settings and code of the models and defences."""
        weights = {id(tensor) for tensor in self._weights()}
        specs = [re.sub(r"0x[0-9a-f]+", "", module.extra_repr()) for module in self.loan.modules.values()]
        return fingerprint(
            [self.weights_identity(), *specs, *(each for each in self.made_of if id(each) not in weights)]
        )

    def _weights(self) -> list[Tensor]:
        return [
            each
            for module in self.loan.modules.values()
            for each in (*module.parameters(False), *module.buffers(False))
        ]


@contextmanager
def set_up(
    model: Any,
    data: Any,
    *,
    defense: Any = None,
    source: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    keep_mode: bool = False,
    classifier: str | None = None,
    assume: str | Sequence[str] = (),
) -> Iterator[Bench]:
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise InputError(f"The seed is {quoted(seed)}. Give a whole number of 0 or more.")
    assumed_random, assumed_gradients = _assumptions([assume] if isinstance(assume, str) else list(assume))
    limit, passes = BatchLimit(2 if batch_size is None else batch_size), Counter[str]()
    with torch.inference_mode(False):
        added = as_defenses(defense)
        named = [model, *([] if source is None else source if isinstance(source, list | tuple) else [source])]
        if source is not None and len(named) == 1:
            raise InputError("The list of sources is empty. Give at least one model, or leave it out.")
        given = [as_model(each) for each in named]
    place, made_of = choose_device(device, given[0]), ingredients(*given, *added)

    with borrowed([*given, *added], place, keep_mode) as loan, reusing_memory():

        def pipeline_of(whole: Model, extra: tuple[Defense, ...] = ()) -> Pipeline:
            bare, defenses = split_defenses(unwrapped(whole))
            moved = [placed(each, place) for each in (*extra, *defenses)]
            return Pipeline(Adapter(placed(unwrapped(bare), place), limit, passes), tuple(moved))  # type: ignore[arg-type]

        pipeline = pipeline_of(given[0], added)
        with loan.watching(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*global hooks")
            images, info = matched(as_data(data, given[0]), pipeline.model, place)
            images = images.labelled_for(info)
            probe = images.peek(PROBE_IMAGES).images.to(place)
            limit.size = BatchLimit.for_images(probe.shape, place, batch_size).size
            target = Subject(pipeline, probe, classifier)
            target.check_defenses()
            sources = [_source(pipeline_of(each), probe) for each in given[1:]]
        if isinstance(images, ArrayData | FileData):
            check_range(images.all_labels(), info.classes or 0)
        for each in (target, *sources):
            each.find_randomness(assumed_random if each is target else None)
            each.pixels = (images.count or 0) * probe.shape[-2:].numel()
        # A network that a named function has just built is in training mode by default, not by anyone's choice.
        if loan.switched and not all(is_reference(info_of(each).name) for each in given):
            target.notes.append("The model was in training mode, so it was run in eval mode. keep_mode=True keeps it.")
        yield Bench(target, images, info, place, loan, int(seed), assumed_gradients, sources, made_of)


def _source(pipeline: Pipeline, probe: Tensor) -> Subject:
    subject = Subject(pipeline, probe)
    try:
        pipeline.model(probe[:1])
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The source {info_of(pipeline.model.model).name} fails on images of shape {tuple(probe.shape[1:])} "
            f"({brief(error)}). Tell it its size: bandprobe.load_model(model, size=N)."
        ) from error
    subject.check_defenses()
    return subject


def _assumptions(words: list[str]) -> tuple[bool | None, str | None]:
    for word in words:
        if word not in ASSUMPTIONS:
            raise InputError(f"Cannot assume {quoted(word)}. {suggest(str(word), ASSUMPTIONS)}")
    randomness, gradients = (sorted(set(words) & set(group)) for group in (ASSUMPTIONS[:2], ASSUMPTIONS[2:]))
    for group in (randomness, gradients):
        if len(group) > 1:
            raise InputError(f"The assumptions {group[0]} and {group[1]} contradict each other. Keep one.")
    return randomness == ["random"] if randomness else None, gradients[0] if gradients else None


def as_attack(attack: str | Attack) -> Attack:
    return attack if isinstance(attack, Attack) else build(attack, "attack")


def as_threat(threat: object) -> Threat:
    if not isinstance(threat, Threat):
        raise InputError(f"The threat is {quoted(threat)}. Give a bandprobe.Threat, such as Threat(eps=8/255).")
    return threat
