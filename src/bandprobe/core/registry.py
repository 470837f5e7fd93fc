"""Named components, built from specs with their options checked."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.core.specs import Spec, parse_spec

P = ParamSpec("P")
T = TypeVar("T")

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# Importing a kind's module registers its components. A name that two kinds share means the first.
HOMES = {
    "attack": "bandprobe.attacks.catalog",
    "band": "bandprobe.threat.bands",
    "defense": "bandprobe.defenses.catalog",
    "detector": "bandprobe.defenses.detectors",
    "recipe": "bandprobe.training.recipes",
}
_factories: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in HOMES}
_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True, defer_build=True)


def register(kind: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Name a factory. Its annotations check its options, and what it returns gets a `spec` that rebuilds it."""

    def decorate(factory: Callable[P, T]) -> Callable[P, T]:
        name, signature = factory.__name__, inspect.signature(factory)
        checked = validate_call(config=_STRICT)(factory)

        @functools.wraps(factory)
        def create(*args: P.args, **options: P.kwargs) -> T:
            given = _bind(name, signature, args, options)
            try:
                component = checked(**given)  # type: ignore[call-arg]
            except ValidationError as error:
                raise InputError(_explain(name, error)) from None
            shown = {key: _plain(value) for key, value in given.items()}
            required = [key for key, each in signature.parameters.items() if each.default is each.empty]
            object.__setattr__(component, "spec", str(Spec(name, tuple(map(shown.pop, required)), shown)))
            return component

        _factories[kind][name] = create
        return create

    return decorate


def components(kind: str) -> dict[str, Callable[..., Any]]:
    importlib.import_module(HOMES[kind])
    return _factories[kind]


def build(spec: str | Spec, kind: str | None = None) -> Any:
    """The attack, band, defence, detector or recipe that a spec such as `"jpeg(quality=75)"` names."""
    if not isinstance(spec, str | Spec):
        raise InputError(f"Expected a spec string such as 'mim(steps=10)', not {quoted(spec)}. See `bandprobe list`.")
    if kind is not None and kind not in HOMES:
        raise InputError(f"Unknown kind {quoted(kind)}. {suggest(kind, HOMES)}")
    spec = parse_spec(spec) if isinstance(spec, str) else spec
    known: list[str] = []
    for each in [kind] if kind else HOMES:
        if factory := components(each).get(spec.name):
            return factory(*spec.args, **spec.options)
        known += components(each)
    raise InputError(f"Unknown {kind or 'name'} {quoted(spec.name)}. {suggest(spec.name, known)}")


def spec_of(component: object) -> str:
    """The spec that a component was built from, or its name if it is a user's own."""
    return str(getattr(component, "spec", None) or getattr(component, "__name__", type(component).__name__))


def _bind(name: str, signature: inspect.Signature, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    for key in options.keys() - signature.parameters.keys():
        remedy = suggest(key, signature.parameters) if signature.parameters else "It takes none."
        raise InputError(f"{name} has no option {quoted(key)}. {remedy}")
    try:
        return dict(signature.bind(*args, **options).arguments)
    except TypeError as error:
        raise InputError(f"{name}: {error}. Write it as {name}({', '.join(signature.parameters)}).") from None


def _explain(name: str, error: ValidationError) -> str:
    first = error.errors()[0]
    wanted = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{name}: {first['loc'][0]}={quoted(first['input'])} {wanted}. Change it, or see `bandprobe list`."


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | list) and all(isinstance(item, str | int | float | Spec) for item in value):
        return tuple(value)
    return value if isinstance(value, str | int | float | Spec | None) else f"<{type(value).__name__}>"
