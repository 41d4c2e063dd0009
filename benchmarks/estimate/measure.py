"""Times the estimated steps on this card, and prints each beside its estimate."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fastalign as fa
from benchmarks import limits
from benchmarks.cases import Case
from benchmarks.contenders import OWN_BACKENDS
from benchmarks.estimate import rates, steps
from benchmarks.estimate.page import milliseconds
from benchmarks.estimate.steps import STEPS, Step
from benchmarks.meters import seconds
from fastalign.backends import gpu
from fastalign.backends.verify.report import markdown_table

# The tries of one step end after this many, or after this long.
_TRIES, _SECONDS = 20, 1.0


def this_card() -> rates.Card:
    """With its own measured rates, so that a difference from the estimate is the model's."""
    found = torch.cuda.get_device_properties(0)
    own = limits.measure_rates(Case("", "logprobs", 1, 1, 1.0, 1, 1), "cuda")
    clock = getattr(found, "clock_rate", 0) * 1e3 or rates.H100.clock  # an old torch lacks it
    architecture, count = gpu.architecture(torch.device("cuda", 0)), found.multi_processor_count
    return rates.Card(found.name, architecture, count, clock, *own, found.total_memory)


def _prepare(step: Step, device: str) -> Callable[[], object]:
    """As in text, a few entries are likely everywhere, which `grad_noise` relies on."""
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    first = normal(step.tokens, step.hidden or step.vocabulary)
    prior = -1.8 * (torch.randperm(step.vocabulary, device=device) + 1).log()
    labels = (prior / 1.5).softmax(0).multinomial(step.tokens, replacement=True)
    weight = normal(step.vocabulary, step.hidden)
    if step.hidden:
        weight *= 1.5 / step.hidden**0.5
        first[:, 0], weight[:, 0] = 1, prior
    leaves = [first.requires_grad_()]
    if step.hidden and not step.frozen:
        leaves.append(weight.requires_grad_())
    upstream = torch.randn(step.tokens, device=device)
    head: dict[str, Any] = {"cache_bytes": step.cache_bytes, "grad_noise": step.grad_noise}
    theirs = normal(step.tokens, step.teacher), normal(step.vocabulary, step.teacher) / 32

    def run() -> object:
        source = fa.LazyLogits(first, weight, **head) if step.hidden else first
        backend = OWN_BACKENDS[device]
        if step.teacher:
            values = fa.token_divergence(source, labels, fa.LazyLogits(*theirs), backend=backend)
        else:
            values = fa.token_logprobs(source, labels, backend=backend)
        return torch.autograd.grad(values, leaves, upstream)

    return run


def _least_seconds(step: Step, device: str) -> float:
    run = _prepare(step, device)
    run()  # which compiles, and times the tiles
    tries = min(math.ceil(_SECONDS / seconds(run, device)), _TRIES)
    return min(seconds(run, device) for _ in range(tries))


def compare(step: Step, card: rates.Card, device: str) -> list[str]:
    """One row of the table."""
    try:
        measured = _least_seconds(step, device)
    except torch.OutOfMemoryError:
        return [step.describe(), "out of memory", "", ""]
    kept = fa.kept_share() if step.grad_noise else None
    estimated = steps.fastalign(step, card, kept or rates.KEPT_SHARE).seconds
    name = step.describe() + (f", keeps {kept:.1%}" if kept else "")
    return [name, milliseconds(measured), milliseconds(estimated), f"{measured / estimated:.2f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimate.measure", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses at tiny sizes"
    )
    device = parser.parse_args(arguments).device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu rehearses without one")
    if device == "cuda":
        card, chosen = this_card(), list(STEPS)
    else:
        print("A rehearsal: the times are this CPU's, so the ratios mean nothing.")
        card = rates.H100
        tiny = (
            x._replace(
                tokens=24, hidden=min(x.hidden, 16), teacher=min(x.teacher, 24), vocabulary=999
            )
            for x in STEPS
        )
        chosen = list(dict.fromkeys(tiny))
    print(f"{card.name}: {card.flops / 1e12:,.0f} TFLOP/s, {card.bytes / 1e9:,.0f} GB/s\n")
    rows = [["Tokens, H, V", "Measured, ms", "Estimate, ms", "Ratio"]]
    try:
        for step in chosen:
            rows.append(compare(step, card, device))
    finally:  # a run that is cut short still shows what it has
        print(markdown_table(rows))


if __name__ == "__main__":
    main()
