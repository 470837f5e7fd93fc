"""report.html, made from the other files of a run's folder."""

from pathlib import Path
from typing import Any

import jinja2

from bandprobe.core.errors import InputError, brief
from bandprobe.core.files import PathLike, read_arrays, read_json, user_path, write_atomically
from bandprobe.core.specs import show_pixels
from bandprobe.report import wording
from bandprobe.report.pictures import panels

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bandprobe.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(percent=wording.percent, span=wording.span, pixels=show_pixels)


def write_report(folder: PathLike) -> Path:
    """Write report.html from a finished run's summary.json and gallery.npz."""
    root = user_path(folder)
    summary = read_json(root / "summary.json")
    gallery = read_arrays(root / "gallery.npz") if (root / "gallery.npz").exists() else {}

    def chart(name: str, values: Any) -> str:
        # matplotlib takes half a second to import, and many pages have no chart.
        from bandprobe.report import charts

        return charts.chart(name, values)

    try:
        examples = [
            {key: values[row] for key, values in gallery.items()} for row in range(len(gallery.get("name", ())))
        ]
        page = _TEMPLATES.get_template(f"{summary['kind']}.html").render(
            run=summary,
            settings=_shown(summary["settings"]),
            examples=[each | panels(each["original"], each["adversarial"]) for each in examples],
            chart=chart,
            wording=wording,
        )
    except (KeyError, TypeError, jinja2.TemplateError) as error:
        raise InputError(f"{root} does not hold a whole run ({brief(error)}). Run the same command again.") from error
    write_atomically(root / "report.html", page)
    return root / "report.html"


def _shown(settings: dict[str, Any]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "; ".join(f"{key}: {text(each)}" for key, each in value.items())
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return show_pixels(value) if isinstance(value, float) else "yes" if value is True else str(value)

    unset = [key for key, value in settings.items() if value is None or value is False or value == []]
    unset += ["all_eps"] if len(settings.get("all_eps", ())) == 1 else []
    return [(key.replace("_", " "), text(value)) for key, value in settings.items() if key not in unset]
