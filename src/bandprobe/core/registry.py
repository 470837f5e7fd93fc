"""Named components, built from specs with their options checked."""

import functools
import importlib.metadata
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import existing_paths
from bandprobe.core.specs import Spec, parse_spec
from bandprobe.core.usercode import PREFIX, import_reference, instantiated, is_reference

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
    "loss": "bandprobe.attacks.losses",
    "recipe": "bandprobe.tasks.training.recipes",
}
RANGES = ("uniform", "choice")  # what a defence's option may be in place of one value
_factories: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in HOMES}
users_parts: dict[tuple[str, str], Any] = {}  # as they were registered, by kind and name
_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True, defer_build=True)


def register(kind: str, name: str | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let specs name a function or class. `kind` is attack, band, defense, detector, loss or recipe."""
    _check_kind(kind)

    def decorate(factory: Callable[P, T]) -> Callable[P, T]:
        key, ours = (name or factory.__name__).lower(), is_ours(factory)
        taken = _factories[kind] if ours else _loaded(kind)
        if key in taken and not _is_reloaded(users_parts.get((kind, key)), factory):
            raise InputError(
                f"There is already {'an' if kind == 'attack' else 'a'} {kind} {key!r}. Choose another name."
            )
        if ours:
            taken[key] = _checked(key, factory)
            return taken[key]
        users_parts[kind, key] = factory
        taken[key] = functools.wraps(factory, updated=())(functools.partial(_users_part, key, factory))
        return factory

    return decorate


def is_ours(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("bandprobe.")


def _is_reloaded(earlier: Any, factory: Any) -> bool:
    """A user's file is run again each time that it is named, and then registers its parts again."""
    if earlier is None or earlier.__qualname__ != factory.__qualname__:
        return False
    modules = [sys.modules.get(each.__module__) for each in (earlier, factory)]
    files = {os.path.realpath(getattr(each, "__file__", None) or "") for each in modules}
    by_name = any(each.__module__.startswith(PREFIX) for each in (earlier, factory))
    return by_name and len(files) == 1 and not hasattr(modules[1], factory.__name__)


def _checked(name: str, factory: Callable[P, T]) -> Callable[P, T]:
    """Its annotations check its options, and what it returns gets a `spec` that rebuilds it."""
    signature, checked = inspect.signature(factory), validate_call(config=_STRICT)(factory)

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
        object.__setattr__(component, "files", existing_paths(given.values()))
        return component

    return create


def _users_part(name: str, factory: Any, /, *args: Any, **options: Any) -> Any:
    try:
        return instantiated(factory, *args, **options)
    except TypeError as error:
        raise InputError(f"{name}: {error}. See `bandprobe list` for its options.") from error


def _check_kind(kind: str) -> None:
    if kind not in HOMES:
        raise InputError(f"Unknown kind {quoted(kind)}. {suggest(str(kind), HOMES)}")


def _loaded(kind: str) -> dict[str, Callable[..., Any]]:
    importlib.import_module(HOMES[kind])
    return _factories[kind]


def components(kind: str) -> dict[str, Callable[..., Any]]:
    """All of one kind, with those of the installed packages that have a `bandprobe` entry point."""
    for entry in importlib.metadata.entry_points(group="bandprobe"):
        try:
            entry.load()
        except Exception as error:
            raise InputError(
                f"The plug-in {entry.value} fails to load ({brief(error)}). Mend or uninstall it."
            ) from error
    return _loaded(kind)


def build(spec: str | Spec, kind: str | None = None, **options: Any) -> Any:
    """What a spec such as `"jpeg(quality=75)"` or `"mine.py:Blur(sigma=2)"` names. `options` may be any objects."""
    if not isinstance(spec, str | Spec):
        raise InputError(f"Expected a spec string such as 'mim(steps=10)', not {quoted(spec)}. See `bandprobe list`.")
    if kind is not None:
        _check_kind(kind)
    if isinstance(spec, str) and is_reference(spec.strip()):
        return import_reference(spec.strip(), **options)
    spec = parse_spec(spec) if isinstance(spec, str) else spec
    known: set[str] = set()
    for find in (_loaded, components):  # plug-ins come second, as looking for them is slow
        for each in [kind] if kind else HOMES:
            if factory := find(each).get(spec.name):
                return _made(each, factory, replace(spec, options=spec.options | options))
            known |= _factories[each].keys()
    raise InputError(f"Unknown {kind or 'name'} {quoted(spec.name)}. {suggest(spec.name, known)}")


def _made(kind: str, factory: Callable[..., Any], spec: Spec) -> Any:
    if not any(isinstance(each, Spec) and each.name in RANGES for each in (*spec.args, *spec.options.values())):
        return factory(*spec.args, **spec.options)
    if kind != "defense":
        raise InputError(f"{spec.name}: only a defence's options can be ranges. Give one value.")
    return importlib.import_module("bandprobe.defenses.ranges").ranged(factory, spec)


class ObjectName(str):
    """What a Python object is called. Unlike a spec, it cannot build it again."""


def resolved(given: Any, kind: str) -> tuple[Any, str]:
    """The component for a spec or an object, and what to call it."""
    if not isinstance(given, str | Spec):
        name = getattr(given, "spec", None) or ObjectName(spec_of(given))
        return instantiated(given) if inspect.isclass(given) else given, name
    component = build(given, kind)
    return component, getattr(component, "spec", None) or str(given).strip()


def spec_of(component: object) -> str:
    """The spec that a component was built from, or its name if it is a user's own."""
    if isinstance(component, functools.partial):
        return str(Spec(spec_of(component.func), (), {key: _plain(each) for key, each in component.keywords.items()}))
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
    return value if isinstance(value, str | int | float | Spec | None) else f"<{spec_of(value)}>"
