"""A model in a divergence, for the tokens at hand: logits that exist, or a head to multiply."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastalign.backends.divergence import Model, Piece, Product, Stored
from fastalign.backends.scratch import Scratch
from fastalign.logprobs.head_pass import HeadPass

# The rows of `Product.keep` start at multiples of this.
_ALIGNMENT = 16


class Side(ABC):
    """Columns count from this rank's first."""

    @property
    @abstractmethod
    def model(self) -> Model:
        """What the kernels need to know of it."""

    @abstractmethod
    def piece(self, start: int, stop: int) -> Piece:
        """Those columns. The next call may overwrite them."""

    @abstractmethod
    def __getitem__(self, run: slice) -> Side:
        """Some of the tokens."""


class StoredSide(Side):
    """Raw logits in memory."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored

    @property
    def model(self) -> Model:
        return Model(None)

    def piece(self, start: int, stop: int) -> Stored:
        return Stored(self.stored.values[:, start:stop], self.stored.rows)

    def __getitem__(self, run: slice) -> Side:
        values, rows = self.stored
        return StoredSide(Stored(values[run]) if rows is None else Stored(values, rows[run]))


def stored(logits: Tensor, rows: Tensor) -> Stored:
    """The flat `rows` of `logits[B, T, V]`, uncopied whatever its strides. −1 stays."""
    (batch, length, columns), (across, along, _) = logits.shape, logits.stride()
    across, along = across * (batch > 1), along * (length > 1)
    unit = math.gcd(across, along) or 1
    across, along = across // unit, along // unit
    height = (batch - 1) * across + (length - 1) * along + 1
    values = logits.as_strided((height, columns), (unit, logits.stride(2)))
    if (across, along) != (length * (batch > 1), length > 1):
        rows = torch.where(rows < 0, rows, rows // length * across + rows % length * along)
    return Stored(values, rows)


class HeadSide(Side):
    """A head's rows from `first` on, and the hidden states of `head_pass`.

    Attributes:
        is_held: Whether the logits that `hold` made room for have been written.
    """

    def __init__(self, head_pass: HeadPass, dtype: torch.dtype, first: int = 0) -> None:
        self.head_pass, self._first, self.is_held = head_pass, first, False
        self._keep: Tensor | None = None
        self._bias = None if head_pass.bias is None else head_pass.bias.to(dtype).contiguous()
        self._scratch = Scratch(head_pass.backend.empty_large)  # Every run of the tokens shares it.

    @property
    def model(self) -> Model:
        rows = self.head_pass.rows
        return Model(rows.hidden, rows.scale, rows.softcap)

    def piece(self, start: int, stop: int) -> Piece:
        keep = None if self._keep is None or stop > self._keep.shape[0] else self._keep[start:stop]
        if keep is not None and self.is_held:
            return Stored(keep.T)
        head_pass, columns = self.head_pass, slice(self._first + start, self._first + stop)
        weight = head_pass.weight[columns]
        if head_pass.converts:
            shape = stop - start, head_pass.rows.hidden.shape[1]
            weight = head_pass.convert(
                columns, self._scratch.get("weight", shape, head_pass.rows.hidden)
            )
        return Product(weight, None if self._bias is None else self._bias[columns], keep)

    def __getitem__(self, run: slice) -> HeadSide:
        part = copy.copy(self)
        part.head_pass, part._keep = self.head_pass[run], None
        return part

    def hold(self, columns: int, like: Tensor) -> None:
        """Makes room for the raw logits of the first `columns`, which `measure` then stores."""
        count = self.head_pass.rows.hidden.shape[0]
        shape = columns, count + -count % _ALIGNMENT
        self._keep = self._scratch.get("keep", shape, like)[:, :count]
