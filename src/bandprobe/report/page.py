"""report.html, made from the other files of a run's folder.

A summary of kind K is shown by templates/K.html. A template reaches the modules of this package by name:
`helpers("study_tables")` is that module, and `chart("study_charts.sweep", values)` draws with that function.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import write_atomically, write_table
from bandprobe.core.folders import Folder, identity_in
from bandprobe.core.specs import show_pixels
from bandprobe.report import wording
from bandprobe.report.pictures import data_url, panels
from bandprobe.report.tables import Rate, Table

FORMATS = ("svg", "pdf", "csv", "tex")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bandprobe.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(percent=wording.percent, span=wording.span, pixels=show_pixels)
_TEMPLATES.tests.update(rate=lambda cell: isinstance(cell, Rate), table=lambda part: isinstance(part, Table))


def _module(name: str) -> ModuleType:
    # Imported on demand, since matplotlib takes half a second and many pages have no chart.
    return importlib.import_module(f"bandprobe.report.{name}")


_TEMPLATES.globals.update(helpers=_module, Table=Table, Rate=Rate)


def write_page(
    folder: Folder, summary: dict[str, Any], record: object, gallery: dict[str, list[Any]], save: Sequence[str]
) -> Path:
    """Write report.html, and its parts in the formats of `save`. `record` is an evaluation's typed summary."""
    for kind in set(save) - set(FORMATS):
        raise InputError(f"Cannot save as {quoted(kind)}. {suggest(kind, FORMATS)}")
    clear_exports(folder, save)
    root, parts = folder.root, _Parts(folder, tuple(save), adopt=(identity_in(folder.root) or {}).get("format") == 1)
    try:
        examples = [{key: values[row] for key, values in gallery.items()} for row in range(len(gallery["name"]))]
        page = _TEMPLATES.get_template(f"{summary['kind']}.html").render(
            run=summary,
            record=record,
            settings=_shown(summary["settings"], tidy=summary["kind"] != "study"),
            examples=[each | panels(each["original"], each["adversarial"], each.get("energy")) for each in examples],
            chart=parts.chart,
            saved=parts.table,
        )
    except (KeyError, TypeError, jinja2.TemplateError) as error:
        raise InputError(f"{root} does not hold a whole run ({brief(error)}). Run the same command again.") from error
    write_atomically(folder.new("report.html"), page)
    return root / "report.html"


def clear_exports(folder: Folder, formats: Sequence[str] = FORMATS) -> None:
    folder.remove([name for name in folder.own if name.startswith("exported/") and name.endswith(tuple(formats))])


@dataclass
class _Parts:
    """Saves each chart and table as the page asks for it, numbered in the page's order."""

    folder: Folder
    formats: tuple[str, ...]
    adopt: bool  # format 1 did not list its exports, so a file under the very name of one is taken for it
    count: int = 0

    def chart(self, name: str, values: Any, title: str = "") -> str:
        """`name` is module.function, or a function of charts.py."""
        module, _, function = name.rpartition(".")
        wanted, stem = {"svg", "pdf"} & set(self.formats), self._stem(title or function)
        files = _module("canvas").render(getattr(_module(module or "charts"), function), values, (*wanted | {"svg"},))
        for kind in wanted:
            write_atomically(self.folder.new(f"{stem}.{kind}", self.adopt), files[kind])
        return data_url(files["svg"], "svg+xml")

    def table(self, table: Table, section: str = "") -> Table:
        stem = self._stem(f"{section} {table.title}")
        if "csv" in self.formats:
            write_table(self.folder.new(f"{stem}.csv", self.adopt), table.columns())
        if "tex" in self.formats:
            write_atomically(self.folder.new(f"{stem}.tex", self.adopt), table.latex())
        return table

    def _stem(self, title: str) -> str:
        self.count += 1
        return f"exported/{self.count:02d}-{re.sub('[^a-z0-9]+', '-', title.lower())[:80].strip('-')}"


def _shown(settings: dict[str, Any], tidy: bool) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "; ".join(f"{key}: {text(each)}" for key, each in value.items())
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return show_pixels(value) if isinstance(value, float) else "yes" if value is True else str(value)

    unset = [key for key, value in settings.items() if value is None or value is False or value == []]
    unset += ["includes_auto"]
    unset += ["all_eps"] if len(settings.get("all_eps", ())) == 1 else []
    return [(key.replace("_", " ") if tidy else key, text(each)) for key, each in settings.items() if key not in unset]
