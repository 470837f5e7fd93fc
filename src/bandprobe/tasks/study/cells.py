"""From a design's grids to its cells: one evaluation each."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.specs import Spec, parse_spec
from bandprobe.core.usercode import blamed, instantiated, is_reference, location_of
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec
from bandprobe.tasks.study.design import DATA_OPTIONS, Design, Grid, ModelEntry
from bandprobe.threat.threat import Threat

MAX_CELLS = 10_000
NONE, WHITE_BOX, GREY_BOX, BLACK_BOX = "none", "white-box", "grey-box", "black-box"
_AXES = ("models", "defenses", "sources", "attacks", "eps", "bands", "targets", "seeds")
# What grids of one name must agree on, for their rows to be comparable.
_COMMON = ("data", *DATA_OPTIONS, "strict", "draws", "detector", "reject")


@dataclass(frozen=True)
class Cell:
    spec: RunSpec
    labels: dict[str, Any]  # how the results name it


def cells_of(design: Design, names: "Names | None" = None) -> list[Cell]:
    grids = design.grids()
    firsts = {grid.name: grid for grid in reversed(grids)}
    for grid in grids:
        for key in ("data", "models"):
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
    names = names or Names(design.names)
    cells = (cell for grid in grids for cell in _expanded(design, grid, names))
    return list({tuple(cell.labels.values()): cell for cell in cells}.values())


class Names:
    """What each name stands for. Cells that name the same thing get the same object, and so share it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.model, self.data = functools.cache(self._model), functools.cache(self._data)
        self.named = functools.cache(self._named)

    def _model(self, name: str, with_twin: bool = True) -> ModelSpec:
        named = self.given.get(name, name)
        if isinstance(named, list | tuple):
            raise InputError(f"{quoted(name)} is an ensemble, which can only be a source. List its models one by one.")
        entry = named if isinstance(named, ModelEntry) else ModelEntry(model=named)
        options = entry.model_dump(
            exclude={"model", "classifier", "surrogate", "assume", "keep_mode"}, exclude_none=True
        )
        twin = self._model(entry.surrogate, False) if entry.surrogate and with_twin else None
        return ModelSpec(entry.model, options, entry.classifier, entry.assume, entry.keep_mode, name, twin)

    def _data(self, name: str, **options: Any) -> DataSpec:
        return DataSpec(self.given.get(name, name), options)

    def _named(self, text: str) -> Any:
        """A name may be given options, as in `Blur(sigma=2)`."""
        name, _, options = (text, "", "") if text in self.given else text.partition("(")
        named = self.given.get(name, text)
        if isinstance(named, ModelEntry):
            raise InputError(f"{quoted(name)} names a model. List it under models or sources.")
        # A name that only repeats its part's own name does not hide that part.
        if name not in self.given or not options or (isinstance(named, str) and named.partition("(")[0] == name):
            return named if text in self.given else text
        call = parse_spec(f"options({options}")
        if isinstance(named, list | tuple):
            raise InputError(f"{quoted(name)} is a list, which takes no options. Give them to one of its members.")
        if isinstance(named, str):
            place = location_of(named) if is_reference(named) else ""
            start, bracket, earlier = named.removeprefix(place).partition("(")
            fixed = parse_spec(f"options({earlier}") if bracket else Spec("")
            merged = Spec("", call.args or fixed.args, fixed.options | call.options)
            return f"{place}{start}{merged}"
        with blamed(text):
            return instantiated(named, *call.args, **call.options)

    def part(self, name: str) -> Any:
        """An attack, defence or detector. Its `pool` and `weights` may be names too."""
        named = self.named(name)
        if not isinstance(named, str) or is_reference(named):
            return named
        spec = parse_spec(named)
        found = {key: self.given.get(spec.options.get(key, "")) for key in ("pool", "weights")}
        return str(replace(spec, options=spec.options | {key: value for key, value in found.items() if value}))

    def members(self, given: Sequence[str]) -> tuple[str, ...]:
        """A name may stand for a list: an ensemble of sources, a chain of defences, or several attacks."""
        members: list[Any] = []
        for name in given:
            members += listed if isinstance(listed := self.given.get(name), list | tuple) else [name]
        if not members or not all(isinstance(each, str) for each in members):
            raise InputError(f"{quoted(given[0])} must list at least one name or spec, each as text.")
        return tuple(members)


def _expanded(design: Design, grid: Grid, names: Names) -> Iterator[Cell]:
    data = names.data(grid.data, **{key: getattr(grid, key) for key in DATA_OPTIONS})

    @functools.cache
    def threat_of(budget: str, band: str, seed: int) -> Threat:
        eps = None if budget.strip().lower() == NONE else budget
        if band.lower() == NONE:
            return Threat(eps, grid.norm)
        named = names.part(band)
        parsed = parse_spec(named) if isinstance(named, str) and not is_reference(named) else None
        if parsed and parsed.name == "random" and len(parsed.args) + len(parsed.options) == 1:
            named = str(replace(parsed, options={**parsed.options, "seed": seed}))
        return Threat(eps, grid.norm, named, grid.strict)

    for model, chain, source, attacks, eps, band, targets, seed in itertools.product(
        *(getattr(grid, axis) for axis in _AXES)
    ):
        threat = threat_of(str(eps), band, seed)
        if threat.norm == "linf" and threat.eps == 1:
            raise InputError('eps is 1, the whole pixel range. Did you mean "1/255"?')
        setting = source[0].lower().replace("gray", "grey") if len(source) == 1 else None
        sources = {WHITE_BOX: (), GREY_BOX: (model,)}.get(setting or "", names.members(source))
        defenses = tuple(names.part(each) for each in names.members(chain) if each.lower() != NONE)
        labels = {
            "grid": grid.name, "model": model, "defense": ", ".join(chain) if defenses else NONE,
            "source": setting if setting in (WHITE_BOX, GREY_BOX) else " + ".join(source),
            "attack": " + ".join(attacks), "eps": threat.eps, "norm": threat.norm,
            "band": band if threat.band else NONE, "targets": targets, "seed": seed,
        }  # fmt: skip
        if grid.queries:  # such an attacker has no white box
            labels["source"] = labels["source"] if sources else BLACK_BOX
            labels["attack"] += f" in {grid.queries:,} queries{' for labels' * grid.labels_only}"
        spec = RunSpec(
            names.model(model), data, (threat,), tuple(map(names.part, names.members(attacks))), defenses,
            tuple(map(names.model, sources)), targets=None if targets == NONE else targets, reject=grid.reject,
            detector=grid.detector and names.part(grid.detector), seed=seed, draws=grid.draws, shard=design.shard,
            checks=design.checks, keep_images=design.keep_images, in_grid=True,
            queries=grid.queries, labels_only=grid.labels_only,
        )  # fmt: skip
        yield Cell(spec, labels)
