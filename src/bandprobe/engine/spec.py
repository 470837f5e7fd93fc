"""What a run is. Python calls, commands and study files all end in a `RunSpec`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.threat.threat import Threat

RANDOMNESS, GRADIENTS = ("random", "deterministic"), ("exact-gradients", "straight-through", "bypass", "no-gradients")


def listed(things: Any) -> tuple[Any, ...]:
    return () if things is None else tuple(things) if isinstance(things, list | tuple) else (things,)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Runs that hold the same one share the loaded model."""

    model: Any  # a name, or the model itself
    options: Mapping[str, Any] = field(default_factory=dict)  # of `load_model`
    classifier: str | None = None
    assume: Sequence[str] = ()
    keep_mode: bool = False
    label: str | None = None  # what a study calls it
    surrogate: "ModelSpec | None" = None  # a twin to take gradients from

    def __post_init__(self) -> None:
        for word in self.assume:
            if word not in RANDOMNESS + GRADIENTS:
                raise InputError(f"Cannot assume {quoted(word)}. {suggest(str(word), RANDOMNESS + GRADIENTS)}")
        for group in (RANDOMNESS, GRADIENTS):
            if len(words := sorted(set(self.assume) & set(group))) > 1:
                raise InputError(f"The assumptions {words[0]} and {words[1]} contradict each other. Keep one.")

    def assumed(self, group: Sequence[str]) -> str | None:
        return next((word for word in self.assume if word in group), None)


@dataclass(frozen=True, eq=False)
class DataSpec:
    data: Any
    options: Mapping[str, Any] | None = None  # of `load_data`. Without them, a stream is left unread


@dataclass(frozen=True)
class RunSpec:
    """All that decides a run's rows. The device, the batch size and the workers belong to the `Session`."""

    model: ModelSpec
    data: DataSpec
    threats: tuple[Threat, ...]  # by rising eps
    attacks: tuple[Any, ...] = ("auto",)
    defenses: tuple[Any, ...] = ()
    sources: tuple[ModelSpec, ...] = ()  # to craft on. `model` itself stands for the model without its defences
    adaptive: bool = True  # False crafts without the defences, if there are any
    targets: Any = None
    reject: int | None = None
    detector: Any = None  # its scores are recorded, and with `calibration` the attacker must also get past it
    calibration: tuple[DataSpec, float] | None = None  # clean images, and the share of them to flag
    corruptions: Any = None  # a `Suite` to judge the images under, in place of any attack
    certification: Any = None  # a `Certification`: the first defence is a smoothing, to be proven at each threat
    queries: int | None = None  # the attacker only asks the model, so often per image. Sources then guide it
    labels_only: bool = False
    seed: int = 0
    draws: int | None = None  # on how many to score a random model
    shard: int | None = None
    checks: bool = True
    save_images: bool = False
    keep_images: bool = False
    judged: bool = True  # False only crafts
    recorded: bool = True  # False if nothing is written or returned that says what was run
    in_grid: bool = False  # among other runs, which may reuse its images and already give the undefended figure

    def __post_init__(self) -> None:
        if not self.attacks:
            raise InputError("The list of attacks is empty. Give at least one, or leave it out.")
        for name, least in (("seed", 0), ("reject", 0), ("shard", 1), ("queries", 1)):
            value = getattr(self, name)
            if value is None and name != "seed":
                continue
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
                what = "number of queries" if name == "queries" else name
                raise InputError(f"The {what} is {quoted(value)}. Give a whole number of {least} or more.")
            object.__setattr__(self, name, int(value))
        if self.labels_only and not self.queries:
            raise InputError("labels_only is a limit on what queries tell. Give the number of queries too.")
        if self.queries and len(self.threats) > 1:
            raise InputError("Queries are spent on one budget. Give one eps, or none for each image's distance.")
        if self.queries and self.model.surrogate:
            raise InputError("An attacker who only asks has no twin of the model. Give the surrogate as a source.")


def as_threats(threat: Threat | Sequence[Threat]) -> tuple[Threat, ...]:
    """By rising eps."""
    given = listed(threat) or (threat,)
    for each in given:
        if not isinstance(each, Threat):
            raise InputError(f"The threat is {quoted(each)}. Give a bandprobe.Threat, such as Threat(eps=8/255).")
        if {**each.settings(), "eps": 0} != {**given[0].settings(), "eps": 0}:
            raise InputError("The threats of one run may differ only in eps. Evaluate each norm and band on its own.")
        if each.eps is None and len(given) > 1:
            raise InputError("A threat with no eps gives every budget at once. Give it alone, and ask accuracy_at.")
    return tuple(sorted({each.eps: each for each in given}.values(), key=lambda each: each.eps or 0))
