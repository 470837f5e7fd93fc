"""Finding the images that two data sets share, such as test images among the training images."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import read_arrays
from bandprobe.core.randomness import kept_random_state
from bandprobe.data.arrays import as_floats
from bandprobe.data.file_data import FileData
from bandprobe.data.ranges import FINEST_LEVELS
from bandprobe.data.sources import IndexedData
from bandprobe.networks.weights import WEIGHTS_FILE

# Public data sets repeat a few images between their splits. Up to this share, a figure moves too little to matter.
NATURAL_SHARE = 0.005
# Two larger sets of files are only compared byte by byte, as decoding them would take as long as an epoch.
MAX_DECODED_FILES = 5000
# Beside trained weights: a short hash of each training image, or of a sample of them.
TRAINING_HASHES, MAX_HASHES, COMPARED = "training_images.npz", 200_000, 64

Digests = Iterator[tuple[bytes, str]]  # with each image's name


def check_disjoint(tested: IndexedData, other: IndexedData, role: str) -> list[str]:
    """Refuse test images that are among the `role` ("training", "calibration") images. A few only give a note."""
    with kept_random_state():  # a Dataset may transform at random
        shared = _shared(tested, other)
    if not shared:
        return []
    fewer, (name, twin) = min(len(tested), len(other)), shared[0]
    found = (
        f"{len(shared):,} of the {len(tested):,} test images are also {role} images "
        f"(such as {name} of {tested.name}, which is {twin} of {other.name})."
    )
    if _too_many(len(shared), fewer):
        raise InputError(f"{found} That would inflate the figures. Give test and {role} data that share no images.")
    return [f"{found} So few are usual in public data sets."]


def training_hashes(data: IndexedData) -> dict[str, np.ndarray]:
    """What `TRAINING_HASHES` holds. Many files are known by their bytes alone."""
    data = data.subset(data.sample(MAX_HASHES, 0))
    return {"hashes": np.unique(_hashes(data, not isinstance(data, FileData) or len(data) <= MAX_DECODED_FILES))}


def among_training_images(data: IndexedData, model_files: Iterable[Path]) -> tuple[int, int]:
    """How many of a sample the model was trained on, if more than a few, and the size of that sample."""
    records = {(path if path.is_dir() else path.parent) / TRAINING_HASHES for path in model_files if _is_weights(path)}
    if not (known := [read_arrays(path)["hashes"] for path in records if path.is_file()]):
        return 0, 0
    sample = data.subset(data.sample(COMPARED, 0))
    seen = int(np.isin(_hashes(sample, True), np.concatenate(known)).any(0).sum())
    return seen if _too_many(seen, len(sample)) else 0, len(sample)


def _is_weights(path: Path) -> bool:
    return path.is_dir() or path.name == WEIGHTS_FILE


def _hashes(data: IndexedData, decode: bool) -> np.ndarray:
    """A row for each way in which the images are known."""
    ways = [_of_files(data)] if isinstance(data, FileData) else []
    with kept_random_state():
        rows = [b"".join(digest[:8] for digest, _ in way) for way in ways + [_of_pixels(data)] * decode]
    return np.stack([np.frombuffer(row, "<u8") for row in rows])


def _too_many(shared: int, count: int) -> bool:
    return shared > max(NATURAL_SHARE * count, min(2, count / 50))


def _shared(tested: IndexedData, other: IndexedData) -> list[tuple[str, str]]:
    by_bytes = []
    if isinstance(tested, FileData) and isinstance(other, FileData):
        # This also finds files that the two sets crop differently. Only files of equal length need to be read.
        lengths = {path.stat().st_size for path in tested.paths()} & {path.stat().st_size for path in other.paths()}
        by_bytes = _common(_of_files(tested, lengths), _of_files(other, lengths))
        if len(tested) + len(other) > MAX_DECODED_FILES:
            return by_bytes
    if tested.peek(1).images.shape[2:] != other.peek(1).images.shape[2:] and not isinstance(tested, FileData):
        return by_bytes
    return max(_common(_of_pixels(tested), _of_pixels(other)), by_bytes, key=len)


def _common(tested: Digests, other: Digests) -> list[tuple[str, str]]:
    names: dict[bytes, list[str]] = {}
    for digest, name in tested:
        names.setdefault(digest, []).append(name)
    return [(name, twin) for digest, twin in other for name in names.pop(digest, ())]


def _of_files(data: FileData, lengths: set[int] | None = None) -> Digests:
    for path, position in zip(data.paths(), data.selection, strict=True):
        if lengths is None or path.stat().st_size in lengths:
            yield hashlib.sha256(path.read_bytes()).digest(), data.listing.names[position]


def _of_pixels(data: IndexedData) -> Digests:
    for image, name in _images(data):
        # On the finest grid, bytes and floats of any width agree, and so does grey that was decoded as colour.
        steps = np.rint(image.cpu().numpy() * FINEST_LEVELS).astype(np.uint16)
        steps = steps[:1] if (steps == steps[:1]).all() else steps
        yield hashlib.sha256(steps.tobytes()).digest(), name


def _images(data: IndexedData) -> Iterator[tuple[Tensor, str]]:
    if isinstance(data, FileData):  # one by one, as they may still differ in size
        for path, position in zip(data.paths(), data.selection, strict=True):
            yield as_floats(data.framing.read(path)), data.listing.names[position]
        return
    for batch in data.batches(max(1, 2**22 // data.peek(1).images.numel())):
        yield from zip(batch.images, (f"image {name}" for name in batch.names), strict=True)
