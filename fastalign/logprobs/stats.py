"""The primitive's public calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from fastalign.arguments import check_choice, check_tensor
from fastalign.backends.interface import OUTPUTS
from fastalign.logprobs.head_ops import from_hidden
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.logits_ops import from_logits
from fastalign.logprobs.sparse import NORMALIZER_OUTPUTS, sparse_fields
from fastalign.logprobs.targets import Common, Targets, parse_targets
from fastalign.logprobs.top_k import TopK

#: Kernels count positions and columns in 32 bits. Offsets into memory have 64.
MAX_SIZE = 2**31 - 2**16

#: The live mask in the labels' shape, the offsets of packed sequences, and `shift`.
Origin = tuple[Tensor, Tensor | None, bool]


class _Remembers:
    """Keeps the origin out of the fields and `vars`, so that replaced values do not claim it."""

    __slots__ = ("_origin", "_picks")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_origin": origin_of(self), "_picks": picks_made_with(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class TokenStats(_Remembers):
    """Results for each token, in the shape of the labels. Ignored positions hold 0.

    A field that was not asked for is None. `logprobs`, `entropy`, `logsumexp`, `mean_logprobs` and
    `id_logprobs` have gradients. A support changes only `logprobs` and `id_logprobs`.

    Attributes:
        logprobs: `log p` of the label.
        entropy: `−Σ p log p`.
        mean_logits: The mean over the vocabulary, after softcap and temperature.
        is_top1: Bool: no logit is larger than the label's.
        log_sum_sq_probs: `log Σ p²`.
        logsumexp: Of the logits, after softcap and temperature.
        mean_logprobs: The mean of `log p` over the vocabulary.
        id_logprobs: `[..., K]`, `log p` of the given `ids`; 0 for padding.
        top_k: The likeliest entries, the likeliest first. Ignored positions hold padding.
    """

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logprobs: Tensor | None = None
    id_logprobs: Tensor | None = None
    top_k: TopK | None = None


AnyStats = TypeVar("AnyStats", bound=TokenStats)


def origin_of(source: object) -> Origin | None:
    """How `source` was made, if it is a `TokenStats` that knows."""
    return getattr(source, "_origin", None) if isinstance(source, TokenStats) else None


def picks_made_with(stats: object) -> tuple[Tensor | None, bool]:
    """The `ids` that `stats` were made with, if they know, and whether there was a support."""
    return getattr(stats, "_picks", (None, False))


def with_origin(
    stats: AnyStats, origin: Origin | None, ids: Tensor | None, support: Tensor | None
) -> AnyStats:
    """Notes on `stats` how they were made, for the loss that will take them."""
    object.__setattr__(stats, "_origin", origin)
    object.__setattr__(stats, "_picks", (ids, support is not None))
    return stats


def token_logprobs(
    logits: Tensor | LazyLogits,
    labels: Tensor,
    *,
    support: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """`log softmax(logits)[labels]`, differentiable, with no tensor of tokens × vocabulary.

    Args:
        logits: `[..., V]` with any strides, or a `LazyLogits`.
        labels: `[...]`, integers.
        support: `[..., K]`, the ids that a top-k or top-p sampler drew each label from, padded with
            −1. The softmax is then over those alone. It lines up with the labels, and is never
            shifted. A repeated id counts once.
        **common: `shift`, `ignore_index`, `mask`, `temperature`, `cu_seqlens`, `backend` and
            `inplace_backward`.

    Returns:
        The shape of `labels`, float32 (float64 for float64 input), 0 at ignored positions.
    """
    return token_stats(logits, labels, outputs=(), support=support, **common).logprobs


def token_stats(
    logits: Tensor | LazyLogits,
    labels: Tensor,
    *,
    outputs: Sequence[str] = ("entropy",),
    detach_entropy: bool = False,
    ids: Tensor | None = None,
    return_top_k: int | None = None,
    support: Tensor | None = None,
    **common: Unpack[Common],
) -> TokenStats:
    """`token_logprobs`, and in the same pass the `TokenStats` fields that `outputs` names.

    Args:
        logits, labels, support, **common: As in `token_logprobs`.
        outputs: Any of "entropy", "mean_logits", "is_top1", "log_sum_sq_probs", "logsumexp" and
            "mean_logprobs".
        detach_entropy: Says that the entropy is only logged, which saves a frozen head a matmul.
        ids: `[..., K]`, for `id_logprobs`. They line up with the labels, and are padded with −1.
        return_top_k: The K of `top_k`.
    """
    if isinstance(outputs, str):
        raise TypeError(f"outputs is a sequence of names; write outputs=({outputs!r},).")
    for name in outputs:
        check_choice("each of outputs", name, (*OUTPUTS, *NORMALIZER_OUTPUTS))
    if return_top_k is not None:
        if isinstance(return_top_k, bool) or not isinstance(return_top_k, int):
            raise TypeError(f"return_top_k must be an integer, got {return_top_k!r}.")
        if return_top_k < 1:
            raise ValueError(f"return_top_k must be at least 1, got {return_top_k}.")
    targets = parse_targets(labels, common)
    check_inplace(logits, targets)
    if detach_entropy and "entropy" not in outputs:
        raise ValueError('detach_entropy=True would be ignored without "entropy" in outputs.')
    sequences = targets.sequences
    entropy_grad = False if detach_entropy else None
    fields = compute(
        "logits",
        logits,
        targets,
        outputs,
        entropy_grad,
        ids=ids,
        support=support,
        top_k=return_top_k,
    )
    stats = TokenStats(**{name: _shaped(x, sequences.shape) for name, x in fields.items()})
    origin = sequences.live.view(sequences.shape), sequences.offsets, bool(targets.shift)
    return with_origin(stats, origin, ids, support)


def _shaped(field: Any, shape: Sequence[int]) -> Any:
    if isinstance(field, TopK):
        return TopK(_shaped(field.ids, shape), _shaped(field.logprobs, shape))
    # Backward reads the operator's own results, and the caller may change these in place.
    return field.view((*shape, *field.shape[1:])).clone()


def check_inplace(logits: object, targets: Targets) -> None:
    """Raises if `inplace_backward` was asked for and there are no logits to overwrite."""
    if targets.inplace_backward and not (
        isinstance(logits, Tensor) and logits.ndim == len(targets.sequences.shape) + 1
    ):
        raise ValueError("inplace_backward=True overwrites a tensor of logits, and none was given.")


def compute(
    name: str,
    logits: Tensor | LazyLogits,
    targets: Targets,
    outputs: Sequence[str],
    entropy_grad: bool | None,
    *,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    top_k: int | None = None,
) -> dict[str, Any]:
    """Runs the primitive on the argument called `name`. Returns flat `TokenStats` fields.

    Args:
        entropy_grad: Whether the entropy will have a gradient; None if that is not known.
        ids, support: Unchecked, in the labels' shape and one more dimension.
    """
    entropy_grad = entropy_grad if "entropy" in outputs else False
    check_logits(name, logits, targets)
    fields: dict[str, Any]
    if ids is None and support is None and top_k is None and all(x in OUTPUTS for x in outputs):
        if isinstance(logits, LazyLogits):
            stats = from_hidden(logits, targets, bool(outputs), entropy_grad)
        else:
            stats = from_logits(logits, targets, bool(outputs))
        fields = {"logprobs": stats.logprobs, **{x: stats.output(x) for x in outputs}}
    else:
        fields = sparse_fields(logits, targets, outputs, entropy_grad, ids, support, top_k)
    if "entropy" in fields and entropy_grad is False:
        fields["entropy"] = fields["entropy"].detach()
    return fields


def check_logits(name: str, logits: Tensor | LazyLogits, targets: Targets) -> None:
    """Raises unless the argument called `name` has a row for each label."""
    if isinstance(logits, LazyLogits):
        _check_shape(f"{name}'s hidden", logits._hidden, targets)
        _check_size(logits._weight.shape[0], targets)
    else:
        _check_shape(name, logits, targets)
        _check_size(logits.shape[-1], targets)


def _check_shape(name: str, tensor: Tensor, targets: Targets) -> None:
    check_tensor(name, tensor, device=targets.ids.device)
    shape = targets.sequences.shape
    if tensor.ndim == 0 or tensor.shape[:-1] != shape or tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but labels has shape {list(shape)}; "
            "expected the labels' shape and one more, non-empty dimension. If each position "
            "predicts the next label, pass both unsliced with shift=True."
        )


def _check_size(vocabulary: int, targets: Targets) -> None:
    positions = targets.ids.shape[0]
    if not torch.compiler.is_compiling() and max(vocabulary, positions) > MAX_SIZE:
        raise ValueError(
            f"Got {positions} positions and {vocabulary} columns; the limit of each is {MAX_SIZE}."
        )
