"""Dynamic β for TRL's `DPOTrainer`, whose losses broadcast a `[pairs]` β as they stand."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastalign import DynamicBeta
from fastalign.integrations.trl.attributes import replaced
from fastalign.integrations.trl.contract import require
from fastalign.losses.preference.beta import beta_values

_MARGIN = "fastalign_score_margin"


@dataclass(frozen=True)
class ScoreBeta:
    """`DynamicBeta` for a TRL trainer: its `beta` is the base, and its data holds the scores.

    Attributes:
        chosen: The field of the chosen answer's score.
        rejected: The field of the rejected answer's score.
        w: As in `DynamicBeta`.
        k: As in `DynamicBeta`.
        negative: As in `DynamicBeta`.
    """

    chosen: str = "score_chosen"
    rejected: str = "score_rejected"
    w: float = DynamicBeta.w
    k: float = DynamicBeta.k
    negative: str = DynamicBeta.negative

    def __post_init__(self) -> None:
        _rule(self, torch.zeros(1), DynamicBeta.base)


def _rule(beta: ScoreBeta, margin: Tensor, base: float) -> DynamicBeta:
    return DynamicBeta(margin, base=base, w=beta.w, k=beta.k, negative=beta.negative)


@dataclass(frozen=True)
class _Collator:
    """Adds the margins to a batch. A class, since data-loader workers may need to pickle it."""

    collate: Callable[[list[dict[str, Any]]], dict[str, Any]]
    beta: ScoreBeta

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        margins = [_score(row, self.beta.chosen) - _score(row, self.beta.rejected) for row in rows]
        return {**self.collate(rows), _MARGIN: torch.tensor(margins)}


def _score(row: dict[str, Any], field: str) -> float:
    value: Any = row.get(field)
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, str) or not hasattr(value, "__float__") or math.isnan(value):
        raise ValueError(
            f"Dynamic β needs a number in the field {field!r} of every row, and got {value!r}. "
            "Give an unscored pair two equal scores."
        )
    return float(value)


def use_score_beta(trainer: Any, beta: ScoreBeta) -> AbstractContextManager[None]:
    require(trainer, "beta", "loss_types", "_compute_loss", "compute_ref_log_probs")
    _check(trainer, beta)
    compute_loss, references = trainer._compute_loss, trainer.compute_ref_log_probs

    def loss(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _MARGIN not in inputs:
            raise ValueError(
                "This batch has no scores. Make data loaders after patch(trainer, beta=...)."
            )
        # DeepSpeed casts a batch's floats to half precision.
        margin = inputs[_MARGIN].float()
        values = beta_values(_rule(beta, margin, trainer.beta), margin, margin)
        _log(trainer, values, margin)
        with replaced(trainer, beta=values):
            return compute_loss(model, _without_margin(inputs), *args, **kwargs)

    trainer._set_signature_columns_if_needed()
    return replaced(
        trainer,
        _signature_columns=[*trainer._signature_columns, beta.chosen, beta.rejected],
        data_collator=_Collator(trainer.data_collator, beta),
        _compute_loss=loss,
        compute_ref_log_probs=lambda model, inputs: references(model, _without_margin(inputs)),
        _eval_dataloaders={},
    )


def _check(trainer: Any, beta: ScoreBeta) -> None:
    if not isinstance(beta, ScoreBeta):
        raise TypeError(
            f"beta must be a ScoreBeta, got {type(beta).__name__}. A fixed β goes in DPOConfig."
        )
    for loss_type in trainer.loss_types:
        if loss_type in ("aot", "aot_unpaired"):
            raise NotImplementedError(
                f"loss_type={loss_type!r} sorts the batch, so its terms belong to no one pair and "
                "cannot take a β for each. Choose another loss_type, or leave out beta."
            )
    held_out = trainer.eval_dataset
    held_out = held_out.values() if isinstance(held_out, dict) else [held_out]
    for dataset in (trainer.train_dataset, *held_out):
        fields = getattr(dataset, "column_names", None)  # a stream may not know its fields
        for field in (beta.chosen, beta.rejected):
            if fields is not None and field not in fields:
                raise ValueError(
                    f"A data set has no field {field!r}, only {fields}. Name the score fields "
                    "with ScoreBeta(chosen=..., rejected=...)."
                )


def _without_margin(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != _MARGIN}


def _log(trainer: Any, values: Tensor, margin: Tensor) -> None:
    values, margin = trainer.accelerator.gather((values, margin))
    summary = torch.stack([values.mean(), *values.aminmax(), (margin < 0).float().mean()])
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    names = "mean", "min", "max", "negative_margins"
    for name, value in zip(names, summary.tolist(), strict=True):
        metrics[f"beta/{name}"].append(value)
