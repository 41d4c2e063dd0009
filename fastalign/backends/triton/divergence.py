"""The launches of a walk over two models."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastalign.backends import gpu
from fastalign.backends.blas_divergence import BlasLogits, slab_width
from fastalign.backends.divergence import (
    Comparison,
    DivergenceKernels,
    Gap,
    Kind,
    Model,
    Piece,
    Product,
    Stored,
)
from fastalign.backends.triton.divergence_tiles import MEASURE, MIX, Shape, compare_tiles, fold_gaps
from fastalign.backends.triton.launching import AS_WRITTEN, blocks
from fastalign.backends.triton.products import FusedProducts
from fastalign.backends.triton.stored import Place, place
from fastalign.backends.triton.tiles import CACHE_TILE, Tile, Tiling

# The tiles of passes that multiply nothing: of two models' logits, and with a slab of our own.
_ROW, _BLOCK = Shape(1, 4096), Shape(32, CACHE_TILE)
_FOLD = Shape(8, 16)


def _is_by_token(stored: Stored) -> bool:
    return stored.rows is None and stored.values.stride(0) == 1


def _placed(stored: Stored, shape: Shape) -> tuple[Place, bool]:
    by_token = shape.tokens > 1 and _is_by_token(stored)
    return place(stored, by_token), by_token


class _Side:
    """A half-precision head is multiplied by the kernel, and a float32 one by BLAS."""

    def __init__(self, model: Model, tile: Tile) -> None:
        self._model, self._tile = model, tile
        self.uses_blas = model.hidden is not None and model.hidden.dtype == torch.float32
        self._blas = BlasLogits(model.hidden)
        self._fused: FusedProducts | None = None

    def prepare(self, piece: Piece) -> Piece:
        """The piece as the kernel takes it."""
        return self._blas(piece) if self.uses_blas else piece

    def arguments(self, piece: Piece, shape: Shape, unkept: Place) -> tuple[Any, ...]:
        """`unkept` takes the place of a missing `keep`."""
        hidden, scale, softcap = self._model
        if isinstance(piece, Stored):
            where, by_token = _placed(piece, shape)
            return None, None, None, *where, scale, softcap, None, by_token, softcap != 0
        if self._fused is None:
            assert hidden is not None
            self._fused = FusedProducts(hidden, self._tile)
        (region,) = self._fused.forward(piece.weight)
        keeps = piece.keep is not None and unkept.values is not None
        where = place(Stored(piece.keep.T), True) if piece.keep is not None and keeps else unkept
        operands = region.left, region.right, piece.bias
        return *operands, *where, scale, softcap, self._fused.matmul, True, softcap != 0


class TritonDivergenceKernels(DivergenceKernels):
    """`measure` folds its tiles itself, and returns one in float64."""

    def __init__(self, comparison: Comparison, tiling: Tiling) -> None:
        is_heavy = comparison.kind == Kind.JSD or any(model.softcap for model in comparison[:2])
        tile = (tiling.paired_heavy if is_heavy else None) or tiling.paired
        self._comparison, self._tile = comparison, tile
        self._like = comparison.inverse_temperature
        self._sides = [_Side(model, tile) for model in comparison[:2]]
        self._has_head = any(model.hidden is not None for model in comparison[:2])
        self.width = slab_width(comparison, sum(side.uses_blas for side in self._sides))

    def _launch(
        self, step: int, student: Piece, teacher: Piece, constants: Tensor | None, out: Stored | int
    ) -> Tensor:
        """`out` is the gradient's place, or else how many rows each tile gives."""
        like, tile = self._like, self._tile
        pieces = self._sides[0].prepare(student), self._sides[1].prepare(teacher)
        if any(isinstance(piece, Product) for piece in pieces):
            split = 2 if step == MEASURE.value else 4  # each of its pieces costs eight reductions
            shape = Shape(tile.tokens, tile.columns // split, split)
            options = {"num_warps": tile.warps, "num_stages": tile.stages}
        else:
            shape, options = _BLOCK if self._has_head else _ROW, {"num_warps": 4}
        count = len(like)
        width = len(student.weight) if isinstance(student, Product) else student.values.shape[1]
        tiles = blocks(width, shape.columns)
        if isinstance(out, Stored):
            where, by_token = _placed(out, shape)
        else:
            where, by_token = Place(like.new_empty((tiles, out, count))), False
        # `measure` gets a stand-in of the same type, so that the same machine code runs.
        unkept = Place(like if step == MEASURE.value else None)
        with gpu.guard(like.device):
            compare_tiles[(blocks(count, shape.tokens) * blocks(tiles, shape.pieces),)](
                *self._sides[0].arguments(pieces[0], shape, unkept),
                *self._sides[1].arguments(pieces[1], shape, unkept),
                *where,
                by_token,
                like,
                constants,
                self._comparison.jsd_weight,
                count,
                width,
                shape,
                step,
                **options,
                **AS_WRITTEN,
            )
        assert where.values is not None
        return where.values

    def measure(self, student: Piece, teacher: Piece) -> Tensor:
        parts = self._launch(MEASURE.value, student, teacher, None, len(Gap))
        tiles, rows, count = parts.shape
        gaps = parts.new_empty((1, rows, count), dtype=torch.float64)
        with gpu.guard(gaps.device):
            grid = (blocks(count, _FOLD.tokens),)
            fold_gaps[grid](parts, gaps, count, tiles, _FOLD, **AS_WRITTEN)
        return gaps

    def mix(self, student: Piece, teacher: Piece, constants: Tensor) -> Tensor:
        return self._launch(MIX.value, student, teacher, constants, 2)

    def gradient(self, student: Piece, teacher: Piece, constants: Tensor, out: Stored) -> None:
        self._launch(int(self._comparison.kind), student, teacher, constants, out)
