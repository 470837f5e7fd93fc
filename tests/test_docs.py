import re
import runpy
from pathlib import Path

import pytest
from helpers import patterns, save_folder

import bandprobe as bp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    x, _ = patterns(24, shape=(3, 32, 32), classes=10)
    name = re.search(r"builtin:[\w-]+", "".join(examples(page)))[0]
    save_folder(tmp_path / "photos", x, bp.load_model(name)(x).argmax(1), CLASSES)
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    monkeypatch.chdir(tmp_path)
    assert "bp" in runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
