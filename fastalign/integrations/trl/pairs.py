"""The forward of TRL's `ORPOTrainer` and `CPOTrainer`, which have no fused head to replace."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fastalign.integrations import hf
from fastalign.integrations.hf.scoring import Options
from fastalign.integrations.trl.attributes import check_stock_methods, replaced
from fastalign.integrations.trl.step import log_saved_share

# The first two are replaced, and the last gets no logits.
_METHODS = ("concatenated_forward", "get_batch_logps", "get_batch_loss_metrics")


def use_fastalign_pairs(trainer: Any, kind: type, options: Options) -> AbstractContextManager[None]:
    """Replace the forward of `trainer`, whose stock TRL class is `kind`."""
    check_stock_methods(trainer, kind, _METHODS, "hf.token_logprobs")
    forward = functools.partial(_forward, trainer, kind.__name__ == "ORPOTrainer", options)
    return replaced(trainer, concatenated_forward=forward)


def _forward(
    trainer: Any, orpo: bool, options: Options, model: nn.Module, batch: dict[str, Any]
) -> tuple[Tensor | None, ...]:
    padding = trainer.padding_value if orpo else trainer.pad_token_id
    rows = trainer.concatenated_inputs(
        batch, padding_value=padding, device=trainer.accelerator.device
    )
    ids, mask, labels = (
        rows[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels")
    )
    pairs, replies = len(batch["chosen_labels"]), labels[:, 1:] != -100
    if orpo:  # its NLL covers the chosen row's prompt too
        prompt = (labels == -100) & (mask == 1)
        prompt[pairs:] = False
        labels = torch.where(prompt, ids, labels)
    experts: dict[str, Any] = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
    stats = hf.token_stats(
        model,
        ids,
        labels,
        attention_mask=mask,
        outputs=options.outputs,
        backend=options.backend,
        cache_bytes=options.cache_bytes,
        grad_noise=options.grad_noise,
        share_prefixes=options.share_prefixes,
        **experts,
    )
    if stats.saved_share is not None:
        log_saved_share(trainer, stats.saved_share)

    assert stats.mean_logits is not None
    logprobs, mean_logits = (x[:, 1:].to(ids.device) for x in (stats.logprobs, stats.mean_logits))
    totals = logprobs.where(replies, 0).sum(1)
    if orpo or trainer.loss_type in ("ipo", "simpo"):
        totals = totals / replies.sum(1)
    nll = -logprobs[:pairs].sum() / (labels[:pairs, 1:] != -100).sum()
    if not orpo and trainer.cpo_alpha == 0:
        nll = torch.zeros_like(nll)
    # The trainer only logs the mean of what it gets as logits.
    chosen, rejected = (mean_logits[x][replies[x]] for x in (slice(pairs), slice(pairs, None)))
    return totals[:pairs], totals[pairs:], chosen, rejected, nll, stats.aux_loss
