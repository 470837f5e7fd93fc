"""`bandprobe train`."""

from typing import Annotated

from typer import Argument, Option

import bandprobe as bp
from bandprobe.cli import options as o
from bandprobe.cli.ending import finish
from bandprobe.core.errors import InputError, printable
from bandprobe.core.specs import parse_number


def train(
    recipe: Annotated[
        str, Argument(help="standard, gaussian, mixup, adversarial, trades, interpolated, pixelcnn or denoiser.")
    ],
    data: o.DataName,
    out: o.Out,
    model: Annotated[
        str | None, Option(help="The classifier to fine-tune, or to guide the denoiser.", rich_help_panel="Model")
    ] = None,
    *,
    model_options: o.ModelOptions,
    data_options: o.DataOptions,
    limit: o.Limit = None,
    test: Annotated[str | None, Option(help="Data to measure on, for the card.", rich_help_panel="Data")] = None,
    holdout: Annotated[
        float | None,
        Option(
            help="The share of --data to measure on. 0.2 if a model is hardened with no --test.", rich_help_panel="Data"
        ),
    ] = None,
    test_eps: Annotated[str | None, Option(help="The budget to measure at.", rich_help_panel="Data")] = None,
    epochs: Annotated[float | None, Option(help="May be a fraction.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Left out, what suits the data's size.")] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    flip: Annotated[bool | None, Option(help="Mirror at random. By default, colour images only.")] = None,
    average: Annotated[bool, Option("--average", help="Keep a moving average of the weights.")] = False,
    fourier_noise: Annotated[
        str | None, Option(help="Add noise in random octaves, up to this strong in pixel units, such as 0.1.")
    ] = None,
    eps: Annotated[str | None, Option(help="The budget; 8/255 if left out.", rich_help_panel="Threat")] = None,
    norm: o.Norm = "linf",
    band: o.Band = None,
    strict: o.Strict = None,
    attack: Annotated[str | None, Option(help="pgd(steps=3) if left out.", rich_help_panel="Threat")] = None,
    source: o.Sources = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train or harden a classifier, or train a PixelCNN or a denoiser."""
    from bandprobe.core.folders import Folder

    bp.build(recipe, "recipe")  # checks the spec before anything slow is loaded
    if norm != "linf" and eps is None:
        raise InputError("The default budget is for L-inf. Give --eps with --norm.")
    if model is None and (given := model_options.given()):
        raise InputError(f"--{next(iter(given))} describes a model. Give --model too.")
    threat = bp.Threat(o.budget(eps or "8/255", norm), norm, band, strict) if eps or band else None
    test_threat = bp.Threat(o.budget(test_eps, norm), norm, band, strict) if test_eps else None
    network = model_options.load(model) if model else None
    images = bp.load_data(data, limit=limit, seed=seed, split="train", **data_options.given())
    folder = bp.train(
        recipe, images, out, model=network, epochs=epochs, batch_size=batch_size, rate=rate, threat=threat,
        attack=attack, source=source or None, flip=flip, test=test, seed=seed, device=device, overwrite=overwrite,
        test_threat=test_threat, size=data_options.size,
        average=average, fourier_noise=parse_number(fourier_noise or "0"), holdout=holdout,
    )  # fmt: skip
    if "summary.json" in Folder(folder).own:
        finish(bp.load_result(folder), folder)
    print(f"Weights and card: {printable(str(folder))}")
