"""The charts of a study and of a profile."""

import itertools
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from bandprobe.core.specs import show_pixels
from bandprobe.report.canvas import COLOURS, MARKERS, as_percentages, legend_below, letters_in, panels
from bandprobe.report.lengths import axis_unit

_FAMILIES = ("low", "high", "mid", "random", "resize", "blur")


def sweep(figure: Figure, values: dict[str, Any]) -> None:
    """Each panel has `lines` of (size, rate, lower, upper) and flat `levels` of (rate, lower, upper), by name."""
    names = list(dict.fromkeys(name for panel in values["panels"] for name in panel["lines"]))
    colours = dict(zip(_FAMILIES if set(names) <= set(_FAMILIES) else names, itertools.cycle(COLOURS)))
    grid = panels(figure, len(values["panels"]), values.get("across", 3), 2.9, sharey=True)
    for axes, panel in zip(grid, values["panels"], strict=True):
        for name, (rate, lower, upper) in panel["levels"].items():
            level = axes.axhline(rate, color=colours.get(name, "#111827"), linestyle="--", linewidth=1)
            if name not in colours:
                level.set_label(name)
                axes.axhspan(lower, upper, color="#111827", alpha=0.06, linewidth=0)
        for name, points in panel["lines"].items():
            sizes, rates, lowers, uppers = np.transpose(sorted(points))
            axes.fill_between(sizes, lowers, uppers, color=colours[name], alpha=0.13, linewidth=0)
            axes.plot(sizes, rates, marker="o", markersize=4, color=colours[name], label=name)
        ticks = sorted({point[0] for points in panel["lines"].values() for point in points})
        ticks = ticks[:: 1 + len(ticks) // 9]
        axes.set(xscale="log", xlabel=panel["axis"], title=_wrapped(panel["title"], axes))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        as_percentages(axes)
    grid[0].set_ylabel("Attack success")
    legend_below(figure, 5 if max(map(len, names)) < 15 else 2)


def curves(figure: Figure, values: dict[str, Any]) -> None:
    """Each panel has `lines` of (x, rate, lower, upper, inconclusive), and may have `dashed` ones of (x, rate).

    With a `norm` the rates are distances, and the infinite ones are left out.
    """
    looks, (scale, unit) = _looks(values["panels"]), axis_unit(values["norm"]) if "norm" in values else (1, "")
    grid = panels(figure, len(values["panels"]), 3, 2.9, sharey=True)
    for axes, panel in zip(grid, values["panels"], strict=True):
        for name, points in panel["lines"].items():
            places, *figures, doubtful = np.transpose(sorted(points))
            rates, lowers, uppers = scale * np.where(np.isfinite(figures), figures, np.nan)
            colour, marker = looks[name]
            axes.fill_between(places, lowers, uppers, color=colour, alpha=0.4 / (2 + len(looks)), linewidth=0)
            axes.plot(places, rates, marker=marker, markersize=3.5, color=colour, label=name)
            axes.plot(places[doubtful > 0], rates[doubtful > 0], "x", color="#b91c1c", markersize=9)
        for dashes, (name, points) in zip(itertools.cycle(("--", ":", "-.")), panel.get("dashed", {}).items()):
            axes.plot(*np.transpose(sorted(points)), linestyle=dashes, color="#111827", linewidth=1, label=name)
        axes.set(xlabel=panel["axis"], title=_wrapped(panel["title"], axes))
        ticks = sorted({point[0] for points in panel["lines"].values() for point in points})
        _mark(axes, ticks, values["pixels"])
        if unit:
            axes.set_ylim(bottom=0)
        else:
            as_percentages(axes)
    grid[0].set_ylabel(values["rate"].capitalize() + f"\n({unit})" * bool(unit))
    legend_below(figure)


def steps(figure: Figure, values: dict[str, Any]) -> None:
    """Each panel has `lines` of (budget, accuracy, lower, upper), which hold until the next budget."""
    looks, (scale, unit) = _looks(values["panels"]), axis_unit(values["norm"])
    dashes = dict(zip(MARKERS, ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))), strict=True))
    grid = panels(figure, len(values["panels"]), 3, 2.9, sharey=True)
    for axes, panel in zip(grid, values["panels"], strict=True):
        # A few far images must not squeeze the rest.
        reach = (
            1.05 * scale * max(np.quantile([point[0] for point in each], 0.95) for each in panel["lines"].values()) or 1
        )
        for name, points in panel["lines"].items():
            budgets, rates, lowers, uppers = np.transpose([*points, [points[-1][0] + reach / scale, *points[-1][1:]]])
            colour, marker = looks[name]
            axes.fill_between(
                scale * budgets, lowers, uppers, step="post", color=colour, alpha=0.4 / (2 + len(looks)), linewidth=0
            )
            axes.step(scale * budgets, rates, where="post", color=colour, linestyle=dashes[marker], label=name)
        axes.set(xlabel=f"Budget ({unit})", xlim=(0, reach), title=_wrapped(panel["title"], axes))
        as_percentages(axes)
    grid[0].set_ylabel(values["rate"].capitalize())
    legend_below(figure)


def _looks(drawn: list[dict[str, Any]]) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each line, the same in every panel."""
    names = dict.fromkeys(name for panel in drawn for name in panel["lines"])
    return dict(zip(names, zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS)), strict=False))


def _mark(axes: Axes, ticks: list[float], pixels: bool) -> None:
    """Ticks at the values that were run, as many as have room, on a log scale if they span a wide range."""
    if logarithmic := ticks[0] > 0 and len(ticks) > 2 and ticks[-1] >= 10 * ticks[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    texts = [show_pixels(tick) if pixels else f"{tick:g}" for tick in ticks]
    places = np.log(ticks) if logarithmic else np.array(ticks)
    gap, kept = 1.3 * max(map(len, texts)) / letters_in(axes) * np.ptp(places), [0]
    for number, place in enumerate(places):
        kept += [number] * bool(place - places[kept[-1]] > gap)
    axes.set_xticks([ticks[number] for number in kept], [texts[number] for number in kept])


def matrices(figure: Figure, values: dict[str, Any]) -> None:
    """Sources against targets: rates, or with `relative` their differences from the first column."""
    rows, columns, relative = values["rows"], values["columns"], values["relative"]
    across = 2 if len(columns) <= 7 else 1
    grid = panels(figure, len(values["panels"]), across, 1.5 + 0.3 * len(rows), sharey=True)
    scale = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1} if relative else {"cmap": "Reds", "vmin": 0, "vmax": 1}
    for axes, panel in zip(grid, values["panels"], strict=True):
        rates = np.array(panel["rates"], dtype=float)
        edges = (np.arange(len(each) + 1) - 0.5 for each in (columns, rows))  # centres give a lone row no height
        axes.pcolormesh(*edges, rates, **scale)  # type: ignore[arg-type]
        for (row, column), rate in np.ndenumerate(rates):
            text = "" if np.isnan(rate) else f"{rate:+.2f}" if relative else f"{rate:.0%}"
            ink = "white" if abs(rate) > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", size="small", color=ink)
        axes.set_xticks(range(len(columns)), map(_cut, columns), rotation=30, ha="right", size="small")
        axes.set_yticks(range(len(rows)), map(_cut, rows), size="small")
        axes.set(title=_wrapped(panel["title"], axes), ylim=(len(rows) - 0.5, -0.5), xlim=(-0.5, len(columns) - 0.5))
    figure.supxlabel("Target")
    figure.supylabel("Source")


def distributions(figure: Figure, values: dict[str, Any]) -> None:
    axes = figure.add_subplot(xlabel=f"Score of {values['detector']} (higher is more suspicious)", ylabel="Density")
    for number, (name, found) in enumerate(values["histograms"].items()):
        density = np.divide(found["counts"], np.diff(found["edges"]) * max(1, sum(found["counts"])))
        colour = COLOURS[(number - 1) % len(COLOURS)] if number else "#d1d5db"
        axes.stairs(density, found["edges"], label=name, fill=not number, color=colour, linewidth=1.5)
    legend_below(figure, 4)


def sensitivity_maps(figure: Figure, subjects: list[dict[str, Any]]) -> None:
    grid = panels(figure, len(subjects), 3, 3, sharey=True)
    for axes, subject in zip(grid, subjects, strict=True):
        down, across = subject["heat_map"]["frequencies"]
        mesh = axes.pcolormesh(across, down, subject["heat_map"]["errors"], cmap="inferno", vmin=0, vmax=1)
        axes.set(title=textwrap.fill(subject["name"], 34), aspect="equal", xlabel="Cycles per pixel")
    figure.colorbar(mesh, ax=grid, label="Error rate", format=PercentFormatter(1, decimals=0), shrink=0.9)


def gradient_spectra(figure: Figure, subjects: list[dict[str, Any]]) -> None:
    axes = figure.add_subplot(xlabel="Frequency (cycles per pixel)", ylabel="Energy, relative to white noise")
    for subject in subjects:
        axes.semilogy(*subject["gradient_spectrum"], label=subject["name"])
    if max(limits := axes.get_ylim()) < 300 * min(limits):
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.axhline(1, color="#9ca3af", linestyle=":", linewidth=1)
    legend_below(figure, 2)


def _wrapped(title: str, axes: Axes) -> str:
    return textwrap.fill(title, int(0.9 * letters_in(axes)), max_lines=4, placeholder="…")


def _cut(label: str) -> str:
    return label if len(label) <= 30 else f"{label[:14]}…{label[-15:]}"
