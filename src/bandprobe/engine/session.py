"""A process's models, data and parts: each loaded once, borrowed, and handed back at the end."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bandprobe.core.batching import BatchLimit
from bandprobe.core.devices import CPU, holds
from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.memory import reusing_memory
from bandprobe.core.rows import fitting
from bandprobe.core.usercode import is_reference
from bandprobe.data.file_data import FileData
from bandprobe.data.loading import as_data, load_data
from bandprobe.data.matching import check_range, matched
from bandprobe.data.sources import ArrayData, Data
from bandprobe.defenses.catalog import as_defenses, split_defenses
from bandprobe.defenses.contract import Defense, Pipeline
from bandprobe.engine.caveats import caveats
from bandprobe.engine.spec import RANDOMNESS, DataSpec, ModelSpec
from bandprobe.models.adapter import unwrapped
from bandprobe.models.borrowing import Borrowed, borrowed
from bandprobe.models.classifier import Model, ModelInfo, info_of
from bandprobe.models.failures import call_failure
from bandprobe.models.identity import ingredients
from bandprobe.models.loading import as_model, load_model
from bandprobe.models.placement import Settling, choose_device, placed
from bandprobe.views.choice import BATCH_BYTES
from bandprobe.views.ordinary import ordinary_bytes
from bandprobe.views.tested import TestedModel

PROBE_IMAGES, PROBE_VALUES = 8, 8_000_000  # the most images, and the most pixel values in more than two
STREAM_IMAGES = 1000  # that a stream is taken to hold
T = TypeVar("T")


@dataclass(frozen=True)
class LoadedModel:
    given: Model  # as it came
    network: Settling  # without its declared defences
    defenses: tuple[Defense, ...]
    borrowed: Borrowed


@dataclass(frozen=True, eq=False)
class Matched:
    """Data that is framed and labelled for a model."""

    data: Data
    info: ModelInfo
    classes: int
    probe: Tensor  # the first few images, on the run's device
    model: ModelSpec
    scores: Tensor  # that model's, on the first of them


@dataclass(frozen=True)
class Plan:
    """What the session's runs will ask of a model, which decides how much set-up it repays."""

    passes_per_image: int = 100
    judged: bool = True
    adaptive: bool = True
    recorded: bool = True  # the results say which model it was, as it stood before its first call


class Session(ExitStack):
    def __init__(self, device: str | torch.device | None = None, batch_size: int | None = None) -> None:
        super().__init__()
        self.device, self.batch_size = device, None if batch_size is None else BatchLimit(batch_size).size
        self.passes, self.shard_passes = Counter[str](), Counter[str]()  # all, and the part that shards account for
        self.plan: Plan | None = None  # which its first run sets
        self.cache: dict[Hashable, Any] = {}
        self.slots: dict[str, tuple[Hashable, Any]] = {}
        self.parts: dict[int, tuple[Any, list[object]]] = {}  # each with its ingredients from before its first call

    def __enter__(self) -> "Session":
        self.enter_context(borrowed([]))
        self.enter_context(reusing_memory())
        return self

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

    def latest(self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        """Remembers one value per slot, so memory stays at one shard's worth."""
        if slot not in self.slots or self.slots[slot][0] != key:
            self.slots.pop(slot, None)
            self.slots[slot] = key, make()
        return self.slots[slot][1]

    def part(self, given: Any, convert: Callable[[Any], T]) -> T:
        """The attack or detector for a spec or an object."""
        return self.once((convert, given if isinstance(given, str) else id(given)), lambda: self.noted(convert(given)))

    def defenses(self, given: Any) -> tuple[Defense, ...]:
        key = "defenses", given if isinstance(given, str) else id(given)
        return self.once(key, lambda: tuple(map(self.noted, as_defenses(given))))

    def noted(self, part: T) -> T:
        if id(part) not in self.parts:
            self.parts[id(part)] = part, ingredients(part)
        return part

    def fingerprint(self, part: object) -> str:
        """Of its weights, settings and code. It does not depend on the device."""
        return self.once(("fingerprint", id(part)), lambda: fingerprint(self.parts[id(self.noted(part))][1]))

    def model(self, spec: ModelSpec) -> LoadedModel:
        def load() -> LoadedModel:
            given = load_model(spec.model, **spec.options) if spec.options else as_model(spec.model)
            if self.plan is None or self.plan.recorded:
                self.noted(given)
            device = choose_device(self.device, given)
            modules = self.enter_context(borrowed([given], device, spec.keep_mode))
            network, defenses = split_defenses(unwrapped(given))
            adapter = Settling(unwrapped(network), device, BatchLimit(self.batch_size or 2), self.passes)
            return LoadedModel(given, adapter, defenses, modules)

        return self.once(spec, load)

    def data(self, spec: DataSpec, model: ModelSpec) -> Matched:
        def match() -> Matched:
            loaded = self.model(model)
            given = spec.data, loaded.given
            data = as_data(*given) if spec.options is None else load_data(*given, **spec.options)
            with _watching(loaded):
                data, info, scores = matched(data, loaded.network, CPU)
            data, classes = data.labelled_for(info), info.classes or 0
            if isinstance(data, ArrayData | FileData):
                check_range(data.all_labels(), classes)
            probe = data.peek(fitting(PROBE_VALUES, data.peek(1).images.numel(), PROBE_IMAGES, fewest=2)).images
            # The attack works where it was told to, or beside the model, unless that would round the images.
            device = loaded.network.device if self.device is None else loaded.network.wanted
            return Matched(data, info, classes, probe.to(device if holds(device, probe.dtype) else CPU), model, scores)

        return self.once((spec, model), match)

    def tested(self, spec: ModelSpec, images: Matched, defenses: tuple[Any, ...] = ()) -> TestedModel:
        """The model behind these defences and its own, checked on these images. They may be another model's."""
        loaded, probe, plan = self.model(spec), images.probe, self.plan or Plan()
        key = spec, self.once(("probe", images), lambda: fingerprint([probe.shape, probe]))

        def network() -> TestedModel:
            first = loaded.network
            try:
                with _watching(loaded):
                    classes = first.classes or first(probe[:1]).shape[1]
            except InputError:
                raise
            except Exception as error:
                raise call_failure(first.model, probe[:1].to(first.device), error, "source") from error
            adapter = first.around(first.model)
            adapter.classes, adapter.limit = classes, BatchLimit.for_images(probe.shape, first.device, self.batch_size)
            planned = (images.data.count or STREAM_IMAGES) * plan.passes_per_image
            model = TestedModel(Pipeline(adapter), probe, planned, spec.classifier)
            # A verdict is worth every check. For a named attack, one watched pass will do if it shows nothing odd.
            if not plan.adaptive and images.model is spec and isinstance(adapter.model, nn.Module):
                size = ordinary_bytes(adapter, probe[:1], images.scores)
                if size is not None and size * min(adapter.limit.size, images.data.count or math.inf) <= BATCH_BYTES:
                    model.first_scores = images.scores.to(probe.device)
            return model

        def defended() -> TestedModel:
            chain = (*(each for given in defenses for each in self.defenses(given)), *loaded.defenses)
            for defense in chain:
                loaded.borrowed.adopt(defense)
            model = self.once(key, network).behind(tuple(placed(each, probe.device) for each in chain))
            with _watching(loaded):
                model.check_defenses()
            word = spec.assumed(RANDOMNESS) or ("deterministic" if model.ordinary and not plan.judged else None)
            model.find_randomness(None if word is None else word == "random")
            # A network that a named function has just built is in training mode by default, not by anyone's choice.
            if loaded.borrowed.switched and not is_reference(info_of(loaded.given).name):
                text = "The model was in training mode, so it was run in eval mode. keep_mode=True keeps it."
                model.findings.append(Finding("training_mode", text))
            model.findings += self.once(("caveats", images), lambda: caveats(images.data, images.info))
            return model

        return self.once((key, *(each if isinstance(each, str) else id(each) for each in defenses)), defended)


@contextmanager
def _watching(model: LoadedModel) -> Iterator[None]:
    with model.borrowed.watching(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")
        yield
