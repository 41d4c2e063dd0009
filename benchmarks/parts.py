"""What two parts cost or buy on their own: the fused epilogues, and a shortlist's notes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastalign as fa
from benchmarks.cases import Case, make_inputs
from benchmarks.contenders import OWN_BACKENDS
from benchmarks.meters import least_seconds

_SHAPES = ((8, 256), (64, 4096))
# A fused epilogue is its kernel and one sum.
_FUSED_LAUNCHES = 2


class Launches(TorchDispatchMode):
    """Counts the operations that compute something. On a GPU each is at least one launch."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fastalign":
            self.count += _FUSED_LAUNCHES
        elif not op.is_view and "empty" not in op.name():
            self.count += 1
        return op(*args, **(kwargs or {}))


def _step(loss: Callable[..., fa.LossOutput], logprobs: torch.Tensor, fused: bool) -> None:
    backend = OWN_BACKENDS[logprobs.device.type] if fused else "torch"
    torch.autograd.grad(loss(logprobs, backend=backend).loss, logprobs)


def measure_epilogues(device: str) -> list[dict[str, Any]]:
    """Forward + backward from log-probs, with the metrics: fused, and as the plain objective."""
    found = []
    for shape in _SHAPES:
        logprobs, old, reference = (-torch.rand(shape, device=device) for _ in range(3))
        labels, gains = torch.zeros_like(old, dtype=torch.long), torch.randn_like(old[:, 0])
        off_policy: dict[str, Any] = {"labels": labels, "advantages": gains, "old_logprobs": old}
        losses: dict[str, Callable[..., fa.LossOutput]] = {
            "DPO": functools.partial(fa.dpo_loss, labels=labels, reference=reference),
            "GRPO with KL": functools.partial(
                fa.grpo_loss, **off_policy, reference=reference, kl_coef=0.1
            ),
            "IS reshape": functools.partial(fa.is_reshape_loss, **off_policy),
        }
        for name, loss in losses.items():
            steps = {
                way: functools.partial(_step, loss, logprobs.requires_grad_(), way == "fused")
                for way in ("fused", "plain")
            }
            launches = {}
            for way, step in steps.items():
                step()
                with Launches() as counter:
                    step()
                launches[way] = counter.count
            times = least_seconds(steps, device, rounds=15, repeats=5)
            found.append({"loss": name, "shape": shape, "seconds": times, "launches": launches})
    return found


def measure_noting(device: str) -> list[dict[str, Any]]:
    """Forward alone: with no gradient, with the default cache, and noting for a shortlist."""
    found = []
    for tokens in (512, 3072):
        inputs = make_inputs(Case("noting", "logprobs", 1, tokens, 1.0, 960, 49_152), device)

        def forward(mode: Any, inputs: Any = inputs, **options: Any) -> None:
            with mode():
                fa.token_logprobs(
                    fa.LazyLogits(inputs.hidden, inputs.weight, **options),
                    inputs.labels,
                    backend=OWN_BACKENDS[device],
                )

        steps = {
            "no_grad": functools.partial(forward, torch.no_grad),
            "exact": functools.partial(forward, torch.enable_grad),
            "noting": functools.partial(forward, torch.enable_grad, grad_noise=0.01),
        }
        found.append(
            {"tokens": tokens, "seconds": least_seconds(steps, device, 12_288 // tokens + 2, 1)}
        )
    return found
