"""The `bandprobe` command."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.certifying import certify
from bandprobe.cli.comparing import compare
from bandprobe.cli.corrupting import corruptions
from bandprobe.cli.crafting import craft, export
from bandprobe.cli.ending import BAD_INPUT, finish
from bandprobe.cli.evaluating import detect, evaluate
from bandprobe.cli.help import Command, Group
from bandprobe.cli.studying import profile, report, run
from bandprobe.cli.training import train
from bandprobe.core.errors import InputError, printable

app = typer.Typer(
    cls=Group,
    help=bp.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(bp.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(cls=Command)
def demo(out: o.Out = Path("runs/demo"), overwrite: o.Overwrite = False) -> None:
    """Compare low, high and unconstrained attacks on ResNet-18. Needs no data."""
    from bandprobe.cli.demo import run_demo

    finish(run_demo(out, overwrite), out)


COMMANDS: tuple[Callable[..., None], ...] = (
    evaluate, certify, corruptions, compare, craft, export, profile, detect, train, run, report,
)  # fmt: skip
for command in COMMANDS:
    app.command(cls=Command)(o.with_groups(command))


@app.command("list", cls=Command)
def list_(
    kind: Annotated[
        str | None, Argument(help="attacks, bands, corruptions, defenses, detectors, losses, models or recipes.")
    ] = None,
) -> None:
    """Show what can be named, with its options."""
    from bandprobe.cli.listing import listing

    print(listing(kind))


def main() -> None:
    try:
        app()
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
