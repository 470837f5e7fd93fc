"""Success against queries, as a chart and as a table."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from bandprobe.report.canvas import as_percentages
from bandprobe.report.tables import Rate, Table


def success_against_queries(figure: Figure, queries: Any) -> None:
    figure.set_figheight(0.8 * figure.get_figheight())
    axes = figure.add_subplot(xlabel="Queries per image", ylabel="Attack success", xscale="log")
    axes.plot(*zip(*((each.queries, each.success_rate) for each in queries.curve), strict=True), "o-", markersize=3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{count:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    as_percentages(axes)


def query_table(record: Any) -> Table:
    """At 1, 3, 10, 30... queries, and at the cap."""
    *earlier, last = record.queries.curve
    points = [each for each in earlier if str(each.queries).rstrip("0") in ("1", "3")] + [last]
    rows = [
        [f"{each.queries:,}", f"{each.success_rate:.1%}", Rate.of(each.robust_accuracy, record.images)]
        for each in points
    ]
    return Table("Success against queries", ["Queries", "Success", "Accuracy"], rows)
