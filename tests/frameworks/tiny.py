"""A tiny model on disk, some data for it, and the manual's code."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest

from fastalign.integrations.hf import loss
from tests.integrations.models import tiny_model, tiny_tokenizer

#: Three steps of two micro-batches, under the names that axolotl and LLaMA-Factory share
STEPS = {
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "logging_steps": 1,
    "learning_rate": 0.01,
}


def save(path, family="llama", **changes):
    tiny_tokenizer(unknown="3").save_pretrained(path)
    tiny_model(family, **changes).save_pretrained(path)
    return str(path)


def alpaca_file(path):
    rows = [
        {"instruction": f"5 6 7 {10 + n}", "input": "", "output": f"{20 + n} " * (1 + n % 5)}
        for n in range(16)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def lines_for(framework):
    """The first block of code under that heading."""
    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    return re.search(rf"## {framework}\n.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


def _losses_in(folder):
    state = json.loads(next(Path(folder).glob("**/trainer_state.json")).read_text())
    steps = (row for row in state["log_history"] if "loss" in row)
    return [float(row[key]) for row in steps for key in ("loss", "grad_norm")]


def assert_trains_as_stock(train, folder):
    """`train(output, patched)` takes `STEPS`."""
    train(f"{folder}/stock", False)
    with mock.patch.object(loss, "score", wraps=loss.score) as score:
        train(f"{folder}/ours", True)
    found, expected = _losses_in(f"{folder}/ours"), _losses_in(f"{folder}/stock")
    assert score.call_count == 6
    assert found == pytest.approx(expected, rel=1e-4), (found, expected)
    print("The same losses and gradient norms:", found)
