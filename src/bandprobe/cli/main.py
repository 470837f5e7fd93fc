"""The `bandprobe` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.core.errors import InputError, printable
from bandprobe.core.specs import parse_number

CELLS_FAILED, BAD_INPUT, BELOW_GATE = 1, 2, 3

app = typer.Typer(help=bp.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(bp.__version__)
        raise typer.Exit


@app.callback()
def _root(version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    pass


@app.command()
def demo(out: o.Out = Path("runs/demo"), overwrite: o.Overwrite = False) -> None:
    """Compare low, high and unconstrained attacks on ResNet-18. Needs no data."""
    from bandprobe.cli.demo import run_demo

    _finish(run_demo(out, overwrite), out)


@app.command()
def evaluate(
    model: o.ModelName,
    data: o.DataName,
    eps: Annotated[str, Option(help="The budget, such as 8/255; a list gives a curve.", rich_help_panel="Threat")],
    out: o.Out,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: o.Strict = False,
    attack: Annotated[str, Option(help="Such as 'mim(steps=10)'.", rich_help_panel="Threat")] = "auto",
    source: o.Sources = None,
    grey_box: o.GreyBox = False,
    targets: Annotated[str | None, Option(help="data or random: a targeted run.", rich_help_panel="Threat")] = None,
    defense: Annotated[
        list[str] | None, Option(help="A spec or file.py:function. Repeat to chain.", rich_help_panel="Model")
    ] = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    mean: o.Mean = None,
    std: o.Std = None,
    classifier: Annotated[
        str | None, Option(help="The bare network inside the model: ATTR.PATH.", rich_help_panel="Model")
    ] = None,
    assume: Annotated[
        list[str] | None,
        Option(
            help="Override a probe: random, deterministic, exact-gradients, straight-through, bypass or no-gradients.",
            rich_help_panel="Model",
        ),
    ] = None,
    keep_mode: Annotated[
        bool, Option("--keep-mode", help="Do not switch to eval mode.", rich_help_panel="Model")
    ] = False,
    size: o.Size = None,
    limit: o.Limit = None,
    first_label: o.FirstLabel = None,
    save_images: Annotated[bool, Option("--save-images", help="Also write PNG files.", rich_help_panel="Run")] = False,
    fail_under: Annotated[
        float | None, Option(help="Exit with 3 if the interval's lower end is below this share.", rich_help_panel="Run")
    ] = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Attack a model, and report the accuracy that is left."""
    from bandprobe.defenses.catalog import as_defenses
    from bandprobe.report.wording import is_robustness

    # What is cheap to check goes first, so that a slip costs no wait.
    threats = [bp.Threat(each, norm, band, strict) for each in o.budgets(eps, norm)]
    recipe, defenses = bp.build(attack, "attack"), as_defenses(defense)
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise InputError(f"--fail-under is {fail_under:g}. Give a share from 0 to 1, such as 0.4 for 40%.")
    if fail_under is not None and len(threats) > 1:
        raise InputError("--fail-under needs one eps. Gate each budget in a run of its own.")
    network = o.model_from(model, weights, classes, mean, std)
    images = bp.load_data(data, network, size=size, limit=limit, seed=seed, first_label=first_label)
    if fail_under is not None and images.peek(1).labels is None:
        raise InputError("--fail-under needs real labels, and the data has none. Give class folders or a CSV.")

    result = bp.evaluate(
        network, images, threats, attack=recipe, defense=defenses, source=source or None, targets=targets,
        adaptive=not grey_box, seed=seed, batch_size=batch_size, device=device, classifier=classifier,
        assume=assume or (), keep_mode=keep_mode, checks=checks, out=out, save_images=save_images, keep_images=False,
        overwrite=overwrite,
    )  # fmt: skip
    _finish(result, out)
    if fail_under is not None and not is_robustness(result.summary):
        print("The gate was applied to this attack's accuracy, which is not a robustness figure.", file=sys.stderr)
    if fail_under is not None and (result.inconclusive or result.interval[0] < fail_under):
        lower = f"the interval's lower end, {result.interval[0]:.1%}, is below {fail_under:.1%}"
        print(f"Failed: {'the run is inconclusive' if result.inconclusive else lower}.", file=sys.stderr)
        raise typer.Exit(BELOW_GATE)


@app.command()
def profile(
    model: Annotated[list[str], Option(help=f"{o.MODEL_FORMS} Repeat to overlay.", rich_help_panel="Model")],
    data: o.DataName,
    out: o.Out,
    eps: Annotated[
        str | None, Option(help="The budget. Left out, one that tells the bands apart.", rich_help_panel="Threat")
    ] = None,
    norm: o.Norm = "linf",
    steps: Annotated[int, Option(min=1, help="Of the attack in each band.", rich_help_panel="Threat")] = 10,
    source: o.Sources = None,
    grey_box: o.GreyBox = False,
    defense: Annotated[
        list[str] | None, Option(help="A spec or file.py:function. Repeat to overlay.", rich_help_panel="Model")
    ] = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    limit: Annotated[
        int | None, Option(min=1, help="256 small or 48 large images if left out.", rich_help_panel="Data")
    ] = None,
    first_label: o.FirstLabel = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    workers: o.Workers = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Find the frequencies at which a model gives way."""
    if weights and len(model) > 1:
        raise InputError("--weights describes one model. To compare checkpoints, write a study.")
    described = o.model_options(weights, classes, mean, std)
    result = bp.profile(
        {name: {"model": name, **described} for name in model}, data, eps=eps, norm=norm, defenses=defense or (),
        source=source or None, adaptive=not grey_box, steps=steps, size=size, limit=limit, first_label=first_label,
        seed=seed, checks=checks, batch_size=batch_size, device=device, workers=workers, out=out, overwrite=overwrite,
    )  # fmt: skip
    _finish(result, out)


@app.command()
def detect(
    model: o.ModelName,
    data: o.DataName,
    detector: Annotated[str, Option(help="Such as pixelcnn or \"mi_pl(pool='cifar10')\".", rich_help_panel="Model")],
    eps: o.Eps,
    out: o.Out,
    norm: o.Norm = "linf",
    band: o.Band = None,
    attack: Annotated[
        list[str] | None, Option(help="Repeat for several. fgsm and mim if left out.", rich_help_panel="Threat")
    ] = None,
    calibration: Annotated[
        str | None, Option(help="Clean data for the threshold; else part of --data.", rich_help_panel="Data")
    ] = None,
    false_positives: Annotated[float, Option(help="The share of clean images to flag.", rich_help_panel="Run")] = 0.05,
    weights: o.Weights = None,
    classes: o.Classes = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    limit: o.Limit = None,
    first_label: o.FirstLabel = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Calibrate a detector, and test it against attacks, one of which knows of it."""
    threat, watcher = bp.Threat(parse_number(eps), norm, band), bp.build(detector, "detector")
    network = o.model_from(model, weights, classes, mean, std)
    images = bp.load_data(data, network, size=size, first_label=first_label)
    clean = calibration and bp.load_data(calibration, network, size=size, split="train")
    result = bp.detect(
        network, images, watcher, threat, attacks=attack or ("fgsm", "mim"), calibration=clean,
        false_positive_rate=false_positives, limit=limit, seed=seed, batch_size=batch_size, device=device,
        checks=checks, out=out, overwrite=overwrite,
    )  # fmt: skip
    _finish(result, out)


@app.command()
def train(
    recipe: Annotated[str, Argument(help="standard, mixup, adversarial, interpolated, pixelcnn or denoiser.")],
    data: o.DataName,
    out: o.Out,
    model: Annotated[
        str | None, Option(help="The classifier to fine-tune, or to guide the denoiser.", rich_help_panel="Model")
    ] = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    limit: o.Limit = None,
    first_label: o.FirstLabel = None,
    test: Annotated[str | None, Option(help="Data to measure on, for the card.", rich_help_panel="Data")] = None,
    test_eps: Annotated[str | None, Option(help="The budget to measure at.", rich_help_panel="Data")] = None,
    epochs: Annotated[float | None, Option(help="May be a fraction.")] = None,
    batch_size: Annotated[int | None, Option(min=1)] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    flip: Annotated[bool | None, Option(help="Mirror at random. By default, colour images only.")] = None,
    eps: Annotated[str | None, Option(help="The budget; 8/255 if left out.", rich_help_panel="Threat")] = None,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: o.Strict = False,
    attack: Annotated[str | None, Option(help="pgd(steps=3) if left out.", rich_help_panel="Threat")] = None,
    source: o.Sources = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a classifier, a PixelCNN or a denoiser."""
    plan = bp.build(recipe, "recipe")
    if norm != "linf" and eps is None:
        raise InputError("The default budget is for L-inf. Give --eps with --norm.")
    if model is None and (weights or classes or mean or std):
        raise InputError("--weights, --classes, --mean and --std describe a model. Give --model too.")
    threat = bp.Threat(eps or 8 / 255, norm, band, strict) if eps or band else None
    network = o.model_from(model, weights, classes, mean, std) if model else None
    images = bp.load_data(data, size=size, limit=limit, seed=seed, first_label=first_label, split="train")
    folder = bp.train(
        plan, images, out, model=network, size=size, epochs=epochs, batch_size=batch_size, rate=rate, threat=threat,
        attack=attack, source=source or None, flip=flip, test=test, seed=seed, device=device, overwrite=overwrite,
        test_threat=bp.Threat(test_eps, norm, band, strict) if test_eps else None,
    )  # fmt: skip
    print(f"Weights and card: {printable(str(folder))}")


@app.command()
def run(
    study: Annotated[Path, Argument(help="A TOML file.")],
    out: o.Out,
    workers: o.Workers = None,
    ray: Annotated[str | None, Option(help="The address of a Ray cluster.", rich_help_panel="Run")] = None,
    data: Annotated[str | None, Option(help="Replaces the study's data.", rich_help_panel="Data")] = None,
    limit: o.Limit = None,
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
    )  # fmt: skip
    if results is not None:
        _finish(results, out)
        raise typer.Exit(CELLS_FAILED if results.failures else 0)


@app.command()
def report(
    folder: Path,
    save: Annotated[
        list[str] | None, Option(help="svg, pdf, csv or tex: also save the charts or tables. Repeat for several.")
    ] = None,
) -> None:
    """Write a run's report.html again. A study need not be finished."""
    from bandprobe.core.files import IDENTITY, read_json, user_path
    from bandprobe.report.page import write_report

    folder, formats = user_path(folder), [each.lower() for each in save or ()]
    is_study = (folder / IDENTITY).exists() and read_json(folder / IDENTITY).get("command") == "run"
    page = bp.load_study(folder).report(formats) if is_study else write_report(folder, formats)
    print(f"Report: {printable(str(page))}")
    if formats and (folder / "exported").exists():
        print(f"Charts and tables: {printable(str(folder / 'exported'))}")


@app.command("list")
def list_(
    kind: Annotated[str | None, Argument(help="attacks, bands, defenses, detectors, models or recipes.")] = None,
) -> None:
    """Show what can be named, with its options."""
    from bandprobe.cli.listing import listing

    print(listing(kind))


def _finish(result: object, out: Path) -> None:
    print(f"{result}\n\nReport: {printable(str(out.expanduser().resolve() / 'report.html'))}")


def main() -> None:
    try:
        app()
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
