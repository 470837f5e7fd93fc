import base64
import io
import random
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import patterns, save_folder, trained_net
from latex_checks import LAYOUTS, complaints, needs_latex
from matplotlib.figure import Figure
from PIL import Image

import bandprobe as bp
from bandprobe.core.registry import components
from bandprobe.report import canvas, latex, latex_tables, study_charts
from bandprobe.report.citations import PAPERS, entries, papers_of
from bandprobe.report.paper import paper_files
from bandprobe.report.tables import Difference, Inconclusive, Rate, Table

AWKWARD = 'ε=8/255 ℓ∞ é ß 中 \x01\n\\input{x} $a^b_c$ 100% #1 & ~ <|> [x] * -- "q" !` ^^5c'  # noqa: RUF001


def images_in(page):
    return [base64.b64decode(each) for each in re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page.read_text())]


def test_the_guide_runs_from_start_to_end(tmp_path, monkeypatch, cli):
    guide = (Path(__file__).parents[1] / "docs/paper-guide.md").read_text()
    x, _ = patterns(4, shape=(3, 32, 32), classes=10)
    classes = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    save_folder(tmp_path / "photos", x, bp.load_model(re.search(r"builtin:[\w-]+", guide)[0])(x).argmax(1), classes)
    monkeypatch.chdir(tmp_path)
    said = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                status, output, errors = cli(*words)
                assert (program, status) == ("bandprobe", 0), errors
                said += output
        elif language != "text":
            Path(re.match(r"[#%] (\S+)", text)[1]).write_text(text)
    assert "no defence" in said and "upper bounds" in said
    section = Path("runs/blur/exported/paper/section.tex").read_text()
    assert section.count(r"\includegraphics") == 2 and "Tests against no defence" in section
    if not needs_latex.args[0]:
        assert complaints(tmp_path, "twocolumn", "article.tex") == []


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluation")
    model, threats = (
        bp.load_model(trained_net(), mean=0.456, std=1.0),
        [bp.Threat(n / 255, band="low(8)") for n in (4, 12)],
    )
    attacks = ["auto", "combine([di, ti(size=3)], steps=2)"]
    return out, bp.evaluate(model, patterns(12), threats, attack=attacks, defense="bit_depth", out=out, checks=False)


def test_a_mean_is_shown_as_a_number_and_a_budget_in_levels(evaluated):
    page = (evaluated[0] / "report.html").read_text()
    assert "mean: 0.456" in page and "116.28" not in page and "4/255, 12/255" in page


def test_an_evaluation_exports_its_figures_its_command_and_the_papers_that_it_used(evaluated, cli):
    out, result = evaluated
    assert cli("report", out, "--save", "tex", "--save", "csv", "--save", "pdf")[0] == 0
    table = pd.read_csv(out / "exported/01-main-figures.csv").set_index("Figure")["Value"]
    assert table["Robust accuracy, eps 12/255"] == pytest.approx(result.robust_accuracy, abs=1e-6)
    section, references = ((out / "exported/paper" / name).read_text() for name in ("section.tex", "references.bib"))
    assert f"% Command: {result.summary['command']}" in section
    assert rf"{100 * result.robust_accuracy:.1f}\% at $\ell_\infty$ 12/255" in " ".join(section.split())
    listed = set(re.findall(r"@\w+\{(\w+),", references))
    assert listed == {key for keys in re.findall(r"\\cite\{(.*?)\}", section) for key in keys.split(",")}
    assert {"xie2019improving", "dong2019evading", "xu2018feature", "sharma2019effectiveness", "bandprobe"} <= listed
    assert "madry2018towards" not in listed
    curve = next(out.glob("exported/*budget.pdf")).read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 (\S+)", curve)[1] == b"234"


@needs_latex
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_evaluations_section_compiles(evaluated, cli, layout):
    assert cli("report", evaluated[0], "--save", "tex")[0] == 0
    assert complaints(evaluated[0] / "exported/paper", layout, references=layout == "twocolumn") == []


@needs_latex
@pytest.mark.parametrize("kind", ["distances", "profile", "detection", "corruptions", "certify", "comparison"])
def test_every_kind_of_run_exports_a_section_that_compiles(evaluated, tmp_path, cli, kind):
    net, data = trained_net(), patterns(40)
    if kind == "distances":
        bp.evaluate(net, patterns(8), out=tmp_path)
    elif kind == "profile":
        bp.profile(net, patterns(8), out=tmp_path)
    elif kind == "detection":
        bp.detect(net, data, "confidence", bp.Threat(0.05), limit=8, out=tmp_path)
    elif kind == "corruptions":
        bp.corruptions(net, patterns(8), out=tmp_path)
    elif kind == "certify":
        bp.certify(net, patterns(8), 0.25, draws=300, out=tmp_path)
    else:
        bp.compare(evaluated[0], evaluated[1], out=tmp_path)
    assert cli("report", tmp_path, "--save", "tex")[0] == 0
    assert r"\begin{table" in (tmp_path / "exported/paper/section.tex").read_text()
    assert complaints(tmp_path / "exported/paper", "twocolumn", references=False) == []


@needs_latex
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_text_and_any_shape_of_table_fits_the_page(tmp_path, layout):
    draw = random.Random(0)
    letters = [*map(chr, range(0x250)), *map(chr, range(0x370, 0x3D0)), *map(chr, range(0x2000, 0x2030))]

    def text():
        length = draw.choice([1, 8, 30, 300])
        return draw.choice([AWKWARD, "W" * length, "eps 8/255", "3e-09", "".join(draw.choices(letters, k=length))])

    def cell():
        rate = Rate.of(draw.random(), 50)
        return draw.choice([rate, rate, Inconclusive(rate), Difference(-0.1, -0.3, 0.2), text(), 0.5, None])

    tables = {}
    for number, (rows, labels, figures) in enumerate(
        [(1, 1, 0), (0, 1, 2), (3, 1, 20), (40, 2, 2), (2, 8, 3), (3, 0, 2)]
    ):
        body = [[*(text() for _ in range(labels)), *(cell() for _ in range(figures))] for _ in range(rows)]
        table = Table(text(), [text() for _ in range(labels + figures)], body, labels)
        tables[f"t{number}"] = table.with_best(range(labels, labels + figures))
    summary = {
        "kind": "evaluation", "verdict": " ".join("".join(letters[n : n + 20]) for n in range(0, len(letters), 20)),
        "versions": {"bandprobe": "1.0"}, "command": f"bandprobe {AWKWARD} {'W' * 200}", "warnings": [AWKWARD],
        "settings": {"model": AWKWARD, "data": "W" * 200, "defenses": [AWKWARD], "attack": "pgd"},
    }  # fmt: skip
    for name, content in paper_files(summary, tables, set()).items():
        (tmp_path / name).write_text(content)
    assert complaints(tmp_path, layout, references=False) == []


@needs_latex
def test_the_check_notices_a_table_that_is_too_wide(tmp_path):
    (tmp_path / "main.tex").write_text(
        r"\documentclass[twocolumn]{article}\begin{document}\rule{4in}{1pt}\end{document}"
    )
    assert complaints(tmp_path, "twocolumn", references=False)[0].startswith("Overfull")


def test_a_table_keeps_every_cell_when_it_is_split():
    rows = [[f"row{row}", *(Rate(row / 50 + column / 1000, 0, 1) for column in range(20))] for row in range(50)]
    found = latex_tables.layout(Table("", ["name", *(f"heading{n}" for n in range(20))], rows))
    assert len(found.blocks) == 3 * 2 and found.wide
    assert sorted(map(float, re.findall(r"\$([\d.]+)\^", str(found)))) == [n / 10 for n in range(1000)]


def test_the_best_is_bold_unless_it_is_inconclusive():
    rates = [Rate.of(0.2, 50), Rate.of(0.5, 50), Inconclusive(Rate.of(0.9, 50))]
    table = Table("", ["", "a", "same"], [[n, rate, rates[0]] for n, rate in enumerate(rates)]).with_best([1, 2])
    assert re.findall(r"mathbf\{(.*?)\}", str(latex_tables.layout(table))) == ["50.0"]
    assert (table.columns()["a"], table.columns()["a, inconclusive"]) == ([0.2, 0.5, None], [None, None, 0.9])


def test_the_words_for_a_threat_become_symbols_but_names_stay():
    assert latex.typeset("L-inf, eps 8/255, ε") == r"$\ell_\infty$, $\varepsilon$ 8/255, $\varepsilon$"
    assert latex.typeset("pixeldefend(eps=1) steps 3 netL2") == "pixeldefend(eps=1) steps 3 netL2"


@pytest.mark.parametrize("kind", PAPERS)
def test_each_method_cites_the_paper_that_its_description_names(kind):
    known = entries()
    for name, factory in components(kind).items():
        cited = [known[key] for key in papers_of(name, kind)]
        found = re.search(r"([A-Z][\w-]+)(?: et al\.| and \w+),? \(?(\d{4})", factory.__doc__ or "")
        if found and factory.__module__.startswith("bandprobe."):
            first_author, year = rf"author = \{{(?:(?! and ).)*{found[1]}", f"year = {{{found[2]}}}"
            assert any(re.search(first_author, entry) and year in entry for entry in cited), name
    assert papers_of("mine.py:pgd", kind) == []


@pytest.mark.parametrize(
    ("setting", "key"),
    [("white-box", "athalye"), ("transfer", "li2023"), ("scores-only", "tashiro"), ("labels-only", "reza")],
)
def test_auto_cites_what_it_means_in_that_setting(setting, key):
    summary = {"kind": "evaluation", "verdict": "", "versions": {"bandprobe": "1"}}
    references = paper_files(summary | {"settings": {"setting": setting, "attack": "auto"}}, {}, set())[
        "references.bib"
    ]
    assert re.findall(r"\{(athalye|li2023|tashiro|reza)", references) == [key]


def typeset(result):
    lines = paper_files(result.summary, {}, set())["section.tex"].splitlines()
    return " ".join(line for line in lines if not line.startswith("%"))


def test_a_comparison_names_its_runs_and_the_test_that_it_used(evaluated):
    shares = [
        bp.corruptions(trained_net(), patterns(12), corruption=["contrast", "fog"], spectrum=False, defense=each)
        for each in (None, lambda images: 0 * images)
    ]
    flips, means = typeset(bp.compare(*[evaluated[1]] * 2, names=["old", "new"])), typeset(bp.compare(*shares))
    assert "mcnemar" in flips and "fay2021" in flips and "sign-flip" not in flips
    assert "sign-flip test" in means and "wilson" not in flips + means and "yin2019" not in typeset(shares[0])
    assert rf"(\texttt{{old}}) is of {latex.code(evaluated[1].summary['settings']['model'])}" in flips


def test_every_note_is_typeset_and_the_inconclusive_ones_first():
    warnings = [*(f"Remark {number}." for number in range(10)), "Inconclusive: 5% fell."]
    summary = {"kind": "evaluation", "verdict": "", "versions": {"bandprobe": "1"}, "settings": {}}
    files = paper_files(summary | {"warnings": warnings}, {}, set())
    assert "\\paragraph{Notes.}\nInconclusive: 5\\% fell.\n" in files["section.tex"]
    assert all(f"\n{each}\n" in files["section.tex"] + files["appendix.tex"] for each in warnings[:-1])


def test_a_search_without_gradients_is_claimed_only_if_it_ran():
    for attack, ran in (("auto", True), ("auto(passes=2)", False)):
        result = bp.evaluate(trained_net(), patterns(24), bp.Threat(0.02), attack=attack, checks=False)
        assert ("andriushchenko" in typeset(result)) == ran


def test_a_transfer_matrix_with_one_source_has_coloured_cells():
    values = {"rows": ["a"], "columns": ["b", "c"], "relative": False, "panels": [{"title": "", "rates": [[0.9, 1]]}]}
    study_charts.matrices(figure := Figure((4, 2), dpi=40), values)
    figure.savefig(content := io.BytesIO(), format="png")
    red, green = np.asarray(Image.open(content), dtype=int).transpose(2, 0, 1)[:2]
    assert (red - green > 60).mean() > 0.3


def test_a_control_character_in_a_name_leaves_every_chart_well_formed(tmp_path):
    names = {"_a\x01b\ufffe": trained_net(), "c\x1b": trained_net()}
    study = {"data": patterns(8), "eps": "4/255,8/255", "models": list(names), "sources": "c\x1b", "attacks": "fgsm"}
    bp.run(study | {"names": names}, tmp_path)
    charts = [ElementTree.fromstring(each) for each in images_in(tmp_path / "report.html")]
    assert len(charts) == 2 * 3 and all(r"a\x01b" in "".join(chart.itertext()) for chart in charts)


@pytest.mark.parametrize(("panels", "inches"), [(1, canvas.COLUMN), (3, canvas.TEXT)])
def test_a_chart_takes_one_column_if_it_fits(panels, inches):
    lines = {f"a rather long name of a defence, number {n}": [[0, 1, 1, 1, 0], [1, 0, 0, 0, 0]] for n in range(5)}
    values = {"panels": [{"title": "", "lines": lines, "axis": "x"}] * panels, "rate": "accuracy", "pixels": False}
    assert canvas.for_paper(study_charts.curves, values, set())[1] == inches
