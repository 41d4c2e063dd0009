"""Where a kernel gets `hidden · w`: from its own matmul, or from what the vendor's BLAS wrote."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastalign.backends import blas
from fastalign.backends.triton.launching import blocks
from fastalign.backends.triton.matmul import Matmul
from fastalign.backends.triton.tiles import CACHE_TILE, Tile

#: The columns of each of forward's calls to BLAS.
VENDOR_COLUMNS = 8192

# Their tokens. One call then fills a card, and a small batch is not padded by much.
_VENDOR_TOKENS = 512
# The float32 products that are held at a time: 128 MiB.
_VENDOR_ELEMENTS = 2**25

_PADDED_DEPTH = 64
_REGISTERS = 2**16  # of an NVIDIA multiprocessor


class Region(NamedTuple):
    """The tokens and the columns of a slab that one launch covers, and its first arguments.

    Attributes:
        left, right: The hidden states and the weights; or BLAS's products, and None.
        stride, block_stride: The products lie as `[blocks, columns, stride]`, with `stride` tokens
            in each block.
    """

    left: Tensor | TensorDescriptor
    right: Tensor | TensorDescriptor | None
    from_token: int
    to_token: int
    from_column: int
    to_column: int
    stride: int = 0
    block_stride: int = 0


def _aligned(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it, with every row on a multiple of 16 bytes, as wide loads need."""
    size = matrix.shape[1]
    if size * matrix.itemsize % 16:
        return torch.nn.functional.pad(matrix, (0, -size % _PADDED_DEPTH))
    # A view into a flat parameter can start anywhere.
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


class Products(ABC):
    """The products of some hidden states with any slab.

    Attributes:
        matmul: What the kernels are compiled for.
        options: The compiler's options for them.
    """

    matmul: Matmul
    options: dict[str, Any]

    @abstractmethod
    def forward(self, weight: Tensor) -> Iterator[Region]:
        """Every token, with the same bits in any batch. A region is valid until the next."""

    @abstractmethod
    def backward(self, weight: Tensor, first_token: int) -> Iterator[Region]:
        """The tokens from `first_token` on, a multiple of 8. With none left, an empty region."""

    def grid(self, region: Region) -> tuple[int]:
        tokens = blocks(region.to_token - region.from_token, self.matmul.tokens)
        return (tokens * blocks(region.to_column - region.from_column, self.matmul.columns),)


class FusedProducts(Products):
    """The kernel multiplies, and the products stay in its registers."""

    def __init__(self, hidden: Tensor, tile: Tile) -> None:
        hidden = _aligned(hidden)
        self._count, size = hidden.shape
        tf32 = hidden.dtype == torch.float32
        self.matmul = Matmul(size, tile.tokens, tile.columns, tile.depth, tile.descriptors, tf32)
        self.options = {"num_warps": tile.warps, "num_stages": tile.stages}
        # A thread has at most 255 anyway. AMD has no such option, and its tiles need none.
        if (registers := _REGISTERS // (32 * tile.warps * tile.resident)) < 255:
            self.options["maxnreg"] = registers
        self._hidden = self._operand(hidden, tile.tokens)

    def _operand(self, matrix: Tensor, rows: int) -> Tensor | TensorDescriptor:
        if not self.matmul.descriptors:
            return matrix
        # Not `stride()`: that of a single row is arbitrary.
        strides = [self.matmul.size, 1]
        return TensorDescriptor(matrix, list(matrix.shape), strides, [rows, self.matmul.depth])

    def forward(self, weight: Tensor) -> Iterator[Region]:
        return self.backward(weight, 0)

    def backward(self, weight: Tensor, first_token: int) -> Iterator[Region]:
        right = self._operand(_aligned(weight), self.matmul.columns)
        yield Region(self._hidden, right, first_token, self._count, 0, weight.shape[0])


class VendorProducts(Products):
    """BLAS multiplies into a float32 buffer, which the kernel reads once.

    BLAS chooses its algorithm, and with it the order of a sum, by the shape. So forward always
    asks for the same shape, and pads what is smaller.
    """

    def __init__(self, hidden: Tensor) -> None:
        self.matmul = Matmul(0, blas.TOKEN_ALIGNMENT, CACHE_TILE, 0, False, False)
        self.options = {"num_warps": 4}
        self._count, hidden = hidden.shape[0], _aligned(hidden)
        extra = -self._count % _VENDOR_TOKENS
        self._hidden = torch.nn.functional.pad(hidden, (0, 0, 0, extra)) if extra else hidden
        self._buffer = hidden.new_empty(0, dtype=torch.float32)

    def _room(self, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        if self._buffer.shape[0] < size:
            self._buffer = self._buffer.new_empty(size)
        return self._buffer[:size].view(shape)

    def forward(self, weight: Tensor) -> Iterator[Region]:
        width, lefts = weight.shape[0], list(_aligned(weight).split(VENDOR_COLUMNS))
        if extra := -width % VENDOR_COLUMNS:
            lefts[-1] = torch.nn.functional.pad(lefts[-1], (0, 0, 0, extra))
        rights = self._hidden.T.split(_VENDOR_TOKENS, 1)
        held = _VENDOR_ELEMENTS // (VENDOR_COLUMNS * _VENDOR_TOKENS)
        across = min(len(lefts), held)
        down = min(len(rights), held // across)
        outs = self._room(down * across, VENDOR_COLUMNS, _VENDOR_TOKENS).unbind()
        for column in range(0, len(lefts), across):
            for token in range(0, len(rights), down):
                for i, left in enumerate(lefts[column : column + across]):
                    for j, right in enumerate(rights[token : token + down]):
                        blas.write_product(outs[j * across + i], left, right)
                yield Region(
                    self._buffer,
                    None,
                    token * _VENDOR_TOKENS,
                    min((token + down) * _VENDOR_TOKENS, self._count),
                    column * VENDOR_COLUMNS,
                    min((column + across) * VENDOR_COLUMNS, width),
                    _VENDOR_TOKENS,
                    across * VENDOR_COLUMNS * _VENDOR_TOKENS,
                )

    def backward(self, weight: Tensor, first_token: int) -> Iterator[Region]:
        width, weight = weight.shape[0], _aligned(weight)
        end = self._count + -self._count % 8
        if first_token == self._count:
            yield Region(self._buffer, None, first_token, first_token, 0, width)
        for token in range(first_token, self._count, _VENDOR_ELEMENTS // VENDOR_COLUMNS):
            right = self._hidden[token : min(token + _VENDOR_ELEMENTS // VENDOR_COLUMNS, end)].T
            tokens = right.shape[1]
            step = _VENDOR_ELEMENTS // tokens // CACHE_TILE * CACHE_TILE
            for column in range(0, width, step):
                last = min(column + step, width)
                blas.write_product(self._room(last - column, tokens), weight[column:last], right)
                to_token = min(token + tokens, self._count)
                yield Region(self._buffer, None, token, to_token, column, last, tokens)
