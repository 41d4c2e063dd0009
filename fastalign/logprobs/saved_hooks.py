"""Whether saved-tensor hooks are in play, as with offloading or non-reentrant checkpointing.

Behind them autograd may hand back a copy, and does not notice that a saved tensor was overwritten.
"""

from __future__ import annotations

import torch
from torch import Tensor


def active() -> bool:
    """Whether what is saved now goes through hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_discard() -> bool:
    """Whether what is saved now may never reach backward. A checkpoint's replay is what does."""
    return active() and torch._C._current_graph_task_id() == -1


def hold_as_result(tensor: Tensor) -> bool:
    """Whether the operation that made `tensor` may have saved it through hooks."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    saved = [getattr(node, "_raw_saved_result", None), *getattr(node, "_raw_saved_tensors", ())]
    # torch 2.8 does not say, so there any saved result counts.
    return any(x is not None and getattr(x, "unpack_hook", True) is not None for x in saved)
