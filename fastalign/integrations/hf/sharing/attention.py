"""Attention over the original batch, inside layers that hold one row of nodes.

Both dispatchers stay installed, and keep no state: a checkpointed layer is replayed after the
call has returned, and finds the layout among its own arguments. Without a layout they are the
functions that they wrap. No model or config is changed, so those are saved and copied as before.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastalign.integrations.hf.sharing.trie import Layout

KEYWORD = "fastalign_layout"
_MARK = "fastalign_whole_batch"


def install() -> None:
    # Registering a function would not do: eager attention is an argument of this lookup.
    lookup = ALL_ATTENTION_FUNCTIONS.get_interface
    if getattr(lookup, "func", None) is not _get_interface:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = partial(_get_interface, lookup)
    for name, build in list(ALL_MASK_ATTENTION_FUNCTIONS.items()):
        if getattr(build, "func", None) is not _build_mask:
            ALL_MASK_ATTENTION_FUNCTIONS.register(name, partial(_build_mask, build))


def for_whole_batch(real: Tensor) -> Tensor:
    """A padding mask from which the model builds its masks for `[B, T]`, not for its input."""
    mask = real.to(torch.bool, copy=True)
    setattr(mask, _MARK, True)
    return mask


def _build_mask(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask")
    if mask is not None and hasattr(mask, _MARK):
        kwargs["batch_size"], kwargs["q_length"] = mask.shape
    return build(*args, **kwargs)


def _get_interface(lookup: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return partial(_dispatch, lookup(*args, **kwargs))


def _dispatch(attend: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.pop(KEYWORD, None)
    return attend(*args, **kwargs) if layout is None else _shared(attend, layout, *args, **kwargs)


def _shared(
    attend: Callable[..., Any],
    layout: Layout,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    batch = (layout.to_batch(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
    positions = kwargs.get("position_ids")
    if positions is not None and positions.dim() == 2:
        kwargs["position_ids"] = layout.to_batch(positions)
    output, _ = attend(module, *batch, *args, **kwargs)
    return layout.attended(output), None
