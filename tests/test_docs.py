"""The manual's code runs, its links lead somewhere, and its figures are the recorded ones."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import publish, trainer_step

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    """Blocks fenced as `python` run in order. A fragment that cannot run is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for number, code in enumerate(snippets(page), 1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings
            ]


def test_benchmark_tables_are_generated_from_the_results():
    page = publish.PAGE.read_text()
    assert "<!-- goals -->" in page
    assert publish.fill(page, publish.load()) == page


def test_trainer_tables_are_generated_from_the_results():
    page = trainer_step.PAGE.read_text()
    assert "<!-- dpo -->" in page
    assert trainer_step.fill(page, json.loads(trainer_step.RESULTS.read_text())) == page
