"""`bandprobe evaluate` and `bandprobe detect`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import finish
from bandprobe.cli.gate import Gate
from bandprobe.core.errors import InputError


def evaluate(
    model: o.ModelName,
    data: o.DataName,
    out: o.Out,
    eps: Annotated[
        str | None,
        Option(
            help="The budget, such as 8/255, or several. Left out: each image's distance.", rich_help_panel="Threat"
        ),
    ] = None,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: o.Strict = None,
    attack: Annotated[
        list[str] | None,
        Option(help="A spec or file.py:Name; auto if left out. Repeat for the worst case.", rich_help_panel="Threat"),
    ] = None,
    source: o.Sources = None,
    grey_box: o.GreyBox = False,
    queries: Annotated[
        int | None, Option(min=1, help="The attacker only asks, so often per image.", rich_help_panel="Threat")
    ] = None,
    labels_only: Annotated[
        bool, Option("--labels-only", help="A query tells only the top class.", rich_help_panel="Threat")
    ] = False,
    targets: o.Targets = None,
    defense: o.Defenses = None,
    reject: o.Reject = None,
    *,
    model_options: o.ModelOptions,
    classifier: Annotated[
        str | None, Option(help="The bare network inside the model: ATTR.PATH.", rich_help_panel="Model")
    ] = None,
    surrogate: Annotated[
        str | None, Option(help="A differentiable twin to take gradients from too.", rich_help_panel="Model")
    ] = None,
    assume: Annotated[
        list[str] | None,
        Option(
            help="Override a probe: random, deterministic, exact-gradients, straight-through, bypass or no-gradients.",
            rich_help_panel="Model",
        ),
    ] = None,
    keep_mode: o.KeepMode = False,
    data_options: o.DataOptions,
    limit: o.Limit = None,
    save_images: Annotated[bool, Option("--save-images", help="Also write PNG files.", rich_help_panel="Run")] = False,
    fail_under: Annotated[
        float | None, Option(help="Exit with 3 if the interval's lower end is below this share.", rich_help_panel="Run")
    ] = None,
    fail_worst_class_under: Annotated[
        float | None, Option(help="The same gate for every class on its own.", rich_help_panel="Run")
    ] = None,
    title: Annotated[str | None, Option(help="Of the report.", rich_help_panel="Run")] = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    workers: o.Workers = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    shard: o.Shard = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Attack a model, and report the accuracy that is left."""
    from bandprobe.attacks.own import as_attack
    from bandprobe.defenses.catalog import as_defenses

    # The cheap checks come before the model and the data are loaded.
    budgets: Sequence[float | None] = [None] if eps is None else o.budgets(eps, norm)
    threats = [bp.Threat(each, norm, band, strict) for each in budgets]
    attacks, defenses = [as_attack(each) for each in attack or ["auto"]], as_defenses(defense)
    gate = Gate(fail_under, fail_worst_class_under)
    if gate.is_set and (eps is None or len(threats) > 1):
        raise InputError(f"{gate.option} needs exactly one budget. Give --eps, with one value.")
    white_box = not source and not queries and not (grey_box and (defenses or classifier))
    if gate.is_set and white_box and not any(each.adaptive for each in attacks):
        attacks.append(as_attack("auto"))  # any one attack may be too weak to vouch for a model
    network = model_options.load(model)
    images = bp.load_data(data, network, limit=limit, seed=seed, **data_options.given())
    if gate.is_set and images.peek(1).labels is None:
        raise InputError(f"{gate.option} needs real labels, and the data has none. Give class folders or a CSV.")

    result = bp.evaluate(
        network, images, threats, attack=attacks, defense=defenses, source=source or None, targets=targets,
        adaptive=not grey_box, seed=seed, batch_size=batch_size, device=device, classifier=classifier,
        assume=assume or (), keep_mode=keep_mode, checks=checks, out=out, save_images=save_images, keep_images=False,
        overwrite=overwrite, workers=workers, shard=shard, reject=reject, surrogate=surrogate,
        queries=queries, labels_only=labels_only, title=title,
    )  # fmt: skip
    finish(result, out)
    gate.apply(result.record)


def detect(
    model: o.ModelName,
    data: o.DataName,
    detector: Annotated[str, Option(help="Such as pixelcnn or \"mi_pl(pool='cifar10')\".", rich_help_panel="Model")],
    eps: o.Eps,
    out: o.Out,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: o.Strict = None,
    defense: o.Defenses = None,
    attack: Annotated[
        list[str] | None, Option(help="Repeat for several. fgsm and mim if left out.", rich_help_panel="Threat")
    ] = None,
    calibration: Annotated[
        str | None, Option(help="Clean data for the threshold; else part of --data.", rich_help_panel="Data")
    ] = None,
    false_positives: Annotated[float, Option(help="The share of clean images to flag.", rich_help_panel="Run")] = 0.05,
    *,
    model_options: o.ModelOptions,
    data_options: o.DataOptions,
    limit: o.Limit = None,
    checks: o.Checks = True,
    seed: o.Seed = 0,
    workers: o.Workers = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Calibrate a detector, and test it against attacks, one of which knows of it."""
    from bandprobe.defenses.detectors import as_detector

    threat, watcher = bp.Threat(o.budget(eps, norm), norm, band, strict), as_detector(detector)
    network = model_options.load(model)
    images = bp.load_data(data, network, **data_options.given())
    result = bp.detect(
        network, images, watcher, threat, attacks=attack or ("fgsm", "mim"), calibration=calibration,
        false_positive_rate=false_positives, limit=limit, seed=seed, batch_size=batch_size, device=device,
        checks=checks, out=out, overwrite=overwrite, defense=defense, workers=workers,
    )  # fmt: skip
    finish(result, out)
