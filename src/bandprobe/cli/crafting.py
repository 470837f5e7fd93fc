"""`bandprobe craft` and `bandprobe export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import shown_path
from bandprobe.core.errors import InputError


def craft(
    model: Annotated[list[str], Option(help=f"{o.MODEL_FORMS} Repeat for an ensemble.", rich_help_panel="Model")],
    data: o.DataName,
    eps: o.Eps,
    out: o.Out,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: Annotated[bool, Option(help="Leak under 0.1% out of the band.", rich_help_panel="Threat")] = False,
    attack: Annotated[str, Option(help="A spec or file.py:Name.", rich_help_panel="Threat")] = "auto",
    targets: o.Targets = None,
    defense: o.Defenses = None,
    *,
    model_options: o.ModelOptions,
    keep_mode: o.KeepMode = False,
    data_options: o.DataOptions,
    limit: o.Limit = None,
    jpeg: Annotated[
        int | None,
        Option(metavar="QUALITY", help="Write JPEG files, not PNG, and craft through that.", rich_help_panel="Run"),
    ] = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write adversarial images that are made to transfer, and score the files."""
    from bandprobe.attacks.own import as_attack
    from bandprobe.defenses.catalog import as_defenses
    from bandprobe.engine.session import Session
    from bandprobe.tasks.craft import set_up
    from bandprobe.tasks.craft_files import FileFormat, write_crafted

    # The cheap checks come before the model and the data are loaded.
    if model_options.weights and len(model) > 1:
        raise InputError(
            "--weights describes one model. For an ensemble of checkpoints, use bandprobe.craft in Python."
        )
    threat, files = bp.Threat(o.budget(eps, norm), norm, band, strict), FileFormat(jpeg)
    recipe, defenses = as_attack(attack), as_defenses(defense)
    networks = [model_options.load(each) for each in model]
    images = bp.load_data(data, networks[0], limit=limit, seed=seed, **data_options.given())
    with Session(device, batch_size) as session:
        crafter = set_up(
            session, networks, images, threat, files, attack=recipe, defense=defenses, targets=targets, seed=seed,
            keep_mode=keep_mode, checks=checks,
        )  # fmt: skip
        result = write_crafted(crafter, files, out, overwrite)
    print(f"{result}\n\nImages: {shown_path(out, 'adversarial')}")


def export(
    study: Annotated[Path, Argument(help="The folder of a study that says keep_images = true.")],
    out: o.Out,
    where: Annotated[
        list[str] | None, Option(help="LABEL=VALUE selects cells, as in 'band=low(96)'. Repeat for several.")
    ] = None,
    bits: Annotated[int | None, Option(help="8 or 16. Left out, 8 where that holds the budget.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write the images that a study kept as PNG files."""
    from bandprobe.core.folders import identity_in
    from bandprobe.results.study_images import export_images

    labels: dict[str, list[str | int]] = {}
    for each in where or ():
        label, sign, value = each.partition("=")
        if not sign:
            raise InputError("--where takes LABEL=VALUE, as in --where attack=mim.")
        labels.setdefault(label, []).append(int(value) if label == "seed" and value.isdecimal() else value)
    if (made := identity_in(study.expanduser())) and made["command"] not in ("run", "profile"):
        raise InputError(f"export needs the folder of a study, and {study} was written by {made['command']}.")
    folders = export_images(bp.load_study(study), out, labels, bits, overwrite)
    print(f"Sets of images: {len(folders)}, listed in {shown_path(out, 'cells.csv')}")
