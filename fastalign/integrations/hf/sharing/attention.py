"""Stepping into Transformers' attention, its masks and its recurrent mixers, for a row of nodes.

The dispatchers stay installed, and keep no state: a checkpointed layer is replayed after the call
has returned, and finds the layout among its own arguments. Without a layout each is the function
that it wraps. No model or config is changed, so those are saved and copied as before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastalign.integrations.hf.modules import by_name, parameters_of
from fastalign.integrations.hf.sharing.flash import Way
from fastalign.integrations.hf.sharing.layout import Layout
from fastalign.integrations.hf.sharing.refusals import NOT_CAUSAL, Refusal
from fastalign.integrations.hf.sharing.tree import Mask

KEYWORD = "fastalign_layout"


# By thread. torch 2.8's compiler misreads a `threading.local`.
_wanted: dict[int, tuple[Layout, Tensor]] = {}


def install(mixers: list[nn.Module]) -> None:
    # Registering a function would not do: eager attention is an argument of this lookup.
    lookup = ALL_ATTENTION_FUNCTIONS.get_interface
    if getattr(lookup, "func", None) is not _get_interface:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = partial(_get_interface, lookup)
    for name, build in list(ALL_MASK_ATTENTION_FUNCTIONS.items()):
        if getattr(build, "func", None) is not _build_mask:
            ALL_MASK_ATTENTION_FUNCTIONS.register(name, partial(_build_mask, name, build))
    for kind in {type(mixer) for mixer in mixers}:
        if not hasattr(kind.forward, KEYWORD):
            kind.forward = _over_sequences(kind.forward)


@contextmanager
def masks_for(layout: Layout, real: Tensor) -> Iterator[None]:
    """The model builds its masks for sequences with this padding, and not for its row of nodes.

    It does so before its first layer, so no checkpoint replays this.
    """
    _wanted[threading.get_ident()] = layout, real
    try:
        yield
    finally:
        del _wanted[threading.get_ident()]


def _build_mask(name: str, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _build_for_row(name, build, *args, **kwargs) if _wanted else build(*args, **kwargs)


@torch.compiler.disable
def _build_for_row(name: str, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() not in _wanted:
        return build(*args, **kwargs)
    layout, real = _wanted[threading.get_ident()]
    if layout.tree is not None and name in ("sdpa", "eager") and not kwargs.get("use_vmap"):
        sees, reach = kwargs.get("mask_function"), kwargs.get("local_size")
        if not kwargs.get("allow_is_causal_skip", True):
            return layout.tree.stand_in(Mask(sees))
        if reach is None or reach > layout.rows.offset.max():
            return layout.tree.stand_in(Mask(None))
        has_gaps = (layout.rows.offset[1:] > layout.rows.offset[:-1] + 1).any()
        return layout.tree.stand_in(Mask(sees, None if has_gaps else reach))
    kwargs["attention_mask"] = real.to(kwargs.get("device", real.device))
    kwargs["batch_size"], kwargs["q_length"] = real.shape
    kwargs["kv_length"] = real.shape[1]
    return build(*args, **kwargs)


def _get_interface(lookup: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return partial(_dispatch, args[0] if args else "", lookup(*args, **kwargs))


def _dispatch(name: str | None, attend: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (layout := kwargs.pop(KEYWORD, None)) is None:
        return attend(*args, **kwargs)
    return _shared(name or "eager", attend, layout, *args, **kwargs), None


def _shared(
    name: str,
    attend: Callable[..., Any],
    layout: Layout,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    is_causal = bool(getattr(module, "is_causal", True))
    if layout.causal and not is_causal:
        raise Refusal(NOT_CAUSAL)
    kwargs.pop("position_ids", None)  # Flash attention would take the row for packed sequences.

    def own(query: Tensor, key: Tensor, value: Tensor, mask: Any, **bounds: Any) -> Tensor:
        by_head = (x.transpose(1, 2) for x in (query, key, value))
        return attend(module, *by_head, mask, *args, **kwargs, **bounds)[0]

    if layout.tree is None:
        mix = partial(layout.over_sequences, partial(own, mask=attention_mask))
    else:
        mix = partial(layout.tree.attend, own, Way.of(name, args, kwargs), attention_mask)
    return layout.mixed(is_causal, mix, *(x.transpose(1, 2) for x in (query, key, value)))


def mixers_in(decoder: nn.Module) -> list[nn.Module]:
    """Find the recurrent and convolutional mixers, by the short convolution that each holds."""
    return [
        module
        for module in decoder.modules()
        if any(isinstance(x, nn.Conv1d) and x.kernel_size != (1,) for x in module.children())
    ]


def _over_sequences(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a mixer's forward, so that it alone sees the sequences."""
    names = parameters_of(forward)

    @wraps(forward)
    def dispatch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (layout := kwargs.pop(KEYWORD, None)) is None:
            return forward(module, *args, **kwargs)
        kwargs = by_name(names, args, kwargs)
        row = kwargs.pop(names[0])
        if "attention_mask" in names:
            kwargs["attention_mask"] = layout.real.to(row.device)
        mix = partial(layout.over_sequences, lambda batch: forward(module, batch, **kwargs))
        return layout.mixed(module, mix, row)

    setattr(dispatch, KEYWORD, True)
    return dispatch
