"""Where each model, defence or attack of a grid stands, and its test against the grid's baseline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bandprobe.core.statistics import holm
from bandprobe.engine.shard import Shard
from bandprobe.report.study_labels import grouped, pooled_keys
from bandprobe.results import study_measures as measures
from bandprobe.results.figures import distinct

Entry = dict[str, Any]
AXES = ("defense", "model", "band", "attack", "source")  # that a baseline may name, the likeliest to be meant first


def default_baseline(labels: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """On the first axis that varies: none, or else its first value."""
    for axis in AXES:
        if len(values := list(dict.fromkeys(each[axis] for each in labels))) > 1:
            return {axis: "none" if "none" in values else values[0]}
    return {}


def standings_of(
    entries: list[Entry], baseline: Mapping[str, str], read: Callable[[Entry], Shard | None]
) -> list[dict[str, Any]]:
    """One grid's. Models and defences are judged by each image's worst case over all the sources and attacks."""
    keys = [key for key in entries[0]["labels"] if key not in ("seed", *pooled_keys(baseline))]
    cells = [entry["labels"] | {"entry": entry} for entry in entries]
    standings = []
    # Only what is tested against one baseline is in memory at a time.
    for family in grouped(cells, [key for key in keys if key not in baseline]).values():
        found = [each for own in grouped(family, keys).values() if (each := _standing(own, keys, read))]
        bases = [each for each in found if baseline.items() <= each[0].items()]
        for standing, values, rows in found:
            for base, others, _ in bases:
                if base is not standing and base["content"] == standing["content"]:
                    test = measures.tested(values, others, rows, standing["measure"])
                    standing["test"] = test | {"baseline": {key: base[key] for key in _OF_THE_BASELINE}}
            standings.append(standing)
    tests = [each["test"] for each in standings if each["test"]]
    for test, adjusted in zip(tests, holm([test["p"] for test in tests]), strict=True):
        test["adjusted_p"] = adjusted
    order = {labels: place for place, labels in enumerate(grouped(cells, keys))}
    standings.sort(key=lambda each: order[tuple(each[key] for key in keys)])
    return [{key: value for key, value in each.items() if key != "content"} for each in standings]


_OF_THE_BASELINE = ("value", "interval", "clean_accuracy", "robustness", "inconclusive")


def _standing(
    cells: list[dict[str, Any]], keys: list[str], read: Callable[[Entry], Shard | None]
) -> tuple[dict[str, Any], np.ndarray, np.ndarray] | None:
    """None while any cell is missing, since the worst case of the rest would flatter the model."""
    measure = measures.measure_of(cells[0])
    attacks, clean, inconclusive = [], [], False
    for seeds in grouped(cells, ("source", "attack")).values():
        shards = [shard for cell in seeds if (shard := read(cell["entry"]))]
        if len(shards) < len(seeds):
            return None
        attacks.append(measures.per_image([shard.columns for shard in shards], measure))
        clean += [shard.columns["clean"].mean(dtype=np.float64) for shard in shards]
        inconclusive |= any(shard.inconclusive for shard in shards)
    values, columns = measures.worst(attacks, measure), shards[0].columns
    rows, settings = distinct(columns), [cell["entry"]["settings"] for cell in cells]
    searched = any(each["setting"] == "white-box" and each["includes_auto"] for each in settings)
    standing = {
        **{key: cells[0][key] for key in keys}, "measure": measure,
        **measures.estimate(values, rows, measure, cells[0]["norm"]),
        "images": len(values), "clean_accuracy": float(np.mean(clean)), "attacks": len(attacks),
        "robustness": searched and cells[0]["targets"] == "none", "inconclusive": inconclusive,
        "labelled": shards[0].labelled, "test": None,
        "content": (settings[0]["data_content"], columns["name"].tobytes()),
    }  # fmt: skip
    return standing, values, rows
