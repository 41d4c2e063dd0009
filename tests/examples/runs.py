"""Running an example in this process, and reading what it wrote."""

import importlib
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

PAIRS = [
    {
        "prompt": f"{a}+{b}",
        "answer": a + b,
        "chosen": "=" * (a % 3) + str(a + b),
        "rejected": "no" + "o" * b,
        "score_chosen": a,
        "score_rejected": b,
        "safety_chosen": 2,
        "safety_rejected": 0,
    }
    for a in range(5)
    for b in range(4)
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def main(name, *arguments):
    importlib.import_module(f"train_{name}").main([str(argument) for argument in arguments])


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def curve(run, name):
    values = [row[name] for row in metrics(run) if name in row]
    assert values, f"{name} was not logged"
    return values


def assert_same_run(run, other, names=("loss", "grad_norm"), exact=False):
    for name in names:
        tolerance = 0 if exact else 1e-4
        assert curve(run, name) == pytest.approx(
            curve(other, name), rel=tolerance, abs=tolerance / 10
        )
    if exact:
        weights, others = (load_file(path / "model" / "model.safetensors") for path in (run, other))
        torch.testing.assert_close(weights, others, rtol=0, atol=0)


def assert_same_metrics(run, expected, ignore="no such name"):
    """Every metric of `expected`, which is a run or its rows."""
    rows = expected if isinstance(expected, list) else metrics(expected)
    for found, row in zip(metrics(run), rows, strict=True):
        for name, value in row.items():
            if row["step"] or ignore not in name:
                where = f"{run.name}, step {row['step']}: {name} is {found[name]}, not {value}"
                assert found[name] == pytest.approx(value, rel=1e-4, abs=1e-5), where


def stopping_at(step):
    """A context in which a run dies as `step` begins."""
    from plumbing.trainer import Trainer

    batch = Trainer._batch

    def stop(self, items, number):
        if number == step:
            raise KeyboardInterrupt
        return batch(self, items, number)

    return mock.patch.object(Trainer, "_batch", stop)


def length(completions, **_):
    """A reward that a random model can earn."""
    return [len(set(str(completion))) / 8 for completion in completions]


def small_run(model, data):
    options = "--steps 3 --batch-size 4 --lr 3e-3 --precision fp32 --max-completion-tokens 8"
    return ["--model", str(model), "--data", str(data), *options.split()]
