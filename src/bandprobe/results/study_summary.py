"""A study's summary.json: its rows, the standings and conclusions of each grid, and what its names stand for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bandprobe.core.findings import Finding
from bandprobe.core.statistics import mean_test, paired_test
from bandprobe.engine.shard import Columns, Shard
from bandprobe.report.methods import setup_of
from bandprobe.report.study_conclusions import conclusions
from bandprobe.report.study_tables import target_name
from bandprobe.results.distances import distance_figures
from bandprobe.results.figures import common, distinct, findings_of, rates, searched_blindly
from bandprobe.results.standings import Entry, default_baseline, standings_of
from bandprobe.results.study_measures import estimate, per_image, success_of

if TYPE_CHECKING:
    from bandprobe.results.study import Study


def summarise_study(study: "Study") -> dict[str, Any]:
    families: dict[tuple[Any, ...], dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in study.entries:
        family = tuple(value for key, value in entry["labels"].items() if key not in ("seed", "band"))
        families[family][entry["labels"]["band"]].append(entry)
    rows: list[dict[str, Any]] = []
    for bands in families.values():
        rows += _family_rows(study, bands)
    finished = sum(len(row["seeds"]) for row in rows)
    concerned: dict[Finding, dict[str, None]] = defaultdict(dict)
    spent = Shard({}, True, passes=Counter(study.index["passes"]))  # on probes, and then on every cell
    searched = [each for row in rows for each in row.pop("searched")]
    for row in rows:
        for shard in row.pop("costs"):
            spent.passes.update(shard.passes)
            spent.seconds += shard.seconds
            for finding in shard.findings:
                concerned[finding][target_name(row)] = None
    findings = [replace(each, text=f"{'; '.join(names)}: {each.text}") for each, names in concerned.items()]
    return {
        **common(spent, findings), "kind": "study", "title": study.index["title"], "about": study.index["about"],
        "cells": len(study.entries), "finished": finished, "failures": study.failures,
        "settings": _described(study.entries), "versions": study.index["versions"], "rows": rows,
        "command": study.index.get("command"), "gradient_free_search": bool(searched) and all(searched),
        **_concluded(study),
    }  # fmt: skip


def _concluded(study: "Study") -> dict[str, Any]:
    def read(entry: Entry) -> Shard | None:
        return next((shard for _, shard in study.finished([entry])), None)

    found: dict[str, Any] = {"grids": {}, "standings": [], "conclusions": {}}
    for name in dict.fromkeys(entry["labels"]["grid"] for entry in study.entries):
        entries = [entry for entry in study.entries if entry["labels"]["grid"] == name]
        baseline = study.index.get("baselines", {}).get(name) or default_baseline([e["labels"] for e in entries])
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


def _family_rows(study: "Study", bands: dict[str, list[Entry]]) -> Iterator[dict[str, Any]]:
    """The rows that differ only in their band, each tested against the one with none.

    Their `costs` and `searched` are for the study's totals, and `summarise_study` takes them out.
    """
    found = {band: cells for band, entries in bands.items() if (cells := list(study.finished(entries)))}
    means = {band: _combined([shard.columns for _, shard in cells]) for band, cells in found.items()}
    for band, cells in found.items():
        entry, columns = cells[0][0], means[band]
        row = {key: value for key, value in entry["labels"].items() if key != "seed"}
        row |= {
            "band_spec": entry["settings"]["band"],
            "own_source": entry["settings"]["own_source"],
            **cell_figures(columns, entry["labels"]),
        }
        by_seed = (cell_figures(shard.columns, entry["labels"]) for _, shard in cells)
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
            row["scores"] = {"detector": entry["settings"]["detector"], **_histograms(columns)}
        yield row


def cell_figures(columns: Columns, labels: Mapping[str, Any]) -> dict[str, Any]:
    """With no budget there are no rates under attack. The median is `evaluate`'s, and None stands for infinity."""
    if labels["eps"] is not None:
        return {**rates(columns), "attack_success": float(success_of(columns).mean(dtype=np.float64))}
    found, shared = distance_figures(columns, distinct(columns), labels["norm"]), rates(columns)
    return {
        "images": shared["images"], "clean_accuracy": shared["clean_accuracy"], "median_distance": found["median"],
        "distance_interval": found["interval"], "unfooled": found["unfooled"],
    }  # fmt: skip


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


def _combined(seeds: list[Columns]) -> Columns:
    """Each image's mean over seeds. More seeds are not more images, so they do not narrow the interval."""
    names = {"clean", "robust", "reached", "score", "clean_score"} & seeds[0].keys()
    means = {name: np.mean([columns[name] for columns in seeds], 0) for name in names}
    means["distance"] = per_image(seeds, "distance")
    means |= {name: seeds[0][name] for name in {"digest"} & seeds[0].keys()}
    return means | {"eligible": np.any([columns["eligible"] for columns in seeds], 0)}


def _histograms(columns: Columns) -> dict[str, Any]:
    """A detector's scores on the images that were attacked, before and after."""
    found = {}
    for name in ("clean_score", "score"):
        values = columns[name][columns["eligible"] & np.isfinite(columns[name])].astype(np.float64)
        counts, edges = np.histogram(values, min(30, max(5, len(values) // 8)))
        median = float(np.median(values)) if len(values) else None
        found[name] = {"counts": counts.tolist(), "edges": edges.tolist(), "median": median}
    return found
