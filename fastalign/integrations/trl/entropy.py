"""Detaching the entropy where a trainer only logs it or masks by it, which saves a matmul."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from fastalign.integrations.trl.attributes import replaced
from fastalign.integrations.trl.forward import Fused

# Through these, a step reaches the entropy.
_METHODS = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


def detach_logged_entropy(trainer: Any, fused: Fused) -> AbstractContextManager[None]:
    """Only within a training step: any other caller of the model may want the gradient."""
    step = trainer.training_step

    @functools.wraps(step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        with replaced(fused, "detach_entropy", _only_logs_entropy(trainer)):
            return step(*args, **kwargs)

    return replaced(trainer, "training_step", training_step)


def _only_logs_entropy(trainer: Any) -> bool:
    # GRPO's flag, and not its coefficient, which adaptive control takes to 0 and back.
    if getattr(trainer, "_entropy_bonus_enabled", False):
        return False
    # A subclass, or a method that the user has replaced, may add a bonus of its own.
    code = type(trainer), *(getattr(trainer, name) for name in _METHODS if hasattr(trainer, name))
    known = "trl.trainer.", "fastalign.integrations."
    return all(str(getattr(x, "__module__", None)).startswith(known) for x in code)
