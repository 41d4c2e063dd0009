"""`share_prefixes`: each distinct token of a batch goes through the model once."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign import torch_compat
from fastalign.integrations.hf.modules import can_run, find_language_model, intercepted, wrappers_of
from fastalign.integrations.hf.packing import BOUNDARIES, stated_starts
from fastalign.integrations.hf.sharing.attention import install
from fastalign.integrations.hf.sharing.decoder import DecoderCall, find_decoder
from fastalign.integrations.hf.sharing.images import Images
from fastalign.integrations.hf.sharing.layout import Layout
from fastalign.integrations.hf.sharing.probe import Traits, traits_of
from fastalign.integrations.hf.sharing.refusals import (
    NOT_CAUSAL,
    Refusal,
    check_adapters,
    check_attention,
    check_inputs,
)
from fastalign.integrations.hf.sharing.trie import Rows, Trie
from fastalign.integrations.hf.verdicts import foreign_hooks, verdicts_of

_NOT_CONTENT = ("input_ids", "attention_mask", "position_ids", *BOUNDARIES)
# Less, such as a common first token, does not pay for gathering in every layer.
_LEAST_SAVING = 0.02
# How much larger a packed batch may get where its sequences must be padded side by side.
_MOST_PADDED = 2


class Sharing:
    """One forward of `model`, by way of `call(**inputs)`.

    Args:
        mode: `share_prefixes`. What cannot be shared exactly is an error if this is True, and else
            takes the plain forward.

    Attributes:
        layout: After the forward, where the head's input lies. None if that is the batch.
    """

    @torch.compiler.disable
    def __init__(
        self,
        mode: bool | str,
        model: PreTrainedModel,
        call: Callable[..., Any],
        inputs: dict[str, Any],
        labels: Tensor,
        shift: bool,
    ) -> None:
        self.mode, self.model, self.inputs = mode, model, inputs
        self.layout: Layout | None = None
        self.traits: Traits | None = None
        if mode is False:
            return
        needed = False
        with self._refusals():
            check_adapters(model, call)
            check_inputs(inputs)
            if self._read_batch(labels, shift) or mode is True:
                self._check_model(call)
                needed = True
        with self._refusals():
            traits = traits_of(model, call, labels.device, needed)
            if needed and traits is not None:
                if self.rows.is_packed and not traits.packs:
                    raise Refusal("its own forward lets a packed sequence see the one before it")
                self.traits = traits

    @property
    def saved_share(self) -> float:
        """The share of the batch's positions that were not computed."""
        return 0.0 if self.layout is None else 1 - self.layout.count / self.real.numel()

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            _refuse(self.model, self.mode, refusal)

    def _read_batch(self, labels: Tensor, shift: bool) -> bool:
        """Find the sequences with one sync, and return whether the ids leave anything to save."""
        ids, mask = self.inputs["input_ids"], self.inputs.get("attention_mask")
        if labels.shape != ids.shape or not ids.numel():
            raise Refusal(
                f"labels have shape {tuple(labels.shape)}, and input_ids {tuple(ids.shape)}"
            )
        self.real = (
            torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) != 0
        )
        scores = labels.to(ids.device) != -100
        scores = F.pad(scores[:, 1:], (0, 1)) if shift else scores
        flags = self.real, scores, *_starts(self.inputs)
        host = torch.stack([ids, *(x.to(ids) for x in flags)]).cpu().numpy()
        real, scored, starts, unclear = host[1:] != 0
        if unclear.any():
            raise Refusal(
                "its position_ids jump, or its mask or other inputs mark packed sequences"
            )
        self.rows = Rows(real, starts if starts.any() else None)
        # A label that is scored from padding may depend on all the padding of its row.
        self.padding = np.flatnonzero(~real & (scored & ~real).any(1, keepdims=True))
        nodes = len(Trie(self.rows, host[0].flatten()[self.rows.tokens]).first)
        return nodes > 0 and self._pays(nodes + len(self.padding))

    def _pays(self, nodes: int) -> bool:
        return nodes <= (1 - _LEAST_SAVING) * self.real.numel()

    def _check_model(self, call: object) -> None:
        self.decoder = find_decoder(self.model)
        check_attention(self.decoder)
        modules = list(self.model.modules())
        self.is_compiled = any(map(torch_compat.is_compiled, modules))
        if self.mode is not True:
            around = wrappers_of(call, self.model) if isinstance(call, nn.Module) else []
            if foreign_hooks([*around, self.model, self.model.base_model, *self.decoder.modules()]):
                raise Refusal("it has hooks, which may expect the batch. Pass True if they do not")
            inner = filter(torch_compat.is_compiled, modules[1:] if self.is_compiled else ())
            if any(self.decoder in module.modules() for module in inner):
                raise Refusal("its stack of layers is compiled as a whole, perhaps with fullgraph")
        self.has_neftune = self.decoder.training and bool(
            getattr(self.model.get_input_embeddings(), "neftune_noise_alpha", None)
        )
        self.is_random = self.has_neftune or any(map(_drops_out, modules))

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.traits is not None:
                install([])
                self.images = Images(self.model, self.inputs["input_ids"])
                if not self.is_random:
                    stack.enter_context(self.images.encoded_once())
                stack.enter_context(intercepted([self.decoder], self._run, compiled=True))
            yield

    @torch.compiler.disable(recursive=False)
    def _run(self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        planned = self._plan(args, kwargs, torch_compat.is_under_compile())
        if planned is None:
            return forward(*args, **kwargs)
        batch, layout, positions = planned
        if self.has_neftune and batch.kwargs.get("inputs_embeds") is None:
            with _embedding_the_batch(self.decoder, batch.kwargs["input_ids"], layout):
                return batch.run(forward, layout, positions)
        return batch.run(forward, layout, positions)

    @torch.compiler.disable
    def _plan(
        self, args: Any, kwargs: dict[str, Any], is_traced: bool
    ) -> tuple[DecoderCall, Layout, Tensor] | None:
        assert self.traits is not None
        with self._refusals():
            batch = DecoderCall(self.decoder, args, kwargs, self.real)
            self._check_unchanged(batch)
            if not (self.traits.is_causal or batch.has_whole_masks()):
                raise Refusal(NOT_CAUSAL)
            positions = batch.positions(self.traits.numbering)
            trie, padding, is_causal = batch.trie(
                self.rows, self._keys(batch), self.padding, positions
            )
            if not (len(trie.first) and self._pays(len(trie.first) + len(padding))):
                return None
            layout = Layout(self.rows, trie, padding, is_causal, batch.real.device)
            # A compiler would trace each tree anew.
            is_eager = not (is_traced or self.is_compiled)
            if self.traits.attends_on_tree and is_eager and not len(self.padding):
                layout.tree = batch.tree(layout)
            if layout.tree is None or self.traits.has_mixers:
                if layout.real.numel() > _MOST_PADDED * self.real.numel():
                    return None
                layout.prepare_sequences()
            self.layout = layout
            return batch, layout, positions
        return None

    def _check_unchanged(self, batch: DecoderCall) -> None:
        """A wrapper, or the model itself, may give the layers another mask or other positions."""
        inner = {name: batch.kwargs.get(name) for name in ("attention_mask", "position_ids")}
        if all(x is self.inputs.get(name) for name, x in inner.items()) or batch.built_masks():
            return
        starts, unclear = _starts(self.inputs | inner)
        real = self.real.new_ones(()) if (mask := inner["attention_mask"]) is None else mask != 0
        if (unclear | (starts != _starts(self.inputs)[0]) | (real.to(starts) != self.real)).any():
            raise Refusal("its layers get another mask or other sequences than the model does")

    def _keys(self, batch: DecoderCall) -> list[Tensor]:
        """What must be equal, beside their positions and their past, for tokens to be one."""
        ids = self.inputs["input_ids"]
        keys, media = [ids], set()
        apart = [torch.from_numpy(self.rows.sequence).view_as(ids)]
        if self.is_random:
            log_once(self.model, "draws noise for each row, so only its padding is left out")
            return apart
        if self.traits and self.traits.has_mixers:  # Their state moves on through padding too.
            keys.append(torch.from_numpy(self.rows.column).view_as(ids))
        # What the layers get may differ from the ids, as where images are put in.
        inner_ids, embeddings = batch.kwargs.get("input_ids"), batch.kwargs.get("inputs_embeds")
        if embeddings is not None:
            keys.append(embeddings.detach().flatten(2).sum(-1, dtype=torch.float32))
        elif inner_ids is not ids:
            keys.append(inner_ids)
        for name, value in self.inputs.items():
            if name in _NOT_CONTENT or value is None or isinstance(value, int | float | str):
                continue
            if isinstance(value, Tensor) and name.endswith("type_ids") and value.shape == ids.shape:
                keys.append(value)
            elif not isinstance(value, Tensor) or value.dim():
                media.add(name)
        if not media:
            return keys
        images = self.images.token_keys()
        if images is not None and embeddings is not None and media <= self.images.understood:
            return [*keys, images]
        names = ", ".join(sorted(media))
        log_once(
            self.model, f"has {names} that cannot be compared, so only its padding is left out"
        )
        return apart


def decide_sharing(wrapped: nn.Module, mode: bool | str, obstacle: str | None = None) -> bool | str:
    """Return the mode for a patched model's forwards. True raises now for what it would later."""
    model = find_language_model(wrapped)
    try:
        if mode and obstacle:
            raise Refusal(obstacle)
        if mode:
            check_adapters(model, wrapped)
        if mode is True and can_run(model):
            traits_of(model, model.forward, model.device)
    except Refusal as refusal:
        _refuse(model, mode, refusal)
        return False
    return mode


def _refuse(model: PreTrainedModel, mode: bool | str, cause: Refusal) -> None:
    if mode is True:
        raise NotImplementedError(
            f"fastalign cannot share prefixes in {type(model).__name__}: {cause}. "
            "Leave share_prefixes at 'auto'."
        ) from None
    log_once(model, f"runs its plain forward, with no prefix shared: {cause}")


def log_once(model: PreTrainedModel, clause: str) -> None:
    if clause not in (logged := verdicts_of(model).logged):
        logged.add(clause)
        logging.getLogger("fastalign").warning("fastalign: %s %s.", type(model).__name__, clause)


def _starts(inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return where a sequence follows another in its row, and where the inputs leave that open."""
    ids = inputs["input_ids"]
    positions: Any = inputs.get("position_ids")
    starts = unclear = torch.zeros_like(ids, dtype=torch.bool)
    # Of multimodal positions, only the first of four axes marks sequences.
    marks = positions is not None and (positions.dim() == 2 or len(positions) == 4)
    order = (positions if positions.dim() == 2 else positions[0]).to(ids.device) if marks else None
    if (mask := inputs.get("attention_mask")) is not None:
        # Frameworks that change attention number a row's sequences in its mask.
        unclear = (mask := mask.to(ids.device)) > 1
        if order is not None:  # Flash attention drops a mask of ones, and then heeds a restart.
            restarts = (order.diff() <= 0) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
            unclear = unclear | F.pad(restarts, (1, 0))
    elif order is not None:
        starts = F.pad(order.diff() != 1, (1, 0)).expand_as(ids)
        unclear = starts & (order != 0)
    if (stated := stated_starts(inputs, ids)) is not None:
        unclear = unclear | F.pad((stated != starts)[:, 1:], (1, 0))
    return starts, unclear


@contextmanager
def _embedding_the_batch(decoder: PreTrainedModel, ids: Tensor, layout: Layout) -> Iterator[None]:
    """Let the embedding and its hooks see the batch, since NEFTune's noise depends on its width."""
    embedding, thread = decoder.get_input_embeddings(), threading.get_ident()

    def before(*_: Any) -> Any:
        return (ids,) if threading.get_ident() == thread else None

    def after(_: nn.Module, __: Any, output: Tensor) -> Any:
        return layout.to_row(output) if threading.get_ident() == thread else None

    with embedding.register_forward_pre_hook(before), embedding.register_forward_hook(after):
        yield


def _drops_out(module: nn.Module) -> bool:
    if not module.training:
        return False
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (p for name, p in vars(module).items() if "drop" in name or "jitter" in name)
    return any(isinstance(p, float) and p > 0 for p in rates)
