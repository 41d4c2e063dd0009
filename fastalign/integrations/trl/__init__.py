"""Runs the head of a TRL trainer's models on fastalign. The losses and logs stay TRL's own."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from torch import nn
from transformers import Trainer

from fastalign.integrations.hf.modules import find_language_model, find_projections
from fastalign.integrations.hf.scoring import Options
from fastalign.integrations.hf.sharing import decide_sharing
from fastalign.integrations.trl import step
from fastalign.integrations.trl.beta import ScoreBeta, use_score_beta
from fastalign.integrations.trl.contract import check_trl, is_tested, require
from fastalign.integrations.trl.distillation import use_fastalign_divergence
from fastalign.integrations.trl.forward import Fused, use_fastalign_head
from fastalign.integrations.trl.groups import keep_groups_together
from fastalign.integrations.trl.kinds import KINDS, check_options, obstacle_to_sharing, stock_class
from fastalign.integrations.trl.pairs import use_fastalign_pairs

__all__ = ["ScoreBeta", "patch", "unpatch"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def patch(
    trainer: AnyTrainer,
    *,
    beta: ScoreBeta | None = None,
    backend: str = "auto",
    grad_noise: float = 0.0,
    share_prefixes: bool | str = "auto",
    cache_bytes: int | str | None = None,
) -> AnyTrainer:
    """Makes `trainer` get its log-probs from fastalign, until `unpatch`.

    Args:
        trainer: TRL's SFT, DPO, KTO, GRPO, RLOO, AsyncGRPO, Distillation, ORPO or CPO trainer.
        beta: For DPO: a β for each pair, from the data set's score fields.
        backend: As in `fastalign.token_stats`.
        grad_noise, cache_bytes: As in `LazyLogits`. With `grad_noise` the trainer also logs
            `fastalign/kept_share`.
        share_prefixes: As in `hf.token_stats`, for each of the trainer's models. The trainer also
            logs `fastalign/saved_share`. GRPO and RLOO keep the rows of a group together, where
            that leaves the gradient as it is.

    Returns:
        `trainer`, so that `patch(trainer).train()` reads well.

    Raises:
        NotImplementedError: For a TRL, trainer, option or head that is not supported. The message
            names it, and the trainer is left as it was.
    """
    unknown_keywords = check_trl()
    stock = stock_class(trainer)
    name, kind = stock.__name__, KINDS[stock.__name__]
    require(trainer, *kind.attributes)
    options = Options.for_patch(share_prefixes, grad_noise, cache_bytes, backend)
    if hasattr(trainer, "_fastalign_patch"):
        raise RuntimeError("This trainer is patched already. Call unpatch(trainer) first.")
    if beta is not None and name != "DPOTrainer":
        raise ValueError(f"beta is for a DPOTrainer, and this is a {type(trainer).__name__}.")
    find_projections(find_language_model(trainer.model))
    obstacle = obstacle_to_sharing(trainer, name)
    share_prefixes = decide_sharing(trainer.model, options.share_prefixes, obstacle)

    weighting = ("log_sum_sq_probs",) if name == "DPOTrainer" and trainer.use_weighting else ()
    options = replace(
        options,
        outputs=kind.outputs + weighting,
        temperature=trainer.temperature if kind.samples else 1.0,
        float32=getattr(trainer.args, "cast_lm_head_to_fp32", False),
        share_prefixes=share_prefixes,
    )
    check_options(trainer, name, options)
    with ExitStack() as undo:

        def use_head(wrapped: nn.Module, options: Options) -> Fused:
            find_projections(model := find_language_model(wrapped))
            log = functools.partial(step.log_saved_share, trainer)
            fused = Fused(model, model.forward, options, unknown_keywords, log)
            undo.enter_context(use_fastalign_head(fused))
            return fused

        if kind.fused:
            policy = use_head(trainer.model, options)
            policy.unchecked = getattr(trainer.args, "precompute_ref_log_probs", False)
            policy.mixed_precision = trainer.accelerator.mixed_precision != "no"
            undo.enter_context(step.warn_if_unused(trainer, policy))
            if is_tested():  # a newer trainer may have a new use for the entropy
                undo.enter_context(step.detach_logged_entropy(trainer, policy))
            if getattr(trainer, "ref_model", None) is not None:
                use_head(trainer.ref_model, replace(options, outputs=()))
            if name == "SFTTrainer" and step.smooths(trainer):
                undo.enter_context(step.smooth_in_the_head(trainer, stock, policy))
        elif name == "DistillationTrainer":
            undo.enter_context(use_fastalign_divergence(trainer, stock, options))
        else:
            undo.enter_context(use_fastalign_pairs(trainer, stock, options))
        if share_prefixes and kind.shuffles:
            undo.enter_context(keep_groups_together(trainer, stock))
        if grad_noise:
            undo.enter_context(step.log_kept_share(trainer))
        if beta is not None:
            undo.enter_context(use_score_beta(trainer, beta))
        trainer._fastalign_patch = undo.pop_all()
    return trainer


def unpatch(trainer: Trainer) -> None:
    """Gives `trainer` TRL's own head and β back, before or after training."""
    if not hasattr(trainer, "_fastalign_patch"):
        raise RuntimeError("This trainer is not patched.")
    vars(trainer).pop("_fastalign_patch").close()
