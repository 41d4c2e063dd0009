"""A stand-in for `verl.utils.kernel.linear_cross_entropy.linear_cross_entropy` (verl 0.9)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastalign import LazyLogits, token_stats
from fastalign.arguments import INTEGER_DTYPES, check_choice, check_tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probs of `labels` and the entropy of `softmax(hidden @ weight.T / temperature)`.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`, or this rank's rows of it.
        labels: One for each hidden state, already shifted. A label of -100 gives a log-prob of 0.
        temperature: Divides the logits.
        reduction: "none", "sum" or "mean" (over every position), of the log-probs only.
        dist_process_group: The group over which the vocabulary is split. As in verl, the ranks'
            gradients of `hidden` must then be summed, which Megatron's sequence-parallel gather
            does in its backward.

    Returns:
        The log-probs (not negated) and the entropy, flattened, float32 and differentiable.
    """
    if isinstance(reduction, str):
        reduction = reduction.lower()
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    check_tensor("hidden", hidden)
    check_tensor("labels", labels, INTEGER_DTYPES)
    if hidden.ndim < 2 or hidden.shape[:-1].numel() != labels.numel():
        raise ValueError(
            f"hidden has shape {list(hidden.shape)} and labels {list(labels.shape)}; expected "
            "[..., H] and one label for each hidden state."
        )
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    if dist_process_group is not None:
        hidden = _ShareOfGradient.apply(hidden, dist.get_world_size(dist_process_group))
    # verl reports the entropy of every position, so a position without a label stays live.
    unlabelled = labels == -100
    stats = token_stats(
        LazyLogits(hidden, weight, process_group=dist_process_group),
        labels.masked_fill(unlabelled, 0),
        temperature=temperature,
    )
    assert stats.entropy is not None
    logprobs = stats.logprobs.masked_fill(unlabelled, 0)
    if reduction != "none":
        logprobs = logprobs.sum() / (max(len(labels), 1) if reduction == "mean" else 1)
    return logprobs, stats.entropy


class _ShareOfGradient(torch.autograd.Function):
    """The primitive gives every rank the whole gradient, and verl's caller adds up the ranks'."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.ranks, None
