"""The options that several commands share, and their conversion."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bandprobe.core.errors import InputError
from bandprobe.core.specs import parse_number

if TYPE_CHECKING:
    from bandprobe.models.classifier import Classifier

_MODEL, _DATA, _THREAT, _RUN = "Model", "Data", "Threat", "Run"
MODEL_FORMS = "A Hub id, a folder, an ONNX or TorchScript file, torchvision:NAME, builtin:NAME or file.py:function."

ModelName = Annotated[str, Option("--model", help=MODEL_FORMS, rich_help_panel=_MODEL)]
Weights = Annotated[str | None, Option(help="A checkpoint to load into the model.", rich_help_panel=_MODEL)]
Classes = Annotated[
    str | None, Option(help="Class names in the model's order: cat,dog or a file of lines.", rich_help_panel=_MODEL)
]
Mean = Annotated[str | None, Option(help="The network's normalisation: 0.485,0.456,0.406.", rich_help_panel=_MODEL)]
Std = Annotated[str | None, Option(help="The network's normalisation: 0.229,0.224,0.225.", rich_help_panel=_MODEL)]
Bgr = Annotated[bool | None, Option(help="The network takes blue first.", rich_help_panel=_MODEL)]
Among = Annotated[
    str | None, Option(help="The only classes that can win: cat,dog, a file or class folders.", rich_help_panel=_MODEL)
]
Defenses = Annotated[
    list[str] | None, Option("--defense", help="A spec or file.py:Name. Repeat to chain.", rich_help_panel=_MODEL)
]
DataName = Annotated[
    str,
    Option(
        "--data",
        help="Class folders, a label table, unlabelled images, .npz, .npy or parquet files, cifar10, cifar100, mnist "
        "or fashion_mnist. Add :SPLIT to name a split.",
        rich_help_panel=_DATA,
    ),
]
Size = Annotated[int | None, Option(help="Resize images to an uncropped N x N canvas.", rich_help_panel=_DATA)]
Limit = Annotated[int | None, Option(help="Use only this many images.", rich_help_panel=_DATA)]
FirstLabel = Annotated[int | None, Option(help="1 if the labels count from 1.", rich_help_panel=_DATA)]
Range = Annotated[
    str | None, Option(help="The stored values of black and white in deep images: 0,4095.", rich_help_panel=_DATA)
]
LabelColumn = Annotated[str | None, Option(help="The column or key of the labels.", rich_help_panel=_DATA)]
Eps = Annotated[str, Option(help="The budget in [0, 1] pixel units, such as 8/255.", rich_help_panel=_THREAT)]
Norm = Annotated[str, Option(help="linf, l2, l1, or l0, which counts pixels.", rich_help_panel=_THREAT)]
Band = Annotated[str | None, Option(help="A frequency band, such as 'low(96)'.", rich_help_panel=_THREAT)]
Strict = Annotated[
    bool | None,
    Option(help="Leak under 0.1% out of the band. The default for white-box auto.", rich_help_panel=_THREAT),
]
Sources = Annotated[
    list[str] | None, Option("--source", help="Craft on this model. Repeat for an ensemble.", rich_help_panel=_THREAT)
]
Targets = Annotated[str | None, Option(help="data or random: a targeted run.", rich_help_panel=_THREAT)]
Out = Annotated[Path, Option(help="The folder for the results.", rich_help_panel=_RUN)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in that folder.", rich_help_panel=_RUN)]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Decides every random choice.", rich_help_panel=_RUN)]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. CUDA if there is one.", rich_help_panel=_RUN)]
BatchSize = Annotated[int | None, Option(min=1, help="The most images in one model call.", rich_help_panel=_RUN)]
GreyBox = Annotated[bool, Option("--grey-box", help="Craft without the defence.", rich_help_panel=_THREAT)]
Workers = Annotated[int | None, Option(min=1, help="Processes to share the cores or GPUs.", rich_help_panel=_RUN)]
Shard = Annotated[int | None, Option(min=1, help="Images worked on and stored together.", rich_help_panel=_RUN)]
Reject = Annotated[int | None, Option(min=0, help="The output that means no answer.", rich_help_panel=_MODEL)]
AssumedRandomness = Annotated[
    list[str] | None, Option(help="Override a probe: random or deterministic.", rich_help_panel=_MODEL)
]
KeepMode = Annotated[bool, Option("--keep-mode", help="Do not switch to eval mode.", rich_help_panel=_MODEL)]
Checks = Annotated[bool, Option(help="Stop if model and data do not seem to match.", rich_help_panel=_RUN)]


def numbers(text: str) -> list[float]:
    values = [parse_number(part) for part in text.strip("[]() ").split(",") if part.strip()]
    if not values:
        raise InputError("An option that takes a number is empty. Give one, such as 8/255.")
    return values


def budgets(text: str, norm: str) -> list[float]:
    values = numbers(text)
    # In Python an eps of 1 may be meant. On the command line it is a slip for one grey level.
    if "inf" in norm.lower() and max(values) == 1:
        raise InputError("eps is 1, the whole pixel range. Did you mean 1/255?")
    return values


def budget(text: str, norm: str) -> float:
    if len(values := budgets(text, norm)) > 1:
        raise InputError("This command takes one eps. Run each budget into a folder of its own.")
    return values[0]


@dataclass(frozen=True)
class ModelOptions:
    """The options of `load_model`."""

    weights: Weights = None
    classes: Classes = None
    mean: Mean = None
    std: Std = None
    bgr: Bgr = None
    among: Among = None

    def given(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given | {name: numbers(given[name]) for name in ("mean", "std") if name in given}

    def load(self, name: str) -> "Classifier":
        from bandprobe.models.loading import load_model

        return load_model(name, **self.given())


@dataclass(frozen=True)
class DataOptions:
    """The options of `load_data` that say how to read the data."""

    size: Size = None
    first_label: FirstLabel = None
    range: Range = None
    label_column: LabelColumn = None

    def given(self) -> dict[str, Any]:
        return asdict(self)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command with an option for each field of its dataclass parameters, which typer cannot take themselves."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    spread = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name in own
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    gathered.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in spread}
    return gathered
