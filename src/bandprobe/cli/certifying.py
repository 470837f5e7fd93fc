"""`bandprobe certify`."""

from typing import Annotated

from typer import Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import finish
from bandprobe.core.specs import parse_number

_PANEL = "Proof"


def certify(
    model: o.ModelName,
    data: o.DataName,
    sigma: Annotated[str, Option(help="The spread of the noise, in [0, 1] pixel units.", rich_help_panel=_PANEL)],
    out: o.Out,
    radii: Annotated[
        str | None, Option(help="L2 radii: 0.25,0.5. Left out, 0.5, 1 and 2 sigmas.", rich_help_panel=_PANEL)
    ] = None,
    alpha: Annotated[
        float, Option(help="The chance that an image's proof is false, at most.", rich_help_panel=_PANEL)
    ] = 0.001,
    draws: Annotated[int, Option(help="The most votes for one image.", rich_help_panel=_PANEL)] = 100_000,
    attack: Annotated[
        list[str] | None, Option(help="For the upper bound, or none. Left out, a short auto.", rich_help_panel=_PANEL)
    ] = None,
    defense: o.Defenses = None,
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
    """Prove a smoothed model's accuracy under L2 perturbations, and attack the rest."""
    from bandprobe.defenses.catalog import as_defenses
    from bandprobe.tasks.certify import USUAL_ATTACK

    # What is cheap to check goes first, so that a slip costs no wait.
    spread, sizes, defenses = parse_number(sigma), None if radii is None else o.numbers(radii), as_defenses(defense)
    network = model_options.load(model)
    images = bp.load_data(data, network, limit=limit, seed=seed, **data_options.given())
    result = bp.certify(
        network, images, spread, sizes, alpha=alpha, draws=draws, defense=defenses, seed=seed, device=device,
        attack=None if attack == ["none"] else attack or USUAL_ATTACK, batch_size=batch_size, assume=assume or (),
        keep_mode=keep_mode, checks=checks, out=out, overwrite=overwrite, workers=workers, shard=shard,
    )  # fmt: skip
    finish(result, out)
