"""Runs the head of a TRL trainer's models on fastalign. The losses and logs stay TRL's own."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import trl
from transformers import Trainer

from fastalign.arguments import check_choice
from fastalign.backends.registry import NAMES
from fastalign.integrations.hf.modules import find_language_model, find_projections
from fastalign.integrations.hf.scoring import Options
from fastalign.integrations.trl.beta import ScoreBeta, use_score_beta
from fastalign.integrations.trl.entropy import detach_logged_entropy
from fastalign.integrations.trl.forward import SUPPORT_IDS, Settings, use_fastalign_head
from fastalign.integrations.trl.kept_share import log_kept_share
from fastalign.logprobs.lazy import check_backward_options

__all__ = ["ScoreBeta", "patch", "unpatch"]

_VERSION = "1.20"

# What each trainer reads from its policy's output, beside the log-probs.
_OUTPUTS = {
    "DPOTrainer": ("entropy", "mean_logits", "is_top1"),
    "KTOTrainer": ("entropy", "mean_logits"),
    "GRPOTrainer": ("entropy",),
    "RLOOTrainer": ("entropy",),
}

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def patch(
    trainer: AnyTrainer,
    *,
    beta: ScoreBeta | None = None,
    backend: str = "auto",
    grad_noise: float = 0.0,
    cache_bytes: int | str | None = None,
) -> AnyTrainer:
    """Makes `trainer` get its log-probs from fastalign, until `unpatch`.

    Args:
        trainer: A `DPOTrainer`, `KTOTrainer`, `GRPOTrainer` or `RLOOTrainer` of TRL 1.20.
        beta: For DPO: a β for each pair, from the data set's score fields.
        backend: As in `fastalign.token_stats`.
        grad_noise, cache_bytes: As in `LazyLogits`. With `grad_noise` the trainer also logs
            `fastalign/kept_share`.

    Returns:
        `trainer`, so that `patch(trainer).train()` reads well.

    Raises:
        NotImplementedError: For a TRL version, trainer, option or head that is not supported. The
            message names it, and the trainer is left as it was.
    """
    if trl.__version__.split(".")[:2] != _VERSION.split("."):
        raise NotImplementedError(
            f"fastalign supports TRL {_VERSION}, and TRL {trl.__version__} is installed. "
            f"Install 'trl=={_VERSION}.*'."
        )
    kind = _kind(trainer)
    check_choice("backend", backend, ("auto", *NAMES))
    grad_noise, cache_bytes = check_backward_options(grad_noise, cache_bytes)
    if hasattr(trainer, "_fastalign_patch"):
        raise RuntimeError("This trainer is patched already. Call unpatch(trainer) first.")
    if beta is not None and kind != "DPOTrainer":
        raise ValueError(f"beta is for a DPOTrainer, and this is a {type(trainer).__name__}.")
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        raise NotImplementedError(SUPPORT_IDS)

    policy = _settings(trainer, kind, backend, grad_noise=grad_noise, cache_bytes=cache_bytes)
    reference = replace(policy, options=replace(policy.options, outputs=()), stock_references=False)
    with ExitStack() as undo:
        for model, settings in ((trainer.model, policy), (trainer.ref_model, reference)):
            if model is not None:
                language_model = find_language_model(model)
                find_projections(language_model)
                fused = undo.enter_context(use_fastalign_head(language_model, settings))
                if settings is policy:
                    undo.enter_context(detach_logged_entropy(trainer, fused))
        if grad_noise:
            undo.enter_context(log_kept_share(trainer))
        if beta is not None:
            undo.enter_context(use_score_beta(trainer, beta))
        trainer._fastalign_patch = undo.pop_all()
    return trainer


def unpatch(trainer: Trainer) -> None:
    """Gives `trainer` TRL's own head and β back, before or after training."""
    if not hasattr(trainer, "_fastalign_patch"):
        raise RuntimeError("This trainer is not patched.")
    vars(trainer).pop("_fastalign_patch").close()


def _kind(trainer: Any) -> str:
    # By name: importing a trainer that the user has not would load its dependencies too.
    for base in type(trainer).__mro__:
        if base.__name__ in _OUTPUTS and base.__module__.startswith("trl.trainer."):
            return base.__name__
    raise NotImplementedError(
        f"{type(trainer).__name__} is not supported; expected an instance of TRL's "
        f"{', '.join(_OUTPUTS)}."
    )


def _settings(trainer: Any, kind: str, backend: str, **backward: Any) -> Settings:
    outputs = _OUTPUTS[kind]
    if kind == "DPOTrainer" and trainer.use_weighting:
        outputs += ("log_sum_sq_probs",)
    temperature = trainer.temperature if kind in ("GRPOTrainer", "RLOOTrainer") else 1.0
    float32 = getattr(trainer.args, "cast_lm_head_to_fp32", False)
    return Settings(
        Options(outputs, temperature, backend, float32=float32, **backward),
        stock_references=getattr(trainer.args, "precompute_ref_log_probs", False),
        mixed_precision=trainer.accelerator.mixed_precision != "no",
    )
