"""Per-token log-probs and divergences of any Transformers causal LM, without its logits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastalign import TokenStats, TopK
from fastalign.arguments import INTEGER_DTYPES, check_alike, check_number, check_tensor
from fastalign.integrations.hf import loss
from fastalign.integrations.hf.call import ModelCall
from fastalign.integrations.hf.divergence import (
    Teacher,
    divergence_from,
    head_output_of,
    teacher_call,
)
from fastalign.integrations.hf.modules import find_language_model
from fastalign.integrations.hf.patching import replace_forward, restore_forward
from fastalign.integrations.hf.scoring import Options, as_fields
from fastalign.integrations.hf.sharing import decide_sharing
from fastalign.integrations.hf.sharing.refusals import check_sharing
from fastalign.integrations.hf.sharing.trie import Rows, cut_by_nodes
from fastalign.logprobs.divergence import check_options, check_tail
from fastalign.logprobs.lazy import check_backward_options
from fastalign.logprobs.stats import with_origin

__all__ = [
    "ModelStats",
    "micro_batches",
    "patch",
    "token_divergence",
    "token_logprobs",
    "token_stats",
    "unpatch",
]

Model = TypeVar("Model", bound=nn.Module)

_SWITCH = "_fastalign_loss"


@dataclass(frozen=True, kw_only=True)
class ModelStats(TokenStats):
    """A `TokenStats`, and more from the same forward.

    Attributes:
        hidden: `[B, T, H]`, the head's input, differentiable. It is not shifted:
            `hidden[:, t - 1]` scores `labels[:, t]`. With shared prefixes it is built when first
            read, and holds 0 at padding.
        aux_loss: A mixture-of-experts model's own balance loss, with `output_router_logits=True`.
            Add it to your loss, weighted.
        router_logits: The routers' logits by layer, with `output_router_logits=True`.
        saved_share: Unless `share_prefixes=False`, the share of the `B · T` positions that did not
            have to go through the model, as a 0-d tensor.
    """

    hidden: Tensor
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    saved_share: Tensor | None = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "hidden" and callable(value):
            with torch.enable_grad():
                value = vars(self)[name] = value()
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "hidden": self.hidden}


def patch(
    model: Model,
    *,
    share_prefixes: bool | str = "auto",
    grad_noise: float = 0.0,
    cache_bytes: int | str | None = None,
    backend: str = "auto",
) -> Model:
    """Make `model(**batch).loss` run without logits and with prefixes shared, under any trainer.

    That holds for a call with `labels` in training mode, whose output then has no `logits`. Any
    other call runs the model's own forward. Only this model and its deep copies change.

    Args:
        model: A Transformers causal LM, with or without its wrappers.
        share_prefixes, grad_noise, cache_bytes, backend: As in `token_stats`.

    Returns:
        `model`.

    Raises:
        NotImplementedError: If its head or its loss cannot be reproduced. The message gives the
            cause, and the model is left as it was. A model that is sharded, or that awaits its GPU
            for flash attention, can be examined fully only by its first call.
    """
    options = Options.for_patch(share_prefixes, grad_noise, cache_bytes, backend)
    inner = find_language_model(model)
    loss.check_model(inner)
    mode = decide_sharing(model, options.share_prefixes)
    options = replace(options, shift=False, share_prefixes=mode)
    replace_forward(inner, _SWITCH, partial(loss.answer, options))
    return model


def unpatch(model: nn.Module) -> None:
    """Give `model` its own forward back, before or after training."""
    if not restore_forward(find_language_model(model), _SWITCH):
        raise RuntimeError("This model is not patched.")


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor | None,
    labels: Tensor | None = None,
    *,
    shift_labels: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
    cache_bytes: int | str | None = None,
    grad_noise: float = 0.0,
    share_prefixes: bool | str = "auto",
    support: Tensor | None = None,
    **model_kwargs: Any,
) -> Tensor:
    """`[B, T]`: the log-prob of each label given the tokens before it. See `token_stats`."""
    return token_stats(
        model,
        input_ids,
        labels,
        shift_labels=shift_labels,
        mask=mask,
        outputs=(),
        temperature=temperature,
        backend=backend,
        cache_bytes=cache_bytes,
        grad_noise=grad_noise,
        share_prefixes=share_prefixes,
        support=support,
        **model_kwargs,
    ).logprobs


def token_stats(
    model: nn.Module,
    input_ids: Tensor | None,
    labels: Tensor | None = None,
    *,
    shift_labels: Tensor | None = None,
    mask: Tensor | None = None,
    outputs: Sequence[str] = ("entropy",),
    detach_entropy: bool | None = None,
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
    cache_bytes: int | str | None = None,
    grad_noise: float = 0.0,
    share_prefixes: bool | str = "auto",
    support: Tensor | None = None,
    ids: Tensor | None = None,
    return_top_k: int | None = None,
    **model_kwargs: Any,
) -> ModelStats:
    """Run `model`, with `fastalign.token_stats` in place of its head.

    The first call for a model runs it on a few tokens, without gradients, to learn and verify what
    it does around its head and in its layers. So does the first after a change to its config or
    its hooks.

    Args:
        model: A Transformers causal LM, with its wrappers (DDP, FSDP2, DeepSpeed, PEFT) on.
        input_ids: `[B, T]`, or None with `inputs_embeds`.
        labels: `[B, T]`, unshifted and -100 where ignored, as Transformers takes them. Without
            any, every token that follows another is scored, apart from padding.
        shift_labels: `[B, T]`, the label that each position predicts. They replace `labels`, and
            the results then line up with them.
        mask: In the shape of the labels; 0 leaves a label out.
        outputs: The statistics wanted beside the log-probs, as in `fastalign.token_stats`.
        detach_entropy: As in `fastalign.token_stats`.
        temperature: A number or one per row. Do not give it to the loss again.
        backend: As in `fastalign.token_stats`.
        cache_bytes, grad_noise: As in `LazyLogits`.
        share_prefixes: Run padding not at all, and a prefix that several sequences have in common
            only once, with the same results. Where that cannot be done, "auto" runs the plain
            forward and logs why, and True raises.
        support, ids, return_top_k: As in `fastalign.token_stats`. The first two are `[B, T, K]`,
            and line up with `labels`.
        **model_kwargs: For the model's forward: `attention_mask`, `pixel_values` and so on. For a
            packed batch, `position_ids` that restart, with no mask or a block-diagonal one.

    Returns:
        Statistics that line up with `labels`, with 0 at ignored positions and at each sequence's
        first. A loss takes the live tokens and the boundaries of a packed batch from them.

    Raises:
        NotImplementedError: If the model's head cannot be reproduced. The message gives the cause.
    """
    check_backward_options(grad_noise, cache_bytes)
    call = ModelCall.of(model, input_ids, labels, shift_labels, mask, model_kwargs)
    options = Options(
        outputs,
        temperature,
        backend,
        shift=call.packing.shift,
        detach_entropy=detach_entropy,
        cache_bytes=cache_bytes,
        grad_noise=grad_noise,
        share_prefixes=check_sharing(share_prefixes),
        support=support,
        ids=ids,
        return_top_k=return_top_k,
    )
    values, output = call.run(options)
    stats = ModelStats(
        **as_fields(values, options),
        aux_loss=getattr(output, "aux_loss", None),
        router_logits=getattr(output, "router_logits", None),
    )
    return with_origin(stats, call.packing.origin(stats.logprobs.device), ids, support, temperature)


def token_divergence(
    model: nn.Module,
    input_ids: Tensor | None,
    labels: Tensor | None,
    teacher: nn.Module | TopK,
    *,
    shift_labels: Tensor | None = None,
    mask: Tensor | None = None,
    teacher_kwargs: Mapping[str, Any] | None = None,
    kind: str = "forward_kl",
    jsd_weight: float = 0.5,
    tail: str = "bucket",
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
    cache_bytes: int | str | None = None,
    share_prefixes: bool | str = "auto",
    **model_kwargs: Any,
) -> Tensor:
    """Run `teacher` without gradients and then `model`, and compare them without their logits.

    Args:
        model, input_ids, labels, shift_labels, mask: As in `token_stats`. The labels only say which
            tokens count.
        teacher: A model with the same tokenizer, or the `top_k` that `token_stats` gave for these
            labels. A model runs with dropout off, and keeps its mode.
        teacher_kwargs: What the teacher's forward gets in place of, or beside, `input_ids` and
            `model_kwargs`. None as a value leaves that one out. The student's `inputs_embeds`,
            `adapter_names` and `past_key_values` are never passed on.
        kind, jsd_weight, tail: As in `fastalign.token_divergence`.
        temperature: A number or one per row. It divides both models' logits.
        backend, cache_bytes, share_prefixes, **model_kwargs: As in `token_stats`.

    Returns:
        `[B, T]`: the divergence of the distributions that predict each label, with 0 at ignored
        positions and at each sequence's first.
    """
    if not isinstance(teacher, nn.Module | TopK):
        raise TypeError(
            f"teacher must be a Transformers causal LM or a TopK, got {type(teacher).__name__}. "
            "Give a teacher's logits to fastalign.token_divergence."
        )
    if isinstance(teacher, TopK) and teacher_kwargs is not None:
        raise ValueError("teacher_kwargs would be ignored, since the teacher is a TopK.")
    if model_kwargs.pop("grad_noise", 0):
        raise ValueError("A divergence's backward is always exact; leave grad_noise out.")
    check_options(kind, jsd_weight, tail)
    check_tail(teacher, tail)
    check_backward_options(0.0, cache_bytes)
    options = Options(
        (),
        temperature,
        backend,
        cache_bytes=cache_bytes,
        share_prefixes=check_sharing(share_prefixes),
    )
    student = ModelCall.of(model, input_ids, labels, shift_labels, mask, model_kwargs)
    target: Teacher | TopK
    if isinstance(teacher, TopK):
        target = teacher
    else:
        target, _ = head_output_of(teacher_call(student, teacher, teacher_kwargs or {}), options)
    measure = divergence_from(target, kind=kind, jsd_weight=jsd_weight, tail=tail)
    return student.run(options, measure)[0]["divergence"]


def micro_batches(
    input_ids: Tensor, attention_mask: Tensor | None = None, *, max_tokens: int
) -> list[Tensor]:
    """Cut a batch into parts that each have at most `max_tokens` distinct tokens.

    A common prefix counts once and padding not at all, as in a forward that shares prefixes. Rows
    that share most stay together, so a group or a tree is split only if it does not fit.

    Args:
        input_ids, attention_mask: `[B, T]`, one sequence to a row.

    Returns:
        The row indices of each part. Every row is in exactly one.
    """
    check_tensor("input_ids", input_ids, INTEGER_DTYPES)
    check_number("max_tokens", max_tokens, at_least=1)
    if input_ids.dim() != 2 or not input_ids.shape[1]:
        raise ValueError(f"input_ids must have shape [B, T], got {tuple(input_ids.shape)}.")
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    check_alike("attention_mask", mask, "input_ids", input_ids)
    rows = Rows((mask != 0).cpu().numpy())
    lengths = rows.bounds[1:] - rows.bounds[:-1]
    if lengths.max(initial=0) > max_tokens:
        raise ValueError(
            f"max_tokens is {max_tokens}, but row {lengths.argmax()} alone has {lengths.max()}."
        )
    # Most models number positions by column, so prefixes that start in different ones differ.
    columns = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    parts = cut_by_nodes(rows, rows.read([input_ids, columns]), max_tokens)
    return [torch.tensor(part, device=input_ids.device) for part in parts]
