"""A model in a divergence, for the tokens at hand: logits that exist, or a head to multiply."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fastalign.backends.divergence import Model, Piece, Product, Stored
from fastalign.logprobs.slabs import ALIGNMENT, Walk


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

    def __init__(self, stored: Stored, model: Model | None = None) -> None:
        self.stored, self._model = stored, model or Model(None)

    @property
    def model(self) -> Model:
        return self._model

    def piece(self, start: int, stop: int) -> Stored:
        return Stored(self.stored.values[:, start:stop], self.stored.rows)

    def __getitem__(self, run: slice) -> Side:
        values, rows = self.stored
        stored = Stored(values[run]) if rows is None else Stored(values, rows[run])
        return StoredSide(stored, self._model)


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
    """A head's rows from `first` on, and the hidden states of `walk`.

    Attributes:
        keep: `[columns, n]`, for the raw logits.
    """

    def __init__(self, walk: Walk, dtype: torch.dtype, first: int = 0) -> None:
        self.walk, self._first = walk, first
        self.keep: Tensor | None = None
        self._bias = None if walk.head.bias is None else walk.head.bias.to(dtype).contiguous()
        self._buffers: dict[str, Any] = {}  # shared with each part of the tokens

    @property
    def model(self) -> Model:
        rows = self.walk.rows
        return Model(rows.hidden, rows.scale, rows.softcap)

    def piece(self, start: int, stop: int) -> Product:
        walk, columns = self.walk, slice(self._first + start, self._first + stop)
        weight = walk.head.weight[columns]
        if walk.converts:
            shape = stop - start, walk.rows.hidden.shape[1]
            weight = walk.convert(columns, self._buffer("weight", shape, walk.rows.hidden))
        bias = None if self._bias is None else self._bias[columns]
        return Product(weight, bias, None if self.keep is None else self.keep[start:stop])

    def __getitem__(self, run: slice) -> HeadSide:
        part, walk = copy.copy(self), self.walk
        part.walk = Walk(walk.backend, walk.head, walk.rows[run])
        return part

    def start_keeping(self, columns: int, like: Tensor) -> StoredSide:
        """Returns what stands in for this side once its `columns` have been measured."""
        count = len(self.walk.rows.hidden)
        self.keep = self._buffer("keep", (columns, count + -count % ALIGNMENT), like)[:, :count]
        return StoredSide(Stored(self.keep.T), self.model)

    def _buffer(self, name: str, shape: tuple[int, int], like: Tensor) -> Tensor:
        size = shape[0] * shape[1]
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.walk.backend.empty_large(torch.Size([size]), like)
        buffer: Tensor = self._buffers[name]
        return buffer[:size].view(shape)
