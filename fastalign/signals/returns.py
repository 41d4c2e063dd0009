"""PPO's signals for each token: the KL-shaped reward, and GAE."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastalign.arguments import check_choice, check_number
from fastalign.objectives.policy import KL_ESTIMATORS, kl
from fastalign.signals.inputs import locate, per_sequence, per_token, result


def kl_shaped_rewards(
    scores: Tensor,
    logprobs: Tensor,
    reference: Tensor,
    mask: Tensor,
    *,
    kl_coef: float,
    kl_estimator: str = "k1",
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`−kl_coef · KL` at every live token, plus the sequence's score at its last one.

    Args:
        scores: `[B]`.
        logprobs, reference: `[B, T]` log-probs of the sampling policy and of the reference.
        mask: `[B, T]`; 0 leaves a position out.
        kl_estimator: "k1", "k2" or "k3".
        cu_seqlens: Offsets of packed sequences.

    Returns:
        `[B, T]`, with 0 where the mask is.
    """
    kl_coef = check_number("kl_coef", kl_coef, at_least=0)
    check_choice("kl_estimator", kl_estimator, KL_ESTIMATORS)
    sequences = locate(mask, cu_seqlens)
    logprobs = per_token(sequences, "logprobs", logprobs)
    divergence = kl(logprobs, per_token(sequences, "reference", reference), kl_estimator)
    live_so_far = sequences.lengths(torch.float32).long().cumsum(0)
    is_last = sequences.live.cumsum(0) == sequences.spread(live_so_far)
    rewards = torch.where(is_last, per_sequence(sequences, "scores", scores), 0)
    return result(sequences, rewards - kl_coef * divergence)


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (arXiv 1506.02438): `Aₜ = δₜ + gamma · lam · Aₜ₊₁`.

    `δₜ = rₜ + gamma · Vₜ₊₁ − Vₜ`. "Next" is the next live token, so a tool's output in the middle
    of a sequence is stepped over. After the last one the value is 0.

    Args:
        rewards: `[B, T]`.
        values: `[B, T]`: `values[t]` is the value of the state in which token `t` was drawn.
        mask: `[B, T]`; 0 leaves a position out.
        cu_seqlens: Offsets of packed sequences.

    Returns:
        The advantages and the returns `A + V`, each `[B, T]`, with 0 where the mask is.
    """
    gamma = check_number("gamma", gamma, at_least=0, at_most=1)
    decay = gamma * check_number("lam", lam, at_least=0, at_most=1)
    sequences = locate(mask, cu_seqlens)
    rewards = per_token(sequences, "rewards", rewards)
    values = per_token(sequences, "values", values)

    # With the live tokens moved to the front, in order, the next one is always one place on.
    order = (~sequences.live).to(torch.uint8).argsort(stable=True)
    owner = sequences.spread(torch.arange(sequences.count, device=order.device))
    owner = torch.where(sequences.live, owner, -1)[order]

    def ahead(x: Tensor, step: int) -> Tensor:
        shifted = torch.where(owner[step:] == owner[:-step], x[step:], 0)
        return pad(shifted, (0, x.shape[0] - shifted.shape[0]))

    # A scan by doubling: after each pass a token has summed twice as many of its discounted δ.
    summed = (rewards - values)[order] + gamma * ahead(values[order], 1)
    step, longest = 1, mask.numel() if cu_seqlens is not None or not mask.ndim else mask.shape[-1]
    while step < longest:
        summed = summed + decay**step * ahead(summed, step)
        step *= 2
    advantages = torch.empty_like(summed).index_put_((order,), summed)
    return result(sequences, advantages), result(sequences, advantages + values)
