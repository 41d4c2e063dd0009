"""What a patched trainer does around its step: the entropy, label smoothing, a warning and logs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastalign import kept_share
from fastalign.integrations.trl.attributes import (
    check_stock_methods,
    has_stock_loss,
    replaced,
    surrounded,
)
from fastalign.integrations.trl.contract import changed, is_tested, require
from fastalign.integrations.trl.forward import Fused


def detach_logged_entropy(trainer: Any, fused: Fused) -> AbstractContextManager[None]:
    """Save a matmul within a step that only logs the entropy. Other callers may differentiate."""

    def detaching() -> AbstractContextManager[None]:
        # GRPO's flag, and not its coefficient, which adaptive control takes to 0 and back.
        has_bonus = getattr(trainer, "_entropy_bonus_enabled", False)
        # None if a loss of the user's may or may not give it a gradient.
        only_logs = False if has_bonus else has_stock_loss(trainer) or None
        return replaced(fused, detach_entropy=only_logs)

    return surrounded(trainer, "training_step", detaching)


def smooths(trainer: Any) -> bool:
    return trainer.label_smoother is not None and trainer.args.loss_type == "nll"


def smooth_in_the_head(trainer: Any, kind: type, fused: Fused) -> AbstractContextManager[None]:
    """Take over `SFTTrainer`'s label smoothing, for which TRL's `kind` builds the logits.

    The smoothed loss is the plain one of `(1 − ε) log p + ε · mean log p`. So within `compute_loss`
    the head returns that as its log-probs, and the trainer is shown no smoother.
    """
    if not is_tested():
        raise changed("label_smoothing_factor is supported only on the tested releases")
    require(trainer, "router_aux_loss_coef")
    check_stock_methods(trainer, kind, ("compute_loss",), "hf.token_stats", " and label smoothing")
    if not type(trainer.label_smoother).__module__.startswith("transformers."):
        raise NotImplementedError(
            "This SFTTrainer has its own label_smoother, which needs logits. Leave it unpatched."
        )

    @contextmanager
    def smoothing() -> Iterator[None]:
        with (
            replaced(fused, smoothing=trainer.label_smoother.epsilon),
            # TRL's smoothed loss leaves out the experts' balance loss.
            replaced(trainer, label_smoother=None, router_aux_loss_coef=0.0),
        ):
            yield

    return surrounded(
        trainer, "compute_loss", lambda: smoothing() if smooths(trainer) else nullcontext()
    )


def warn_if_unused(trainer: Any, head: Any) -> AbstractContextManager[None]:
    """Warn if a step bypasses `head`, as `GKDTrainer`'s does. A call with gradients sets `used`."""

    @contextmanager
    def watching() -> Iterator[None]:
        head.used = False
        yield
        if not head.used:
            warnings.warn(
                f"patch has no effect on the loss of {type(trainer).__name__}, whose step did not "
                "go through TRL's own head. Use hf.token_logprobs or hf.token_divergence in it.",
                stacklevel=4,
            )

    return surrounded(trainer, "training_step", watching)


def log_kept_share(trainer: Any) -> AbstractContextManager[None]:
    """Log the share after each training step, since it is known only after backward."""

    @contextmanager
    def logging() -> Iterator[None]:
        yield
        # Every rank must log the same names, also one whose batch had no gradient.
        _log(trainer, "fastalign/kept_share", kept_share() or 0.0)

    return surrounded(trainer, "training_step", logging)


@torch.compiler.disable
def log_saved_share(trainer: Any, share: Tensor | float) -> None:
    _log(trainer, "fastalign/saved_share", float(share))


def _log(trainer: Any, name: str, value: float) -> None:
    mode = "train" if trainer.model.training else "eval"
    if hasattr(trainer, "_stored_metrics"):  # ORPO and CPO, which add no prefix themselves
        trainer._stored_metrics[mode][name if mode == "train" else f"eval_{name}"].append(value)
    else:
        trainer._metrics[mode][name].append(value)
