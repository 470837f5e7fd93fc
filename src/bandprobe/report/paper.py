"""A run as a section of a paper: its paragraphs, figures, tables and references, in one folder."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.report import latex_tables
from bandprobe.report.citations import bibliography
from bandprobe.report.latex import prose
from bandprobe.report.methods import paragraphs
from bandprobe.report.tables import Table

MOST_FLOATS = 12  # in the section. LaTeX holds back only so many, and a paper has room for fewer
MOST_BLOCKS = 3  # of a table in the section. A longer one goes to the appendix
MOST_NOTES = 8  # in the section, with the inconclusive ones first. The rest go to the appendix
LONGEST_CAPTION = 400  # letters of a title
_MAIN = r"""% A preview: pdflatex main && bibtex main && pdflatex main && pdflatex main
\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\newcommand{\bandprobedir}{.}
\begin{document}
\section{Evaluation}
\input{section}
\bibliographystyle{plain}
\bibliography{references}
\clearpage\onecolumn
\input{appendix}
\end{document}
"""
_USE = r"""% Needs \usepackage{booktabs,graphicx}.
% If this folder is not named paper, beside your main file, first say \def\bandprobedir{path/to/it}.
\providecommand{\bandprobedir}{paper}
"""


@dataclass(frozen=True)
class Drawing:
    title: str
    pdf: bytes
    inches: float
    wide: bool


def paper_files(summary: Mapping[str, Any], parts: Mapping[str, Drawing | Table], minor: set[str]) -> dict[str, Any]:
    """The content of each file by its name. `parts` are by their files' stems, and the `minor` go to the appendix."""
    floats: list[str] = []
    appendix: list[str] = []
    for stem, part in parts.items():
        kind, caption, bodies, wide = _set(stem, part)
        if stem in minor or len(bodies) > MOST_BLOCKS or len(floats) + len(bodies) > MOST_FLOATS:
            first = (
                f"\\noindent\\begin{{minipage}}{{\\linewidth}}\n{caption}\\par\\medskip\n{bodies[0]}\\end{{minipage}}"
            )
            appendix.append("\\par\\medskip\n".join([first, *bodies[1:]]))
        else:
            floats += _floats(kind, caption, bodies, wide, rf"{kind[:3]}:\bandprobedir/{stem}")
    notes = sorted(dict.fromkeys(summary.get("warnings", ())), key=lambda note: not note.startswith("Inconclusive"))
    if later := notes[MOST_NOTES:]:
        notes[MOST_NOTES:] = [f"The appendix has {len(later):,} more."]
        appendix.append(f"\\begin{{sloppypar}}\n{_notes('Further notes', later)}\n\\end{{sloppypar}}")
    text = "\n\n".join([*map(_filled, paragraphs(summary)), *[_notes("Notes", notes)] * bool(notes)])
    keys = [key for cited in re.findall(r"\\cite\{([\w,]+)\}", text) for key in cited.split(",")]
    comments = f"% Command: {printable(summary['command'])}\n" if summary.get("command") else ""
    return {
        "main.tex": _MAIN,
        "section.tex": f"{_USE}{comments}\n\\begin{{sloppypar}}\n{text}\n\\end{{sloppypar}}\n\n" + "\n".join(floats),
        "appendix.tex": _USE + "".join(f"\n{each}\\par\\bigskip\n" for each in appendix),
        "references.bib": bibliography(keys, summary["versions"]["bandprobe"]),
        **{f"{stem}.pdf": part.pdf for stem, part in parts.items() if isinstance(part, Drawing)},
    }


def _notes(heading: str, notes: Sequence[str]) -> str:
    return f"\\paragraph{{{heading}.}}\n" + "\n\n".join(_filled(prose(note)) for note in notes)


def _set(stem: str, part: Drawing | Table) -> tuple[str, str, list[str], bool]:
    """Its kind of float, its caption, its pieces, and whether it needs both columns."""
    title = part.title if len(part.title) <= LONGEST_CAPTION else f"{part.title[:LONGEST_CAPTION]}…"
    title = title.removesuffix(".") + "."
    if isinstance(part, Table):
        layout = latex_tables.layout(part)
        caption = " ".join(filter(None, (title, part.note, latex_tables.legend(part))))
        return "table", prose(caption), layout.blocks, layout.wide
    size = rf"width=\ifdim\linewidth<{part.inches}in\linewidth\else{part.inches}in\fi,height=0.75\textheight"
    picture = rf"\noindent\includegraphics[{size},keepaspectratio]{{\bandprobedir/{stem}.pdf}}%"
    return "figure", prose(title), [f"{picture}\n"], part.wide


def _floats(kind: str, caption: str, bodies: Sequence[str], wide: bool, label: str) -> Iterator[str]:
    name = kind + "*" * wide
    for place, body in enumerate(bodies):
        said = (
            rf"\caption{{Table~\ref{{{label}}}, continued.}}" if place else rf"\caption{{{caption}}}\label{{{label}}}"
        )
        inside = f"{said}\n\\medskip\n{body}" if kind == "table" else f"{body}{said}\n"
        yield f"\\begin{{{name}}}[tp]\n\\centering\n{inside}\\end{{{name}}}\n"


def _filled(paragraph: str) -> str:
    """In lines that suit an editor."""
    lines = (textwrap.fill(each, 110, break_long_words=False, break_on_hyphens=False) for each in paragraph.split("\n"))
    return "\n".join(lines)
