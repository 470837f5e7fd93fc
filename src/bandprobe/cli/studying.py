"""`bandprobe profile`, `bandprobe run` and `bandprobe report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import CELLS_FAILED, finish
from bandprobe.core.errors import InputError, printable


def profile(
    model: Annotated[list[str], Option(help=f"{o.MODEL_FORMS} Repeat to overlay.", rich_help_panel="Model")],
    data: o.DataName,
    out: o.Out,
    eps: Annotated[str | None, Option(help="Asks for a sweep at this budget.", rich_help_panel="Threat")] = None,
    norm: o.Norm = "linf",
    sweep: Annotated[
        bool,
        Option("--sweep", help="Success against band size, and maps, in place of rings.", rich_help_panel="Threat"),
    ] = False,
    steps: Annotated[
        int | None, Option(min=1, help="Of the attack in each band: 5, or 10 in a sweep.", rich_help_panel="Threat")
    ] = None,
    source: o.Sources = None,
    grey_box: o.GreyBox = False,
    defense: Annotated[
        list[str] | None, Option(help="A spec or file.py:function. Repeat to overlay.", rich_help_panel="Model")
    ] = None,
    *,
    model_options: o.ModelOptions,
    data_options: o.DataOptions,
    limit: Annotated[
        int | None, Option(min=1, help="128 small or 24 large images if left out.", rich_help_panel="Data")
    ] = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    workers: o.Workers = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Find the frequencies at which a model gives way."""
    if model_options.weights and len(model) > 1:
        raise InputError("--weights describes one model. To compare checkpoints, write a study.")
    if eps is not None:
        o.budget(eps, norm)  # only checked, so that the record keeps the text
    described = model_options.given()
    result = bp.profile(
        {name: {"model": name, **described} for name in model}, data, eps=eps, norm=norm, defenses=defense or (),
        source=source or None, adaptive=not grey_box, sweep=sweep, steps=steps, limit=limit, **data_options.given(),
        seed=seed, checks=checks, batch_size=batch_size, device=device, workers=workers, out=out, overwrite=overwrite,
    )  # fmt: skip
    finish(result, out)


def run(
    study: Annotated[Path, Argument(help="A TOML file.")],
    out: o.Out,
    workers: o.Workers = None,
    ray: Annotated[str | None, Option(help="The address of a Ray cluster.", rich_help_panel="Run")] = None,
    data: Annotated[str | None, Option(help="Replaces the study's data.", rich_help_panel="Data")] = None,
    limit: o.Limit = None,
    range: o.Range = None,
    label_column: o.LabelColumn = None,
    name: Annotated[
        list[str] | None, Option(help="NAME=VALUE replaces one of the study's names.", rich_help_panel="Data")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check the study and print its cost.", rich_help_panel="Run")
    ] = False,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Run a grid of evaluations from a study file."""
    if any("=" not in each for each in name or ()):
        raise InputError("--name takes NAME=VALUE, as in --name train=data/train.npz.")
    results = bp.run(
        study, out, workers=workers, ray=ray, data=data, limit=limit, device=device, batch_size=batch_size,
        names=dict(each.split("=", 1) for each in name or ()), dry_run=dry_run, overwrite=overwrite,
        range=range, label_column=label_column,
    )  # fmt: skip
    if results is not None:
        finish(results, out)
        raise typer.Exit(CELLS_FAILED if results.failures else 0)


def report(
    folder: Path,
    save: Annotated[
        list[str] | None, Option(help="svg, pdf, csv or tex: also save the charts or tables. Repeat for several.")
    ] = None,
) -> None:
    """Write a run's report.html again. A study need not be finished."""
    from bandprobe.core.folders import Folder, identity_in
    from bandprobe.results.stored import write_report

    folder, formats = folder.expanduser(), [each.lower() for each in save or ()]
    if (command := (identity_in(folder) or {}).get("command")) in ("craft", "export"):
        raise InputError(f"{command} writes images and no report. For a report, evaluate a model on them.")
    page = bp.load_study(folder).report(formats) if command == "run" else write_report(Folder(folder), formats)
    print(f"Report: {printable(str(page))}")
    if formats and (folder / "exported").exists():
        print(f"Charts and tables: {printable(str(folder / 'exported'))}")
