"""The walk over both models, for some tokens: the divergence, then its gradient."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastalign.backends import plain_divergence as algebra
from fastalign.backends.divergence import (
    Comparison,
    Constant,
    DivergenceKernels,
    Kind,
    Piece,
    Stored,
)
from fastalign.backends.interface import Backend
from fastalign.backends.plain_divergence import Finished
from fastalign.logprobs.divergence.sides import HeadSide, Side
from fastalign.logprobs.sharding import Shard

_FOLDED_AT_ONCE = 2**17


@dataclass(frozen=True)
class Pair:
    """The two models on the same tokens.

    Attributes:
        columns: How many of this rank's columns both models have.
    """

    backend: Backend
    student: Side
    teacher: Side
    inverse_temperature: Tensor
    kind: int
    jsd_weight: float
    shard: Shard
    columns: int

    @property
    def count(self) -> int:
        """The number of tokens."""
        return len(self.inverse_temperature)

    @functools.cached_property
    def kernels(self) -> DivergenceKernels:
        """Made when first wanted, since they own scratch memory."""
        models = self.student.model, self.teacher.model
        comparison = Comparison(*models, self.inverse_temperature, self.kind, self.jsd_weight)
        return algebra.divergence_kernels(self.backend, comparison)

    def __getitem__(self, run: slice) -> Pair:
        return replace(
            self,
            student=self.student[run],
            teacher=self.teacher[run],
            inverse_temperature=self.inverse_temperature[run],
        )

    def chain(self) -> Tensor:
        """`[n]`: what turns the kernels' `g` into the gradient by the student's raw logits."""
        share = 1 - self.jsd_weight if self.kind == Kind.JSD else 1
        return self.inverse_temperature * (self.student.model.scale * share)

    def measure(self, keep: bool) -> tuple[Finished, Pair]:
        """The results, and the pair to go on with: after `keep`, one that multiplies nothing."""
        like, after = self.inverse_temperature, self
        if keep:
            student, teacher = (
                side.start_keeping(self.columns, like) if isinstance(side, HeadSide) else side
                for side in (self.student, self.teacher)
            )
            after = replace(self, student=student, teacher=teacher)
        total = self._gaps()
        if self.shard.group is not None:
            total = algebra.fold(self.shard.gather(total))
        found = algebra.finish(total, self.kind, like.dtype)
        if self.kind == Kind.JSD:
            sums = algebra.widen(like.new_zeros(2, self.count))
            for _, pieces in after._slabs():
                sums += after.kernels.mix(*pieces, found.constants).sum(0, dtype=sums.dtype)
            if self.shard.group is not None:
                self.shard.add_up(sums)
            found.divergence.copy_(sums[0].clamp(min=0))
            found.constants[Constant.CENTRE] = sums[1]
        return found, after

    def write_gradient(self, start: int, constants: Tensor, out: Stored) -> None:
        """Fills `out`, whose first column is `start`. A column that the teacher lacks gets 0."""
        values, rows = out
        stop = max(min(start + values.shape[1], self.columns), start)
        for columns, pieces in self._slabs(start, stop):
            part = values[:, columns.start - start : columns.stop - start]
            self.kernels.gradient(*pieces, constants, Stored(part, rows))
        if stop - start < values.shape[1]:
            lacking = values[:, stop - start :]
            lacking.zero_() if rows is None else lacking.index_fill_(0, rows, 0)

    def _gaps(self) -> Tensor:
        """Over this rank's columns. A fold is many small operations, so it takes several slabs."""
        total, parts = algebra.no_columns(self.inverse_temperature), []
        for columns, pieces in self._slabs():
            parts.append(self.kernels.measure(*pieces).to(total.dtype, copy=True))
            if columns.stop == self.columns or sum(map(Tensor.numel, parts)) > _FOLDED_AT_ONCE:
                total, parts = algebra.fold(torch.cat([total[None], *parts])), []
        return total

    def _slabs(
        self, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[slice, tuple[Piece, Piece]]]:
        stop = self.columns if stop is None else stop
        for first in range(start, stop, self.kernels.width):
            last = min(first + self.kernels.width, stop)
            yield (
                slice(first, last),
                (self.student.piece(first, last), self.teacher.piece(first, last)),
            )
