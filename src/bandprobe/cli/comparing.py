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
        Option(
            metavar="POINTS", help="Exit with 3 if the second is shown to be lower by more than this at any budget."
        ),
    ] = None,
    eps: Annotated[
        str | None, Option(help="The one budget to compare and gate at. Left out, all that the runs share.")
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
    doubt = change.doubt(fail_if_worse)
    print(f"Passed, though {doubt}." if doubt else "Passed.", file=sys.stderr)
