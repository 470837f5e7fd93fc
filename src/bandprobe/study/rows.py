"""Arithmetic on the per-image columns of cells."""

from typing import Any

import numpy as np

from bandprobe.evaluation.summary import Columns


def success_of(columns: Columns) -> np.ndarray:
    """Success as the papers count it: any wrong answer, clean errors included, or else reaching the target."""
    return (columns["reached"] if "reached" in columns else 1 - columns["robust"]).astype(np.float64)


def combined(seeds: list[Columns]) -> Columns:
    """Each image's mean over seeds. More seeds are not more images, so they do not narrow the interval."""
    names = {"clean", "robust", "reached", "score", "clean_score"} & seeds[0].keys()
    means = {name: np.mean([columns[name] for columns in seeds], 0) for name in names}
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
