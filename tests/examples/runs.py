"""Running an example in this process, and reading what it wrote."""

import importlib
import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PAIRS = [
    {"prompt": f"{a}+{b}", "answer": a + b, "reward": (a * b) % 3, "margin": a - b}
    | {"chosen": "=" * (a % 3) + str(a + b), "rejected": "no" + "o" * b}
    | {"safety_chosen": 2, "safety_rejected": b}
    for a in range(5)
    for b in range(4)
]
SMALL = "--max_steps 3 --per_device_train_batch_size 4 --learning_rate 3e-3 --warmup_steps 0"
SMALL += " --bf16 false --logging_steps 1 --eval_size 0 --disable_tqdm true"
SAMPLING = f"--max_completion_length 6 --num_generations 2 --reward_funcs {__name__}:variety"


def variety(completions, **_):
    """A random model never satisfies the verifier."""
    return [len(set(text)) / 6 + sum(map(ord, text)) % 3 for text in completions]


def run(script, *flags):
    importlib.import_module(f"train_{script}").main([*SMALL.split(), *map(str, flags)])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def curve(folder, name):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [row[name] for row in history if name in row]


def assert_same_steps(folder, other):
    assert min(curve(other, "grad_norm")) > 1e-3
    for name in ("loss", "grad_norm"):
        assert curve(folder, name) == pytest.approx(curve(other, name), rel=2e-4, abs=2e-6), name
