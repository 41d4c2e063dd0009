"""The manual's code runs, its links lead somewhere, and its figures are the recorded ones."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fastalign as fa
from benchmarks import publish
from scripts import api_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def snippets(page):
    """Blocks fenced as `python` run in order. A fragment that cannot run is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def tiny_llama(vocabulary):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=vocabulary, num_hidden_layers=1, **sizes)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if any(MODEL in code for code in snippets(page)):
        # A local folder takes precedence over the Hub, and a tiny model trains in no time.
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer.save_pretrained(MODEL)
        tiny_llama(len(tokenizer)).save_pretrained(MODEL)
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


def test_the_first_snippet_is_right_for_a_real_model():
    model, ids = tiny_llama(50), torch.randint(50, (2, 9))
    labels = ids.masked_fill(torch.arange(9) < 4, -100)
    names = {"fa": fa, "labels": labels, "head": model.lm_head, "reference": -torch.ones(2)}
    names["hidden"] = model.model(ids).last_hidden_state
    exec(snippets(PAGES[0])[0].split("\n\n")[-1], names)
    chosen, rejected = (-5 * model(ids[[i]], labels=labels[[i]]).loss for i in range(2))
    wanted = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))
    torch.testing.assert_close(names["loss"], wanted)


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("fastalign/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    source = "\n".join(str(node.value) for node in nodes)
    quotes = re.findall(r'\*\*"(.*?)"\*\*', (ROOT / "docs/troubleshooting.md").read_text())
    assert quotes
    assert [x for quote in quotes for x in quote.split("…") if x not in source] == []


def test_the_api_reference_is_current():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.render(), "run python -m scripts.api_reference"
    for path in api_reference.MODULES:
        module = importlib.import_module(f"fastalign.{path}".rstrip("."))
        for name in {*module.__all__} - {"signals"}:
            entry = " ".join(re.findall(rf"### `{name}`.*?(?=\n### |\Z)", page, re.DOTALL))
            words = set(re.findall(r"\w+", getattr(module, name).__doc__))
            assert words - {"Args", "Returns"} <= set(re.findall(r"\w+", entry)), name


def test_benchmark_tables_are_generated_from_the_results():
    page = publish.PAGE.read_text()
    assert "<!-- exact -->" in page
    assert publish.fill(page, publish.load()) == page
