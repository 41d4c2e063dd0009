"""The peers of a divergence from a teacher, and what a few ids cost beside the plain calls."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import fastalign as fa
from benchmarks.cases import Case, Inputs, Loss, make_inputs
from benchmarks.meters import least_seconds

#: Each kind's `beta`, as TRL and Liger call it.
BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}
_TOP_K = 64


def _flat(inputs: Inputs) -> tuple[Any, ...]:
    """Each model's hidden states and head. Every position of these cases is live."""
    student, teacher = inputs.hidden.flatten(0, 1), inputs.reference_hidden.flatten(0, 1)
    return student, inputs.weight, teacher, inputs.reference_weight


def _whole_logits(kind: str, form: str, *tensors: Tensor) -> Tensor:
    z, t = ((hidden @ head.T).float() for hidden, head in (tensors[:2], tensors[2:]))
    if form == "logsumexp":
        log_q, log_p = (x - x.logsumexp(1, keepdim=True) for x in (z, t))
    else:
        log_q, log_p = z.log_softmax(1), t.log_softmax(1)
    if kind == "jsd":
        p, q = log_p.exp(), log_q.exp()
        log_m = ((p + q) / 2).clamp(min=1e-37).log()
        return (p * (log_p - log_m) + q * (log_q - log_m)).sum(1).mean() / 2
    first, second = (log_p, log_q) if kind == "forward_kl" else (log_q, log_p)
    return (first.exp() * (first - second)).sum(1).mean()


def naive(case: Case, inputs: Inputs, _: None) -> Loss:
    return lambda: _whole_logits(case.loss, "log_softmax", *_flat(inputs))


def compiled(case: Case, inputs: Inputs, form: str) -> Loss:
    function = torch.compile(_whole_logits, fullgraph=True, dynamic=False)
    return lambda: function(case.loss, form, *_flat(inputs))


def trl(case: Case, inputs: Inputs, _: None) -> Loss:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def loss() -> Tensor:
        hidden, weight, *teacher = _flat(inputs)
        arguments = (hidden, weight, None, *teacher, None, BETAS[case.loss])
        return ChunkedDivergenceFunction.apply(*arguments)[0].mean()

    return loss


def liger(case: Case, inputs: Inputs, chunk: int) -> Loss:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    module = LigerFusedLinearJSDLoss(0.0, 1.0, BETAS[case.loss], chunk_size=chunk)
    return lambda: module(*_flat(inputs), inputs.labels.flatten())


def measure_sparse(device: str, backend: str) -> list[dict[str, Any]]:
    """Forward + backward of each call that takes K ids a token, and of its plain counterpart."""
    inputs = make_inputs(Case("sparse", "forward_kl", 4, 256, 1.0, 896, 49_152), device)
    assert inputs.weight is not None
    assert inputs.reference_weight is not None
    head = functools.partial(fa.LazyLogits, inputs.hidden, inputs.weight)
    teacher = fa.LazyLogits(inputs.reference_hidden, inputs.reference_weight)
    top = fa.token_stats(teacher, inputs.labels, outputs=(), return_top_k=_TOP_K).top_k
    assert top is not None
    common: dict[str, Any] = {"labels": top.ids[..., 0].long(), "backend": backend}
    losses = {
        "TopK": lambda: fa.distill_loss(head(), teacher=top, **common).loss,
        "sft_loss": lambda: fa.sft_loss(head(), **common).loss,
        "support": lambda: fa.token_logprobs(head(), support=top.ids, **common).sum(),
        "token_logprobs": lambda: fa.token_logprobs(head(), **common).sum(),
    }

    def step(loss: Loss) -> None:
        torch.autograd.grad(loss(), inputs.leaves)

    steps = {name: functools.partial(step, loss) for name, loss in losses.items()}
    times = least_seconds(steps, device, rounds=5, repeats=1)
    return [
        {"call": call, "beside": plain, "seconds": times[call], "plain_seconds": times[plain]}
        for call, plain in (("TopK", "sft_loss"), ("support", "token_logprobs"))
    ]
