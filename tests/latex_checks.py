"""Compiling what is exported, where LaTeX is installed."""

import re
import shutil
import subprocess

import pytest

needs_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("bibtex")), reason="no LaTeX")
LAYOUTS = ("twocolumn", "onecolumn")


def complaints(folder, layout, main="main.tex", references=True):
    """What LaTeX and BibTeX say of errors, boxes that stick out, missing letters and unknown references."""
    (folder / "check.tex").write_text((folder / main).read_text().replace("[twocolumn]", f"[{layout}]"))
    latex = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "check"]
    for words in [latex, ["bibtex", "check"], latex, latex] if references else [latex]:
        status = subprocess.run(words, cwd=folder, capture_output=True, timeout=200).returncode
    logs = "".join(path.read_text("latin-1") for path in folder.glob("check.*g"))
    pattern = r"^(?:!|Overfull|Missing character|Warning--|LaTeX Warning: Float too).*"
    pattern += r"|^LaTeX Warning: (?:There were|Label).*" * references
    return re.findall(pattern, logs, re.MULTILINE) + [f"status {status}"] * bool(status)
