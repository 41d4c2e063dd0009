"""Per-token weights for the policy losses' `weights=`. Multiply them to use several.

Each takes `[B, T]` tensors and a `mask` whose 0 leaves a position out, and returns float `[B, T]`
weights that are 0 there and have no gradient.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastalign.arguments import check_choice, check_number, scalar
from fastalign.objectives.policy import ratio
from fastalign.sequences import Sequences
from fastalign.signals.inputs import counted, locate, per_sequence, per_token, real, result
from fastalign.signals.sample import Sample

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def sampler_correction(
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    mask: Tensor,
    *,
    level: str = "sequence",
    mode: str = "mask",
    min_weight: float | None = None,
    max_weight: float | None = 3.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`π_old / π_sampler`, which corrects for an inference engine's different numerics.

    Args:
        old_logprobs: The trainer's own log-probs of the samples, at the sampler's parameters.
        sampler_logprobs: The engine's. NaN marks a token that it did not score, whose ratio is 1.
        level: "token", or "sequence" for the product of a sequence's ratios.
        mode: "mask" gives a weight outside the bounds 0, and "truncate" gives it the bound.
        min_weight, max_weight: The bounds; None for none.
        cu_seqlens: Offsets of packed sequences.
    """
    check_choice("level", level, ("token", "sequence"))
    check_choice("mode", mode, ("mask", "truncate"))
    low = 0.0 if min_weight is None else check_number("min_weight", min_weight, at_least=0)
    high = math.inf if max_weight is None else check_number("max_weight", max_weight, above=low)
    sequences = locate(mask, cu_seqlens)
    log_weights = _log_ratio(sequences, "old_logprobs", old_logprobs, sampler_logprobs)
    if level == "sequence":
        log_weights = sequences.spread(sequences.sum(log_weights))
    weights = ratio(log_weights)
    if mode == "truncate":
        one = weights.new_ones(())  # clamp would compile for each float
        return result(sequences, weights.clamp(one * low, one * high))
    return result(
        sequences, torch.where((weights < scalar(low)) | (weights > scalar(high)), 0, weights)
    )


def high_entropy_mask(
    entropy: Tensor, mask: Tensor, *, top: float = 0.2, process_group: ProcessGroup | None = None
) -> Tensor:
    """1 for the share `top` of the live tokens with the highest entropy (arXiv 2506.01939).

    These are the tokens at or above the `1 − top` quantile. `process_group` takes it over the
    tokens of its ranks, which must all make the call.
    """
    top = check_number("top", top, above=0, at_most=1)
    entropy = real("entropy", entropy)
    entropy, live = counted(mask, "entropy", entropy)
    lower, upper, share = Sample(entropy, live, process_group).around_quantile(1 - top)
    keep = (entropy >= lower.lerp(upper, share)).to(entropy.dtype)
    return torch.where(live, torch.where(entropy.isnan(), entropy, keep), 0)


def off_policy_mask(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    threshold: float,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V3.2's mask: 0 where the advantage is negative and the sequence has drifted.

    Args:
        logprobs: Of the current policy.
        sampler_logprobs: Of whatever drew the samples. NaN marks a token that it did not score.
        advantages: `[B]` or `[B, T]`.
        threshold: A sequence has drifted if its mean `log π_sampler − log π` is above this.
        cu_seqlens: Offsets of packed sequences.
    """
    threshold = check_number("threshold", threshold, at_least=0)
    sequences = locate(mask, cu_seqlens)
    drift = -sequences.mean(_log_ratio(sequences, "logprobs", logprobs, sampler_logprobs))
    read = per_token if real("advantages", advantages).shape == mask.shape else per_sequence
    advantages = read(sequences, "advantages", advantages)
    dropped = (advantages < 0) & (sequences.spread(drift) > scalar(threshold))
    return result(sequences, (~dropped).to(drift.dtype))


def _log_ratio(
    sequences: Sequences, name: str, logprobs: Tensor, sampler_logprobs: Tensor
) -> Tensor:
    sampler = per_token(sequences, "sampler_logprobs", sampler_logprobs)
    return torch.where(sampler.isnan(), 0, per_token(sequences, name, logprobs) - sampler)
