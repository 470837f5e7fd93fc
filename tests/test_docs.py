import contextlib
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
from helpers import patterns, save_folder

import bandprobe as bp
from bandprobe.attacks.evidence import _DOUBTS
from bandprobe.cli.main import app
from bandprobe.core.registry import HOMES, components
from bandprobe.core.usercode import is_reference
from bandprobe.results.figures import _REMARKS
from bandprobe.tasks.study.cells import cells_of
from bandprobe.tasks.study.design import read_design

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
STUDIES = sorted(ROOT.glob("studies/*.toml")) + sorted(ROOT.glob("studies/small/*.toml"))
GUIDES = ("release-guide.md",)  # which a test of their own follows from start to end
COMMANDS = typer.main.get_command(app).commands
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name not in GUIDES], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    x, _ = patterns(24, shape=(3, 32, 32), classes=10)
    name = re.search(r"builtin:[\w-]+", page.read_text())[0]
    save_folder(tmp_path / "photos", x, bp.load_model(name)(x).argmax(1), CLASSES)
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    for study in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / "study.toml").write_text(study)
    monkeypatch.chdir(tmp_path)
    assert "bp" in runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_heading(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())
    assert [(path, name) for path, name in links if name not in anchors(page.parent / (path or page.name))] == []


def test_the_reference_is_whole_and_up_to_date():
    text = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert [name for name in bp.__all__ if f"`bp.{name}`" not in text] == []
    assert (ROOT / "docs" / "reference.md").read_text() == text, "Run python docs/make_reference.py"


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr("bandprobe.data.paths._download", lambda *_: bp.load_data(patterns(20)))


def test_the_commands_parse_and_their_specs_build(no_downloads):
    text = "".join(path.read_text() for path in [*PAGES, *STUDIES]).replace("\\\n", " ")
    lines = re.findall(rf"^(?:#   )?bandprobe ((?:{'|'.join(COMMANDS)}) .*)", text, re.MULTILINE)
    built = set()
    assert len(lines) > 20
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        options = COMMANDS[name].make_context(name, words).params
        for kind in HOMES.keys() & options.keys():
            specs = [options[kind]] if isinstance(options[kind], str) else options[kind] or ()
            # Those that name the reader's own code or training folder cannot be built here.
            ours = [spec for spec in specs if not is_reference(spec) and "runs/" not in spec and spec != "none"]
            built.update(kind for spec in ours if bp.build(spec, kind))
    assert built == HOMES.keys() - {"loss"}


def test_the_specs_in_the_text_build(no_downloads):
    """Those in backticks whose options are all given as values."""
    text = "".join(page.read_text() for page in PAGES)
    specs = set(re.findall(r"`\"?([a-z_]+\((?:\w+=(?:\d[\d./]*|true|'[a-z0-9:]+'),? ?)+\))\"?`", text))
    known = {spec: [kind for kind in HOMES if spec.partition("(")[0] in components(kind)] for spec in specs}
    built = {kind for spec, kinds in known.items() for kind in kinds[-1:] if builds(spec, kinds)}
    assert built >= {"attack", "defense", "recipe"}
    assert [spec for spec, kinds in known.items() if kinds and not builds(spec, kinds)] == []


def builds(spec, kinds):
    for kind in kinds:
        with contextlib.suppress(bp.InputError):
            return bp.build(spec, kind) is not None
    return False


@pytest.mark.parametrize("kind", HOMES)
def test_every_component_is_in_the_manual(kind):
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in components(kind) if not re.search(rf"[`\"' ]{name}[`(' ]", text)] == []


def test_every_finding_is_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = {*re.findall(r'(?:Finding|doubt)\(\s*"(\w+)"', source), *_REMARKS, *_DOUBTS}
    tables = re.findall(
        r"^\| Code \| Meaning \|\n(?:\|.*\n)+", "".join(page.read_text() for page in PAGES), re.MULTILINE
    )
    assert codes == set(re.findall(r"^\| `(\w+)` \|", "".join(tables), re.MULTILINE))


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_published_studies_expand(path):
    cells = cells_of(read_design(path, {})[0])
    assert len(cells) > 4 and all(bp.build(each, "attack") for cell in cells for each in cell.spec.attacks)
    assert (ROOT / "studies" / "small" / path.name).exists()
