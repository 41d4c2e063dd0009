"""The ways to run backward from hidden states, and the choice among them."""

from __future__ import annotations

from fastalign.logprobs import saved_hooks
from fastalign.logprobs.backward.cached import Cached, plan_cache
from fastalign.logprobs.backward.frozen_head import FrozenHead
from fastalign.logprobs.backward.interface import Backward
from fastalign.logprobs.backward.recompute import Recompute
from fastalign.logprobs.slabs import Needs, Walk


def choose(
    walk: Walk, needs: Needs, cache_bytes: int | None, entropy_grad: bool | None
) -> Backward:
    """The way that takes the fewest matmuls within the memory allowed.

    Args:
        entropy_grad: Whether the entropy will have a gradient; None if the caller cannot say. That
            gradient needs log p itself, which no way keeps.
    """
    if entropy_grad:
        return Recompute()
    if needs.weight or needs.bias:
        count, in_gradient = plan_cache(walk, needs.weight, cache_bytes)
        return Cached(count, in_gradient) if count else Recompute()
    # An unused cache has cost next to nothing, but this way spends a matmul in advance.
    if needs.hidden and entropy_grad is False and not saved_hooks.may_discard():
        return FrozenHead()
    return Recompute()
