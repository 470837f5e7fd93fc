"""An evaluation's curve."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bandprobe.core.statistics import wilson_interval
from bandprobe.report.canvas import COLOURS, as_percentages
from bandprobe.report.lengths import axis_unit

SHOWN_FALL = 0.98  # the axis ends where this share of the fall is over, so that a few remote images do not stretch it


def curve(figure: Figure, record: Any) -> None:
    """From the clean point down. Between a run's own budgets nothing was measured, so the line is dashed."""
    factor, unit = axis_unit(record.settings.norm)
    figure.set_figheight(0.8 * figure.get_figheight())
    axes = figure.add_subplot(xlabel=f"Budget ({unit})", ylabel=record.curve_name)
    if record.distances:
        points = [(each.eps, each.accuracy, *each.interval) for each in record.distances.curve]
    else:
        points = [(0, record.clean_accuracy, *wilson_interval(record.clean_accuracy, record.images))]
        points += [(each.eps, each.accuracy, *each.interval) for each in record.curve]
        points += [(record.settings.eps, record.robust_accuracy, *record.interval)] * (not record.curve)
    budgets, accuracy, lower, upper = np.array(points).T * [[factor], [1], [1], [1]]
    if record.distances:
        end = 1.05 * budgets[np.argmax(accuracy[0] - accuracy >= SHOWN_FALL * (accuracy[0] - accuracy[-1]))] or 1
        budgets, accuracy, lower, upper = (np.append(each, last) for each, last in zip(
            (budgets, accuracy, lower, upper), (max(end, budgets[-1]), accuracy[-1], lower[-1], upper[-1]), strict=True
        ))  # fmt: skip
        axes.fill_between(budgets, lower, upper, alpha=0.15, step="post", linewidth=0)
        axes.step(budgets, accuracy, where="post")
        axes.set_xlim(0, end)
        if median := record.distances.median:
            axes.axvline(factor * median, color=COLOURS[1], linestyle=":")
            axes.annotate(
                f"median {record.length(median)}",
                (factor * median, 1),
                (4, -2),
                textcoords="offset points",
                color=COLOURS[1],
                va="top",
            )
    else:
        axes.errorbar(budgets, accuracy, np.abs([accuracy - lower, upper - accuracy]), fmt="o--", capsize=3)
    as_percentages(axes)
