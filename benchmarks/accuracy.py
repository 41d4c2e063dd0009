"""Each contender's error against float64, on a real model's activations."""

from __future__ import annotations

import torch
from torch import Tensor

import fastalign as fa
from benchmarks import contenders, real_model
from benchmarks.contenders import CONTENDERS, Scorer

TOKENS = 1024


def _run(scorer: Scorer, hidden: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    """The log-probs and both gradients, for an upstream gradient that differs by token."""
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    upstream = torch.randn(len(labels), generator=torch.Generator().manual_seed(0))
    logprobs = scorer(hidden, weight, labels)
    gradients = torch.autograd.grad(logprobs, (hidden, weight), upstream.to(logprobs))
    return [x.detach().double() for x in (logprobs, *gradients)]


def exact_results(hidden: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    """What `errors` compares with."""

    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return -torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="none")

    return _run(scorer, hidden.double(), weight.double(), labels)


def errors(scorer: Scorer, inputs: tuple[Tensor, ...], exact: list[Tensor]) -> dict[str, float]:
    """The worst absolute error of a log-prob, and relative errors of the gradients."""
    logprobs, dh, dw = (a - b for a, b in zip(_run(scorer, *inputs), exact, strict=True))
    return {
        "worst_logprob": logprobs.abs().max().item(),
        "hidden_grad": (dh.norm() / exact[1].norm()).item(),
        "worst_hidden_row": (dh.norm(dim=1) / exact[1].norm(dim=1)).max().item(),
        "weight_grad": (dw.norm() / exact[2].norm()).item(),
    }


def _liger_scorer(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The chunked log-probs inside Liger's fused policy losses."""
    from liger_kernel.chunked_loss.fused_linear_ppo import LigerFusedLinearPPOBase

    return LigerFusedLinearPPOBase.chunk_forward(hidden[None], weight, labels[None])[0]


def measure_accuracy(device: str) -> dict[str, dict[str, float]]:
    """`errors` by contender."""
    inputs = real_model.activations(TOKENS, device)
    exact = exact_results(*inputs)
    scorers = {
        "fastalign": lambda: (
            lambda h, w, labels: fa.token_logprobs(
                fa.LazyLogits(h, w), labels, backend=contenders.OWN_BACKENDS[device]
            )
        ),
        "naive": lambda: contenders.naive_logprobs,
        "compiled": lambda: contenders.compiled_scorer("cross_entropy"),
        "liger": lambda: _liger_scorer,
        "trl": lambda: contenders.trl_scorer(32768),
        "linear-cross-entropy": lambda: contenders.linear_cross_entropy_scorer(256),
    }
    found = {}
    for name, make in scorers.items():
        try:
            found[name] = errors(make(), inputs, exact)
        except ImportError as error:
            print(f"{CONTENDERS[name].label} is left out: {error}")
    return found
