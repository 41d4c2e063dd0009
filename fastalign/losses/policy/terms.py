"""From rollouts to a policy-gradient loss and its metrics, fused or in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fastalign.backends.policy_epilogue import PolicyEpilogue, PolicyTerm, Rollouts
from fastalign.losses.common.batch import Batch, LossOutput, divide
from fastalign.losses.common.fused import can_fuse
from fastalign.losses.policy.fused import FUSED_SURROGATES, fused_token_terms
from fastalign.losses.policy.rollouts import Objective
from fastalign.objectives import policy as maths
from fastalign.sequences import Sequences


def policy_loss(
    batch: Batch,
    rollouts: Rollouts,
    objective: Objective,
    normalizer: float | Tensor | None,
    old_logprobs: object,
) -> LossOutput:
    """Applies `objective`. `old_logprobs` is the caller's own argument."""
    metrics: dict[str, Tensor] = {}
    if can_fuse(batch, rollouts.policy, PolicyEpilogue) and objective.surrogate in FUSED_SURROGATES:
        total, terms = fused_token_terms(rollouts, objective, batch.targets.backend)
    else:
        total, terms = _plain_token_terms(batch.sequences, rollouts, objective, metrics)

    if terms.shape[1] == 0:
        terms = terms.new_zeros((terms.shape[0], 1))
    tokens = batch.sequences.live.sum()
    count = denominator(batch, objective.aggregation, tokens)
    _, _, _, kl, entropy, drift, *clips = (terms.sum(1) / tokens.clamp(min=1)).unbind()
    metrics["policy_loss"] = divide(_without_entropy(terms, objective), count, None)
    metrics["num_tokens"] = tokens
    if rollouts.reference is not None:
        metrics["kl"] = kl
    if rollouts.entropy is not None:
        metrics["entropy"] = entropy
    if rollouts.old is not None and not (
        isinstance(old_logprobs, Tensor) and batch.holds_sums(old_logprobs)
    ):
        metrics["approx_kl"] = drift
    if objective.surrogate in ("clipped", "gmpo"):
        per_sequence = objective.level != "token" and not rollouts.per_token_advantages
        metrics.update(_clip_metrics(terms, clips, per_sequence, objective))
    elif objective.surrogate == "reshaped" and objective.log_high < torch.inf:
        metrics["cispo_clip_ratio"] = clips[1]
    return LossOutput(divide(total, count, normalizer), metrics)


def denominator(batch: Batch, aggregation: str, tokens: Tensor) -> int | Tensor:
    """What `aggregation` divides by when there is no `normalizer`. `tokens` counts live ones."""
    if aggregation == "token_mean":
        return tokens
    return batch.sequences.count * (
        batch.sequences.longest() if aggregation == "padded_mean" else 1
    )


def _without_entropy(terms: Tensor, objective: Objective) -> Tensor:
    """The summed surrogate and KL term: what TRL logs as the policy loss."""
    loss, surrogate, lengths, kl, *_ = terms.unbind()
    if objective.regularizers.entropy_coef == 0:
        return loss.sum()
    if objective.regularizers.kl_coef == 0:
        return surrogate.sum()
    kl = kl / lengths.clamp(min=1) if objective.aggregation == "sequence_mean" else kl
    return (surrogate + objective.regularizers.kl_coef * kl).sum()


def _clip_metrics(
    terms: Tensor, means: list[Tensor], per_sequence: bool, objective: Objective
) -> dict[str, Tensor]:
    """TRL's shares: of the tokens, or of the sequences where these are clipped as a whole."""
    lengths, clips = terms[int(PolicyTerm.LENGTH)], terms[int(PolicyTerm.LOW_CLIPS) :]
    filled, shares = lengths > 0, clips / lengths.clamp(min=1)
    if per_sequence and objective.surrogate == "clipped":
        means = list((shares.sum(1) / filled.sum().clamp(min=1)).unbind())
    low, high, dual = means
    metrics = {
        "clip_ratio/low_mean": low,
        "clip_ratio/high_mean": high,
        "clip_ratio/region_mean": low + high,
        "clip_ratio/low_min": torch.where(filled, shares[0], low).min(),
        "clip_ratio/high_max": shares[1].max(),
    }
    if objective.log_dual < torch.inf:
        metrics["clip_ratio/dual_mean"] = dual
    return metrics


def _plain_token_terms(
    sequences: Sequences, rollouts: Rollouts, objective: Objective, metrics: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The summed loss and the `PolicyTerm` rows. Adds to `metrics` what only a variant has."""
    logprobs, extra = rollouts.policy, objective.regularizers
    log_ratio = logprobs - (logprobs.detach() if rollouts.old is None else rollouts.old)
    surrogate, clips = _surrogate(sequences, rollouts, objective, log_ratio, metrics)
    if rollouts.weights is not None:
        surrogate = surrogate * rollouts.weights

    losses, zeros = surrogate, torch.zeros_like(logprobs)
    kl, entropy = zeros, zeros if rollouts.entropy is None else rollouts.entropy
    if rollouts.reference is not None:
        kl = maths.kl(logprobs, rollouts.reference, extra.kl_estimator)
        kl = kl * maths.ratio(log_ratio) if extra.correct_kl else kl
    if extra.kl_coef != 0:
        losses = losses + extra.kl_coef * kl
    if extra.entropy_coef != 0:
        losses = losses - extra.entropy_coef * entropy

    reduce = sequences.mean if objective.aggregation == "sequence_mean" else sequences.sum
    losses = reduce(losses)
    counted = (sequences.live, kl, entropy, 0.5 * log_ratio.detach().square(), *clips)
    rows = [sequences.sum(row.detach().to(logprobs.dtype)) for row in counted]
    return losses.sum(), torch.stack([losses.detach(), reduce(surrogate.detach()), *rows])


def _surrogate(
    sequences: Sequences,
    rollouts: Rollouts,
    objective: Objective,
    log_ratio: Tensor,
    metrics: dict[str, Tensor],
) -> tuple[Tensor, maths.Clips]:
    advantages = rollouts.advantages
    if not rollouts.per_token_advantages:
        advantages = sequences.masked(sequences.spread(advantages))
    low, high, never = objective.log_low, objective.log_high, torch.zeros_like(sequences.live)

    if objective.surrogate == "gmpo":
        return maths.gmpo(log_ratio, advantages, low, high, sequences)
    if objective.surrogate == "vespo":
        k, decay = objective.vespo_k, objective.vespo_lambda
        phi = maths.vespo_weight(log_ratio, advantages, k, decay, sequences)
        filled = (sequences.lengths(phi.dtype) > 0).sum()
        metrics["vespo/phi_seq_mean"] = sequences.mean(phi).sum() / filled.clamp(min=1)
        return maths.reinforce(rollouts.policy, phi * advantages), maths.Clips(never, never, never)

    if objective.level != "token":
        reduce = sequences.mean if objective.level == "mean" else sequences.sum
        log_ratio = sequences.spread(reduce(log_ratio))
    if objective.surrogate == "clipped":
        return maths.ppo(log_ratio, advantages, low, high, objective.log_dual)
    if objective.surrogate == "sapo":
        losses = maths.sapo(log_ratio, advantages, objective.sapo_temperatures)
        return losses, maths.Clips(never, never, never)

    given = rollouts.reshape
    power, log_cap, log_divisor = (objective.power, high, 0.0) if given is None else given.unbind()
    weight = maths.reshaped_weight(log_ratio, power, log_cap, log_divisor)
    clips = maths.Clips(never, (advantages > 0) & (log_ratio > log_cap), never)
    return maths.reinforce(rollouts.policy, weight * advantages), clips
