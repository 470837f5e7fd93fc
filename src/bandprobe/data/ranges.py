"""Which stored values stand for black and for white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bandprobe.core.errors import InputError, quoted

Range = tuple[float, float]
BYTE_LEVELS, FINEST_LEVELS = 255, 65535
# Undoing a normalisation leaves errors of this order, at most, in float32.
RANGE_TOLERANCE = 1e-5
_FOURTEEN_BITS = 16383


def as_range(given: Any) -> Range:
    """From a pair of numbers, or from the text `LOW,HIGH`."""
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise InputError(f"The range is {quoted(given)}. Give the values of black and of white, such as 0,4095.")
    return low, high


def levels_of(span: Range, floats: bool) -> int:
    """How many steps lie between black and white."""
    whole = not floats and all(float(end).is_integer() for end in span)
    return min(int(span[1] - span[0]), FINEST_LEVELS) if whole else FINEST_LEVELS


def range_remedy(lowest: float, highest: float, floats: bool) -> str:
    """Asks for the range, and offers the smallest usual one that holds the values."""
    tops = (255, 1023, 4095, _FOURTEEN_BITS, 65535)
    usual = [(0, 1), (-1, 1)] * floats + [(0, top) for top in tops] + [(-1024, 3071), (-32768, 32767)]
    slack = 0.05 * floats  # filters overshoot
    fitting = (span for span in usual if span[0] - slack * span[1] <= lowest and highest <= span[1] * (1 + slack))
    low, high = next(fitting, (math.floor(lowest), math.ceil(highest)))
    return (
        "Give the values that were black and white when the model was trained, "
        f"such as --range {low},{high} (range=({low}, {high}) in load_data)."
    )


@dataclass(frozen=True)
class Spread:
    """What one image's values say about its range."""

    name: str
    lowest: float
    highest: float
    fills_16_bits: bool
    unsaturated: float  # the highest value below 65,535

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Spread":
        # A hot pixel, a mask or a caption at 65,535 must not make 12-bit data pass for 16-bit.
        fills = (
            values.dtype.kind != "f"
            and values.itemsize == 2
            and (
                ((values > _FOURTEEN_BITS) & (values < FINEST_LEVELS)).mean() >= 0.01
                or not (values % 257).any()  # 8 bits, stretched
            )
        )
        return cls(
            name,
            float(values.min()),
            float(values.max()),
            bool(fills),
            float(values.max(initial=0, where=values < FINEST_LEVELS)),
        )


def check_plain(spreads: Sequence[Spread], natural: Range, dtype: np.dtype) -> None:
    """Stop unless the values show beyond doubt that they use the `natural` range of their type."""
    lowest, highest = min(each.lowest for each in spreads), max(each.highest for each in spreads)
    plain = lowest >= natural[0] - RANGE_TOLERANCE and highest <= natural[1] + RANGE_TOLERANCE
    if plain and natural[1] == FINEST_LEVELS:
        votes = [each.fills_16_bits for each in spreads if each.highest]
        if 2 * sum(votes) < len(votes):
            plain, spreads = False, [each for each in spreads if not each.fills_16_bits]
            highest = max(each.unsaturated for each in spreads)
    if not plain:
        example = max(spreads, key=lambda each: (each.lowest < natural[0], each.highest))
        floats = dtype.kind == "f"
        raise InputError(
            f"{example.name} holds {8 * dtype.itemsize}-bit {'floats' if floats else 'integers'} from "
            f"{example.lowest:g} to {example.highest:g}, which leaves open what black and white are. "
            + range_remedy(lowest, highest, floats)
        )
