"""A summary in words, the same for the terminal, a notebook and the page."""

import html
import textwrap
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.core.specs import show_pixels

Summary = dict[str, Any]
Rows = list[tuple[str, str]]


def percent(rate: float) -> str:
    return f"{rate:.1%}"


def span(interval: list[float]) -> str:
    return f"{percent(interval[0])} to {percent(interval[1])}"


def is_robustness(summary: Summary) -> bool:
    """Only a white-box, untargeted attack says anything about robustness."""
    settings = summary["settings"]
    return settings["setting"] == "white-box" and not settings["targets"] and settings["attack"] != "noise"


def verdict(summary: Summary) -> str:
    settings, count = summary["settings"], summary["images"]
    images = f"{count:,} image{'s' if count != 1 else ''}"
    figure, interval = percent(summary["robust_accuracy"]), f"95% interval {span(summary['interval'])}"
    clean = f"Clean accuracy is {percent(summary['clean_accuracy'])}."
    outcome = "stay correct"
    if not summary["labelled"]:
        whose = "undefended model's clean" if settings["defenses"] else "clean"
        clean, outcome = f"There are no labels, so the {whose} predictions stand in for them.", "keep their prediction"
    if is_robustness(summary):
        sentence = (
            f"Robust accuracy at {summary['threat']} is at most {figure} ({interval}), "
            f"measured white-box with {settings['attack']} on {images}."
        )
    else:
        attack = f"{'targeted ' if settings['targets'] else ''}{settings['setting']} attack ({settings['attack']})"
        attack = "random-noise control" if settings["attack"] == "noise" else attack
        threat = summary["threat"] + ("" if settings["band"] else " with no band")
        sentence = f"Under a {attack} at {threat}, {figure} of {images} {outcome} ({interval})."
        if settings["targets"]:
            sentence += f" It reached its target on {percent(summary['success_rate'])} of those that were right."
    return f"{'Inconclusive: the true figure may be far lower. ' if summary['inconclusive'] else ''}{sentence} {clean}"


def figure_name(summary: Summary) -> str:
    if not summary["labelled"]:
        return "Predictions kept under attack"
    return "Robust accuracy" if is_robustness(summary) else "Accuracy under attack"


def clean_name(summary: Summary) -> str:
    return "Clean accuracy" if summary["labelled"] else "Predictions kept with no attack"


def figures(summary: Summary) -> Rows:
    if summary["kind"] == "detection":
        return [
            (each["name"], f"{percent(each['missed'])} wrong and not flagged, AUC {each['auc']:.3f}")
            for each in summary["attacks"]
        ]
    rows = [(clean_name(summary), percent(summary["clean_accuracy"]))]
    for key, name in (("undefended", "Undefended, attacked"), ("oblivious", "Attacker ignores the defence")):
        if baseline := summary.get("baselines", {}).get(key):
            rows.append((name, percent(baseline["accuracy"])))
    rows += [
        (f"At eps {show_pixels(point['eps'])}", percent(point["accuracy"])) for point in summary.get("curve", [])[:-1]
    ]
    rows.append((figure_name(summary), f"{percent(summary['robust_accuracy'])} ({span(summary['interval'])})"))
    rows.append(("Success rate", percent(summary["success_rate"])))
    if "leak" in summary:
        rows.append(("Energy outside the band", f"{summary['leak']['mean']:.2%}"))
    if "saved_accuracy" in summary:
        rows.append(("Accuracy on the saved PNGs", percent(summary["saved_accuracy"])))
    return rows


def text_table(sentence: str, rows: Rows, warnings: list[str]) -> str:
    width = max(len(name) for name, _ in rows)
    lines = [*textwrap.wrap(printable(sentence), 100), "", *(f"  {name:<{width}}  {value}" for name, value in rows)]
    for warning in warnings:
        lines += ["", *textwrap.wrap(printable(warning), 100, initial_indent="Note: ", subsequent_indent="      ")]
    return "\n".join(lines)


def html_table(sentence: str, rows: Rows, warnings: list[str]) -> str:
    cells = "".join(f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>" for name, value in rows)
    notes = "".join(f"<p>Note: {html.escape(warning)}</p>" for warning in warnings)
    return f"<p>{html.escape(sentence)}</p><table>{cells}</table>{notes}"
