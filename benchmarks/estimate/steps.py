"""The steps that are estimated, as fastalign schedules them and with whole logits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastalign as fa
from benchmarks.estimate import work
from benchmarks.estimate.rates import KEPT_SHARE, Card
from benchmarks.estimate.recording import Recorder, offers, pretending
from benchmarks.estimate.timeline import Estimate, estimate
from benchmarks.estimate.work import Work

_PASS = Work("pass", "pass")


class Step(NamedTuple):
    """`token_logprobs` and its backward, in bfloat16, with every token live.

    Attributes:
        hidden: H, or 0 to start from logits.
        teacher: The H of a teacher's head. With one, the step is the forward KL to it.
    """

    tokens: int
    hidden: int
    vocabulary: int
    frozen: bool = False
    cache_bytes: str | None = None
    grad_noise: float = 0.0
    teacher: int = 0

    def describe(self) -> str:
        parts = (
            f"{self.tokens:,}, {f'{self.hidden:,}' if self.hidden else 'logits'}",
            f"{self.vocabulary:,}",
            self.frozen and "frozen",
            self.cache_bytes and f'`cache_bytes="{self.cache_bytes}"`',
            self.grad_noise and "`grad_noise`",
            self.teacher and f"forward KL to H {self.teacher:,}",
        )
        return ", ".join(part for part in parts if isinstance(part, str))


STEPS = (
    Step(8192, 4096, 131_072),
    Step(8192, 4096, 131_072, cache_bytes="auto"),
    Step(8192, 4096, 131_072, grad_noise=0.01),
    Step(8192, 4096, 131_072, frozen=True),
    Step(65_536, 4096, 151_936),
    Step(65_536, 4096, 151_936, frozen=True),
    Step(512, 896, 151_936),
    Step(8192, 0, 131_072),
    Step(8192, 2048, 131_072, teacher=4096),
)


def _meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def record(step: Step, card: Card, offer: str, kept_share: float = KEPT_SHARE) -> list[Work]:
    """What the `triton` backend does for `step`, when it multiplies in the way called `offer`."""
    recorder = Recorder()
    labels = recorder.known(torch.arange(step.tokens)[None] * 7919 % step.vocabulary)
    upstream = recorder.known(torch.ones(1, step.tokens))
    leaves = [_meta(1, step.tokens, step.hidden or step.vocabulary).requires_grad_()]
    weight = _meta(step.vocabulary, step.hidden)
    if step.hidden and not step.frozen:
        leaves.append(weight.requires_grad_())
    head: dict[str, Any] = {"cache_bytes": step.cache_bytes, "grad_noise": step.grad_noise}
    theirs = _meta(1, step.tokens, step.teacher), _meta(step.vocabulary, step.teacher)
    with pretending(card, offer, step.hidden, kept_share, recorder):
        recorder.schedule.append(_PASS)
        source = fa.LazyLogits(leaves[0], weight, **head) if step.hidden else leaves[0]
        if step.teacher:
            values = fa.token_divergence(source, labels, fa.LazyLogits(*theirs), backend="triton")
        else:
            values = fa.token_logprobs(source, labels, backend="triton")
        recorder.schedule.append(_PASS)
        torch.autograd.grad(values, leaves, upstream)
    return recorder.schedule


@functools.cache
def fastest_offer(card: Card, size: int) -> str:
    """As on a card, one choice serves a head at every batch size, and a sample decides it."""
    names, sample = list(offers(card, size)), Step(4096, size, 32_768)
    if not size:
        return names[0]
    return min(names, key=lambda name: estimate(record(sample, card, name), card).busy_seconds)


def fastalign(step: Step, card: Card, kept_share: float = KEPT_SHARE) -> Estimate:
    return estimate(record(step, card, fastest_offer(card, step.hidden), kept_share), card)


def whole_logits(step: Step, card: Card) -> Estimate:
    """Compiled PyTorch at its best: it reads the logits once in each pass, and writes `G` once."""
    hidden, weight = _meta(step.tokens, step.hidden), _meta(step.vocabulary, step.hidden)
    logits = _meta(step.tokens, step.vocabulary)
    read = logits.nbytes * (2 if step.teacher else 1)
    forward = [Work("log-softmax", "launch", bytes=read, kernels=1)]
    backward = [Work("gradient", "launch", bytes=read + logits.nbytes, kernels=1)]
    if step.teacher:
        theirs = _meta(step.tokens, step.teacher), _meta(step.teacher, step.vocabulary)
        forward.insert(0, work.of_matmul("mm", *theirs, logits, adds=False))
    if step.hidden:
        forward.insert(0, work.of_matmul("mm", hidden, weight.T, logits, adds=False))
        backward.append(work.of_matmul("mm", logits, weight, hidden, adds=False))
        if not step.frozen:
            backward.append(work.of_matmul("mm", logits.T, hidden, weight, adds=False))
    return estimate([_PASS, *forward, _PASS, *backward], card)
