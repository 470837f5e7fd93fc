"""`compare`: is the second run better or worse than the first?"""

import os
from collections.abc import Sequence
from typing import Any

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike, user_path
from bandprobe.core.findings import Finding
from bandprobe.core.specs import command_line
from bandprobe.results.comparison import ORDINALS, Comparison, compared
from bandprobe.results.corruptions import Corruptions
from bandprobe.results.evaluation import Result
from bandprobe.results.loading import load_result
from bandprobe.results.measures import Side, shared_measure
from bandprobe.results.pairing import paired_rows
from bandprobe.threat.threat import Threat

Compared = PathLike | Result | Corruptions


def compare(
    first: Compared,
    second: Compared,
    *,
    eps: float | str | None = None,
    names: Sequence[str] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Compare two runs on the same images, image by image. No model is run.

    Args:
        first, second: what `evaluate` or `corruptions` returned, or their folders.
        eps: the one budget to compare and gate at. Left out, the figure is at the largest that the runs share, or for
            two runs of distances at the median distance, and the gate covers the other budgets too.
        names: what to call the two runs. Left out, their folders or models.
        out: write the comparison and its page here. Another comparison in that folder needs `overwrite`.
    """
    given = first, second
    if names is not None and (isinstance(names, str) or len(names) != 2):
        raise InputError(f"names is {quoted(names)}. Give two, one for each run.")
    runs = [_loaded(each, which) for each, which in zip(given, ORDINALS, strict=True)]
    budget = None if eps is None else Threat(eps, runs[0].summary["settings"].get("norm", "linf")).eps
    folders = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    command = command_line(["compare", *folders], {"eps": budget}) if len(folders) == 2 else None
    result = comparison_of(runs, list(map(str, names or map(_name, given, runs))), budget, command)
    result.folders = list(map(user_path, folders))
    if out is not None:
        result.save(out, overwrite)
    return result


def comparison_of(
    runs: list[Result | Corruptions],
    names: list[str],
    eps: float | None = None,
    command: str | None = None,
    findings: Sequence[Finding] = (),
) -> Comparison:
    *rows, noted = paired_rows(*runs)
    sides = list(map(Side, runs, rows))
    return Comparison(*compared(sides, shared_measure(sides, eps), [*findings, *noted], names, command))


def _loaded(given: Any, which: str) -> Result | Corruptions:
    run = load_result(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(run, Result | Corruptions):
        kind = type(run).__name__
        raise InputError(f"The {which} run is a {kind}. Give a result of evaluate or corruptions, or its folder.")
    return run


def _name(given: Compared, run: Result | Corruptions) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    settings = run.summary["settings"]
    return " behind ".join(
        filter(None, [settings.get("weights") or settings["model"], ", ".join(settings["defenses"])])
    )
