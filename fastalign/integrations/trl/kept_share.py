"""Adds the share of the head that `grad_noise` keeps to a trainer's logs."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from fastalign import kept_share
from fastalign.integrations.trl.attributes import replaced


def log_kept_share(trainer: Any) -> AbstractContextManager[None]:
    """A training step includes its backward, which is when the share is known."""
    step = trainer.training_step

    @functools.wraps(step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        loss = step(*args, **kwargs)
        # Every rank must log the same names, also one whose batch had no gradient.
        share = kept_share()
        trainer._metrics["train"]["fastalign/kept_share"].append(0.0 if share is None else share)
        return loss

    return replaced(trainer, "training_step", training_step)
