"""Attention over the original batch, inside layers that hold one row of nodes.

The dispatcher stays installed, and keeps no state: a checkpointed layer is replayed after the call
has returned, and finds the layout among its own arguments. Without a layout it is the function
that it wraps. No model or config is changed, so those are saved and copied as before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastalign.integrations.hf.sharing.refusals import NOT_CAUSAL, refusal
from fastalign.integrations.hf.sharing.trie import Layout

KEYWORD = "fastalign_layout"


class _Batch(threading.local):
    real: Tensor | None = None


_batch = _Batch()


def install() -> None:
    # Registering a function would not do: eager attention is an argument of this lookup.
    lookup = ALL_ATTENTION_FUNCTIONS.get_interface
    if getattr(lookup, "func", None) is not _get_interface:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = partial(_get_interface, lookup)
    for name, build in list(ALL_MASK_ATTENTION_FUNCTIONS.items()):
        if getattr(build, "func", None) is not _build_mask:
            ALL_MASK_ATTENTION_FUNCTIONS.register(name, partial(_build_mask, build))


@contextmanager
def masks_for(real: Tensor) -> Iterator[None]:
    """The model builds its masks for this `[B, T]` padding mask, and not for its row of nodes.

    It does so before its first layer, so no checkpoint replays this.
    """
    _batch.real = real
    try:
        yield
    finally:
        _batch.real = None


def _build_mask(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (real := _batch.real) is not None:
        kwargs["attention_mask"] = real.to(kwargs.get("device", real.device))
        kwargs["batch_size"], kwargs["q_length"] = real.shape
        kwargs["kv_length"] = real.shape[1]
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
    if layout.causal and not getattr(module, "is_causal", True):
        raise refusal(module, NOT_CAUSAL)
    batch = (layout.to_batch(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
    positions = kwargs.get("position_ids")
    if positions is not None and positions.dim() == 2:
        kwargs["position_ids"] = layout.to_batch(positions)
    output, _ = attend(module, *batch, *args, **kwargs)
    return layout.attended(output), None
