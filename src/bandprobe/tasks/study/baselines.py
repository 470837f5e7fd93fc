"""Which cells of each grid the others are tested against."""

from collections.abc import Mapping, Sequence
from typing import Any

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.results.standings import AXES, default_baseline
from bandprobe.tasks.study.cells import Cell
from bandprobe.tasks.study.design import Design


def baselines_of(design: Design, cells: Sequence[Cell]) -> dict[str, dict[str, str]]:
    """By grid, the labels of its baseline. The file's own `baseline` holds for the grids that have such cells."""
    found, refusals = {}, []
    if design.baseline:
        _resolved(design.baseline, [cell.labels for cell in cells])
    for name in dict.fromkeys(grid.name for grid in design.grid):
        labels = [cell.labels for cell in cells if cell.labels["grid"] == name]
        own = [grid.baseline for grid in design.grid if grid.name == name and grid.baseline]
        if any(each != own[0] for each in own):
            raise InputError(f"Two grids named {quoted(name)} differ in baseline. Give each a name of its own.")
        try:
            wanted = own[0] if own else design.baseline
            found[name] = _resolved(wanted, labels) if wanted else default_baseline(labels)
        except InputError as error:
            if own:
                raise
            found[name] = default_baseline(labels)
            refusals.append(error)
    if len(refusals) == len(found):
        raise refusals[0]
    return found


def _resolved(wanted: str | Mapping[str, str], labels: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    known = {axis: {each[axis] for each in labels} for axis in AXES}
    if isinstance(wanted, str):
        holding = sorted((axis for axis in AXES if wanted in known[axis]), key=lambda axis: len(known[axis]) == 1)
        if not holding:
            raise InputError(
                f"No cell has the baseline {quoted(wanted)}. {suggest(wanted, set().union(*known.values()))}"
            )
        return {holding[0]: wanted}
    for axis, value in wanted.items():
        if axis not in AXES:
            raise InputError(f"A baseline has no key {quoted(axis)}. {suggest(axis, AXES)}")
        if value not in known[axis]:
            raise InputError(f"No cell has the baseline's {axis} {quoted(value)}. {suggest(value, known[axis])}")
    if not any(wanted.items() <= each.items() for each in labels):
        raise InputError(f"No cell has all of the baseline {quoted(wanted)}. Add one, or name another.")
    return dict(wanted)
