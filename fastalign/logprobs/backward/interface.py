"""What each way to run backward implements, and what it is given."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.interface import IGNORED, Coefficient, Detail, Incoming, Rows, Stats
from fastalign.logprobs.head_call import HeadCall, check_still_there, chosen_first, start_walk
from fastalign.logprobs.sharding import Shard
from fastalign.logprobs.slabs import Gradients, HeadCache, Needs, Walk


class Upstream:
    """One backward's incoming gradients. Every tensor has an entry for each position.

    Attributes:
        active: Bool: live, and with a gradient that is not exactly 0. Only these are multiplied.
        positions: The active ones, after `sync`.
    """

    positions: Tensor

    def __init__(self, call: HeadCall, shard: Shard, stats: Stats, incoming: Incoming) -> None:
        self.call, self.shard, self.stats, self.needs = call, shard, stats, Needs(*call.needs)
        self.logprobs, self.entropy = incoming
        self.live = call.targets != IGNORED
        self.active = incoming.is_nonzero() & self.live

    @functools.cached_property
    def slots(self) -> Tensor:
        """Which of forward's rows each live position was."""
        return self.live.cumsum(0) - 1

    def sync(self, *counts: Tensor) -> list[int]:
        """Backward's one host sync. Returns the number of active positions, then `counts`, flat."""
        total = self.active.sum(0, keepdim=True)
        found: list[int] = (
            torch.cat([total, *map(torch.ravel, counts)]) if counts else total
        ).tolist()
        self.positions = chosen_first(self.active)[: found[0]]
        return found

    def walk(self) -> tuple[Walk, Tensor]:
        """The walk over `positions`, of which there must be some, and their `Coefficient` rows."""
        check_still_there(self.call)
        walk, positions = start_walk(self.call, self.shard, self.positions), self.positions
        stats = Stats(*(result.index_select(-1, positions) for result in self.stats))
        entropy = None if self.entropy is None else self.entropy[positions]
        return walk, raw_coefficients(
            walk.rows, stats, self.logprobs.index_select(0, positions), entropy
        )

    def differentiate(
        self,
        cache: HeadCache | None = None,
        slots: Tensor | None = None,
        weight_grad: Tensor | None = None,
    ) -> Gradients:
        """The exact gradients, by `Walk.differentiate`."""
        walk, coefficients = self.walk()
        return walk.differentiate(self.needs, coefficients, cache, slots, weight_grad)


class Backward(ABC):
    """A way to run backward. It runs forward too, and keeps from it whatever saves work later."""

    @abstractmethod
    def forward(self, walk: Walk, extras: bool) -> Stats:
        """The results of the walk's rows: the same bits in every way."""

    @abstractmethod
    def gradients(self, upstream: Upstream) -> Gradients:
        """Calls `upstream.sync` once. It may be called again, and must then be just as right."""


def raw_coefficients(
    rows: Rows, stats: Stats, grad_logprobs: Tensor, grad_entropy: Tensor | None
) -> Tensor:
    """The `Coefficient` rows of the gradient by `hidden · w + bias`."""
    coefficients = algebra.coefficients(stats, grad_logprobs, grad_entropy)
    coefficients[Coefficient.BASE :] *= rows.inverse_temperature * rows.scale
    if rows.softcap:
        target = (stats.logprobs + stats.details[Detail.LOG_SUM]) + stats.details[Detail.MAX]
        tanh = target / (rows.inverse_temperature * rows.softcap)
        coefficients[Coefficient.TARGET] *= (1 - tanh.square()).clamp(min=0)
    return coefficients
