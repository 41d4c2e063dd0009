"""Supervised fine-tuning."""

from __future__ import annotations

from torch import Tensor
from typing_extensions import Unpack

from fastalign.logprobs.targets import Common
from fastalign.losses.common.batch import Batch, LossOutput, Source, check_normalizer, divide


def sft_loss(
    policy: Source,
    labels: Tensor,
    *,
    normalizer: float | Tensor | None = None,
    **common: Unpack[Common],
) -> LossOutput:
    """Cross-entropy: the mean of `−log p` over the live tokens.

    Args:
        policy: Logits `[..., V]`, a `LazyLogits`, per-token log-probs or a `TokenStats`.
        labels: `[...]`, integers.
        normalizer: Replaces the number of live tokens as the denominator.
        **common: As in `token_logprobs`.

    Returns:
        The loss, and the metrics `nll_loss` (this batch's own mean) and `num_tokens`.
    """
    check_normalizer(normalizer)
    batch = Batch(labels, common, policy)
    total = -batch.stats("policy", policy).logprobs.sum()
    count = batch.sequences.live.sum()
    metrics = {"nll_loss": total.detach() / count.clamp(min=1), "num_tokens": count}
    return LossOutput(divide(total, count, normalizer), metrics)
