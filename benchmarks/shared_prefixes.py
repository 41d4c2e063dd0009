"""`python -m benchmarks.shared_prefixes --data FOLDER`: a step with and without sharing.

A step is `hf.token_logprobs` and its backward, through the whole of SmolLM2-135M.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import meters, real_model, texts
from fastalign.integrations import hf
from fastalign.integrations.hf.sharing import Sharing
from fastalign.integrations.hf.sharing.trie import build_layout

Batch = dict[str, Any]
CASES = ("pairs", "groups", "overhead")


def padded(tokenizer: Any, exchanges: Sequence[texts.Exchange], device: str) -> Batch:
    rows = [texts.encode(tokenizer, x.prompt, reply) for x in exchanges for reply in x.replies]

    def stack(values: list[list[int]], padding: int) -> Tensor:
        each = [torch.tensor(row, device=device) for row in values]
        return torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=padding)

    return {
        "input_ids": stack([prompt + reply for prompt, reply in rows], tokenizer.pad_token_id),
        "attention_mask": stack([[1] * len(prompt + reply) for prompt, reply in rows], 0),
        "labels": stack([[-100] * len(prompt) + reply for prompt, reply in rows], -100),
    }


def step(model: Any, batch: Batch, share: bool) -> None:
    model.zero_grad()
    hf.token_logprobs(model, share_prefixes=share, **batch).sum().backward()


def measured_step(model: Any, batch: Batch, share: bool, device: str) -> tuple[float, int, float]:
    """Its seconds, the bytes that autograd keeps beside the weights, and the positions computed."""
    kept: dict[int, int] = {}
    positions = float(batch["input_ids"].numel())

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def work() -> None:
        nonlocal positions
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            stats = hf.token_stats(model, outputs=(), share_prefixes=share, **batch)
        stats.logprobs.sum().backward()
        positions *= 1 - (0 if stats.saved_share is None else float(stats.saved_share))

    model.zero_grad()
    seconds = meters.seconds(work, device)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return seconds, sum(size for at, size in kept.items() if at not in weights), positions


def trie_seconds(ids: Tensor, real: Tensor, device: str) -> float:
    columns = torch.arange(ids.shape[1], device=device).expand_as(ids)
    return _median_seconds(partial(build_layout, [ids, columns], real, real), device)


def _median_seconds(work: Callable[[], object], device: str) -> float:
    return statistics.median(meters.seconds(work, device) for _ in range(3))


def compare(name: str, model: Any, batches: list[Batch], device: str) -> None:
    plain: list[tuple[float, int, float]] = []
    shared: list[tuple[float, int, float]] = []
    for number, batch in enumerate(batches):
        for share in (False, True)[:: (-1) ** number]:
            (shared if share else plain).append(measured_step(model, batch, share, device))
    before, after = (torch.tensor(found).mean(0) for found in (plain, shared))
    faster, _, fewer = (before / after).tolist()
    tokens = statistics.mean(float(batch["attention_mask"].sum()) for batch in batches)
    trie = statistics.mean(
        trie_seconds(batch["input_ids"], batch["attention_mask"].bool(), device)
        for batch in batches
    )
    print(
        f"{name}: {before[2]:.0f} positions a batch, {fewer:.2f}x fewer "
        f"({before[2] / tokens:.2f}x from padding)\n"
        f"  step {before[0]:.2f} s to {after[0]:.2f} s: {faster:.2f}x, which is "
        f"{faster / fewer:.2f} of the reduction\n"
        f"  kept for backward {before[1] / meters.MIB:.0f} to {after[1] / meters.MIB:.0f} MiB\n"
        f"  trie {1e3 * trie:.2f} ms, {trie / after[0]:.3%} of the step",
        flush=True,
    )


def overhead(model: Any, device: str) -> None:
    """The added work, timed by itself: two whole steps differ by more than that from noise."""
    ids = torch.randint(1000, 40000, (2, 32), device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def plan() -> None:
        sharing = Sharing(model, model, inputs, ids, shift=True, virtual_tokens=0)
        with sharing.active():
            sharing._plan((), inputs)

    added = _median_seconds(plan, device)
    plain = _median_seconds(partial(step, model, inputs | {"labels": ids}, False), device)
    print(
        f"Nothing to share, {tuple(ids.shape)}: {1e3 * added:.1f} ms more, {added / plain:.1%} of "
        f"a step of {plain:.2f} s"
    )


def large_trie(model: Any, device: str) -> None:
    large = torch.randint(1000, 40000, (64, 8192), device=device)
    large[:, :4096] = large[::8, :4096].repeat_interleave(8, 0)
    real = torch.ones_like(large, dtype=torch.bool)
    trie, nodes = trie_seconds(large, real, device), len(build_layout([large], real, real).first)
    # Longer rows cost more for each token, so this understates the step.
    ids = large[:1, :512]
    sample = meters.seconds(partial(step, model, {"input_ids": ids, "labels": ids}, False), device)
    least = nodes * sample / ids.numel()
    print(
        f"Trie of {tuple(large.shape)}: {1e3 * trie:.0f} ms, {trie / least:.3%} of a step over its "
        f"{nodes:,} nodes at the time per token of 512"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    device = options.device
    model, tokenizer = real_model.load(getattr(torch, options.dtype), device)

    def batches(exchanges: list[texts.Exchange], size: int) -> list[Batch]:
        starts = range(0, size * options.batches, size)
        return [padded(tokenizer, exchanges[start : start + size], device) for start in starts]

    warm_up = padded(tokenizer, [texts.Exchange("Hello", ("Hello!", "Good morning."))], device)
    for share in (False, True):
        step(model, warm_up, share)
    if "pairs" in options.cases:
        compare("4 PandaLM pairs", model, batches(texts.read(options.data, "chat"), 4), device)
    if "groups" in options.cases:
        compare("2 GSM8K groups of 4", model, batches(texts.read_groups(options.data), 2), device)
    if "overhead" in options.cases:
        overhead(model, device)
        large_trie(model, device)


if __name__ == "__main__":
    main()
