"""Tile sizes for each architecture.

They are fixed, not autotuned: tuning would stall the first step, and would let a log-prob's bits
depend on the batch that it was tuned for.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

#: How many columns share one of `Cache.maxima`. `Tile.columns` is this, or twice this.
CACHE_TILE = 128


class Tile(NamedTuple):
    """One program's share of the matmul.

    It holds `stages` buffers of `(tokens + columns) · depth` operands in shared memory.

    Attributes:
        descriptors: Whether the tensor memory accelerator (sm_90 and later) fetches the operands.
    """

    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int
    descriptors: bool = False


class Tiling(NamedTuple):
    """What differs between architectures: the warps of a pass over logits, and the matmul's tiles.

    Attributes:
        row_warps: Enough for 256 threads.
        half: For half precision.
        capped: For a softcap, whose epilogue needs more registers.
        tf32, ieee: For float32 with and without TF32. `tf32` is None where the hardware lacks it.
    """

    row_warps: int
    half: Tile
    capped: Tile
    tf32: Tile | None
    ieee: Tile

    def choose(self, dtype: torch.dtype, capped: bool, tf32: bool) -> Tile:
        """The tile for a head. It must not depend on the batch."""
        if dtype == torch.float32:
            return self.tf32 if tf32 and self.tf32 is not None else self.ieee
        return self.capped if capped else self.half


# 96 KiB of shared memory. sm_86, 89 and 120 have 99, and sm_80 has 163.
_SM_80 = Tiling(
    row_warps=8,
    half=Tile(128, 256, 64, warps=8, stages=3),
    capped=Tile(64, 256, 32, warps=8, stages=4),
    tf32=Tile(128, 128, 16, warps=8, stages=4),
    ieee=Tile(64, 128, 16, warps=8, stages=2),
)
# 192 KiB of the 227 that sm_90 and sm_100 have
_SM_90 = _SM_80._replace(
    half=Tile(128, 256, 64, warps=8, stages=4, descriptors=True),
    capped=Tile(128, 128, 64, warps=8, stages=4, descriptors=True),
)
# With 256 columns Triton 3.9 spills.
_SM_100 = _SM_90._replace(half=_SM_90.capped)
# 48 KiB of 64, and warps of 64 lanes
_GFX_942 = Tiling(
    row_warps=4,
    half=Tile(128, 256, 64, warps=8, stages=2),
    capped=Tile(128, 128, 64, warps=4, stages=2),
    tf32=Tile(128, 128, 32, warps=4, stages=2),
    ieee=Tile(64, 128, 16, warps=4, stages=2),
)

_TABLE = {"sm_90": _SM_90, "sm_100": _SM_100, "sm_103": _SM_100, "gfx942": _GFX_942}


def tiling_for(architecture: str) -> Tiling:
    """A card that is not in the table gets its vendor's entry with the least shared memory."""
    default = _GFX_942._replace(tf32=None) if architecture.startswith("gfx") else _SM_80
    return _TABLE.get(architecture, default)
