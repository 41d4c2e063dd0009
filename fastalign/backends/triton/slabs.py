"""The launches of a walk over the vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastalign.backends import gpu
from fastalign.backends.blas import WIDTH_STEP, BlasSlabKernels, slab_width
from fastalign.backends.interface import Cache, Moment, Rows, Slab, SlabKernels, Squares
from fastalign.backends.moments import RESIDUAL
from fastalign.backends.triton import products
from fastalign.backends.triton.launching import AS_WRITTEN, blocks
from fastalign.backends.triton.slab_forward import fold_tiles, measure_tiles
from fastalign.backends.triton.slab_gradient import recompute_tiles, rescale_cache, scale_rows
from fastalign.backends.triton.tiles import CACHE_TILE, Tile

_VECTOR = 8  # tokens that the kernels load and store together
_FOLD_TOKENS = 8
_RESCALE_TOKENS = 64


def slab_kernels(rows: Rows, tile: Tile | None) -> SlabKernels:
    """The kernels for one of `Tiling.offers`."""
    if tile is not None:
        return TritonSlabKernels(rows, products.FusedProducts(rows.hidden, tile))
    # BLAS multiplies whole blocks, however narrow the slab.
    width = max(slab_width(rows) // products.VENDOR_COLUMNS, 1) * products.VENDOR_COLUMNS
    return TritonSlabKernels(rows, products.VendorProducts(rows.hidden), width)


def _has_whole_vectors(values: Tensor) -> bool:
    return values.stride(0) % _VECTOR == 0 and values.data_ptr() % 16 == 0


class TritonSlabKernels(BlasSlabKernels):
    """Triton turns the products into moments and into `G`. BLAS does the backward matmuls."""

    def __init__(self, rows: Rows, source: products.Products, width: int | None = None) -> None:
        super().__init__(rows, width)
        self._source, self.block = source, source.matmul.tokens
        self._parts: Tensor | None = None
        self._options = {
            "CAPPED": rows.softcap != 0,
            "MATMUL": source.matmul,
            **source.options,
            **AS_WRITTEN,
        }

    def _slab_arguments(self, slab: Slab) -> tuple[Any, ...]:
        rows = self.rows
        return (
            slab.bias,
            rows.targets,
            rows.inverse_temperature,
            rows.scale,
            rows.softcap,
            self.count,
            slab.start,
            slab.weight.shape[0],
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
        pieces = blocks(slab.weight.shape[0], CACHE_TILE)
        size = (RESIDUAL - Moment.MAX if extras else 2) * pieces * count
        if self._parts is None or self._parts.shape[0] < size:
            self._parts = moments.new_empty(size)
        parts = self._parts
        # What is absent gets stand-ins of the same types, so that the same machine code runs.
        target_logits, sums = squares or (moments, moments)
        if cache is None:
            values, maxima, cached = self._scratch, moments, 0
        else:
            values, maxima, cached = *cache, cache.values.shape[1]
            if not _has_whole_vectors(values):
                values = values.new_empty((len(values), cached + -cached % _VECTOR))
        with gpu.guard(moments.device):
            for region in self._source.forward(slab.weight):
                measure_tiles[self._source.grid(region)](
                    *region,
                    *self._slab_arguments(slab),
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
                num_warps=1,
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
                for region in self._source.backward(slab.weight, cached):
                    recompute_tiles[self._source.grid(region)](
                        *region,
                        *self._slab_arguments(slab),
                        coefficients,
                        coefficients if slab.factors is None else slab.factors,
                        int(slab.factors is not None),
                        out,
                        self.padded,
                        **self._options,
                    )

    def scale_hidden_grad(self, out: Tensor, drop: Tensor) -> None:
        with gpu.guard(out.device):
            scale_rows[(out.shape[0],)](out, drop.contiguous(), SIZE=out.shape[1])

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
