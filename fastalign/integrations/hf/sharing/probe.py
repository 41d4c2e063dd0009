"""Testing whether a model gives its own results on a row of nodes.

The row is in reverse order, so nothing works by luck. Between its nodes lie decoys that no position
uses, and that are NaN from the first attention on. A layer that mixes tokens by itself spreads the
NaN, however small its weights and whatever the dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign.backends.gpu import allows_tf32
from fastalign.integrations.hf.head import head_input, whole
from fastalign.integrations.hf.modules import intercepted, undisturbed, without_replication
from fastalign.integrations.hf.separation import separates
from fastalign.integrations.hf.sharing.attention import install, mixers_in
from fastalign.integrations.hf.sharing.decoder import (
    DecoderCall,
    Numbering,
    by_column,
    by_count,
    find_decoder,
)
from fastalign.integrations.hf.sharing.layout import Layout
from fastalign.integrations.hf.sharing.refusals import Refusal, obstacle_in
from fastalign.integrations.hf.sharing.trie import Rows
from fastalign.integrations.hf.verdicts import conditions, foreign_hooks, verdicts_of

# A fork, and padding (0) on the right, on the left and within a row.
_BATCH = (
    (5, 9, 7, 12, 4, 15, 8, 11, 6, 13),
    (5, 9, 7, 12, 14, 10, 6, 0, 0, 0),
    (0, 0, 8, 13, 0, 0, 0, 4, 15, 9),
)
_FLOAT32_TOLERANCE = 1e-4
_OWN_ATTENTION = "its layers do not pass the batch to Transformers' attention interface"
_FAILURES = (RuntimeError, ValueError, TypeError, LookupError, AssertionError, AttributeError)


class Traits(NamedTuple):
    """What the probe has learnt of a model that can share.

    Attributes:
        attends_on_tree: Whether its attention also works segment by segment.
        is_causal: Whether its attention is causal where it gets no mask.
        has_mixers: Whether it has recurrent or convolutional layers.
        packs: Whether its own forward keeps sequences apart where the positions restart.
    """

    numbering: Numbering
    attends_on_tree: bool
    is_causal: bool
    has_mixers: bool
    packs: bool = False


def traits_of(
    model: PreTrainedModel, call: Callable[..., Any], device: torch.device, needed: bool = True
) -> Traits | None:
    """Probe the model, or refuse it. Under FSDP every rank must ask, `needed` or not."""
    owner = call = without_replication(call) if isinstance(call, nn.Module) else call
    key = None
    if needed:
        modules = list(model.modules())
        parts = [x for x in modules if isinstance(x, PreTrainedModel)]
        key = "sharing", conditions(model, parts), *map(type, modules), foreign_hooks(modules)
    with (verdicts := verdicts_of(model)).lock:
        owner = owner if isinstance(owner, nn.Module) else model
        verdict = verdicts.get(owner, key, lambda: _probe(model, call, device), needed)
    if needed and isinstance(verdict, str):
        raise Refusal(verdict)
    return verdict if isinstance(verdict, Traits) else None


class _Decoyed(Layout):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.prepare_sequences()
        self.node = 2 * (self.count - self.node) - 1
        self.first = self.first.flip(0).repeat_interleave(2)
        self.seen: set[object] = set()

    def mixed(self, part: object, mix: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        self.seen.add(part)
        nodes = [row[:, 1::2].flip(1) for row in rows]
        output = mix(*nodes)
        if isinstance(part, nn.Module):  # Other values in the dropped padding must change nothing.
            grid = self._grid
            self._grid = grid.where(self.real, (grid + 1) % self.count)
            again, self._grid = mix(*nodes), grid
            if not torch.allclose(output, again, rtol=1e-3, atol=1e-6 * float(output.abs().max())):
                raise Refusal("its recurrent layers read the padding")
        row = output.flip(1).repeat_interleave(2, 1)
        row[:, ::2] = math.nan
        return row


def _probe(model: PreTrainedModel, call: Callable[..., Any], device: torch.device) -> Traits | str:
    try:
        with undisturbed(model):
            traits = _Probe(model, call, device).run()
    except Refusal as refusal:
        return str(refusal)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as failure:
        return f"its forward fails on a small batch of text ({_first_line(failure)})"
    with suppress(*_FAILURES):
        packs = separates(model, call, {"position_ids": torch.ones(1, 1)}, device)
        traits = traits._replace(packs=packs)
    return traits


class _Probe:
    def __init__(self, model: PreTrainedModel, call: Callable[..., Any], device: torch.device):
        self.model, self.call, self.decoder = model, call, find_decoder(model)
        self.ids, self.mixers = torch.tensor(_BATCH, device=device), mixers_in(self.decoder)
        self.verdict: Traits | str = "its forward does not call its stack of layers as a module"

    def run(self) -> Traits:
        if cause := obstacle_in(self.decoder, self.mixers):
            raise Refusal(cause)
        install(self.mixers)
        expected = self._head_input(self._compare)[self.ids != 0]
        if isinstance(self.verdict, str):
            raise Refusal(self.verdict)
        # What lies between the layers and the head must take the row as it is.
        found = self._head_input(self._shared)
        if found.shape[:2] != (1, len(self.layout.first)) or not _error(
            self.layout.to_batch(found)[self.ids != 0], expected
        ) <= _tolerance(self.decoder, found.device):
            raise Refusal("what precedes its head reads the batch's shape")
        return self.verdict

    def _head_input(self, decode: Callable[..., Any]) -> Tensor:
        inputs = {"input_ids": self.ids, "attention_mask": (self.ids != 0).long()}
        with intercepted([self.decoder], decode):
            hidden, _ = head_input(self.model, lambda: self.call(**inputs, use_cache=False))
        return hidden.to(self.ids.device)

    def _compare(
        self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        plain = forward(*args, **kwargs)
        try:  # The forward must run to its end, or FSDP is left in the middle of one.
            batch = DecoderCall(self.decoder, args, kwargs, self.ids != 0)
            self.verdict = self._judge(batch, forward, plain[0])
        except Refusal as refusal:
            self.verdict = str(refusal)
        return plain

    def _shared(
        self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        batch = DecoderCall(self.decoder, args, kwargs, self.ids != 0)
        return batch.run(forward, self.layout, self.positions)

    def _judge(
        self, batch: DecoderCall, forward: Callable[..., Any], plain: Tensor
    ) -> Traits | str:
        def error_of(states: Tensor) -> float:
            return _error(whole(states)[batch.real.to(states.device)], expected)

        def error_at(positions: Tensor) -> float:
            return error_of(forward(**batch.kwargs | {"position_ids": positions})[0])

        def error_on_row() -> float:
            return error_of(layout.to_batch(whole(batch.run(forward, layout, self.positions)[0])))

        expected = whole(plain)[batch.real.to(plain.device)]
        if not expected.isfinite().all():
            return (
                "its own forward is not finite on a small padded batch, so nothing can be compared"
            )
        layout: Any = None
        try:
            # These have the shapes of the plain forward, so they round as it does in any dtype.
            noise = _FLOAT32_TOLERANCE + 2 * error_of(forward(**batch.kwargs)[0])
            # Padding is dropped, so its position is free, and some models look it up.
            given = {way: batch.positions(way).clamp(min=0) for way in (by_column, by_count)}
            fitting = [way for way, positions in given.items() if error_at(positions) <= noise]
            reads_positions = error_at(given[by_column].flip(-1)) > noise
            numbering = fitting[0] if fitting else by_column
            rows, self.positions = Rows(np.array(_BATCH) != 0), given[numbering]
            parts = batch.trie(rows, [self.ids], rows.tokens[:0], self.positions)
            self.layout = layout = _Decoyed(rows, *parts, batch.real.device)
            error = error_on_row()
        except torch.OutOfMemoryError:
            raise
        except _FAILURES as failure:
            if layout is None or not layout.seen:
                return f"{_OWN_ATTENTION} ({_first_line(failure)})"
            return f"its layers read the batch's shape outside attention ({_first_line(failure)})"
        tolerance = _tolerance(batch.decoder, plain.device)
        attends, saw_mixers = layout.seen & {True, False}, layout.seen >= set(self.mixers)
        causes = {
            "all its layers are recurrent": bool(self.mixers) and saw_mixers and not attends,
            _OWN_ATTENTION: not attends,
            "its layers mix tokens outside attention": math.isnan(error) or not saw_mixers,
            "it numbers its positions in a way of its own": not fitting,
            "it does not take its positions from position_ids": not (reads_positions or self.mixers)
            and error > noise,
            "its results change when its tokens are rearranged and given their positions": error
            > tolerance,
        }
        if cause := next((cause for cause, holds in causes.items() if holds), None):
            return cause
        on_tree, layout.tree = False, batch.tree(layout, always=True)
        if layout.tree is not None:
            with suppress(*_FAILURES):
                on_tree = error_on_row() <= max(2 * error, min(tolerance, 0.02))
        layout.tree = None
        return Traits(numbering, on_tree, False not in layout.seen, bool(self.mixers))


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def _first_line(failure: Exception) -> str:
    return str(failure).partition("\n")[0].rstrip(".") or type(failure).__name__


def _tolerance(decoder: nn.Module, device: torch.device) -> float:
    """Matmuls of another height round differently, and may send a token to another expert."""
    exact = (
        all(p.dtype.itemsize >= 4 for p in decoder.parameters())
        and not torch.is_autocast_enabled(device.type)
        and not (device.type == "cuda" and allows_tf32())
    )
    return _FLOAT32_TOLERANCE if exact else 0.1
