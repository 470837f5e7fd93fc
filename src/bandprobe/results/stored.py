"""Results in their folders: saving them, reading those of any release, and making the page again."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from bandprobe.core.errors import InputError, brief, printable, quoted
from bandprobe.core.files import PathLike, read_arrays, read_json, write_arrays, write_json, write_table
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import Folder, claimed_folder, identity_in
from bandprobe.engine.shard import Columns
from bandprobe.report.page import write_page
from bandprobe.report.privacy import without_absolute_paths
from bandprobe.report.wording import Rows, html_table, text_table
from bandprobe.results.summary import Summary

_FIGURES = {
    "evaluation": ("clean_accuracy", "robust_accuracy", "success_rate"),
    "corruptions": ("clean_accuracy", "corrupted_accuracy"),
    "certificates": ("clean_accuracy", "votes_per_image"),
    "detection": ("clean_accuracy", "false_positives"),
    "comparison": ("first", "second", "difference", "p", "p_mean"),
}


class Saveable:
    """What the results of `evaluate`, `detect`, `corruptions`, `certify` and `compare` have in common."""

    command: str
    summary: dict[str, Any]  # what summary.json holds
    columns: Columns

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"])

    @property
    def inconclusive(self) -> bool:
        return bool(self.summary["inconclusive"])

    @property
    def findings(self) -> list[Finding]:
        """Each with a stable `code` and a sentence."""
        return [Finding(**each) for each in self.summary["findings"]]

    @property
    def warnings(self) -> list[str]:
        return list(self.summary["warnings"])

    def save(self, folder: PathLike, overwrite: bool = False, exports: Sequence[str] = ()) -> Path:
        """Write summary.json, per_image.csv and report.html. A different run in the folder needs `overwrite`.

        `exports` also saves the page's charts and tables, in any of "svg", "pdf", "csv" and "tex".
        """
        root, identity = Folder(folder).root, {"command": self.command, "results": fingerprint(self.columns.values())}
        with suppress(InputError):
            stored = read_summary(root)
            if (held := identity_in(root)) and stored["settings"] == self.summary["settings"]:
                same = fingerprint(read_columns(root, stored).values()) == identity["results"]
                identity, overwrite = (held, False) if same else (identity, overwrite)  # its own run's folder
        with claimed_folder(root, identity, overwrite, self.inputs()) as claimed:
            self.write(claimed)
            if exports:
                write_report(claimed, exports)
        return root

    def inputs(self) -> Sequence[Path]:
        return ()

    def per_image(self) -> dict[str, list[Any]]:
        """The columns of per_image.csv, ready for `pandas.DataFrame`."""
        return {name: values.tolist() for name, values in self.columns.items()}

    def write(self, folder: Folder) -> None:
        """A result with further files writes those first, since the summary says that the folder is whole."""
        write_table(folder.new("per_image.csv"), self.per_image())
        write_arrays(folder.new("rows.npz"), self.columns)
        write_json(folder.new("summary.json"), self.summary)
        write_report(folder)

    def figures(self) -> Rows:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text_table(self.verdict, self.figures(), self.warnings)

    def _repr_html_(self) -> str:
        return html_table(self.verdict, self.figures(), self.warnings)


def read_summary(root: Path) -> dict[str, Any]:
    summary = read_json(root / "summary.json")
    try:
        if summary["format"] == 1:
            findings = [asdict(Finding.from_warning(text)) for text in summary["warnings"]]
            summary = {"inconclusive": False, **summary, "findings": findings}
            if summary["kind"] == "evaluation":
                summary["settings"]["includes_auto"] = summary["settings"]["attack"].startswith("auto")
        _check_figures(summary)
    except (KeyError, TypeError, ValueError) as error:
        fault = f"summary.json: {_fault(error)}"
        raise InputError(f"{root} does not hold a whole run ({fault}). Run the same command again.") from None
    return summary


def _check_figures(summary: dict[str, Any]) -> None:
    kind = summary["kind"]
    TypeAdapter(dict[str, FiniteFloat]).validate_python(
        {key: summary[key] for key in _FIGURES.get(kind, ())}, strict=True
    )
    if "interval" in summary:
        TypeAdapter(dict[str, tuple[float, float]]).validate_python({"interval": summary["interval"]})
    _check_finite(Summary(**summary).model_dump() if kind == "evaluation" else summary)


def _check_finite(value: Any, *place: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{_field(place)} is {value}")
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            _check_finite(each, *place, key)


def _fault(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{_field(first['loc'])} is {'missing' if first['type'] == 'missing' else quoted(first['input'])}"
    if isinstance(error, KeyError):
        return f"{error.args[0]} is missing"
    return str(error) if isinstance(error, ValueError) else brief(error)


def _field(place: Sequence[object]) -> str:
    return printable(".".join(map(str, place))[:200])


def read_columns(root: Path, summary: dict[str, Any]) -> Columns:
    if (root / "rows.npz").exists() or summary["format"] > 1:
        return read_arrays(root / "rows.npz")
    import pandas

    # Format 1 has its rows only in the table, where text that looks like a formula got a quote in front.
    try:
        frame = pandas.read_csv(root / "per_image.csv", keep_default_na=False, dtype={"name": str, "found_by": str})
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {root / 'per_image.csv'} ({brief(error)}). Restore it.") from None
    frame = frame.replace(r"^'(?=\s*[=+@-])", "", regex=True)
    columns = {name: np.array(frame[name].tolist()) for name in frame}
    if summary["kind"] == "evaluation":
        shares = ("clean", "robust", "reached", "distance", "leak", "undefended", "oblivious", "saved")
        curve = [columns.pop(name) for name in frame if name.startswith("robust_at_")] or [columns["robust"]]
        columns |= {name: columns[name].astype(np.float32) for name in shares if name in columns}
        columns["curve"] = np.stack(curve, 1).astype(np.float32)
    return columns


def write_report(folder: Folder, save: Sequence[str] = ()) -> Path:
    """Write report.html from summary.json and gallery.npz, and its parts in the formats of `save`."""
    path = folder.root / "gallery.npz"
    arrays = read_arrays(path) if "gallery.npz" in folder.own and path.exists() else {}
    gallery = {key: list(values) for key, values in arrays.items()}
    summary, gallery["name"] = without_absolute_paths([read_summary(folder.root), gallery.get("name", [])])
    record = (
        Summary(**summary) if summary["kind"] == "evaluation" else arrays if summary["kind"] == "corruptions" else None
    )
    return write_page(folder, summary, record, gallery, save)
