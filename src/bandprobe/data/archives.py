"""NumPy's files: an `.npz`, or `.npy` files that belong together."""

import re
import tokenize
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bandprobe.core.errors import InputError, brief
from bandprobe.data.capacity import check_fits
from bandprobe.data.splits import SPLITS, Split, choose_split, find_split, no_splits

MAX_UNPACKED_BYTES = 8 * 2**30
# In order of preference, in lower case and without punctuation.
_ROLES = {
    "images": ("x", "images", "data", "arr0", "image", "imgs", "img"),
    "labels": ("y", "labels", "label", "arr1"),
    "targets": ("targets",),
    "classes": ("classes", "classnames"),
}
_SPLIT = "|".join(sorted(SPLITS, key=len, reverse=True))


def read_npz(path: Path, split: str) -> tuple[dict[str, np.ndarray], str | None]:
    """The `images`, and any `labels`, `targets` and `classes`, with the split that they come from."""
    with _reading(path):
        check_unpacked(path, "Split it, or use .npy files or a folder of images, which stream.")
        with np.load(path, allow_pickle=False) as arrays:
            keys, chosen = _roles(arrays.files, split, path)
            return {role: arrays[key] for role, key in keys.items()}, chosen


def check_unpacked(path: Path, remedy: str) -> None:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
    if unpacked > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {unpacked / 2**30:.1f} GiB, and the limit is {MAX_UNPACKED_BYTES // 2**30} GiB. "
            + remedy
        )
    check_fits(unpacked, f"{path}, unpacked,", remedy)


def read_npy(files: Mapping[str, Path]) -> dict[str, np.ndarray]:
    """Mapped, so that they need not fit in memory. Copy-on-write leaves the files as they are."""
    arrays: dict[str, np.ndarray] = {}
    for role, path in files.items():
        with _reading(path):
            arrays[role] = np.lib.format.open_memmap(path, mode="c")
    return arrays


def npy_in(folder: Path, paths: list[Path], split: str) -> tuple[dict[str, Path], str | None]:
    """The files of a folder by role, as if it were an `.npz`."""
    files = {path.stem: path for path in paths}
    keys, chosen = _roles(list(files), split, folder)
    return {role: files[key] for role, key in keys.items()}, chosen


def npy_pair(images: Path) -> dict[str, Path]:
    """A file of images, with the labels beside it: y_test.npy for x_test.npy, or else labels.npy."""
    others = [path for path in sorted(images.parent.glob("*.npy")) if path != images and path.name[0] != "."]
    stem = images.stem.lower()
    twins = {
        stem[: found.start()] + label + stem[found.end() :]
        for word in _ROLES["images"]
        for found in re.finditer(word, stem)
        for label in (*_ROLES["labels"], "targets")
    }
    # A lone labels.npy cannot be told to belong to one split of several.
    shared = set() if re.search(_SPLIT, stem) else {"labels"}
    for names in (twins, shared):
        if len(partners := [path for path in others if path.stem.lower() in names]) == 1:
            return {"images": images, "labels": partners[0]}
    count = read_npy({"images": images})["images"].shape[:1]
    for path in others:
        shape = read_npy({"labels": path})["labels"].shape
        if shape[:1] == count and len(shape) <= 2:
            raise InputError(
                f"{path} may hold the labels of {images.name}. If it does, give both: {images},{path} "
                "If the images are unlabelled, give them a folder of their own."
            )
    return {"images": images}


def _roles(keys: Collection[str], split: str, path: Path) -> tuple[dict[str, str], str | None]:
    """Which array plays which role. Images and labels always come from one split."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        plain = re.sub(r"[^a-z0-9]", "", key.lower())
        part = re.search(rf"^(?:{_SPLIT})|(?:{_SPLIT})$", plain)
        groups[part[0] if part else ""][plain.replace(part[0], "", 1) if part else plain] = key
    roles = {
        part: {
            role: found[0]
            for role, usual in _ROLES.items()
            if (found := [group[each] for each in usual if each in group])
        }
        for part, group in groups.items()
    }
    plain_roles, chosen = roles.get("", {}), None
    present = [part for part, found in roles.items() if part and "images" in found]
    if isinstance(split, Split) and not present:
        raise no_splits(path, split)
    if present and (isinstance(split, Split) or find_split(split, present) or "images" not in plain_roles):
        chosen = choose_split(split, present, str(path))
    picked = dict(roles[chosen] if chosen else plain_roles)
    if len([found for found in roles.values() if "images" in found]) == 1:  # whatever labels there are, are theirs
        picked = {**roles.get("test", {}), **plain_roles, **picked}
    if "classes" in plain_roles:
        picked.setdefault("classes", plain_roles["classes"])
    if "labels" not in picked and "targets" in picked:  # torchvision's word for labels is targets
        picked["labels"] = picked.pop("targets")
    if "images" not in picked or ("labels" not in picked and len(keys) > max(1, len(present))):
        suffix = f"_{chosen}" if chosen else ""
        raise InputError(
            f"{path} holds the arrays {list(keys)[:8]}. Name the images x{suffix} and the labels y{suffix}."
        )
    return picked, chosen


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        save = "numpy.save" if path.suffix.lower() == ".npy" else "numpy.savez"
        raise InputError(f"Cannot read {path} ({brief(error)}). Save numeric arrays with {save}.") from None
