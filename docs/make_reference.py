"""Writes reference.md from the signatures and docstrings of the public names: `python docs/make_reference.py`."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bandprobe as bp
from bandprobe.defenses.detectors import Detector
from bandprobe.results.certificates import Certificates
from bandprobe.results.comparison import Comparison
from bandprobe.results.corruptions import Corruptions
from bandprobe.results.detection import Detection
from bandprobe.results.stored import Saveable
from bandprobe.results.study_measures import CellComparison
from bandprobe.tasks.profiling.profile import Profile

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 100
INTRODUCTION = """# Python reference

<!-- Written by make_reference.py from the docstrings. Edit those, and run it again. -->

These are the names that `import bandprobe as bp` gives you, and the results that they return. `bp.__version__` is the
release. Attacks, bands and defences are named by [specs](attacks.md), which `bandprobe list` shows."""

SECTIONS = {
    "Measuring": [bp.evaluate, bp.Threat, bp.compare, bp.corruptions, bp.certify, bp.detect, bp.profile, bp.run],
    "Attacking, defending and training": [bp.craft, bp.attacker, bp.defend, bp.train],
    "Loading": [bp.load_model, bp.load_data, bp.load_result, bp.load_study, bp.load_detector],
    "Results": [
        bp.Result, Comparison, Corruptions, Certificates, Detection, Saveable, Profile, bp.Study, CellComparison,
        Detector, bp.Finding, bp.InputError,
    ],
    "Extending": [bp.build, bp.register, bp.Attack, bp.Problem, bp.Outcome, bp.Defense],
}  # fmt: skip

# Members that only the package itself uses are left out: these of any class, and all but a few of some classes.
INTERNAL = {
    "columns", "command", "figures", "finished", "folders", "from_warning", "gallery", "images", "inputs", "select",
    "source", "text", "write", "write_tables",
}  # fmt: skip
ONLY = {
    bp.Attack: {"run", "needs_gradients"},
    bp.Defense: {"classify", "random", "backward"},
    bp.Finding: {"code", "text", "inconclusive"},
    bp.Outcome: {"points", "images", "claimed"},
    bp.Problem: {"region", "margin", "probe"},
    bp.Threat: set(),
    Detector: {"calibrate", "score", "flag", "save"},
}


def definition(thing: Any) -> tuple[Any, list[str]]:
    """The syntax tree and the lines. Types are taken as the source spells them, which is the same in every Python."""
    source = textwrap.dedent(inspect.getsource(thing))
    return ast.parse(source).body[0], source.splitlines()


def parameters(function: Any, typed: bool) -> list[str]:
    nodes = ast.walk(definition(function)[0].args)
    kinds = {each.arg: ast.unparse(each.annotation) for each in nodes if isinstance(each, ast.arg) and each.annotation}
    found: list[str] = []
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY and not any(earlier.startswith("*") for earlier in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        kind, equals = (f": {kinds[name]}", " = ") if typed and kinds.get(name, "Any") != "Any" else ("", "=")
        found.append(stars + name + kind + ("" if each.default is each.empty else f"{equals}{each.default!r}"))
    return [each for each in found if each != "self"]


def returned(function: ast.FunctionDef) -> str:
    return ast.unparse(function.returns).strip("'") if function.returns else "None"


def signature(name: str, function: Any) -> str:
    found, kind = parameters(function, typed=True), returned(definition(function)[0])
    end = ")" if kind == "None" else f") -> {kind}"
    text = f"{name}({', '.join(found)}{end}"
    if len(text) > WIDTH:
        unbroken = ", ".join(each.replace(" ", "\0") for each in found)
        lines = textwrap.wrap(unbroken, WIDTH - 4, break_long_words=False, break_on_hyphens=False)
        text = "\n    ".join([f"{name}(", *lines]).replace("\0", " ") + f"\n{end}"
    return f"```text\n{text}\n```"


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""


def described(node: Any) -> Iterator[str]:
    """The docstring, with its `Args:` as a table."""
    text, _, arguments = (ast.get_docstring(node) or "").partition("\nArgs:\n")
    arguments, *rest = re.split(r"\s+(?=The rest is as in)", arguments)
    yield text.strip()
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    yield table(("Argument", "Meaning"), [(re.sub(r"\w+", r"`\g<0>`", names), meaning) for names, meaning in entries])
    yield from rest


def members(cls: type) -> Iterator[tuple[str, str, str]]:
    """Each member's name, type and meaning. A field's meaning is the comment on its line."""
    node, lines = definition(cls)
    for each in node.body:
        if isinstance(each, ast.FunctionDef):
            name, kind, meaning = each.name, returned(each), ast.get_docstring(each) or ""
            called = not isinstance(vars(cls)[name], property | functools.cached_property)
            shown = f"{name}({', '.join(parameters(getattr(cls, name), typed=False))})" if called else name
        elif isinstance(each, ast.AnnAssign | ast.Assign):
            annotated = isinstance(each, ast.AnnAssign)
            name = shown = ast.unparse(each.target if annotated else each.targets[0])
            kind = ast.unparse(each.annotation) if annotated else type(vars(cls)[name]).__name__
            meaning = lines[each.lineno - 1].partition("  # ")[2]
        else:
            continue
        if name in ONLY[cls] if cls in ONLY else not (name.startswith("_") or name in INTERNAL):
            yield f"`{shown}`", f"`{kind}`", meaning[:1].upper() + meaning[1:]


def title(thing: Any) -> str:
    return f"bp.{thing.__name__}" if thing.__name__ in bp.__all__ else thing.__name__


def link(thing: Any) -> str:
    return f"[`{title(thing)}`](#{title(thing).replace('.', '').lower()})"


def entry(thing: Any) -> Iterator[str]:
    node, _ = definition(thing)
    yield f"### `{title(thing)}`"
    if inspect.isfunction(thing):
        yield signature(title(thing), thing)
    elif thing is bp.Threat:  # the one class whose constructor users call
        yield signature(title(thing), thing.__init__)
    yield from described(node)
    if inspect.isclass(thing):
        if Saveable in thing.__bases__:
            yield f"It also has the members of {link(Saveable)}."
        yield table(("Member", "Type", "Meaning"), list(members(thing)))


def reference() -> str:
    index = [(section, ", ".join(map(link, things))) for section, things in SECTIONS.items()]
    parts = [INTRODUCTION, table(("For", "Names"), index)]
    for section, things in SECTIONS.items():
        parts += [f"## {section}", *(part for thing in things for part in entry(thing))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
