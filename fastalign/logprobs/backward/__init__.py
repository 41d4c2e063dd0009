"""The ways to run backward from hidden states, and the choice among them."""

from __future__ import annotations

from fastalign.logprobs.backward.cached import Cached, plan_cache
from fastalign.logprobs.backward.frozen_head import FrozenHead
from fastalign.logprobs.backward.interface import Backward
from fastalign.logprobs.backward.recompute import Recompute
from fastalign.logprobs.slabs import Needs, Walk


def choose(walk: Walk, needs: Needs, cache_bytes: int | None) -> Backward:
    """The way that takes the fewest matmuls within the memory allowed."""
    if needs.weight or needs.bias:
        count, in_gradient = plan_cache(walk, needs.weight, cache_bytes)
        return Cached(count, in_gradient) if count else Recompute()
    return FrozenHead() if needs.hidden else Recompute()
