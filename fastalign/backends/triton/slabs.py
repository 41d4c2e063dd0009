"""The launches of a walk over the vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastalign.backends import gpu
from fastalign.backends.blas import WIDTH_STEP, BlasSlabKernels
from fastalign.backends.interface import Cache, Moment, Rows, Slab, Squares
from fastalign.backends.moments import RESIDUAL
from fastalign.backends.triton.launching import AS_WRITTEN, blocks
from fastalign.backends.triton.matmul import Matmul
from fastalign.backends.triton.slab_forward import fold_tiles, measure_tiles
from fastalign.backends.triton.slab_gradient import recompute_tiles, rescale_cache
from fastalign.backends.triton.tiles import CACHE_TILE, Tiling

_VECTOR = 8  # tokens that the kernels load and store together
_FOLD_TOKENS = 32
_RESCALE_TOKENS = 64


def _aligned(matrix: Tensor) -> Tensor:
    """A view into a flat parameter can start anywhere, and wide loads cannot."""
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def _has_whole_vectors(values: Tensor) -> bool:
    return values.stride(0) % _VECTOR == 0 and values.data_ptr() % 16 == 0


class TritonSlabKernels(BlasSlabKernels):
    """Triton computes the logits, which stay in registers. BLAS does the backward matmuls."""

    def __init__(self, rows: Rows, tiling: Tiling, width: int | None = None) -> None:
        super().__init__(rows, width)
        hidden, size = _aligned(rows.hidden), rows.hidden.shape[1]
        tf32 = hidden.dtype == torch.float32 and tiling.tf32 is not None and gpu.allows_tf32()
        tile = tiling.choose(hidden.dtype, rows.softcap != 0, tf32)
        if size * hidden.itemsize % 16:
            tile = tile._replace(descriptors=False)
        self._tile, self.block = tile, tile.tokens
        self._hidden = self._operand(hidden, tile.tokens)
        self._options = {
            "CAPPED": rows.softcap != 0,
            "MATMUL": Matmul(size, tile.tokens, tile.columns, tile.depth, tile.descriptors, tf32),
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            **AS_WRITTEN,
        }

    def _operand(self, matrix: Tensor, rows: int) -> Tensor | TensorDescriptor:
        if not self._tile.descriptors:
            return matrix
        # Not `stride()`: that of a single row is arbitrary.
        strides = [matrix.shape[1], 1]
        return TensorDescriptor(matrix, list(matrix.shape), strides, [rows, self._tile.depth])

    def _grid(self, slab: Slab, tokens: int) -> tuple[int]:
        return (blocks(tokens, self._tile.tokens) * blocks(len(slab.weight), self._tile.columns),)

    def _matmul_arguments(self, slab: Slab) -> tuple[Any, ...]:
        rows = self.rows
        return (
            self._hidden,
            self._operand(_aligned(slab.weight), self._tile.columns),
            slab.bias,
            rows.targets,
            rows.inverse_temperature,
            rows.scale,
            rows.softcap,
            self.count,
            slab.start,
            len(slab.weight),
        )

    def forward(
        self,
        slab: Slab,
        moments: Tensor,
        cache: Cache | None,
        extras: bool,
        squares: Squares | None = None,
    ) -> None:
        count = self.count
        pieces = blocks(len(slab.weight), CACHE_TILE)
        parts = moments.new_empty((RESIDUAL - Moment.MAX, pieces, count))
        # What is absent gets stand-ins of the same types, so that the same machine code runs.
        target_logits, sums = squares or (moments, moments)
        if cache is None:
            values, maxima, cached = self._scratch, moments, 0
        else:
            values, maxima, cached = *cache, cache.values.shape[1]
            if not _has_whole_vectors(values):
                values = values.new_empty((len(values), cached + -cached % _VECTOR))
        with gpu.guard(moments.device):
            measure_tiles[self._grid(slab, count)](
                *self._matmul_arguments(slab),
                moments,
                parts,
                pieces * count,
                int(extras),
                values,
                values.stride(0),
                maxima,
                cached,
                target_logits,
                sums,
                sums.stride(0),
                int(squares is not None),
                **self._options,
            )
            fold_tiles[(blocks(count, _FOLD_TOKENS),)](
                moments,
                parts,
                pieces * count,
                count,
                pieces,
                int(extras),
                TOKENS=_FOLD_TOKENS,
                GROUP=WIDTH_STEP // CACHE_TILE,
                **AS_WRITTEN,
            )
        if cache is not None and values is not cache.values:
            cache.values.copy_(values[:, :cached])

    def gradient(
        self, slab: Slab, coefficients: Tensor, cache: Cache | None, slots: Tensor | None
    ) -> None:
        out, cached = self.gradient_buffer(slab), 0
        with gpu.guard(out.device):
            if cache is not None:
                cached = cache.values.shape[1] if slots is None else len(slots)
                if cached < self.count:
                    cached -= cached % _VECTOR
                self._rescale(slab, coefficients, cache, slots, cached, out)
            # An empty grid launches nothing, but compiles what a larger batch will need.
            if cached < self.count or slab.start == 0:
                recompute_tiles[self._grid(slab, self.count - cached)](
                    *self._matmul_arguments(slab),
                    coefficients,
                    coefficients if slab.factors is None else slab.factors,
                    int(slab.factors is not None),
                    out,
                    self.padded,
                    cached,
                    **self._options,
                )

    def _rescale(
        self,
        slab: Slab,
        coefficients: Tensor,
        cache: Cache,
        slots: Tensor | None,
        cached: int,
        out: Tensor,
    ) -> None:
        if slots is None and not _has_whole_vectors(cache.values):
            slots = torch.arange(self.count, device=out.device)
        rescale_cache[blocks(cached, _RESCALE_TOKENS), blocks(len(out), CACHE_TILE)](
            cache.values,
            cache.values.stride(0),
            cache.maxima,
            cache.maxima.shape[1],
            self.rows.targets if slots is None else slots,
            int(slots is not None),
            self.rows.targets,
            coefficients,
            self.count,
            slab.start,
            len(out),
            out,
            self.padded,
            cached,
            TOKENS=_RESCALE_TOKENS,
            num_warps=8,
            **AS_WRITTEN,
        )
