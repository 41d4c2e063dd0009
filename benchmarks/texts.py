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
            replies, lead = (
                (str(row["response1"]), str(row["response2"])),
                votes.count(1) - votes.count(2),
            )
            if lead and all(reply.strip() for reply in replies):
                prompt = f"{row['instruction']}\n\n{row['input']}".strip()
                found.append(Exchange(prompt, replies if lead > 0 else replies[::-1]))
    random.Random(0).shuffle(found)
    return found


def read_groups(folder: Path) -> list[Exchange]:
    """GSM8K's questions with four models' solutions each, unranked, in a fixed, shuffled order."""
    found = []
    for line in (folder / GROUPS_FILE).read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        solutions = (x["solution"] for x in row.values() if isinstance(x, dict))
        found.append(Exchange(row["question"], tuple(solutions)))
    random.Random(0).shuffle(found)
    return found


def encode(tokenizer: Any, prompt: str, reply: str) -> tuple[list[int], list[int]]:
    """The ids of the prompt under the chat template, and of the reply with its end of turn."""
    turn = [{"role": "user", "content": prompt}]
    before = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return tokenizer(before).input_ids, tokenizer(reply + tokenizer.eos_token).input_ids
