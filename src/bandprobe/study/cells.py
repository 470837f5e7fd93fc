"""From a design's grids to its cells: one evaluation each."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.registry import build
from bandprobe.core.specs import parse_spec
from bandprobe.study.design import Design, Grid
from bandprobe.threat.threat import Threat

MAX_CELLS = 10_000
NONE, WHITE_BOX, GREY_BOX = "none", "white-box", "grey-box"
_AXES = ("models", "defenses", "sources", "attacks", "eps", "bands", "targets", "seeds")
# What grids of one name must agree on, for their rows to be comparable.
_COMMON = ("data", "size", "limit", "first_label", "strict", "draws", "detector")


@dataclass(frozen=True)
class Images:
    data: str
    size: int | None
    limit: int | None
    first_label: int | None


@dataclass(frozen=True)
class Target:
    """What is judged, and on which images."""

    images: Images
    model: str
    defenses: tuple[str, ...] = ()
    draws: int | None = None  # on how many to score it, if it is random


@dataclass(frozen=True)
class Cell:
    target: Target
    sources: tuple[str, ...]  # none in a white-box cell
    attack: str
    threat: Threat
    targets: str | None
    seed: int
    detector: str | None
    labels: dict[str, Any]  # how the results name it


def cells_of(design: Design) -> list[Cell]:
    grids = design.grids()
    firsts = {grid.name: grid for grid in reversed(grids)}
    for grid in grids:
        for key in ("data", "models", "eps"):
            if getattr(grid, key) is None:
                where = f" for the grid {quoted(grid.name)}" if len(grids) > 1 else ""
                raise InputError(f"The study gives no {key}{where}. Add it, above the [names] table or in the grid.")
        for key in _COMMON:
            if getattr(grid, key) != getattr(firsts[grid.name], key):
                raise InputError(f"Two grids named {quoted(grid.name)} differ in {key}. Give each a name of its own.")
    for name in design.names:
        if name.lower() in (NONE, WHITE_BOX, GREY_BOX) or (
            name in Design.model_fields and name not in ("data", "grid")
        ):
            raise InputError(f"{quoted(name)} cannot be a name. If it is a setting, move it above the [names] table.")
    if (count := sum(math.prod(len(getattr(grid, axis)) for axis in _AXES) for grid in grids)) > MAX_CELLS:
        raise InputError(f"The study has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it.")
    cells = (cell for grid in grids for cell in _expanded(grid, design.names))
    return list({tuple(cell.labels.values()): cell for cell in cells}.values())


def _expanded(grid: Grid, names: Mapping[str, Any]) -> Iterator[Cell]:
    assert grid.data is not None
    images = Images(grid.data, grid.size, grid.limit, grid.first_label)

    def spec(text: str) -> str:
        return str(names.get(text, text))

    @functools.cache
    def threat_of(eps: str, band: str, seed: int) -> Threat:
        if band.lower() == NONE:
            return Threat(eps, grid.norm)
        parsed = parse_spec(spec(band))
        if parsed.name == "random" and len(parsed.args) + len(parsed.options) == 1:
            parsed = replace(parsed, options={**parsed.options, "seed": seed})
        return Threat(eps, grid.norm, build(parsed, "band"), grid.strict)

    attacks = {attack: build(spec(attack), "attack").spec for attack in grid.attacks}
    for model, chain, source, attack, eps, band, targets, seed in itertools.product(
        *(getattr(grid, axis) for axis in _AXES)
    ):
        threat = threat_of(str(eps), band, seed)
        if threat.norm == "linf" and threat.eps == 1:
            raise InputError('eps is 1, the whole pixel range. Did you mean "1/255"?')
        setting = source[0].lower().replace("gray", "grey") if len(source) == 1 else None
        sources = {WHITE_BOX: (), GREY_BOX: (model,)}.get(setting or "", _members(source, names))
        defenses = tuple(each for each in _members(chain, names) if each.lower() != NONE)
        labels = {
            "grid": grid.name, "model": model, "defense": ", ".join(chain) if defenses else NONE,
            "source": setting if setting in (WHITE_BOX, GREY_BOX) else " + ".join(source), "attack": attack,
            "eps": threat.eps, "norm": threat.norm, "band": band if threat.band else NONE, "targets": targets,
            "seed": seed,
        }  # fmt: skip
        target, aims = Target(images, model, defenses, grid.draws), None if targets == NONE else targets
        yield Cell(target, sources, attacks[attack], threat, aims, seed, grid.detector, labels)


def _members(given: Sequence[str], names: Mapping[str, Any]) -> tuple[str, ...]:
    """A name may stand for a list: an ensemble of sources, or a chain of defences."""
    members: list[Any] = []
    for name in given:
        members += listed if isinstance(listed := names.get(name), list | tuple) else [name]
    if not members or not all(isinstance(each, str) for each in members):
        raise InputError(f"{quoted(given[0])} must list at least one name or spec, each as text.")
    return tuple(members)
