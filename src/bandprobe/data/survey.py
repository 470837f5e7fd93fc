"""A look at every image file before any work is done: can it be read, how large is it, and what is its range."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from bandprobe.core.errors import InputError
from bandprobe.data.depth import Deep
from bandprobe.data.pictures import Framing, decoded
from bandprobe.data.ranges import BYTE_LEVELS, RANGE_TOLERANCE, Range, Spread, check_plain


@dataclass(frozen=True)
class Survey:
    levels: int
    shapes: np.ndarray  # a number for each file, equal among files of equal size and orientation
    notes: list[str]


def survey(paths: Iterable[Path], framing: Framing) -> Survey:
    """Reads only the headers of 8-bit files, and all of deeper ones."""
    spreads: dict[tuple[Range, np.dtype], list[Spread]] = defaultdict(list)
    kinds: dict[object, int] = {}
    shapes, animations, levels = [], [], set()
    outside = total = 0
    with warnings.catch_warnings(action="ignore"):
        for path in paths:
            with decoded(path) as image:
                if isinstance(image, Deep):
                    shapes.append(kinds.setdefault(image.values.shape[:2], len(kinds)))
                    levels.add(framing.levels(image))
                    if framing.range and not image.prepared:
                        (low, high), values = framing.range, image.values
                        outside += int(((values < low - RANGE_TOLERANCE) | (values > high + RANGE_TOLERANCE)).sum())
                        total += values.size
                    elif not image.stated:
                        spreads[image.natural_range(), image.values.dtype].append(Spread.of(str(path), image.values))
                    continue
                # PNG's own `getexif` would decode the pixels.
                turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
                shapes.append(kinds.setdefault((image.size, turn), len(kinds)))
                if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
                    animations.append(path.name)
    for (natural, dtype), alike in spreads.items():
        check_plain(alike, natural, dtype)
    if framing.range not in (None, (0, BYTE_LEVELS)) and not levels:
        raise InputError("A range was given, but these images have 8 bits, from 0 to 255. Leave out --range.")
    notes = [f"{outside:,} of {total:,} pixel values lie outside the given range, and were clipped."] * bool(outside)
    if animations:
        notes.append(f"{len(animations)} files are animations, such as {animations[0]!r}. Their first frame was used.")
    return Survey(max(levels, default=BYTE_LEVELS), np.array(shapes), notes)
