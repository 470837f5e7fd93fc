"""What a run in the query setting spent, and how its success grew with that."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bandprobe.engine.shard import Columns

STEPS = (1, 1.5, 2, 3, 5, 7)  # of the curve, in each decade


def query_figures(columns: Columns, cap: int, rates: Callable[[Columns], dict[str, Any]] | None) -> dict[str, Any]:
    """`rates` gives the figures of some columns. A search for distances has none, as it never stops early."""
    spent, eligible = columns["queries"], columns["eligible"]
    figures: dict[str, Any] = {"cap": cap, "total": int(spent.sum())}
    if rates is None:
        return figures
    won = eligible & (columns["reached"] > 0 if "reached" in columns else columns["robust"] < columns["clean"])
    counts = {min(cap, int(step * 10**decade)) for decade in range(len(str(cap)) + 1) for step in STEPS}
    curve = [{"queries": count, **rates(_stopped_at(columns, count))} for count in sorted(counts)]
    figures["curve"] = [{key: each[key] for key in ("queries", "success_rate", "robust_accuracy")} for each in curve]
    return figures | {"median": float(np.median(spent[won])) if won.any() else None}


def _stopped_at(columns: Columns, count: int) -> Columns:
    late = columns["queries"] > count
    stopped = columns | {"robust": np.where(late, columns["clean"], columns["robust"])}
    return stopped | ({"reached": columns["reached"] * ~late} if "reached" in columns else {})
