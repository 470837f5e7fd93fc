"""A study file: what it may say, and reading it."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import PathLike, existing_paths, user_path
from bandprobe.core.registry import Seed
from bandprobe.core.specs import parse_number
from bandprobe.core.usercode import location_of
from bandprobe.data.paths import absolute_name
from bandprobe.data.ranges import Range, as_range
from bandprobe.tasks.study.sweeps import swept

MAX_FILE_BYTES = 2**20
IN_MEMORY = "data in memory"
DATA_OPTIONS = ("size", "limit", "first_label", "range", "label_column")  # the keys that go to `load_data`

_NAME_IT = "Describe a model of your own, or an ensemble, under [names], and give that name here."
_REMEDIES = {
    "models": _NAME_IT,
    "sources": _NAME_IT,
    "bands": 'Write each like "low(8)".',
    "baseline": 'Give a name, or a table like { model = "Standard", defense = "none" }.',
}

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _split(value: Any) -> Any:
    """The command line's way of writing a list."""
    return value.split(",") if isinstance(value, str) else _listed(value)


def _numbers(value: Any) -> Any:
    return [parse_number(each) if isinstance(each, str) else each for each in _split(value)]


def _portable(value: Any) -> Any:
    """Forward slashes work on every system."""
    return os.fspath(value).replace("\\", "/") if isinstance(value, str | os.PathLike) else value


Text = Annotated[str, BeforeValidator(_portable), Field(min_length=1)]
Several = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1)]
Swept = Annotated[list[T], BeforeValidator(lambda value: swept(_listed(value))), Field(min_length=1)]
Numbers = Annotated[list[float], BeforeValidator(_numbers), Field(min_length=1)]
Whole = Annotated[int, Field(ge=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class ModelEntry(_Table):
    """A model that takes more than a name to describe."""

    model: Annotated[Any, BeforeValidator(_portable)]
    weights: Text | None = None
    classes: Text | int | list[str] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    size: Whole | None = None
    bgr: bool | None = None
    among: Text | list[str | int] | None = None
    classifier: str | None = None
    surrogate: Text | None = None
    keep_mode: bool = False
    assume: Annotated[list[str], BeforeValidator(_listed)] = []


class Axes(_Table):
    """What a grid may set. At the top of the file these are the defaults of every grid."""

    data: Text | None = None
    size: Whole | None = None
    limit: Whole | None = None
    first_label: int | None = None
    range: Annotated[Range, BeforeValidator(as_range)] | None = None
    label_column: str | int | None = None
    models: Several[Text] | None = None
    defenses: Swept[Several[Text]] = [["none"]]
    sources: Several[Several[Text]] = [["white-box"]]
    attacks: Swept[Several[Text]] = [["auto"]]
    eps: Annotated[list[Any], BeforeValidator(_split), Field(min_length=1)] = ["none"]
    norm: str = "linf"
    bands: Swept[Text] = ["none"]
    strict: bool | None = None
    targets: Several[Literal["none", "data", "random"]] = ["none"]
    seeds: Several[Seed] = [0]
    draws: Annotated[int, Field(ge=1, le=1000)] | None = None
    detector: Text | None = None
    baseline: Text | dict[str, Text] | None = None
    reject: Annotated[int, Field(ge=0)] | None = None
    queries: Whole | None = None
    labels_only: bool = False


class Grid(Axes):
    name: str = "Results"


class Design(Axes):
    title: str = "Study"
    about: str = ""
    shard: Whole | None = None
    checks: bool = True
    keep_images: bool = False
    names: dict[str, Annotated[Any, BeforeValidator(_portable)]] = {}
    grid: Several[Grid] = [Grid()]

    def grids(self) -> list[Grid]:
        """Each grid, with the file's defaults filled in."""
        defaults = {key: getattr(self, key) for key in self.model_fields_set & Axes.model_fields.keys()}
        return [
            grid.model_copy(update={key: defaults[key] for key in defaults.keys() - grid.model_fields_set})
            for grid in self.grid
        ]


def read_design(study: PathLike | Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[Design, Path]:
    """The design with `changes` to its data and `names` made, and the folder that its paths start from."""
    if isinstance(study, Mapping):
        content, home = dict(study), Path.cwd()
    else:
        path = user_path(study)
        content, home = {"title": path.stem, **_read_toml(path)}, path.absolute().parent
    everywhere = {key: changes[key] for key in ("data", *DATA_OPTIONS) if changes.get(key) is not None}
    everywhere, held = {key: _absolute(value) if key == "data" else value for key, value in everywhere.items()}, {}
    # Cells refer to everything by name, so data that Python hands over gets one.
    for table in (content, everywhere) if isinstance(study, Mapping) else (everywhere,):
        if not isinstance(table.get("data", ""), str | os.PathLike):
            held[IN_MEMORY], table["data"] = table["data"], IN_MEMORY
    design = _validated(Design, content | everywhere, "")

    for name in changes.get("names", {}).keys() - design.names.keys():
        raise InputError(f"The study has no name {quoted(name)}. {suggest(name, design.names)}")
    names = design.names | held | {name: _absolute(value) for name, value in changes.get("names", {}).items()}
    names = {
        name: _validated(ModelEntry, value, f"names.{name}.") if isinstance(value, Mapping) else value
        for name, value in names.items()
    }
    grids = [grid.model_copy(update={key: getattr(design, key) for key in everywhere}) for grid in design.grid]
    return design.model_copy(update={"names": names, "grid": grids}), home


def _absolute(value: Any) -> Any:
    """A path given beside the file starts from the working folder, not the file's."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    file = location_of(text)
    is_code = file.endswith(".py") and existing_paths([file])
    return str(user_path(file).absolute()) + text[len(file) :] if is_code else absolute_name(text)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, which is the limit. Split the study.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = brief(error).partition(": ")[2]
        quoting = ' Put text and fractions in straight quotes ("8/255"), and paths with backslashes in single ones.'
        hinted = cause.startswith(("Invalid value", "Expected newline", "Unescaped", "Invalid hex", "Unclosed array"))
        raise InputError(f"{path} is not valid TOML ({cause}).{quoting if hinted else ' Correct that line.'}") from None


def _validated(table: type[M], content: Mapping[str, Any], where: str) -> M:
    try:
        return table.model_validate(dict(content))
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = first["loc"]
    if place[0] == "grid" and len(place) > 2:
        table, where, place = Grid, f"grid {int(place[1]) + 1}: ", place[2:]  # type: ignore[assignment]
    key = str(place[0])
    if first["type"] == "extra_forbidden":
        misplaced = table is Grid and key in Design.model_fields
        remedy = "Move it above the first table." if misplaced else suggest(key, table.model_fields)
        raise InputError(f"Unknown key {quoted(where + key)}. {remedy}")
    remedy = f" {_REMEDIES[key]}" if first["type"] == "string_type" and key in _REMEDIES else ""
    raise InputError(
        f"{where}{key} is {quoted(first['input'])}. {first['msg'].removeprefix('Value error, ').rstrip('.')}.{remedy}"
    )
