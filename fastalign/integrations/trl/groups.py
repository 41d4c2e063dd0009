"""Puts the rows of a group back into one micro-batch, so that they can share their prompt.

GRPO and RLOO shuffle a generation batch and then cut it into micro-batches. Between the two, rows
return to the order of their generation, but never move to another optimizer step.
"""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastalign.integrations.hf.modules import find_language_model
from fastalign.integrations.hf.sharing import log_once
from fastalign.integrations.trl.attributes import has_stock_loss, replaced, surrounded
from fastalign.integrations.trl.contract import is_tested

_PLACE = "fastalign_place"
# These divide a row's loss by something that does not depend on the rest of its micro-batch.
_ADDITIVE = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def keep_groups_together(trainer: Any, kind: type) -> AbstractContextManager[None]:
    """Regroup the rows of `trainer`, whose stock TRL class is `kind`."""
    module = sys.modules[kind.__module__]

    def regrouping() -> AbstractContextManager[None]:
        # Generation batches, optimizer steps and epochs all begin at multiples of this.
        span = math.gcd(trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps)
        if span == 1 or not trainer.model.training:
            return nullcontext()
        if cause := _obstacle(trainer):
            log_once(
                find_language_model(trainer.model),
                "shares less than it could: the rows of a group stay shuffled over the "
                f"micro-batches, since moving them could change the gradient with {cause}",
            )
            return nullcontext()
        shuffle, split = module.shuffle_sequence_dict, module.split_tensor_dict
        return replaced(
            module,
            shuffle_sequence_dict=lambda rows: shuffle(_numbered(rows)),
            split_tensor_dict=lambda rows, count: split(_sorted(rows, count // span), count),
        )

    return surrounded(trainer, "_prepare_inputs", regrouping)


def _obstacle(trainer: Any) -> str | None:
    loss_type = getattr(trainer, "loss_type", "grpo")  # RLOO's one loss is a mean over rows
    found = {
        "an untested TRL": not is_tested(),
        "a subclass or a loss of your own": not has_stock_loss(trainer),
        f"loss_type={loss_type!r}": loss_type not in _ADDITIVE,
        "top_entropy_quantile": getattr(trainer, "top_entropy_quantile", 1.0) < 1,
        "an entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
        "the experts' balance loss": getattr(trainer, "aux_loss_enabled", False),
    }
    return next((cause for cause, holds in found.items() if holds), None)


def _numbered(rows: dict[str, Any]) -> dict[str, Any]:
    return {**rows, _PLACE: torch.arange(len(rows["prompt_ids"]))}


def _sorted(rows: dict[str, Any], parts: int) -> dict[str, Any]:
    """Sort each of the equal `parts` of `rows` back into the order that `_numbered` saw."""
    place = rows[_PLACE]
    part = torch.arange(len(place)) // (len(place) // parts)
    order = (part * len(place) + place).argsort()

    def take(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[order] if value.dim() else value
        return None if value is None else [value[row] for row in order.tolist()]

    return {name: take(value) for name, value in rows.items() if name != _PLACE}
