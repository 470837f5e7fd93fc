"""What `run` returns: a study's results, read from its folder."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.core.files import PathLike, read_arrays, read_json, write_json, write_tables
from bandprobe.core.folders import Folder
from bandprobe.core.specs import parse_number
from bandprobe.engine.shard import Shard
from bandprobe.engine.store import INDEX, Store
from bandprobe.report.study_labels import estimate_of
from bandprobe.report.study_tables import study_text
from bandprobe.report.tables import Length
from bandprobe.results.figures import distinct, image_rows
from bandprobe.results.standings import Entry
from bandprobe.results.stored import write_report
from bandprobe.results.study_images import export_images
from bandprobe.results.study_measures import RATES, CellComparison, per_image, tested
from bandprobe.results.study_summary import cell_figures, summarise_study

if TYPE_CHECKING:
    import pandas

_REJECTIONS = ["clean_rejected", "rejected", "clean_accepted_wrong", "accepted_wrong"]
_OPTIONAL = ("queries", "target", "reached", "oblivious", "clean_score", "score", *_REJECTIONS)


class Study:
    """The cells that a folder holds, finished or not. Select cells by their labels: `band="low(96)", model="Cln"`."""

    def __init__(self, folder: PathLike) -> None:
        self.store = Store(folder)
        self.folder, self.index = self.store.root, read_json(self.store.root / INDEX)
        self.entries: list[Entry] = self.index["cells"]
        if self.index["format"] == 1:  # which knew its data only by name, and data in memory not even so
            self.index["passes"] = {}
            for settings, labels in ((entry["settings"], entry["labels"]) for entry in self.entries):
                content = settings["data"] if "." in settings["data"] or "/" in settings["data"] else labels["grid"]
                source = labels["source"]
                settings.setdefault("setting", source if source in ("white-box", "grey-box") else "transfer")
                settings.update(seed=labels["seed"], targets=None if labels["targets"] == "none" else labels["targets"])
                settings.update(data_content=content, reject=None, includes_auto=settings["attack"].startswith("auto"))

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The labels of each cell that failed, with its `failure`."""
        return [{**entry["labels"], "failure": entry["failure"]} for entry in self.entries if entry["failure"]]

    def cells(self, **labels: Any) -> "pandas.DataFrame":
        """One row per finished cell, as in cells.csv."""
        import pandas

        return pandas.DataFrame([_cell_row(entry, shard) for entry, shard in self.finished(self._wanted(labels))])

    def per_image(self, **labels: Any) -> "pandas.DataFrame":
        """One row per image and finished cell, as in per_image.csv."""
        import pandas

        frames = [pandas.DataFrame(table) for table in self._image_tables(self._wanted(labels))]
        return pandas.concat(frames, ignore_index=True)

    @property
    def conclusions(self) -> dict[str, list[str]]:
        """By grid, what it shows, in sentences."""
        return dict(self.summary["conclusions"])

    def standings(self) -> "pandas.DataFrame":
        """A row for each model, defence or whatever else a grid compares, with its test against the baseline."""
        import pandas

        rows = [
            {**each, "test": each["test"] or {}, "value": estimate_of(each).value} for each in self.summary["standings"]
        ]
        return pandas.json_normalize(rows).drop(columns="curve", errors="ignore")

    def compare(
        self, first: Mapping[str, Any], second: Mapping[str, Any], *, rate: str | None = None, **both: Any
    ) -> CellComparison:
        """A paired test of two selections, by each image's mean over the cells that are alike in all other labels.

        `rate` is "success", the attack's and the default, or "accuracy", the model's under attack. Cells with no budget
        are compared by "distance".
        """
        varied = {*first, *second, "seed"}

        def rest(entry: Entry) -> tuple[Any, ...]:
            return tuple(value for key, value in entry["labels"].items() if key not in varied)

        selections = [self.select({**both, **labels}) for labels in (first, second)]
        if not (alike := set.intersection(*(set(map(rest, entries)) for entries in selections))):
            raise InputError("No two of those cells are alike in their other labels. Name every label that differs.")
        matched = [[entry for entry in entries if rest(entry) in alike] for entries in selections]
        kinds = {(each["labels"]["eps"] is None, each["labels"]["norm"]) for entries in matched for each in entries}
        if (distances := any(kind[0] for kind in kinds)) and len(kinds) > 1:
            raise InputError("Distances compare only with distances in the same norm. Select one eps and one norm.")
        allowed = ["distance"] if distances else ["success", "accuracy"]
        if (rate := rate or allowed[0]) not in allowed:
            raise InputError(f"Cannot compare those cells by {quoted(rate)}. {suggest(str(rate), allowed)}")
        sides = [[shard for _, shard in self.finished(entries)] for entries in matched]
        if list(map(len, sides)) != list(map(len, matched)):
            raise InputError("Some of those cells are not finished. Run the study again.")
        rows = {shard.columns["name"].tobytes() for side in sides for shard in side}
        if len(rows) > 1 or len({entry["settings"]["data_content"] for side in matched for entry in side}) > 1:
            raise InputError("Those cells were run on different images. Select cells of one grid.")
        ours, theirs = (per_image([shard.columns for shard in side], rate) for side in sides)
        images = distinct(sides[0][0].columns)
        test, middle = tested(ours, theirs, images, rate), np.median if distances else np.mean
        one, other = (", ".join(f"{key} {value}" for key, value in labels.items()) for labels in (first, second))
        figures = float(middle(ours)), float(middle(theirs))
        found, interval = (test["higher"], test["lower"], test["p"]), None if distances else tuple(test["interval"])
        return CellComparison(RATES[rate], (one, other), *figures, *found, kinds.pop()[1], interval)

    def adversarial(self, **labels: Any) -> Tensor:
        """One cell's images, if the study says `keep_images = true`."""
        entries = self.select(labels)
        if len(crafts := {entry["craft"] for entry in entries}) > 1:
            raise InputError(f"Those labels select {len(entries)} cells. Add labels until one is left.")
        parts = [read_arrays(path)["images"] for path in self.store.shards(crafts.pop(), "images").values()]
        if not self.store.is_finished(entries[0]["key"]) or not parts:
            raise InputError("The images were not kept. Set keep_images = true, and run the study again.")
        return torch.from_numpy(np.concatenate(parts))

    def export(self, out: PathLike, *, bits: int | None = None, overwrite: bool = False, **labels: Any) -> list[Path]:
        """Write the selected cells' kept images as PNG files, a folder for each set, and return the folders."""
        return export_images(self, out, labels, bits, overwrite)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds: a row per cell, with seeds averaged."""
        return summarise_study(self)

    def report(self, save: Sequence[str] = ()) -> Path:
        """Write summary.json and report.html, and the page's charts and tables as svg, pdf, csv or tex."""
        folder = Folder(self.folder)
        write_json(folder.new("summary.json"), self.summary)
        return write_report(folder, save)

    def write_tables(self, folder: Folder) -> None:
        rows = [_cell_row(*each) for each in self.finished(self.entries)]
        names = dict.fromkeys(key for row in rows for key in row)  # budgets and distances have different figures
        cells = [{key: [row.get(key)] for key in names} for row in rows]
        write_tables(folder.new("cells.csv"), lambda: cells)
        write_tables(folder.new("per_image.csv"), lambda: self._image_tables(self.entries))

    def select(self, labels: Mapping[str, Any]) -> list[Entry]:
        entries = self.entries
        for key, wanted in labels.items():
            if key not in entries[0]["labels"]:
                raise InputError(f"Cells have no label {quoted(key)}. {suggest(key, entries[0]['labels'])}")
            values = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
            values = [_budget(each) if key == "eps" and isinstance(each, str) else each for each in values]
            known = {entry["labels"][key] for entry in entries}
            for value in set(values) - known:
                raise InputError(f"No such cell has {key} {quoted(value)}. {suggest(str(value), map(str, known))}")
            entries = [entry for entry in entries if entry["labels"][key] in values]
        return entries

    def _wanted(self, labels: Mapping[str, Any]) -> list[Entry]:
        entries = self.select(labels)
        if not any(self.store.is_finished(entry["key"]) for entry in entries):
            raise InputError(f"None of those cells is finished. {entries[0]['failure'] or 'Run the study again'}.")
        return entries

    def finished(self, entries: list[Entry]) -> Iterator[tuple[Entry, Shard]]:
        return ((entry, self.store.whole(entry["key"])) for entry in entries if self.store.is_finished(entry["key"]))

    def _image_tables(self, entries: list[Entry]) -> Iterator[dict[str, Any]]:
        """A table for each cell, all with the same columns, since per_image.csv has one header."""
        targeted = any(entry["labels"]["targets"] != "none" for entry in entries)
        scored = any(entry["settings"]["detector"] for entry in entries)
        queried = any(entry["settings"].get("queries") for entry in entries)
        optional = ["queries"] * queried + ["target", "reached"] * targeted + ["clean_score", "score"] * scored
        optional += _REJECTIONS * any(entry["settings"]["reject"] is not None for entry in entries)
        for entry, shard in self.finished(entries):
            table = image_rows(shard.columns)
            count, shared = len(table["id"]), {key: table[key] for key in table if key not in _OPTIONAL}
            labels = {key: [value] * count for key, value in entry["labels"].items()}
            yield labels | shared | {key: table.get(key, [None] * count) for key in optional}

    def __repr__(self) -> str:
        return study_text(self.summary)


def load_study(folder: PathLike) -> Study:
    """The results in a folder that `run` wrote to, even if it did not finish."""
    return Study(folder)


def _budget(text: str) -> float | None:
    return None if text.strip().lower() == "none" else parse_number(text)


def _cell_row(entry: Entry, shard: Shard) -> dict[str, Any]:
    figures = cell_figures(shard.columns, entry["labels"])
    if entry["labels"]["eps"] is None:
        median = Length.of(figures["median_distance"], figures.pop("distance_interval"), "l2")
        figures |= dict(zip(("median_distance", "distance_lower", "distance_upper"), median, strict=True))
    else:
        figures["lower"], figures["upper"] = figures.pop("interval")
    cost = {"passes": shard.passes.total(), "seconds": round(shard.seconds, 3)}
    return {**entry["labels"], **figures, "inconclusive": shard.inconclusive, **cost}
