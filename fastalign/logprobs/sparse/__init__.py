"""The results that go beyond the label: given ids, a support, the top K, and the normalizer.

The operators return a few logits and the normalizer. The fields are plain PyTorch on those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastalign.backends.interface import IGNORED, OUTPUTS, Detail
from fastalign.logprobs.entries import below_maximum
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.sparse.head_ops import measure_hidden
from fastalign.logprobs.sparse.largest import largest
from fastalign.logprobs.sparse.logits_ops import measure_logits
from fastalign.logprobs.sparse.picks import PADDING, Measured, Picks, Plan, flat_ids, picks_of
from fastalign.logprobs.targets import Targets
from fastalign.logprobs.top_k import TopK

#: The outputs that need these operators. Both have gradients.
NORMALIZER_OUTPUTS = ("logsumexp", "mean_logprobs")


def sparse_fields(
    logits: Tensor | LazyLogits,
    targets: Targets,
    outputs: Sequence[str],
    entropy_grad: bool | None,
    ids: Tensor | None,
    support: Tensor | None,
    top_k: int | None,
) -> dict[str, Any]:
    """Flat `TokenStats` fields; see `stats.compute`."""
    ids = None if ids is None else flat_ids("ids", ids, targets)
    support = None if support is None else flat_ids("support", support, targets)
    picks = picks_of(targets, ids, support)
    has_normalizer = any(name in NORMALIZER_OUTPUTS for name in outputs)
    plan = Plan(
        walks=support is None or bool(outputs) or top_k is not None,
        keeps=support is None or has_normalizer,
    )
    extras = any(name != "logsumexp" for name in outputs)
    if entropy_grad is False and (ids is not None or has_normalizer):
        entropy_grad = None  # False promises that only the label's log-prob has a gradient
    found = measure(logits, targets, picks, plan, extras, entropy_grad)

    fields: dict[str, Any] = {"logprobs": found.logprobs, **{x: _output(found, x) for x in outputs}}
    if support is not None:
        width = 0 if ids is None else ids.shape[1]
        at_ids, at_label, at_support = found.id_logits.split([width, 1, support.shape[1]], 1)
        logprobs, normalizer = _over_support(targets.ids, at_label[:, 0], support, at_support)
        fields["logprobs"] = logprobs
        if ids is not None:
            values = (at_ids - normalizer[:, None]).to(logprobs.dtype)
            fields["id_logprobs"] = _complete(values, ids, targets.ids, logprobs)
    elif ids is not None:
        fields["id_logprobs"] = _over_vocabulary(found, found.id_logits, ids, targets.ids)
    if top_k is not None:
        best, values = largest(logits, targets, top_k)
        fields["top_k"] = TopK(best, _over_vocabulary(found, values, best, targets.ids).detach())
    return fields


def measure(
    logits: Tensor | LazyLogits,
    targets: Targets,
    picks: Picks,
    plan: Plan,
    extras: bool = False,
    entropy_grad: bool | None = None,
) -> Measured:
    """Runs the operator for that form of logits."""
    if isinstance(logits, LazyLogits):
        return measure_hidden(logits, targets, picks, plan, extras, entropy_grad)
    return measure_logits(logits, targets, picks, plan, extras)


def _output(found: Measured, name: str) -> Tensor:
    if name in OUTPUTS:
        return found.stats().output(name)
    maximum = found.details[int(Detail.MAX)]
    if name == "logsumexp":
        return maximum + found.log_sum
    return (found.mean - maximum) - found.log_sum


def _over_vocabulary(found: Measured, logits: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
    maximum, log_sum = found.details[: Detail.LOG_SUM + 1]
    values = below_maximum(logits, maximum, log_sum) - found.log_sum[:, None]
    return _complete(values, ids, labels, found.logprobs)


def _complete(values: Tensor, ids: Tensor, labels: Tensor, logprobs: Tensor) -> Tensor:
    """The label gets its own log-prob, whose gradient is exact however confident it is."""
    values = torch.where(ids == labels[:, None], logprobs[:, None], values)
    return values.masked_fill(ids == PADDING, 0)


def _over_support(
    labels: Tensor, at_label: Tensor, support: Tensor, at_support: Tensor
) -> tuple[Tensor, Tensor]:
    """The label's log-prob and the normalizer. The ids of `support` rise.

    Sums are in float64, so that a token's result does not depend on the padding or the batch.
    """
    wide = torch.float64 if labels.device.type in ("cpu", "cuda") else at_label.dtype
    is_id, is_label = support != PADDING, support == labels[:, None]
    is_new = torch.cat([is_id[:, :1], support[:, 1:] != support[:, :-1]], 1)
    lowest = torch.finfo(wide).min / 4
    others = at_support.to(wide).clamp(min=lowest).masked_fill(~(is_id & is_new) | is_label, lowest)
    own, rest = at_label.to(wide), others.logsumexp(1)
    # The label stays out of the sum, so that `1 − p` never comes from a subtraction.
    logprobs = logsigmoid(own - rest).to(at_label.dtype).masked_fill(labels == IGNORED, 0)
    is_sound = (is_id & is_label).any(1) | (labels == IGNORED)
    return logprobs * torch.where(is_sound, 1.0, torch.nan), torch.logaddexp(own, rest)
