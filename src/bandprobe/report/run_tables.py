"""The main tables of an evaluation and of a detection run."""

from typing import Any

from bandprobe.core.specs import show_pixels
from bandprobe.report.tables import Estimate, Inconclusive, Length, Rate, Table

Summary = dict[str, Any]
_BASELINES = {"undefended": "With no defence", "oblivious": "Attacker ignores the defence"}


def evaluation_table(summary: Summary, record: Any) -> Table:
    """The page shows these figures as cards, so this table is only exported."""

    def attacked(estimate: Estimate) -> Estimate | Inconclusive:
        return Inconclusive(estimate) if summary["inconclusive"] else estimate

    rows: list[list[Any]] = [[record.clean_name, Rate.of(summary["clean_accuracy"], summary["images"])]]
    for key, name in _BASELINES.items():
        if rate := record.baselines.get(key):
            rows.append([name, Rate(rate.accuracy, *rate.interval)])
    name = record.curve_name if record.distances and record.settings.targets else record.figure_name
    for point in record.distances.marks if record.distances else record.curve:
        rows.append([f"{name}, eps {show_pixels(point.eps)}", attacked(Rate(point.accuracy, *point.interval))])
    if found := record.distances:
        median = Length.of(found.median, found.interval, record.settings.norm)
        rows.append(["Median distance of the images that are right", attacked(median)])
    elif not record.curve:
        rows.append([record.figure_name, attacked(Rate(record.robust_accuracy, *record.interval))])
    model = " behind ".join(filter(None, (summary["settings"]["model"], ", ".join(record.settings.defenses))))
    title = f"{model} under attack: {summary['threat']}, {record.settings.setting}, {summary['images']:,} images"
    return Table(title, ["Figure", "Value"], rows)


def detection_table(summary: Summary) -> Table:
    def row(name: str, missed: Any, wrong: float, flagged: float, auc: str) -> list[Any]:
        return [name, missed, *(Rate.of(each, summary["images"]) for each in (wrong, flagged)), auc]

    clean = Rate.of(summary["clean_missed"], summary["images"])
    rows = [row("none", clean, 1 - summary["clean_accuracy"], summary["false_positives"], "")]
    for each in summary["attacks"]:
        missed = Rate(each["missed"], *each["interval"])
        doubtful = summary["inconclusive"] and each is summary["attacks"][-1]
        shown = Inconclusive(missed) if doubtful else missed
        rows.append(row(each["name"], shown, each["wrong"], each["flagged"], f"{each['auc']:.3f}"))
    title = f"The detector {summary['settings']['detector']} at {summary['threat']}, on {summary['images']:,} images"
    return Table(title, ["Attack", "Wrong and not flagged", "Wrong", "Flagged", "AUC"], rows)


def condition_table(summary: Summary) -> Table:
    parts = ("mixing", "input_transfer", "perturbation_shrinkage", "total")
    rows = [
        [attack["name"], which, *(f"{found[part]:+.3f}" for part in parts), "yes" if found["holds"] else "no"]
        for attack in summary["attacks"]
        for which in ("true", "predicted")
        if (found := attack["condition"].get(which))
    ]
    header = ["Attack", "Class", "Mixing alone", "Input transfer", "Perturbation shrinkage", "Total", "Holds"]
    return Table("The robustness-improving condition of Mixup Inference", header, rows, 2)
