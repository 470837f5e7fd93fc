"""Accuracy class by class, and where the errors go."""

from collections import Counter
from typing import Any

import numpy as np

from bandprobe.core.statistics import rate_interval
from bandprobe.engine.shard import Columns

CONFUSIONS = 8


def weak_spots(columns: Columns, robust: np.ndarray) -> dict[str, Any]:
    """`robust` is per image. The classes come worst first."""
    labels, first, places = np.unique(columns["label"], return_index=True, return_inverse=True)
    counts, digests = np.bincount(places), columns.get("digest", np.arange(len(places)))
    rows = np.split(places.argsort(kind="stable"), counts.cumsum()[:-1])
    clean, held = (np.bincount(places, each) / counts for each in (columns["clean"], robust))
    classes = [
        {
            "label": int(labels[each]), "name": _name(columns, "label", first[each]), "images": int(counts[each]),
            "clean_accuracy": clean[each], "accuracy": held[each],
            "interval": rate_interval(robust[rows[each]], np.unique(digests[rows[each]], return_index=True)[1]),
        }
        for each in np.lexsort((-counts, held))
    ]  # fmt: skip
    fooled = np.flatnonzero(columns["eligible"] & (robust < 0.5) & (columns["prediction"] != columns["label"]))
    pairs = Counter((_name(columns, "label", row), _name(columns, "prediction", row)) for row in fooled)
    confusions = [
        {"label": label, "prediction": prediction, "images": count}
        for (label, prediction), count in pairs.most_common(CONFUSIONS)
    ]
    return {"classes": classes, "confusions": confusions, "fooled": len(fooled)}


def _name(columns: Columns, column: str, row: int | np.integer) -> str:
    names = columns.get(f"{column}_name")
    return f"class {columns[column][row]}" if names is None else str(names[row]).partition(",")[0]
