"""report.html, made from the other files of a run's folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import PathLike, read_arrays, read_json, user_path, write_atomically, write_table
from bandprobe.core.specs import show_pixels
from bandprobe.report import profile_tables, study_tables, wording
from bandprobe.report.pictures import data_url, panels
from bandprobe.report.tables import Rate, Table

FORMATS = ("svg", "pdf", "csv", "tex")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bandprobe.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(percent=wording.percent, span=wording.span, pixels=show_pixels)
_TEMPLATES.tests.update(rate=lambda cell: isinstance(cell, Rate), table=lambda part: isinstance(part, Table))
_TEMPLATES.globals.update(wording=wording, study=study_tables, profile=profile_tables)


def write_report(folder: PathLike, save: Sequence[str] = ()) -> Path:
    """Write report.html from a finished run's summary.json and gallery.npz, and its parts in the formats of `save`."""
    for kind in set(save) - set(FORMATS):
        raise InputError(f"Cannot save as {quoted(kind)}. {suggest(kind, FORMATS)}")
    root = user_path(folder)
    summary = read_json(root / "summary.json")
    gallery = read_arrays(root / "gallery.npz") if (root / "gallery.npz").exists() else {}
    clear_exports(root, save)
    parts = _Parts(root / "exported", tuple(save))
    try:
        examples = [
            {key: values[row] for key, values in gallery.items()} for row in range(len(gallery.get("name", ())))
        ]
        page = _TEMPLATES.get_template(f"{summary['kind']}.html").render(
            run=summary,
            settings=_shown(summary["settings"], tidy=summary["kind"] != "study"),
            examples=[each | panels(each["original"], each["adversarial"]) for each in examples],
            chart=parts.chart,
            saved=parts.table,
        )
    except (KeyError, TypeError, jinja2.TemplateError) as error:
        raise InputError(f"{root} does not hold a whole run ({brief(error)}). Run the same command again.") from error
    write_atomically(root / "report.html", page)
    return root / "report.html"


def clear_exports(root: Path, formats: Sequence[str] = FORMATS) -> None:
    for kind in formats:
        for path in (root / "exported").glob(f"[0-9][0-9]*-*.{kind}"):
            path.unlink()


@dataclass
class _Parts:
    """Saves each chart and table as the page asks for it, numbered in the page's order."""

    folder: Path
    formats: tuple[str, ...]
    count: int = 0

    def chart(self, name: str, values: Any, title: str = "") -> str:
        # matplotlib takes half a second to import, and many pages have no chart.
        from bandprobe.report import canvas, charts, study_charts

        wanted, path = {"svg", "pdf"} & set(self.formats), self._path(title or name)
        files = canvas.render(getattr(charts, name, None) or getattr(study_charts, name), values, (*wanted | {"svg"},))
        for kind in wanted:
            write_atomically(path.with_suffix(f".{kind}"), files[kind])
        return data_url(files["svg"], "svg+xml")

    def table(self, table: Table, section: str = "") -> Table:
        path = self._path(f"{section} {table.title}")
        if "csv" in self.formats:
            write_table(path.with_suffix(".csv"), table.columns())
        if "tex" in self.formats:
            write_atomically(path.with_suffix(".tex"), table.latex())
        return table

    def _path(self, title: str) -> Path:
        self.count += 1
        return self.folder / f"{self.count:02d}-{re.sub('[^a-z0-9]+', '-', title.lower())[:80].strip('-')}"


def _shown(settings: dict[str, Any], tidy: bool) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "; ".join(f"{key}: {text(each)}" for key, each in value.items())
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return show_pixels(value) if isinstance(value, float) else "yes" if value is True else str(value)

    unset = [key for key, value in settings.items() if value is None or value is False or value == []]
    unset += ["all_eps"] if len(settings.get("all_eps", ())) == 1 else []
    return [(key.replace("_", " ") if tidy else key, text(each)) for key, each in settings.items() if key not in unset]
