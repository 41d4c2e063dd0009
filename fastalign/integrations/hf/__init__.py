"""Per-token log-probs of any Transformers causal LM, without its logits being built."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import TransformersKwargs

from fastalign import TokenStats
from fastalign.integrations.hf.modules import find_language_model, without_replication, wrappers_of
from fastalign.integrations.hf.packing import find_packing
from fastalign.integrations.hf.scoring import Options, head_of, score
from fastalign.integrations.hf.separation import check_separation
from fastalign.logprobs.lazy import check_backward_options
from fastalign.logprobs.stats import with_origin

__all__ = ["ModelStats", "token_logprobs", "token_stats"]

_REFUSED = {
    "logits_to_keep": "set the labels of unwanted positions to -100, which costs nothing",
    "shift_labels": "pass unshifted labels",
    "num_items_in_batch": "pass it to the loss, as normalizer",
    "mask": "set the labels of masked positions to -100",
    "cu_seqlens": "pass position_ids that restart here, and cu_seqlens to the loss",
    "ignore_index": "labels use -100, as in Transformers",
    "shift": "labels are always shifted here; pass shift=True to the loss",
    "return_dict": "leave it out",
}


@dataclass(frozen=True, kw_only=True)
class ModelStats(TokenStats):
    """A `TokenStats`, and more from the same forward.

    Attributes:
        hidden: `[B, T, H]`, the head's input, differentiable. It is not shifted:
            `hidden[:, t - 1]` scores `labels[:, t]`.
        aux_loss: A mixture-of-experts model's own balance loss, with `output_router_logits=True`.
            Add it to your loss, weighted.
        router_logits: The routers' logits by layer, with `output_router_logits=True`.
        saved_share: With `share_prefixes=True`, the share of the `B · T` positions that did not
            have to go through the model, as a 0-d tensor.
    """

    hidden: Tensor
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    saved_share: Tensor | None = None


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor | None,
    labels: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
    cache_bytes: int | str | None = None,
    grad_noise: float = 0.0,
    share_prefixes: bool = False,
    **model_kwargs: Any,
) -> Tensor:
    """`[B, T]`: the log-prob of each label given the tokens before it. See `token_stats`."""
    return token_stats(
        model,
        input_ids,
        labels,
        outputs=(),
        temperature=temperature,
        backend=backend,
        cache_bytes=cache_bytes,
        grad_noise=grad_noise,
        share_prefixes=share_prefixes,
        **model_kwargs,
    ).logprobs


def token_stats(
    model: nn.Module,
    input_ids: Tensor | None,
    labels: Tensor,
    *,
    outputs: Sequence[str] = ("entropy",),
    detach_entropy: bool = False,
    temperature: float | Tensor = 1.0,
    backend: str = "auto",
    cache_bytes: int | str | None = None,
    grad_noise: float = 0.0,
    share_prefixes: bool = False,
    **model_kwargs: Any,
) -> ModelStats:
    """Run `model`, with `fastalign.token_stats` in place of its head.

    The first call for a model runs one more forward, without gradients, to learn and verify what
    the model does around its head. So does the first after a change to its config or its hooks.

    Args:
        model: A Transformers causal LM, with its wrappers (DDP, FSDP2, DeepSpeed, PEFT) on.
        input_ids: `[B, T]`, or None with `inputs_embeds`.
        labels: `[B, T]`, unshifted and -100 where ignored, as Transformers takes them.
        outputs: The statistics wanted beside the log-probs, as in `fastalign.token_stats`.
        detach_entropy: Says that the entropy is only logged, as in `fastalign.token_stats`.
        temperature: A number or one per row. Do not give it to the loss again.
        backend: As in `fastalign.token_stats`.
        cache_bytes, grad_noise: As in `LazyLogits`.
        share_prefixes: Run padding not at all, and a prefix that several rows have in common only
            once. The results are the same. See docs/shared-prefixes.md.
        **model_kwargs: For the model's forward: `attention_mask`, `pixel_values` and so on. For a
            packed batch, `position_ids` that restart, with no mask or a block-diagonal one.

    Returns:
        Statistics that line up with `labels`, with 0 at ignored positions and at each sequence's
        first. A loss takes the live tokens and the boundaries of a packed batch from them.

    Raises:
        NotImplementedError: If the model's head cannot be reproduced. The message gives the cause.
    """
    language_model = find_language_model(model)
    _check_arguments(input_ids, labels, model_kwargs)
    check_backward_options(grad_noise, cache_bytes)
    _warn_of_unknown_keywords(model, language_model, model_kwargs)
    # With a cache, Transformers would not look for packed sequences.
    inputs = {"input_ids": input_ids, "use_cache": False, **model_kwargs}
    packing = find_packing(inputs, labels)
    alone = without_replication(model)
    head = head_of(language_model, alone, inputs)
    check_separation(language_model, alone, inputs, packing)
    options = Options(
        outputs,
        temperature,
        backend,
        detach_entropy=detach_entropy,
        cache_bytes=cache_bytes,
        grad_noise=grad_noise,
        virtual_tokens=_virtual_tokens(model, language_model),
        share_prefixes=share_prefixes,
    )
    values, output = score(language_model, head, model, inputs, packing.labels, options)
    stats = ModelStats(
        **values,
        aux_loss=getattr(output, "aux_loss", None),
        router_logits=getattr(output, "router_logits", None),
    )
    return with_origin(stats, packing.origin(stats.logprobs.device))


def _check_arguments(input_ids: Tensor | None, labels: Tensor, kwargs: dict[str, Any]) -> None:
    for name, advice in _REFUSED.items():
        if name in kwargs:
            raise TypeError(f"{name} is not supported here: {advice}")
    if kwargs.get("use_cache"):
        raise TypeError("use_cache=True is not supported here: no cache is returned")
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor of shape [B, T], got {type(labels).__name__}")
    if labels.dim() != 2:
        raise ValueError(f"labels must have shape [B, T], got {tuple(labels.shape)}")
    if input_ids is None and kwargs.get("inputs_embeds") is None:
        raise ValueError("input_ids is None and there are no inputs_embeds: give one of them")


@torch.compiler.disable
def _warn_of_unknown_keywords(
    model: nn.Module, language_model: nn.Module, kwargs: dict[str, Any]
) -> None:
    """A Transformers forward takes any keyword, and drops those that it does not know."""
    unknown = set(kwargs) - {"use_cache", *TransformersKwargs.__annotations__}
    parts = (part for part in language_model.modules() if isinstance(part, PreTrainedModel))
    for module in chain(wrappers_of(model, language_model), parts):
        if not unknown:
            return
        unknown -= set(getattr(module, "special_peft_forward_args", ()))
        for forward in (module.forward, type(module).forward):
            unknown -= set(inspect.signature(forward).parameters)
    if unknown:
        warnings.warn(
            f"Neither fastalign nor the forward of {type(language_model).__name__} declares "
            f"{', '.join(sorted(unknown))}, so expect no effect. Check the spelling. To leave "
            "tokens out, set their labels to -100. Sampling filters such as top_p never apply.",
            stacklevel=2,
        )


def _virtual_tokens(model: nn.Module, language_model: nn.Module) -> int:
    for wrapper in wrappers_of(model, language_model):
        if hasattr(type(wrapper), "active_peft_config"):
            return getattr(wrapper.active_peft_config, "num_virtual_tokens", None) or 0
    return 0
