"""Replacing an attribute of a trainer for a while, and telling whether its user has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# Through these, a step gets from a batch to its loss.
_STEP = ("training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in values:  # The garbage collector may close two of these in the wrong order.
            vars(owner).pop(name, None)
        vars(owner).update(before)


def surrounded(
    trainer: Any, name: str, context: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[None]:
    """Run each call of the method `name` inside a new `context()`."""
    method = getattr(trainer, name)

    @functools.wraps(method)  # `has_stock_loss` reads its module.
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return replaced(trainer, **{name: call})


def has_stock_loss(trainer: Any) -> bool:
    """Tell whether the loss is TRL's own. A subclass or a replaced method may compute anything."""
    code = type(trainer), *(getattr(trainer, name) for name in _STEP if hasattr(trainer, name))
    known = "trl.trainer.", "transformers.trainer", "fastalign.integrations."
    return all(str(getattr(x, "__module__", None)).startswith(known) for x in code)


def check_stock_methods(
    trainer: Any, kind: type, names: Sequence[str], remedy: str, beside: str = ""
) -> None:
    """Refuses a trainer in which one of these methods is not that of TRL's class `kind`."""
    for name in names:
        if getattr(getattr(trainer, name), "__module__", None) != kind.__module__:
            raise NotImplementedError(
                f"This {kind.__name__} has its own {name}{beside}, which may need the logits. "
                f"Leave it unpatched, and call {remedy} there."
            )
