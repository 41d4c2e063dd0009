"""`dpo_loss`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastalign.backends.pair_epilogue import PairEpilogue, PairTerm
from fastalign.logprobs.checks import check_choice, check_number
from fastalign.logprobs.tokens import Common
from fastalign.losses.batch import Batch, LossOutput, Source, check_normalizer, divide
from fastalign.losses.beta import Beta, DynamicBeta, beta_values, check_beta
from fastalign.losses.fused import can_fuse
from fastalign.losses.pair_op import FUSED_TYPES, fused_pair_terms
from fastalign.objectives import dpo as objective

if TYPE_CHECKING:
    from typing_extensions import Unpack


def dpo_loss(
    policy: Source,
    labels: Tensor,
    reference: Source,
    *,
    beta: Beta = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    normalizer: float | Tensor | None = None,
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
        loss_type: "sigmoid", "hinge", "ipo" or "robust".
        label_smoothing: The share of labels that are taken to be flipped, below 0.5.
        normalizer: Replaces the number of pairs as the denominator.
        **common: As in `token_logprobs`.

    Returns:
        The loss, and TRL's metrics `rewards/{chosen,rejected,margins,accuracies}` and
        `logps/{chosen,rejected}`. A β that varies adds `beta/{mean,min,max}`, and a `DynamicBeta`
        adds `beta/negative_margins`.
    """
    check_choice("loss_type", loss_type, FUSED_TYPES)
    smoothing = check_number("label_smoothing", label_smoothing, at_least=0, below=0.5)
    if smoothing and loss_type not in ("sigmoid", "robust"):
        raise ValueError(f"loss_type={loss_type!r} would ignore label_smoothing; leave it at 0.")
    check_normalizer(normalizer)
    batch = Batch(labels, common, policy, reference)
    pairs, per_pair = batch.pair_count(), check_beta(beta, batch)

    per_token = not batch.holds_sums(reference)
    if isinstance(reference, Tensor) and not per_token:
        frozen = batch.vector("reference", reference, 2 * pairs, reference.dtype).detach()
    else:
        frozen = batch.frozen_logprobs("reference", reference)
    logprobs = batch.stats("policy", policy).logprobs

    learns_beta = per_pair is not None and per_pair.requires_grad
    fused = can_fuse(batch, logprobs, PairEpilogue) and not learns_beta
    total, terms = (fused_pair_terms if fused else _plain_pair_terms)(
        batch, logprobs, frozen, per_token, beta, per_pair, loss_type, smoothing
    )
    return LossOutput(divide(total, pairs, normalizer), _metrics(terms, beta))


def _plain_pair_terms(
    batch: Batch,
    policy: Tensor,
    reference: Tensor,
    per_token_reference: bool,
    beta: Beta,
    per_pair: Tensor | None,
    loss_type: str,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    sequences, halves = batch.sequences, (2, batch.pair_count())
    lengths, sums = sequences.lengths(policy.dtype), sequences.sum(policy)
    if per_token_reference:
        ratios = sequences.sum(policy - reference.to(policy.dtype))
    else:
        ratios = torch.where(lengths > 0, sums - reference.to(policy.dtype), 0)
    lengths, sums, ratios = lengths.view(halves), sums.view(halves), ratios.view(halves)

    betas = beta_values(beta, per_pair, ratios[0])
    z = betas * (ratios[0] - ratios[1])
    if loss_type == "ipo":
        means = ratios / lengths.clamp(min=1)
        losses = objective.ipo(means[0] - means[1], betas)
    elif loss_type == "hinge":
        losses = objective.hinge(z)
    else:
        losses = (objective.robust if loss_type == "robust" else objective.sigmoid)(z, smoothing)
    losses = torch.where(lengths.sum(0) > 0, losses, 0)

    negative = torch.zeros_like(z) if per_pair is None else per_pair < 0
    rows = (losses, *(betas * ratios), z, z > 0, *sums, betas, negative)
    return losses.sum(), torch.stack([row.detach().to(z.dtype) for row in rows])


def _metrics(terms: Tensor, beta: Beta) -> dict[str, Tensor]:
    if terms.shape[1] == 0:
        terms = terms.new_zeros((terms.shape[0], 1))
    _, chosen, rejected, margin, accuracy, *logps, mean_beta, negative = terms.mean(1).unbind()
    metrics = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": margin,
        "rewards/accuracies": accuracy,
        "logps/chosen": logps[0],
        "logps/rejected": logps[1],
    }
    if isinstance(beta, (Tensor, DynamicBeta)):
        metrics["beta/mean"] = mean_beta
        metrics["beta/min"], metrics["beta/max"] = terms[int(PairTerm.BETA)].aminmax()
    if isinstance(beta, DynamicBeta):
        metrics["beta/negative_margins"] = negative
    return metrics
