"""Lining up the rows of two runs, image by image."""

from collections.abc import Callable

import numpy as np

from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import fingerprint
from bandprobe.results.stored import Saveable

_SAME_DATA = "Run both on the same data, with the same --limit and --seed."


def paired_rows(first: Saveable, second: Saveable) -> tuple[np.ndarray, np.ndarray, list[Finding]]:
    """For each distinct image, in the first run's order, its row in either run."""
    runs, findings = (first, second), []
    if first.summary["labelled"] != second.summary["labelled"]:
        raise InputError("One run has labels and the other has none. Give both the same labelled data.")
    keys, note = _keys(first, second)
    rows = [_first_of_each(key, run.columns["label"]) for key, run in zip(keys, runs, strict=True)]
    order = rows[0].argsort()
    ours, theirs = rows[0][order], rows[1][order]
    if first.summary["labelled"]:
        _check_labels(first, ours, second, theirs)
    if repeats := max(map(len, keys)) - len(ours):
        findings.append(Finding("repeated_images", f"{repeats:,} images repeat earlier ones. Each was counted once."))
    return ours, theirs, [*filter(None, [note]), *findings]


def _keys(first: Saveable, second: Saveable) -> tuple[list[np.ndarray], Finding | None]:
    """A number for each row of each run, the same for the same image, and a note if pixels did not decide that."""
    runs = first, second
    digests = [run.columns["digest"] for run in runs if "digest" in run.columns]
    if len(digests) == 2 and np.array_equal(np.unique(digests[0]), np.unique(digests[1])):
        return digests, None
    by_position = [digests[0] if digests else np.arange(len(first.columns["id"]))] * 2
    if len(digests) == 2:
        if _same(first, second, _files):
            text = "The runs read the same files, which were resized or cropped differently for the two models."
            return by_position, Finding("other_framing", text)
        counts, shared = [len(np.unique(each)) for each in digests], len(np.intersect1d(digests[0], digests[1]))
        raise InputError(
            f"The runs are not on the same images: they have {counts[0]:,} and {counts[1]:,}, and share {shared:,}. "
            + _SAME_DATA
        )
    if _same(first, second, _data):
        text = (
            "A run in format 1 holds no digest of each image, so the runs were matched by their record of the data: "
            "the content of arrays, but only the names and sizes of files."
        )
        return by_position, Finding("matched_by_record", text)
    raise InputError(
        "A run in format 1 holds no digest of each image, and the two runs' records of their data do not show that it "
        "is the same. Evaluate that model again, on the other run's images."
    )


def _same(first: Saveable, second: Saveable, record: Callable[[Saveable], str | None]) -> bool:
    return (
        bool(record(first)) and record(first) == record(second) and first.summary["images"] == second.summary["images"]
    )


def _files(run: Saveable) -> str | None:
    return run.summary["settings"].get("files_fingerprint")


def _data(run: Saveable) -> str | None:
    """As format 1 recorded it. Data with no fingerprint, such as a stream, has only its name, which shows nothing."""
    settings = run.summary["settings"]
    record = settings["data_fingerprint"]
    record = record if run.summary["format"] == 1 else fingerprint([record, None])
    return None if record == fingerprint([settings["data"], None]) else record


def _first_of_each(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By rising key. Of an image that occurs under two labels, the same copy is chosen in any order."""
    order = np.lexsort((labels, keys))
    return order[np.unique(keys[order], return_index=True)[1]]


def _check_labels(first: Saveable, ours: np.ndarray, second: Saveable, theirs: np.ndarray) -> None:
    """The models may number their classes differently, if the names agree."""
    ways = [_labels(first), _labels(second)]
    differing = min(int((ways[0][way][ours] != ways[1][way][theirs]).sum()) for way in ways[0].keys() & ways[1].keys())
    if differing:
        raise InputError(f"The runs are on the same images, but label {differing:,} of them differently. {_SAME_DATA}")


def _labels(run: Saveable) -> dict[str, np.ndarray]:
    """The labels in each form that the run has: as numbers, as class names and as folder names."""
    labels, shifted = run.columns["label"], any(each.code == "labels_shifted" for each in run.findings)
    ways = {"number": labels, "number in the data": labels - shifted}
    if "label_name" in run.columns:
        ways["name"] = run.columns["label_name"]
    if folders := {index: name for name, index in (run.summary["settings"].get("folder_classes") or {}).items()}:
        ways["folder"] = np.array([folders.get(each, str(each)) for each in ways["number in the data"].tolist()])
    return ways
