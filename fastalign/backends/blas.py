"""What the GPU backends leave to the vendor's BLAS: the matmuls of a slab's backward."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from enum import Enum

import torch
from torch import Tensor

from fastalign.backends.interface import Cache, Entries, Rows, Slab, SlabKernels
from fastalign.backends.sparse import write_entries

#: Tokens are padded to a multiple of this. BLAS falls to its slow, unaligned kernels unless both
#: the stride and the length of an operand's dense dimension are multiples of 16 bytes.
TOKEN_ALIGNMENT = 64

#: Every slab but the last has a multiple of this many columns.
WIDTH_STEP = 2048

# Each slab reads and writes the float32 `dh`. At the least width that takes an H100 an eighth as
# long as the product that it adds. The most leaves a small batch only a few slabs to launch.
_MIN_WIDTH, _MAX_WIDTH = 4 * WIDTH_STEP, 32 * WIDTH_STEP
_SLAB_ELEMENTS = 2**27

# A product this large has 512 tiles of 128 × 128, several for each multiprocessor. A smaller one
# tempts BLAS to split the sum, and by default torch lets it add the parts in half precision.
_UNSPLIT_ELEMENTS = 2**23


class Support(Enum):
    """How far torch goes in giving a float32 result for half-precision operands."""

    NONE = 0  # ROCm up to torch 2.9, bfloat16 before sm_80, or `allow_fp16_accumulation`
    WRITES = 1  # torch 2.8 and 2.9, whose `addmm` cannot add to a float32 tensor
    ADDS = 2


@functools.cache
def _probe(device: torch.device, dtype: torch.dtype, _settings: object) -> Support:
    operand = torch.zeros((16, 16), dtype=dtype, device=device)
    out = torch.zeros((16, 16), dtype=torch.float32, device=device)
    found = Support.NONE
    try:
        torch.mm(operand, operand, out_dtype=torch.float32, out=out)
        found = Support.WRITES
        torch.addmm(out, operand, operand, out_dtype=torch.float32, out=out)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return found
    return Support.ADDS


def support(device: torch.device, dtype: torch.dtype) -> Support:
    """Found by trying, since it depends on the version, the vendor, the card and the settings."""
    cuda = torch.backends.cuda
    settings = (cuda.matmul.allow_fp16_accumulation, str(cuda.preferred_blas_library()))
    return _probe(device, dtype, settings)


def write_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`out = left @ right`, summed in float32 and rounded once, to any floating type.

    float32 operands follow torch's TF32 setting.
    """
    dtype = left.dtype
    if out.dtype == dtype and (dtype == torch.float32 or _rounds_once(out)):
        torch.mm(left, right, out=out)
    elif dtype == torch.float32 or support(out.device, dtype) is Support.NONE:
        out.copy_(torch.mm(left.float(), right.float()))
    elif out.dtype == torch.float32:
        torch.mm(left, right, out_dtype=torch.float32, out=out)
    else:
        wide = torch.empty_like(out, dtype=torch.float32)
        out.copy_(torch.mm(left, right, out_dtype=torch.float32, out=wide))


def _rounds_once(out: Tensor) -> bool:
    """Whether a plain half-precision matmul into `out` keeps its sums in float32."""
    if out.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return out.numel() >= _UNSPLIT_ELEMENTS


def add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`out += left @ right`, with `out` and every sum in float32."""
    found = Support.NONE if left.dtype == torch.float32 else support(out.device, left.dtype)
    if found is Support.ADDS:
        torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    elif found is Support.WRITES:
        out += torch.mm(left, right, out_dtype=torch.float32, out=torch.empty_like(out))
    else:
        out.addmm_(left.float(), right.float())


def _fitting(length: int) -> int:
    """How many columns of `length` half-precision elements the budget holds."""
    return _SLAB_ELEMENTS // length // WIDTH_STEP * WIDTH_STEP


def fitting_width(length: int) -> int:
    """Likewise, but within the limits of a slab."""
    return min(max(_fitting(length), WIDTH_STEP), _MAX_WIDTH)


def slab_width(rows: Rows) -> int:
    """As many columns as keep a slab, and a converted copy of its weights, within the budget.

    A large batch gets 2H columns all the same, at which a half-precision `G` is the size of `dh`.
    """
    least = -(-2 * rows.hidden.shape[1] // WIDTH_STEP) * WIDTH_STEP
    return min(max(_fitting(max(rows.hidden.shape)), least, _MIN_WIDTH), _MAX_WIDTH)


class BlasSlabKernels(SlabKernels):
    """Owns `G[c, padded]` and multiplies it. A subclass adds `forward` and `gradient`.

    Attributes:
        count: `n`, the number of rows.
        padded: `n`, rounded up to `TOKEN_ALIGNMENT`.
    """

    def __init__(self, rows: Rows, width: int | None = None) -> None:
        self.rows = rows
        self.width = slab_width(rows) if width is None else width
        self.count = len(rows.hidden)
        self.padded = self.count + -self.count % TOKEN_ALIGNMENT
        self._scratch = self._gradient = rows.hidden.new_empty((0, self.padded))
        self._hidden_grad: Tensor | None = None
        self._products: Tensor | None = None

    @functools.cached_property
    def padded_hidden(self) -> Tensor:
        """`[padded, H]`: the hidden states, then rows of 0."""
        hidden, extra = self.rows.hidden, self.padded - self.count
        return torch.nn.functional.pad(hidden, (0, 0, 0, extra)) if extra else hidden

    def pieces(
        self, slab: Slab, cache: Cache | None, tile: int
    ) -> Iterator[tuple[slice, Slab, Cache | None]]:
        """Cuts a slab so that float32 `products` stay within the budget, however large the batch.

        Args:
            tile: The backend's, which divides `WIDTH_STEP`.
        """
        width = max(_fitting(2 * self.count), WIDTH_STEP)
        for first in range(0, len(slab.weight), width):
            columns = slice(first, first + width)
            optional = (x if x is None else x[columns] for x in (slab.bias, slab.factors))
            piece = Slab(slab.start + first, slab.weight[columns], *optional)
            tiles = slice(first // tile, (first + width) // tile)
            yield columns, piece, cache and Cache(cache.values[columns], cache.maxima[tiles])

    def products(self, slab: Slab, first: int) -> Tensor:
        """`[c, padded − first]` in float32: the slab times the hidden states from `first` on.

        `first` is a multiple of `TOKEN_ALIGNMENT`. The next call overwrites the result.
        """
        columns, tokens = len(slab.weight), self.padded - first
        if self._products is None or len(self._products) < columns * tokens:
            self._products = slab.weight.new_empty(columns * tokens, dtype=torch.float32)
        products = self._products[: columns * tokens].view(columns, tokens)
        write_product(products, slab.weight, self.padded_hidden[first:].T)
        return products

    def gradient_buffer(self, slab: Slab) -> Tensor:
        """Where `gradient` writes `G[c, padded]`: contiguous, and in the matmul's type.

        The tokens from `count` on hold 0 already, and must keep it.
        """
        columns = len(slab.weight)
        if len(self._scratch) < columns:
            self._scratch = self._scratch.new_empty((columns, self.padded))
            self._scratch[:, self.count :].zero_()
        self._gradient = self._scratch[:columns]
        return self._gradient

    def overwrite(self, slab: Slab, entries: Entries) -> None:
        write_entries(self._gradient[:, : self.count].T, slab.start, entries)

    def new_hidden_grad(self) -> Tensor:
        hidden = self.rows.hidden
        self._hidden_grad = hidden.new_zeros((self.padded, hidden.shape[1]), dtype=torch.float32)
        return self._hidden_grad[: self.count]

    def add_hidden_grad(self, slab: Slab, out: Tensor) -> None:
        padded = self._hidden_grad
        if padded is not None and out.untyped_storage() is padded.untyped_storage():
            out = padded
        add_product(out, self._gradient[:, : len(out)].T, slab.weight)

    def write_weight_grad(self, out: Tensor) -> None:
        write_product(out, self._gradient, self.padded_hidden)

    def multiply_gradient(self, columns: slice | Tensor, operand: Tensor) -> Tensor:
        gradient = self._gradient[columns]
        out = gradient.new_empty((len(gradient), operand.shape[1]), dtype=torch.float32)
        padded = torch.nn.functional.pad(operand, (0, 0, 0, self.padded - self.count))
        write_product(out, gradient, padded)
        return out

    def write_bias_grad(self, out: Tensor) -> None:
        torch.sum(self._gradient, 1, dtype=torch.float32, out=out)
