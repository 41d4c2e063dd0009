"""Real chat and maths, from public files in one folder. docs/benchmarks.md names them."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

FILES = {"chat": "pandalm_testset.json", "maths": "gsm8k_train_500.jsonl"}
GROUPS_FILE = "gsm8k_model_solutions_200.jsonl"


class Exchange(NamedTuple):
    """A prompt and its replies, the best first."""

    prompt: str
    replies: tuple[str, ...]


def read(folder: Path, kind: str) -> list[Exchange]:
    """In a fixed, shuffled order. Chat holds the pairs that have a winner and no empty side."""
    text = (folder / FILES[kind]).read_text(encoding="utf-8-sig")
    if kind == "maths":
        rows = [json.loads(line) for line in text.splitlines() if line.strip()]
        found = [Exchange(row["question"], (row["answer"],)) for row in rows]
    else:
        found = []
        for row in json.loads(text):
            votes = [row[f"annotator{i}"] for i in (1, 2, 3)]
            replies = str(row["response1"]), str(row["response2"])
            lead = votes.count(1) - votes.count(2)
            if lead and all(reply.strip() for reply in replies):
                prompt = f"{row['instruction']}\n\n{row['input']}".strip()
                found.append(Exchange(prompt, replies if lead > 0 else replies[::-1]))
    random.Random(0).shuffle(found)
    return found


def read_solutions(folder: Path) -> list[tuple[str, list[dict[str, Any]]]]:
    """GSM8K's questions, each with four models' `solution` and `is_correct`."""
    rows = map(json.loads, (folder / GROUPS_FILE).read_text(encoding="utf-8").splitlines())
    return [(row["question"], [x for x in row.values() if isinstance(x, dict)]) for row in rows]


def read_groups(folder: Path) -> list[Exchange]:
    """Those solutions, unranked, in a fixed, shuffled order."""
    found = [Exchange(x, tuple(y["solution"] for y in ys)) for x, ys in read_solutions(folder)]
    random.Random(0).shuffle(found)
    return found


def templated(tokenizer: Any, prompt: str) -> str:
    turn = [{"role": "user", "content": prompt}]
    return str(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))


def encode(tokenizer: Any, prompt: str, reply: str) -> tuple[list[int], list[int]]:
    """The ids of the prompt under the chat template, and of the reply with its end of turn."""
    before = templated(tokenizer, prompt)
    return tokenizer(before).input_ids, tokenizer(reply + tokenizer.eos_token).input_ids
