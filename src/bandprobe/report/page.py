"""report.html, made from the other files of a run's folder.

A summary of kind K is shown by templates/K.html. A template reaches the modules of this package by name:
`helpers("study_tables")` is that module, and `chart("study_charts.sweep", values)` draws with that function.
"""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import write_atomically, write_table
from bandprobe.core.folders import Folder, identity_in
from bandprobe.core.specs import show_pixels
from bandprobe.report import latex_tables, run_tables, wording
from bandprobe.report.paper import Drawing, paper_files
from bandprobe.report.pictures import data_url, panels
from bandprobe.report.tables import Estimate, Inconclusive, Table

FORMATS = ("svg", "pdf", "csv", "tex")
PAPER = "exported/paper/"  # comes with tex
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bandprobe.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(percent=wording.percent, span=wording.span, pixels=show_pixels)
_TEMPLATES.tests.update(
    estimate=lambda cell: isinstance(cell, Estimate),
    inconclusive=lambda cell: isinstance(cell, Inconclusive),
    table=lambda part: isinstance(part, Table),
)


def _module(name: str) -> ModuleType:
    # Imported on demand, since matplotlib takes half a second and many pages have no chart.
    return importlib.import_module(f"bandprobe.report.{name}")


_TEMPLATES.globals.update(helpers=_module)


def write_page(
    folder: Folder, summary: dict[str, Any], record: object, gallery: dict[str, list[Any]], save: Sequence[str]
) -> Path:
    """Write report.html, and its parts in the formats of `save`.

    `record` is an evaluation's typed summary, or the arrays of a corruptions run's gallery.
    """
    for kind in set(save) - set(FORMATS):
        raise InputError(f"Cannot save as {quoted(kind)}. {suggest(kind, FORMATS)}")
    clear_exports(folder, save)
    root, parts = folder.root, _Parts(folder, tuple(save), adopt=(identity_in(folder.root) or {}).get("format") == 1)
    try:
        if summary["kind"] == "evaluation":
            parts.table(run_tables.evaluation_table(summary, record), name="main figures")
        examples = [{key: values[row] for key, values in gallery.items()} for row in range(len(gallery["name"]))]
        page = _TEMPLATES.get_template(f"{summary['kind']}.html").render(
            run=summary,
            record=record,
            settings=_shown(summary["settings"], tidy=summary["kind"] != "study"),
            examples=[each | panels(each["original"], each["adversarial"], each.get("energy")) for each in examples],
            chart=parts.chart,
            saved=parts.table,
        )
        paper = paper_files(summary, parts.for_paper, parts.minor) if "tex" in save else {}
    except (KeyError, TypeError, jinja2.TemplateError) as error:
        raise InputError(f"{root} does not hold a whole run ({brief(error)}). Run the same command again.") from error
    for name, content in paper.items():
        write_atomically(folder.new(PAPER + name), content)
    write_atomically(folder.new("report.html"), page)
    return root / "report.html"


def clear_exports(folder: Folder, formats: Sequence[str] = FORMATS) -> None:
    exported = (name for name in folder.own if name.startswith("exported/"))
    folder.remove([name for name in exported if ("tex" if name.startswith(PAPER) else name[-3:]) in formats])


@dataclass(frozen=True)
class _Source:
    """A chart as the address of an image. It is drawn only at the widths that the page asks for."""

    drawn: Callable[..., bytes]

    def __str__(self) -> str:
        return data_url(self.drawn(), "svg+xml")

    def for_phone(self) -> str:
        return data_url(self.drawn(_module("canvas").PHONE), "svg+xml")


@dataclass
class _Parts:
    """Saves each chart and table as the page asks for it, numbered in the page's order."""

    folder: Folder
    formats: tuple[str, ...]
    adopt: bool  # format 1 did not list its exports, so a file under the very name of one is taken for it
    count: int = 0
    for_paper: dict[str, Drawing | Table] = field(default_factory=dict)
    minor: set[str] = field(default_factory=set)

    def chart(self, name: str, values: Any, title: str = "", caption: str = "") -> "_Source":
        """`name` is module.function, or a function of charts.py. `title` names its file."""
        module, _, function = name.rpartition(".")
        canvas, draw = _module("canvas"), getattr(_module(module or "charts"), function)
        wanted, stem = {"svg", "pdf"} & set(self.formats), self._stem(title := title or function.replace("_", " "))
        if kinds := wanted | ({"pdf"} if "tex" in self.formats else set()):
            files, inches = canvas.for_paper(draw, values, kinds)
            for kind in wanted:
                write_atomically(self._path(stem, kind), files[kind])
            if "tex" in self.formats:
                caption = caption or title[0].upper() + title[1:]
                self.for_paper[stem] = Drawing(caption, files["pdf"], inches, inches > canvas.COLUMN)
        return _Source(functools.partial(canvas.for_page, draw, values))

    def table(
        self, table: Table, section: str = "", name: str = "", minor: bool = False, numbers_only: bool = False
    ) -> Table:
        """In a paper, a `minor` table goes to the appendix. One of `numbers_only` is a chart's, and only for a CSV."""
        stem = self._stem(f"{section} {name or table.title}")
        if "csv" in self.formats:
            write_table(self._path(stem, "csv"), table.columns())
        if "tex" in self.formats and not numbers_only:
            write_atomically(self._path(stem, "tex"), str(latex_tables.layout(table)))
            self.for_paper[stem] = table
            self.minor.update([stem] * minor)
        return table

    def _stem(self, title: str) -> str:
        self.count += 1
        title = re.sub(r"[\d,]+ images$", "", title)  # a paper's references should outlive a run on more of them
        return f"{self.count:02d}-{re.sub('[^a-z0-9]+', '-', title.lower())[:80].strip('-')}"

    def _path(self, stem: str, kind: str) -> Path:
        return self.folder.new(f"exported/{stem}.{kind}", self.adopt)


def _shown(settings: dict[str, Any], tidy: bool) -> list[tuple[str, str]]:
    def text(value: Any, name: str) -> str:
        if isinstance(value, dict):
            return "; ".join(f"{key}: {text(each, key)}" for key, each in value.items())
        if isinstance(value, list):
            return ", ".join(text(each, name) for each in value)
        if isinstance(value, float):
            return show_pixels(value) if name.endswith("eps") else f"{value:.6g}"
        return "yes" if value is True else str(value)

    unset = [key for key, value in settings.items() if value is None or value is False or value == []]
    unset += ["includes_auto"]
    unset += ["all_eps"] if len(settings.get("all_eps", ())) == 1 else []
    shown = {key: text(each, key) for key, each in settings.items() if key not in unset}
    return [(key.replace("_", " ") if tidy else key, each) for key, each in shown.items()]
