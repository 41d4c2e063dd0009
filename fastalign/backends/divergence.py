"""What a backend supplies to compare two models' distributions, a slab at a time.

Notation: `t` and `z` are the teacher's and the student's logits after bias, scale, softcap and
temperature, `p` and `q` their softmaxes, and `r = log q − log p`. `plain_divergence.py` states each
formula in PyTorch, and is the specification of the other backends.

Near agreement a divergence is of the order of `r²`, far below the rounding of either normalizer. So
whatever is a difference of the two sides is taken from their gap, with `expm1`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends.interface import HeadKind


class Kind(IntEnum):
    """The divergences. Their public names are these in lower case."""

    FORWARD_KL = 0
    REVERSE_KL = 1
    JSD = 2


class Model(NamedTuple):
    """One side: its logit is `softcap(scale · x) · inverse_temperature` for a raw logit `x`.

    Attributes:
        hidden: `[n, H]`, contiguous, in this side's matmul type. None if it is only ever `Stored`.
        softcap: 0 for none.
    """

    hidden: Tensor | None
    scale: float = 1.0
    softcap: float = 0.0


class Comparison(NamedTuple):
    """The two sides for `n > 0` tokens. They may differ in H and in type.

    Attributes:
        inverse_temperature: `[n]`, contiguous. Its type is that of every per-token array.
        kind: A `Kind`.
        jsd_weight: The teacher's share of the mixture.
    """

    student: Model
    teacher: Model
    inverse_temperature: Tensor
    kind: int
    jsd_weight: float


class Pairing(NamedTuple):
    """What a backend may compile its kernels for, besides the student's type. None is logits."""

    student: HeadKind | None
    teacher: HeadKind | None
    teacher_dtype: torch.dtype
    kind: int


class Product(NamedTuple):
    """A slab of `c > 0` raw logits that is still to be multiplied: `x = hidden · weight + bias`.

    Attributes:
        weight: `[c, H]`, contiguous, in the type of that side's `hidden`.
        bias: `[c]`, contiguous, in the per-token type.
        keep: `[c, n]` in the per-token type, where `measure` is to store `x`. Its strides are
            `(a multiple of 16, 1)`, and a row's padding may be overwritten.
    """

    weight: Tensor
    bias: Tensor | None = None
    keep: Tensor | None = None


class Stored(NamedTuple):
    """A slab that is in memory: token `i` has the row `values[rows[i]]`.

    Attributes:
        values: `[R, c]`, of any floating type and with any strides. Offsets need 64 bits. Usually
            one stride is 1: the columns' for a caller's logits, the rows' for our own buffers.
        rows: `[n]`, int64, contiguous; None for `0 … n − 1`. In an input, −1 reads as a row of 0.
    """

    values: Tensor
    rows: Tensor | None = None


Piece = Product | Stored


class Gap(IntEnum):
    """What a token knows of some columns, with `a = t − MAX_T`, `b = z − MAX_Z` and `d = b − a`.

    A term whose exponential is 0 is 0, even if its other factor is not finite.
    """

    MAX_T = 0  # at least the lowest finite number
    MAX_Z = 1
    SUM_T = 2  # Σ eᵃ
    SUM_Z = 3  # Σ eᵇ
    EXCESS = 4  # Σ (eᵇ − eᵃ), each term from expm1(d) where d is small
    BY_T = 5  # Σ eᵃ d
    BY_Z = 6  # Σ eᵇ d
    SPREAD = 7  # Σ eᵇ b, for the student's entropy


class Constant(IntEnum):
    """Rows of the contiguous `constants[:, n]`, known once a token has seen every column.

    `log p = a − LOG_SUM_T`, `log q = b − LOG_SUM_Z` and `r = (b − a) − SHIFT`.
    """

    MAX_T = 0
    MAX_Z = 1
    LOG_SUM_T = 2
    LOG_SUM_Z = 3
    SHIFT = 4  # LOG_SUM_Z − LOG_SUM_T, before either was rounded
    CENTRE = 5  # KL(q ‖ p) for the reverse KL, and KL(q ‖ m) for the JSD; `mix` does not read it
    FACTOR = 6  # multiplies the gradient; `mix` does not read it


class DivergenceKernels(ABC):
    """The passes over a slab of both sides. Either side may be a `Product` or `Stored` each time.

    A pass cuts the slab into tiles as it likes. Its result may be overwritten by the next pass.
    """

    #: The most columns that a slab should have. A wider one must still be right.
    width: int

    @abstractmethod
    def measure(self, student: Piece, teacher: Piece) -> Tensor:
        """`[tiles, len(Gap), n]`."""

    @abstractmethod
    def mix(self, student: Piece, teacher: Piece, constants: Tensor) -> Tensor:
        """`[tiles, 2, n]`: the tile's share of the JSD, and of `KL(q ‖ m)`."""

    @abstractmethod
    def gradient(self, student: Piece, teacher: Piece, constants: Tensor, out: Stored) -> None:
        """Writes `FACTOR · slope · g` for exactly these tokens and columns, rounded once.

        `slope = 1 − tanh²` is that of the student's softcap. `g` is `q − p` for the forward KL,
        `q (r − CENTRE)` for the reverse KL, and `q (log(q / m) − CENTRE)` for the JSD.
        """


class FusedDivergence(ABC):
    """A backend that has its own kernels for this. The others get the plain ones."""

    @abstractmethod
    def divergence_kernels(self, comparison: Comparison) -> DivergenceKernels:
        """Prepares a walk over the vocabulary."""
