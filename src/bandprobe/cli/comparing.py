"""`bandprobe compare`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli.ending import BELOW_GATE, finish


def compare(
    first: Annotated[Path, Argument(help="The folder of the earlier run, by evaluate or corruptions.")],
    second: Annotated[Path, Argument(help="The folder of the later run, on the same images.")],
    fail_if_worse: Annotated[
        float | None,
        Option(metavar="POINTS", help="Exit with 3 if the second is lower by more points than this, at p < 0.05."),
    ] = None,
    eps: Annotated[
        str | None, Option(help="The budget to compare at. Left out, the largest shared, or the median distance.")
    ] = None,
    out: Annotated[Path | None, Option(help="Also write a page and tables to this folder.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the comparison in that folder.")] = False,
) -> None:
    """Tell whether a second run is better or worse than a first."""
    from bandprobe.results.comparison import check_allowed

    check_allowed(fail_if_worse or 0)
    change = bp.compare(first, second, eps=eps, out=out, overwrite=overwrite)
    finish(change, out)
    if fail_if_worse is None:
        return
    if reason := change.failure(fail_if_worse):
        print(f"Failed: {reason}.", file=sys.stderr)
        raise typer.Exit(BELOW_GATE)
    drop = -100 * change.interval[0]
    doubt = f", though these images cannot rule out a drop of {drop:.1f} points" if drop > fail_if_worse else ""
    print(f"Passed{doubt}.", file=sys.stderr)
