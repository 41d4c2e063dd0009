"""`share_prefixes=True`: each distinct token of a batch goes through the model's layers once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign.integrations.hf.modules import intercepted
from fastalign.integrations.hf.sharing.attention import install
from fastalign.integrations.hf.sharing.decoder import DecoderCall, find_decoder
from fastalign.integrations.hf.sharing.images import Images
from fastalign.integrations.hf.sharing.probe import numbering_of
from fastalign.integrations.hf.sharing.refusals import check_inputs
from fastalign.integrations.hf.sharing.trie import Layout
from fastalign.integrations.hf.verdicts import verdicts_of

_NOT_CONTENT = ("input_ids", "attention_mask", "position_ids")
# Less, such as a common first token, does not pay for gathering in every layer.
_LEAST_SAVING = 0.02


class Sharing:
    """One forward of `model`, by way of `call(**inputs)`. Refuses what cannot be shared exactly.

    Attributes:
        saved_share: After the forward, the share of the batch's positions that were not computed.
    """

    @torch.compiler.disable
    def __init__(
        self,
        model: PreTrainedModel,
        call: Callable[..., Any],
        inputs: dict[str, Any],
        labels: Tensor,
        shift: bool,
        virtual_tokens: int,
    ) -> None:
        check_inputs(inputs, virtual_tokens)
        install()
        self.model, self.inputs, ids = model, inputs, inputs["input_ids"]
        self.decoder = find_decoder(model)
        with verdicts_of(model).lock:
            self.numbering = numbering_of(model, self.decoder, call, ids.device)
        mask = inputs.get("attention_mask")
        self.real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids) != 0
        self.kept = _kept(self.real, labels, shift)
        self.images = Images(model, ids)
        self.saved_share = torch.zeros((), device=ids.device)
        if any(map(_drops_out, self.decoder.modules())):
            self._warn_once(
                "With share_prefixes=True, rows that share a token share its dropout mask too, "
                "so training differs from that without it. Set dropout to 0, LoRA's included, "
                "and any router jitter."
            )

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.images.encoded_once(), intercepted([self.decoder], self._run, compiled=True):
            yield

    @torch.compiler.disable(recursive=False)
    def _run(self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch, layout, positions = self._plan(args, kwargs)
        if layout is None:
            return forward(*args, **kwargs)
        return batch.run(forward, layout, positions)

    @torch.compiler.disable
    def _plan(self, args: Any, kwargs: dict[str, Any]) -> tuple[DecoderCall, Layout | None, Tensor]:
        batch = DecoderCall(self.decoder, args, kwargs, self.real)
        positions = batch.positions(self.numbering)
        layout = batch.layout(self._keys(batch), self.kept, positions)
        saved = 1 - len(layout.first) / self.real.numel()
        if saved < _LEAST_SAVING:
            return batch, None, positions
        self.saved_share.fill_(saved)
        return batch, layout, positions

    def _keys(self, batch: DecoderCall) -> list[Tensor]:
        """What must be equal, beside their positions and their past, for tokens to be one."""
        ids = self.inputs["input_ids"]
        keys, media = [ids], set()
        for name, value in self.inputs.items():
            if name in _NOT_CONTENT or value is None or isinstance(value, int | float | str):
                continue
            if isinstance(value, Tensor) and name.endswith("type_ids") and value.shape == ids.shape:
                keys.append(value)
            elif not isinstance(value, Tensor) or value.dim():
                media.add(name)
        if not media:
            return keys
        images, embeddings = self.images.token_keys(), batch.kwargs.get("inputs_embeds")
        if images is not None and embeddings is not None and media <= self.images.understood:
            # The sum guards against a model that puts its features in another order.
            return [*keys, images, embeddings.detach().sum(-1, dtype=torch.float32)]
        self._warn_once(
            f"fastalign cannot tell which rows have equal {', '.join(sorted(media))}, so "
            "share_prefixes=True only removes the padding of such batches."
        )
        return [torch.arange(len(ids), device=ids.device)[:, None].expand_as(ids)]

    def _warn_once(self, message: str) -> None:
        given = verdicts_of(self.model).warnings
        if message not in given:
            given.add(message)
            warnings.warn(message, stacklevel=2)


def _kept(real: Tensor, labels: Tensor, shift: bool) -> Tensor:
    """A label that is scored from padding may depend on all the padding of its row."""
    if labels.shape != real.shape:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)}, but input_ids {tuple(real.shape)}. "
            "Give one label per position."
        )
    scores = labels.to(real.device) != -100
    if shift:
        scores = F.pad(scores[:, 1:], (0, 1))
    return real | (scores & ~real).any(1, keepdim=True)


def _drops_out(module: nn.Module) -> bool:
    if not module.training:
        return False
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (p for name, p in vars(module).items() if "dropout" in name or "jitter" in name)
    return any(isinstance(p, float) and p > 0 for p in rates)
