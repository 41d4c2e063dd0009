"""`dpo_loss`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from fastalign.backends.preference_epilogue import PreferenceEpilogue
from fastalign.logprobs.stats import TokenStats
from fastalign.logprobs.targets import Common
from fastalign.losses.common.batch import Batch, LossOutput, Source, check_normalizer, divide
from fastalign.losses.common.fused import can_fuse
from fastalign.losses.preference.beta import Beta, beta_values, check_beta
from fastalign.losses.preference.dpo_options import DISCOPOP_TAU, F_ALPHA, Variant, parse_variant
from fastalign.losses.preference.fused import run_fused
from fastalign.losses.preference.pairs import (
    Normalizer,
    Reference,
    chosen_nll,
    pair_metrics,
    pair_terms,
    read_reference,
)
from fastalign.objectives.dpo import DPO_TYPES, PairInputs
from fastalign.objectives.dpo_scores import f_divergence_scores, ld_weights, wpo_weights
from fastalign.sequences import Sequences


def dpo_loss(
    policy: Source,
    labels: Tensor,
    reference: Source,
    *,
    beta: Beta = 0.1,
    loss_type: str | Sequence[str] = "sigmoid",
    loss_weights: Sequence[float] | None = None,
    label_smoothing: float = 0.0,
    f_divergence_type: str = "reverse_kl",
    f_alpha_divergence_coef: float = F_ALPHA,
    ld_alpha: float | None = None,
    use_weighting: bool = False,
    discopop_tau: float = DISCOPOP_TAU,
    normalizer: float | Tensor | None = None,
    nll_normalizer: float | Tensor | None = None,
    **common: Unpack[Common],
) -> LossOutput:
    """Direct preference optimization: the mean over pairs of `−log σ(β (chosen − rejected))`.

    `chosen` and `rejected` are a sequence's sums of `log π − log π_ref`. A pair with no live token
    at all adds 0.

    Args:
        policy: Logits `[2 · pairs, T, V]`, a `LazyLogits`, per-token log-probs or a `TokenStats`.
        labels: `[2 · pairs, T]`: the chosen sequences, then the rejected ones in the same order.
        reference: Like `policy`, or `[2 · pairs]` summed log-probs. It gets no gradient.
        beta: A number, a `[pairs]` tensor or a `DynamicBeta`.
        loss_type: "sigmoid", "hinge", "ipo" or "robust", which are fused; "sigmoid_norm",
            "exo_pair", "udpo", "discopop", "nca_pair", "bco_pair", "sppo_hard", "apo_zero",
            "apo_down", "aot", "aot_unpaired" or "sft"; or a list of them, to be added up.
        loss_weights: A weight for each of `loss_type`; 1 by default.
        label_smoothing: The share of labels that are taken to be flipped, below 0.5.
        f_divergence_type: "reverse_kl", "forward_kl", "js_divergence" or "alpha_divergence".
        f_alpha_divergence_coef: The α of "alpha_divergence".
        ld_alpha: LD-DPO: the weight of the tokens by which one side of a pair outruns the other.
        use_weighting: WPO: weights each pair by how likely the policy is to have sampled it.
        discopop_tau: The temperature of "discopop".
        normalizer: Replaces the number of pairs as the denominator.
        nll_normalizer: Replaces the number of live chosen tokens as the denominator of "sft".
        **common: As in `token_logprobs`.

    Returns:
        The loss, and TRL's metrics `rewards/{chosen,rejected,margins,accuracies}` and
        `logps/{chosen,rejected}`. A β that varies adds `beta/{mean,min,max}`, and a `DynamicBeta`
        adds `beta/negative_margins`.
    """
    variant = parse_variant(
        loss_type,
        loss_weights,
        beta,
        smoothing=label_smoothing,
        divergence=f_divergence_type,
        f_alpha=f_alpha_divergence_coef,
        ld_alpha=ld_alpha,
        use_weighting=use_weighting,
        tau=discopop_tau,
        nll_normalizer=nll_normalizer,
    )
    check_normalizer(normalizer)
    batch = Batch(labels, common, policy, reference=reference)
    pairs = batch.pair_count()
    per_pair = check_beta(beta, batch, pairs)

    frozen = read_reference(batch, reference)
    if ld_alpha is not None and not frozen.per_token:
        raise ValueError(
            "ld_alpha weights the reference token by token, but reference holds one sum for each "
            "sequence. Pass its per-token log-probs."
        )
    outputs = {"log_sum_sq_probs": "use_weighting"} if use_weighting else {}
    stats = batch.stats("policy", policy, outputs)

    learns_beta = per_pair is not None and per_pair.requires_grad
    if (
        variant.is_fused()
        and can_fuse(batch, stats.logprobs, PreferenceEpilogue)
        and not learns_beta
    ):
        loss, terms, means = run_fused(
            batch, stats.logprobs, frozen, beta, per_pair, variant, normalizer
        )
        return LossOutput(loss, pair_metrics(terms, beta, means))
    betas = beta_values(beta, per_pair, stats.logprobs.new_empty(pairs))
    inputs = _pair_inputs(batch.sequences, stats.logprobs, frozen, betas, variant, normalizer)
    losses = _mixed_losses(batch.sequences, stats, inputs, variant)
    terms = pair_terms(losses, inputs.ratios, inputs.logprobs, betas, per_pair)
    return LossOutput(divide(losses.sum(), pairs, normalizer), pair_metrics(terms, beta))


def _pair_inputs(
    sequences: Sequences,
    policy: Tensor,
    reference: Reference,
    betas: Tensor,
    variant: Variant,
    normalizer: Normalizer,
) -> PairInputs:
    halves = (2, betas.shape[0])
    lengths = sequences.lengths(policy.dtype).view(halves)
    sums = sequences.sum(policy).view(halves)
    nll = None
    if variant.reads("nll"):
        nll = chosen_nll(sums[0], lengths[0], normalizer, variant.nll_normalizer)
        nll = (nll / (lengths.sum(0) > 0).sum().clamp(min=1)).expand(halves[1])
    if variant.ld_alpha is not None:
        weights = ld_weights(sequences, variant.ld_alpha, policy.dtype)
        policy, reference = policy * weights, Reference(reference.values * weights, True)
        sums = sequences.sum(policy).view(halves)
    ratios = reference.log_ratios(sequences, policy).view(halves)
    scores = f_divergence_scores(ratios, variant.divergence, variant.f_alpha)
    return PairInputs(sums, ratios, scores, lengths, betas, variant.smoothing, variant.tau, nll)


def _mixed_losses(
    sequences: Sequences, stats: TokenStats, inputs: PairInputs, variant: Variant
) -> Tensor:
    losses = variant.weights[0] * DPO_TYPES[variant.types[0]].losses(inputs)
    for kind, weight in zip(variant.types[1:], variant.weights[1:], strict=True):
        losses = losses + weight * DPO_TYPES[kind].losses(inputs)
    if variant.use_weighting:
        assert stats.log_sum_sq_probs is not None
        losses = losses * wpo_weights(sequences, stats.logprobs, stats.log_sum_sq_probs)
    return torch.where(inputs.live, losses, 0)
