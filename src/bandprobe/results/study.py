"""What `run` returns: a study's results, read from its folder."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.core.files import PathLike, read_arrays, read_json, write_json, write_tables
from bandprobe.core.findings import Finding
from bandprobe.core.folders import Folder
from bandprobe.core.specs import parse_number
from bandprobe.core.statistics import mean_test, paired_test
from bandprobe.engine.shard import Columns, Shard
from bandprobe.engine.store import INDEX, Store
from bandprobe.report.methods import setup_of
from bandprobe.report.study_conclusions import conclusions
from bandprobe.report.study_labels import estimate_of
from bandprobe.report.study_tables import study_text, target_name
from bandprobe.report.tables import Length
from bandprobe.results.distances import distance_figures
from bandprobe.results.figures import common, distinct, findings_of, image_rows, rates, searched_blindly
from bandprobe.results.standings import default_baseline, standings_of
from bandprobe.results.stored import write_report
from bandprobe.results.study_images import export_images
from bandprobe.results.study_measures import RATES, CellComparison, estimate, per_image, success_of, tested

if TYPE_CHECKING:
    import pandas

Entry = dict[str, Any]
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
        families: dict[tuple[Any, ...], dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in self.entries:
            family = tuple(value for key, value in entry["labels"].items() if key not in ("seed", "band"))
            families[family][entry["labels"]["band"]].append(entry)
        rows: list[dict[str, Any]] = []
        for bands in families.values():
            rows += self._family_rows(bands)
        finished = sum(len(row["seeds"]) for row in rows)
        concerned: dict[Finding, dict[str, None]] = defaultdict(dict)
        spent = Shard({}, True, passes=Counter(self.index["passes"]))  # on probes, and then on every cell
        searched = [each for row in rows for each in row.pop("searched")]
        for row in rows:
            for shard in row.pop("costs"):
                spent.passes.update(shard.passes)
                spent.seconds += shard.seconds
                for finding in shard.findings:
                    concerned[finding][target_name(row)] = None
        findings = [replace(each, text=f"{'; '.join(names)}: {each.text}") for each, names in concerned.items()]
        return {
            **common(spent, findings), "kind": "study", "title": self.index["title"], "about": self.index["about"],
            "cells": len(self.entries), "finished": finished, "failures": self.failures,
            "settings": _described(self.entries), "versions": self.index["versions"], "rows": rows,
            "command": self.index.get("command"), "gradient_free_search": bool(searched) and all(searched),
            **self._concluded(),
        }  # fmt: skip

    def _concluded(self) -> dict[str, Any]:
        def read(entry: Entry) -> Shard | None:
            return next((shard for _, shard in self.finished([entry])), None)

        found: dict[str, Any] = {"grids": {}, "standings": [], "conclusions": {}}
        for name in dict.fromkeys(entry["labels"]["grid"] for entry in self.entries):
            entries = [entry for entry in self.entries if entry["labels"]["grid"] == name]
            baseline = self.index.get("baselines", {}).get(name) or default_baseline([e["labels"] for e in entries])
            standings = standings_of(entries, baseline, read)
            named = [
                entry["settings"]
                | {
                    "model": entry["labels"]["model"],
                    "sources": [entry["labels"]["source"]] * bool(entry["settings"]["sources"]),
                }
                for entry in entries
            ]
            found["grids"][name] = setup_of(named) | {"baseline": baseline, "aliases": _aliases(entries)}
            found["standings"] += standings
            found["conclusions"][name] = conclusions(standings, baseline)
        return found

    def _family_rows(self, bands: dict[str, list[Entry]]) -> Iterator[dict[str, Any]]:
        """The rows that differ only in their band, each tested against the one with none."""
        found = {band: cells for band, entries in bands.items() if (cells := list(self.finished(entries)))}
        means = {band: combined([shard.columns for _, shard in cells]) for band, cells in found.items()}
        for band, cells in found.items():
            entry, columns = cells[0][0], means[band]
            row = {key: value for key, value in entry["labels"].items() if key != "seed"}
            row |= {
                "band_spec": entry["settings"]["band"],
                "own_source": entry["settings"]["own_source"],
                **_figures(columns, entry["labels"]),
            }
            by_seed = (_figures(shard.columns, entry["labels"]) for _, shard in cells)
            row["seeds"] = [each["median_distance" if row["eps"] is None else "attack_success"] for each in by_seed]
            row["inconclusive"] = any(shard.inconclusive for _, shard in cells)
            row["costs"] = [replace(shard, columns={}, findings=findings_of(shard)) for _, shard in cells]
            auto = entry["settings"]["setting"] == "white-box" and entry["settings"]["includes_auto"]
            row["searched"] = [searched_blindly(shard) for _, shard in cells if auto]
            if band != "none" and "none" in means and row["eps"] is not None:
                pair = [success_of(each)[distinct(columns)] for each in (columns, means["none"])]
                row["against_no_band"] = paired_test(*pair)._asdict() | {"p": mean_test(*pair)}
            if row["eps"] is None:
                whole = estimate(columns["distance"], distinct(columns), "distance", row["norm"])
                row["of_all_images"] = {key: whole[key] for key in ("value", "interval")}
            if "score" in columns:
                row["scores"] = {"detector": entry["settings"]["detector"], **histograms(columns)}
            yield row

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


def _figures(columns: Columns, labels: Mapping[str, Any]) -> dict[str, Any]:
    """With no budget there are no rates under attack. The median is `evaluate`'s, and None stands for infinity."""
    if labels["eps"] is not None:
        return {**rates(columns), "attack_success": float(success_of(columns).mean(dtype=np.float64))}
    found, shared = distance_figures(columns, distinct(columns), labels["norm"]), rates(columns)
    return {
        "images": shared["images"], "clean_accuracy": shared["clean_accuracy"], "median_distance": found["median"],
        "distance_interval": found["interval"], "unfooled": found["unfooled"],
    }  # fmt: skip


def _cell_row(entry: Entry, shard: Shard) -> dict[str, Any]:
    figures = _figures(shard.columns, entry["labels"])
    if entry["labels"]["eps"] is None:
        median = Length.of(figures["median_distance"], figures.pop("distance_interval"), "l2")
        figures |= dict(zip(("median_distance", "distance_lower", "distance_upper"), median, strict=True))
    else:
        figures["lower"], figures["upper"] = figures.pop("interval")
    cost = {"passes": shard.passes.total(), "seconds": round(shard.seconds, 3)}
    return {**entry["labels"], **figures, "inconclusive": shard.inconclusive, **cost}


def _aliases(entries: list[Entry]) -> dict[str, str]:
    """What the names of models, defences and attacks stand for. A name that is swept is given once."""
    found = {}
    for labels, settings in ((entry["labels"], entry["settings"]) for entry in entries):
        specs = {
            "model": settings["model"],
            "defense": ", then ".join(settings["defenses"]),
            "attack": settings["attack"],
        }
        for name, spec in ((labels[key], spec) for key, spec in specs.items() if spec):
            name = re.sub(r" in [\d,]+ queries.*", "", name)
            if (stem := name.partition("(")[0]) != spec.partition("(")[0].replace(", then ", ", "):
                found[stem] = spec if stem == name else spec.partition("(")[0]
    return found


def _described(entries: list[Entry]) -> dict[str, Any]:
    """What each of the study's names stands for, and each grid's data."""
    described: dict[str, Any] = {}
    for entry in entries:
        labels, settings = entry["labels"], entry["settings"]
        shape = " x ".join(map(str, settings["image_shape"]))
        described[f"data of {labels['grid']}"] = f"{settings['data']} ({shape}){', strict bands' * settings['strict']}"
        pairs = {"model": [settings["model"]], "defense": settings["defenses"], "attack": [settings["attack"]]}
        if (draws := settings["judge_draws"]) > 1:
            key = "defense" if settings["defenses"] else "model"
            pairs[key] = [*pairs[key], f"scored on {draws} fresh draws"]
        pairs["source"] = [] if labels["source"] == "grey-box" else settings["sources"]
        described |= {labels[key]: value for key, value in pairs.items() if value and value != [labels[key]]}
    return described


def combined(seeds: list[Columns]) -> Columns:
    """Each image's mean over seeds. More seeds are not more images, so they do not narrow the interval."""
    names = {"clean", "robust", "reached", "score", "clean_score"} & seeds[0].keys()
    means = {name: np.mean([columns[name] for columns in seeds], 0) for name in names}
    means["distance"] = per_image(seeds, "distance")
    means |= {name: seeds[0][name] for name in {"digest"} & seeds[0].keys()}
    return means | {"eligible": np.any([columns["eligible"] for columns in seeds], 0)}


def histograms(columns: Columns) -> dict[str, Any]:
    """A detector's scores on the images that were attacked, before and after."""
    found = {}
    for name in ("clean_score", "score"):
        values = columns[name][columns["eligible"] & np.isfinite(columns[name])].astype(np.float64)
        counts, edges = np.histogram(values, min(30, max(5, len(values) // 8)))
        median = float(np.median(values)) if len(values) else None
        found[name] = {"counts": counts.tolist(), "edges": edges.tolist(), "median": median}
    return found
