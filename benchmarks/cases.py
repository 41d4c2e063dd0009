"""The shapes that are measured, and their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")

Loss = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    """One forward and backward. DPO includes the reference model's forward.

    Attributes:
        loss: "dpo", "grpo", "logprobs" for a weighted sum of per-token log-probs, or one of
            `DIVERGENCES`, for which the reference model is the teacher.
        live: The share of each sequence that carries loss.
        hidden: H, or 0 to start from logits.
        head: "trains", "frozen", or "strided" for one that trains and is stored transposed.
        idle: The share of sequences whose advantage is 0.
        threads: 0 for all.
        instruction_set: The cpu backend's; empty for the best.
        backend: fastalign's; empty for "cpu" on a CPU and "triton" on a GPU.
        peers: The contenders besides fastalign; None for all that apply.
        text: "chat" or "maths" for a real model's activations on that text; else random ones.
        activations: The file that holds those, once they are made.
        teacher_hidden: The teacher's H, if it is not the student's.
    """

    name: str
    loss: str
    batch: int
    length: int
    live: float
    hidden: int
    vocabulary: int
    dtype: str = "bfloat16"
    head: str = "trains"
    idle: float = 0.0
    threads: int = 0
    instruction_set: str = ""
    backend: str = ""
    peers: tuple[str, ...] | None = None
    text: str = ""
    activations: str = ""
    teacher_hidden: int = 0

    @property
    def live_tokens(self) -> int:
        return self.batch * round(self.length * self.live)

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def describe(self) -> str:
        width = f"H {self.hidden:,}" if self.hidden else "logits"
        width += f" and {self.teacher_hidden:,}" if self.teacher_hidden else ""
        live = f"{self.live:.0%} live" if self.live >= 0.1 else f"{self.live_tokens} live"
        return (
            f"{self.batch} × {self.length:,}, {live}, {width}, V {self.vocabulary:,}, {self.dtype}"
        )


_CHAT = Case("dpo-chat", "dpo", 8, 256, 0.25, 896, 151_936)
_LONG = Case("grpo-long", "grpo", 8, 512, 0.75, 896, 151_936)
_COMPILED = ("compiled",)
_REAL_PEERS = ("fastalign-shortlist", "compiled", "compiled-huge-pages")
_REAL = Case("", "grpo", 24, 128, 1.0, 960, 49_152, peers=_REAL_PEERS)
_REAL_CASES = [
    replace(
        _REAL,
        name="real-dpo-chat",
        loss="dpo",
        batch=8,
        length=64,
        text="chat",
    ),
    replace(_REAL, name="real-grpo-maths", text="maths"),
    replace(_REAL, name="real-grpo-chat", text="chat"),
    replace(_REAL, name="real-grpo-frozen", text="maths", head="frozen"),
]


def _variant(base: Case, name: str, peers: tuple[str, ...], **changes: object) -> Case:
    return replace(base, name=name, peers=peers, **changes)  # type: ignore[arg-type]


def _sweep(base: Case, lengths: tuple[int, ...], peers: tuple[str, ...]) -> list[Case]:
    return [_variant(base, f"tokens-{base.batch * n}", peers, length=n) for n in lengths]


def _distillation(base: Case) -> list[Case]:
    real = Case("real-forward-kl", "forward_kl", 4, 256, 1.0, 576, 49_152, text="chat")
    kinds = [replace(base, name=kind.replace("_", "-"), loss=kind) for kind in DIVERGENCES]
    return [*kinds, replace(real, teacher_hidden=960)]


_CPU = {
    "main": [
        _CHAT,
        Case("dpo-unmasked", "dpo", 4, 512, 1.0, 2048, 49_152),
        replace(_CHAT, name="dpo-frozen", head="frozen"),
        Case("dpo-float32", "dpo", 8, 256, 0.25, 576, 49_152, "float32"),
        _LONG,
        Case("dpo-logits", "dpo", 4, 256, 1.0, 0, 151_936),
    ],
    "real": _REAL_CASES,
    "shapes": [
        _variant(_CHAT, "odd-sizes", _COMPILED, length=252, hidden=897, vocabulary=50_257),
        _variant(_CHAT, "ten-tokens", _COMPILED, batch=2, live=5 / 256),
        _variant(_CHAT, "strided-head", _COMPILED, head="strided"),
        _variant(_CHAT, "one-thread", _COMPILED, threads=1),
        _variant(_CHAT, "avx2-only", (), instruction_set="avx2"),
        _variant(_CHAT, "ten-times", (), length=2560),
        _variant(_LONG, "grpo-half-idle", (), idle=0.5),
        Case("tiny", "dpo", 2, 4, 1.0, 16, 64, peers=("naive", "compiled")),
        Case("tiny-logits", "dpo", 2, 4, 1.0, 0, 64, peers=("naive", "compiled")),
    ],
    "distillation": _distillation(Case("", "", 4, 256, 1.0, 896, 49_152)),
    "tokens": _sweep(_CHAT, (64, 128, 512), ("naive", "compiled", "liger", "trl")),
}

_CHAT_7B = Case("dpo-chat", "dpo", 8, 2048, 0.25, 4096, 128_256)
_GPU = {
    "main": [
        _CHAT_7B,
        Case("dpo-unmasked", "dpo", 4, 2048, 1.0, 4096, 128_256),
        replace(_CHAT_7B, name="dpo-frozen", head="frozen"),
        Case("grpo-long", "grpo", 8, 2048, 0.75, 3584, 152_064),
        Case("dpo-logits", "dpo", 4, 2048, 1.0, 0, 128_256),
        # The shape for which Liger publishes its H100 figure.
        Case("logprobs", "logprobs", 4, 2048, 1.0, 4096, 131_072),
    ],
    "real": _REAL_CASES,
    "shapes": [
        _variant(_CHAT_7B, "odd-sizes", _COMPILED, length=2044, vocabulary=50_257),
        Case("grpo-half-idle", "grpo", 8, 2048, 0.75, 3584, 152_064, idle=0.5, peers=()),
        *_CPU["shapes"][-2:],
    ],
    "distillation": _distillation(Case("", "", 4, 2048, 1.0, 4096, 128_256)),
    "tokens": _sweep(_CHAT_7B, (512, 1024, 4096), ("naive", "compiled", "liger", "trl")),
}


def groups(device: str) -> dict[str, list[Case]]:
    """The cases for a kind of device, by group."""
    return _CPU if device == "cpu" else _GPU


class Inputs(NamedTuple):
    """For a case that starts from logits, those stand in `hidden`, and the weights are None."""

    hidden: Tensor
    weight: Tensor | None
    reference_hidden: Tensor
    reference_weight: Tensor | None
    labels: Tensor
    advantages: Tensor

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in (self.hidden, self.weight) if x is not None and x.requires_grad]


def make_inputs(case: Case, device: str, widened: bool = False) -> Inputs:
    """The same values in every process; with `widened`, they are held in float32.

    Random logits have unit variance: with sharper ones, the peers' own rounding would hide whether
    they compute the same loss.
    """
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    held = torch.float32 if widened else dtype
    shape = (case.batch, case.length)
    hidden = _normal(case.batch * case.length, case.hidden or case.vocabulary, dtype, device)
    hidden = hidden.view(*shape, -1).to(held).detach()
    weight = None
    if case.hidden:
        weight = _normal(case.vocabulary, case.hidden, dtype, device).mul_(case.hidden**-0.5)
        weight = weight.to(held)
        if case.head == "strided":
            weight = weight.T.contiguous().T
    if case.text:
        real_hidden, real_weight, real_labels, *teacher = torch.load(
            case.activations, map_location=device
        )
        hidden = real_hidden[: case.live_tokens].view(*shape, -1).to(held, copy=True)
        weight = real_weight.to(held)
    has_reference = case.loss == "dpo"
    reference_hidden = (
        (hidden.to(dtype) * (0.99 if case.text else 0.9)).to(held) if has_reference else hidden
    )
    reference_weight = weight.clone() if has_reference and weight is not None else weight
    if case.loss in DIVERGENCES:
        if not case.text:
            size = case.teacher_hidden or case.hidden
            teacher = [_normal(n, size, dtype, device) for n in (case.live_tokens, case.vocabulary)]
            teacher[1] *= size**-0.5
        reference_hidden = teacher[0][: case.live_tokens].view(*shape, -1).to(held)
        reference_weight = teacher[1].to(held)

    # Each sequence is a prompt, a completion, then padding.
    live = case.live_tokens // case.batch
    offset = torch.arange(case.length) - torch.randint(case.length - live + 1, (case.batch, 1))
    labels = torch.randint(case.vocabulary, shape).masked_fill(
        (offset < 0) | (offset >= live), -100
    )
    advantages = 0.5 + torch.randn(case.batch)
    if case.text:
        labels, advantages = real_labels[: case.live_tokens].view(shape), advantages - 0.5
    advantages[: round(case.batch * case.idle)] = 0

    if weight is not None:
        weight.requires_grad_(case.head != "frozen")
    tensors = (hidden.requires_grad_(), weight, reference_hidden, reference_weight)
    return Inputs(*tensors, labels.to(device), advantages.to(device))


def _normal(rows: int, columns: int, dtype: torch.dtype, device: str) -> Tensor:
    """Rows are windows into one pool of samples, which is many times faster than drawing all."""
    windows = torch.randn(2**20 + columns).to(device, dtype).unfold(0, columns, 1)
    return windows.index_select(0, torch.randint(2**20, (rows,)).to(device))
