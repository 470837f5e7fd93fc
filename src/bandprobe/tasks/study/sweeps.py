"""`{ sweep = "Blur", sigma = [0.5, 1, 2] }`: a table that stands for one spec per value."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from bandprobe.core.specs import Spec

MAX_VARIANTS = 10_000
_REMEDY = 'Write a sweep like { sweep = "jpeg", quality = [25, 50, 75] }'


def swept(entries: list[Any]) -> list[Any]:
    """The entries of an axis, with each sweep written out, and each chain that holds one."""
    written: list[Any] = []
    for entry in entries:
        if isinstance(entry, Mapping):
            written += _specs(entry)
        elif isinstance(entry, list | tuple) and any(isinstance(each, Mapping) for each in entry):
            written += map(list, _product([_specs(each) if isinstance(each, Mapping) else [each] for each in entry]))
        else:
            written.append(entry)
        if len(written) > MAX_VARIANTS:
            raise ValueError(f"It has more than {MAX_VARIANTS:,} entries. Split the study")
    return written


def _with_options(spec: str, options: str) -> str:
    """`Blur(size=3)` and `sigma=1` make `Blur(size=3, sigma=1)`."""
    opened = spec.strip().removesuffix(")") if spec.strip().endswith(")") else f"{spec.strip()}("
    return f"{opened}{'' if opened.endswith('(') else ', '}{options})"


def _specs(sweep: Mapping[str, Any]) -> list[str]:
    options = {key: values for key, values in sweep.items() if key != "sweep"}
    if not isinstance(sweep.get("sweep"), str) or not options or not all(str(key).isidentifier() for key in options):
        raise ValueError(_REMEDY)
    lists = [list(each) if isinstance(each, list | tuple | range) else [each] for each in options.values()]
    if not all(lists):
        raise ValueError(f"An option has no values. {_REMEDY}")
    written = [[f"{key}={_literal(value)}" for value in values] for key, values in zip(options, lists, strict=True)]
    return [_with_options(sweep["sweep"], ", ".join(each)) for each in _product(written)]


def _product(lists: list[list[Any]]) -> list[tuple[Any, ...]]:
    if (count := math.prod(map(len, lists))) > MAX_VARIANTS:
        raise ValueError(f"The sweep has {count:,} variants, and the limit is {MAX_VARIANTS:,}. Split it")
    return list(itertools.product(*lists))


def _literal(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value  # NumPy's numbers
    if isinstance(value, str) and re.fullmatch(r"[\d.]+/[\d.]+", value):
        return value
    return str(Spec("", (value,)))[1:-1]
