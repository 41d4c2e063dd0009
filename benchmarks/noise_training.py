"""Does `grad_noise` change what a model learns? Trains a whole one with it and without.

python -m benchmarks.noise_training --data FOLDER --output FILE
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fastalign
from benchmarks import real_model, texts
from benchmarks.publish import new_file

NOISES, SEEDS = (0.0, 0.01, 0.05), (0, 1)
STEPS, WARMUP, EVALUATE_EVERY = 60, 5, 20
RATES = {"dpo": 2e-5, "sft": 5e-5}
HELD_OUT = {"dpo": 30, "sft": 24}
MATHS_TOKENS, CHAT_PROMPT_TOKENS, CHAT_REPLY_TOKENS = 144, 64, 32

Record = dict[str, Any]


class Example(NamedTuple):
    """One step's batch: a prompt, its distinct replies, and DPO's pairs as indices into those."""

    prompt: list[int]
    replies: list[list[int]]
    chosen: list[int]
    rejected: list[int]

    def labels(self) -> Tensor:
        return pad_sequence([torch.tensor(reply) for reply in self.replies], True, -100)


def read_examples(folder: Path, task: str, tokenizer: Any) -> list[Example]:
    """One for each prompt that is short enough, so any split of them is a split by prompt."""
    found: dict[str, Example] = {}
    for text, replies in texts.read(folder, "maths" if task == "sft" else "chat"):
        prompts, ids = zip(*(texts.encode(tokenizer, text, r) for r in replies), strict=True)
        # The template's system turn would be a sixth of the work.
        prompt = prompts[0][prompts[0].index(tokenizer.bos_token_id, 1) :]
        if task == "sft":
            if len(prompt) + len(ids[0]) <= MATHS_TOKENS:
                found[text] = Example(prompt, [ids[0]], [0], [])
            continue
        pair = [reply[:CHAT_REPLY_TOKENS] for reply in ids]
        if len(prompt) <= CHAT_PROMPT_TOKENS and pair[0] != pair[1]:
            example = found.setdefault(text, Example(prompt, [], [], []))
            example.replies.extend(reply for reply in pair if reply not in example.replies)
            example.chosen.append(example.replies.index(pair[0]))
            example.rejected.append(example.replies.index(pair[1]))
    examples = list(found.values())
    random.Random(0).shuffle(examples)  # or the prompts with the most pairs would come first
    return examples


def logprobs(model: Any, example: Example, noise: float = 0.0) -> Tensor:
    """`[replies, T]`, from one row without padding in which each reply sees the prompt alone."""
    start, lengths = len(example.prompt), [len(reply) for reply in example.replies]
    ids = torch.tensor([[*example.prompt, *itertools.chain(*example.replies)]])
    owner = torch.repeat_interleave(torch.tensor([start, *lengths]))
    sees = ((owner == 0) | (owner == owner[:, None])).tril()
    hidden = model.model(
        ids, attention_mask=sees[None, None], position_ids=sees.sum(1)[None] - 1, use_cache=False
    ).last_hidden_state[0]
    before = pad_sequence(list(torch.arange(start - 1, len(owner) - 1).split(lengths)), True)
    before[:, 0] = start - 1
    logits = fastalign.LazyLogits(hidden[before], model.lm_head.weight, grad_noise=noise)
    return fastalign.token_logprobs(logits, example.labels())


def loss_of(example: Example, policy: Tensor, reference: Tensor | None) -> fastalign.LossOutput:
    if reference is None:
        return fastalign.sft_loss(policy, example.labels())
    rows = example.chosen + example.rejected
    return fastalign.dpo_loss(policy[rows], example.labels()[rows], reference[rows], beta=0.1)


class Study:
    """One task's data, and what its runs share: the first weights and their log-probs."""

    def __init__(self, model: Any, examples: list[Example], task: str) -> None:
        self.model, self.task = model, task
        self.weights = {name: value.clone() for name, value in model.state_dict().items()}
        self.examples = examples[: HELD_OUT[task] + STEPS]
        if len(self.examples) < HELD_OUT[task] + STEPS:
            raise ValueError(f"{task} has only {len(examples)} prompts that are short enough")
        self.held_out, train = self.examples[STEPS:], self.examples[:STEPS]
        vocabulary = len(model.lm_head.weight)
        targets = torch.tensor([token for e in train for reply in e.replies for token in reply])
        self.counts = targets.bincount(minlength=vocabulary)
        self.absent = self.counts == 0
        self.absent[[token for e in train for token in e.prompt]] = False
        with torch.no_grad():
            first = [
                logprobs(model, e) for e in (self.examples if task == "dpo" else self.held_out)
            ]
        self.references = first if task == "dpo" else [None] * len(self.examples)
        self.summary = {
            "learning_rate": RATES[task],
            "train_targets": len(targets),
            "train_pairs": sum(len(e.rejected) for e in train),
            "held_out_prompts": len(self.held_out),
            "held_out_pairs": sum(len(e.rejected) for e in self.held_out),
            "held_out_targets": len(self.preferred([e.labels() for e in self.held_out])),
            "rare_targets": int(self.is_rare().sum()),
            "absent_rows": int(self.absent.sum()),
            "once_rows": int((self.counts == 1).sum()),
            "start": self.evaluate(first[-len(self.held_out) :]),
        }

    def preferred(self, values: list[Tensor]) -> Tensor:
        """The values at the tokens of each held-out reply that wins a pair, or has no rival."""
        return torch.cat(
            [
                value[row, : len(example.replies[row])]
                for example, value in zip(self.held_out, values, strict=True)
                for row in sorted(set(example.chosen))
            ]
        )

    def is_rare(self) -> Tensor:
        return self.counts[self.preferred([e.labels() for e in self.held_out])] <= 1

    def evaluate(self, policy: list[Tensor]) -> Record:
        nll, rare = -self.preferred(policy), self.is_rare()
        found = {"loss": nll.mean(), "rare_nll": nll[rare].mean(), "other_nll": nll[~rare].mean()}
        if self.task == "dpo":
            outputs = list(map(loss_of, self.held_out, policy, self.references[STEPS:]))
            pairs = torch.tensor([len(e.chosen) for e in self.held_out])
            rows = torch.tensor([(o.loss, o.metrics["rewards/accuracies"]) for o in outputs])
            found["loss"], found["accuracy"] = (pairs / pairs.sum()) @ rows
        return {name: float(value) for name, value in found.items()}

    def run(self, noise: float, seed: int) -> Record:
        model, curve, shares = self.model, [], []
        model.load_state_dict(self.weights)
        torch.manual_seed(seed)  # the shortlist's draw
        optimizer = torch.optim.AdamW(model.parameters(), RATES[self.task], fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: min((done + 1) / WARMUP, (STEPS - done) / (STEPS - WARMUP))
        )
        for step, index in enumerate(random.Random(seed).sample(range(STEPS), STEPS), 1):
            policy = logprobs(model, example := self.examples[index], noise)
            loss_of(example, policy, self.references[index]).loss.backward()
            shares.append((fastalign.kept_share() or 0.0) if noise else 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % EVALUATE_EVERY == 0:
                with torch.no_grad():
                    held_out = [logprobs(model, e) for e in self.held_out]
                curve.append({"step": step, **self.evaluate(held_out)})
                print(time.strftime("%X"), self.task, noise, seed, curve[-1], flush=True)
        moved = (model.lm_head.weight.detach() - self.weights["lm_head.weight"]).norm(dim=1)
        return {
            "noise": noise,
            "seed": seed,
            "curve": curve,
            "kept_share": fmean(shares),
            "exact_steps": shares.count(1.0),
            "absent_moved": float(moved[self.absent].mean()),
            "once_moved": float(moved[self.counts == 1].mean()),
        }


def measure(folder: Path, output: Path) -> None:
    torch.set_flush_denormal(True)
    model, tokenizer = real_model.load(torch.float32)
    examples = {task: read_examples(folder, task, tokenizer) for task in RATES}
    studies = {task: Study(model, examples[task], task) for task in RATES}
    results: Record = {task: {**study.summary, "runs": []} for task, study in studies.items()}
    print(results, flush=True)
    for seed, noise, task in itertools.product(SEEDS, NOISES, RATES):
        results[task]["runs"].append(studies[task].run(noise, seed))
        output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/texts.py")
    parser.add_argument("--output", type=new_file, required=True, help="a new JSON file")
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    measure(arguments.data, arguments.output)
