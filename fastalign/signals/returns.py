"""PPO's signals for each token: the KL-shaped reward, and GAE."""

from __future__ import annotations

import torch
from torch import Tensor

from fastalign.arguments import check_choice, check_number, readable, scalar
from fastalign.objectives.policy import KL_ESTIMATORS, kl
from fastalign.sequences import Sequences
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
    return result(sequences, _at_last(sequences, "scores", scores) - kl_coef * divergence)


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    cu_seqlens: Tensor | None = None,
    final_values: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (arXiv 1506.02438): `Aₜ = δₜ + gamma · lam · Aₜ₊₁`.

    `δₜ = rₜ + gamma · Vₜ₊₁ − Vₜ`. "Next" is the next live token, so a tool's output in the middle
    of a sequence is stepped over. After the last one the value is `final_values`, or 0.

    Args:
        rewards: `[B, T]`.
        values: `[B, T]`: `values[t]` is the value of the state in which token `t` was drawn.
        mask: `[B, T]`; 0 leaves a position out.
        cu_seqlens: Offsets of packed sequences.
        final_values: `[B]`: the value of the state after each sequence's last live token, for a
            completion that was cut off; 0 for one that ended.

    Returns:
        The advantages and the returns `A + V`, each `[B, T]`, with 0 where the mask is.
    """
    gamma = scalar(check_number("gamma", gamma, at_least=0, at_most=1))
    decay = gamma * check_number("lam", lam, at_least=0, at_most=1)
    sequences = locate(mask, cu_seqlens)
    summed = per_token(sequences, "rewards", rewards)
    values = per_token(sequences, "values", values)
    if final_values is not None:
        summed = summed + gamma * _at_last(sequences, "final_values", final_values)

    # With the live tokens moved to the front, in order, the next one is always one place on.
    order = (~sequences.live).to(torch.uint8).argsort(stable=True)
    owner = sequences.spread(torch.arange(sequences.count, dtype=torch.int32, device=order.device))
    owner = torch.where(sequences.live, owner, -1)[order]
    summed = (summed - values)[order]

    def add_ahead(x: Tensor, step: int, factor: float) -> None:
        summed[:-step] += torch.where(owner[step:] == owner[:-step], x[step:], 0).mul_(factor)

    add_ahead(values[order], 1, gamma)
    # A scan by doubling: after each pass a token has summed twice as many of its discounted δ.
    step, longest = 1, sequences.longest()
    if isinstance(longest, Tensor):
        longest = int(longest) if readable(longest) else len(order)
    while step < longest:
        add_ahead(summed, step, decay)
        step, decay = 2 * step, decay * decay
    advantages = torch.empty_like(summed).index_put_((order,), summed)
    return result(sequences, advantages), result(sequences, advantages + values)


def _at_last(sequences: Sequences, name: str, values: Tensor) -> Tensor:
    """`[N]`: each sequence's value at its last live token, and 0 at its other live ones."""
    exact = torch.float32 if len(sequences.live) <= 2**24 else torch.float64
    live_so_far = sequences.lengths(exact).long().cumsum(0)
    is_last = sequences.live.cumsum(0) == sequences.spread(live_so_far)
    return torch.where(is_last, per_sequence(sequences, name, values), 0)
