"""`bandprobe corruptions`."""

from typing import Annotated

from typer import Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import finish

_PANEL = "Corruptions"


def corruptions(
    model: o.ModelName,
    data: o.DataName,
    out: o.Out,
    corruption: Annotated[
        list[str] | None,
        Option(
            help="A name, or noise, blur, weather, digital, extra or all. Repeat for several.", rich_help_panel=_PANEL
        ),
    ] = None,
    severities: Annotated[str, Option(help="Some of 1 to 5.", rich_help_panel=_PANEL)] = "1,2,3,4,5",
    parameters: Annotated[
        str | None, Option(help="imagenet or cifar. Left out, cifar up to 64 pixels.", rich_help_panel=_PANEL)
    ] = None,
    spectrum: Annotated[
        bool, Option(help="Also find the model's weak frequencies, on a few images.", rich_help_panel=_PANEL)
    ] = True,
    defense: o.Defenses = None,
    reject: o.Reject = None,
    *,
    model_options: o.ModelOptions,
    assume: o.AssumedRandomness = None,
    keep_mode: o.KeepMode = False,
    data_options: o.DataOptions,
    limit: o.Limit = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    workers: o.Workers = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    shard: o.Shard = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Measure accuracy under noise, blur, weather and compression."""
    from bandprobe.corruption.suite import Suite
    from bandprobe.defenses.catalog import as_defenses

    # The cheap checks come before the model and the data are loaded.
    names = [name.strip() for each in corruption or ["common"] for name in each.split(",")]
    levels, defenses = Suite.of(names, o.numbers(severities), parameters).severities, as_defenses(defense)
    network = model_options.load(model)
    images = bp.load_data(data, network, limit=limit, seed=seed, **data_options.given())
    result = bp.corruptions(
        network, images, corruption=names, severities=levels, parameters=parameters, defense=defenses, reject=reject,
        seed=seed, batch_size=batch_size, device=device, assume=assume or (), keep_mode=keep_mode, checks=checks,
        out=out, overwrite=overwrite, workers=workers, shard=shard, spectrum=spectrum,
    )  # fmt: skip
    finish(result, out)
