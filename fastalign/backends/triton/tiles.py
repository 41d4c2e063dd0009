"""The ways to do a head's matmul on each architecture.

None of them depends on the batch, so one choice gives a log-prob the same bits in every batch.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fastalign.backends import gpu

#: How many columns share one of `Cache.maxima`. `Tile.columns` is this, or twice this.
CACHE_TILE = 128

# Up to this hidden size, a tile's epilogue takes a large share of its time unless it is overlapped.
_SHALLOW = 1024


class Tile(NamedTuple):
    """One program's share of the matmul.

    It holds `stages` buffers of `(tokens + columns) · depth` operands in shared memory.

    Attributes:
        descriptors: Whether the tensor memory accelerator (sm_90 and later) fetches the operands.
        resident: How many programs fit on a multiprocessor, at least. With two, one's epilogue
            overlaps the other's matmul.
    """

    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int
    descriptors: bool = False
    resident: int = 1

    @property
    def name(self) -> str:
        return f"{self.tokens}x{self.columns}"


class Tiling(NamedTuple):
    """What differs between architectures: the warps of a pass over logits, and the matmul's tiles.

    Attributes:
        row_warps: Enough for 256 threads.
        half: For half precision.
        capped: For a softcap, whose epilogue needs more registers.
        tf32: For float32 with TF32. Empty where the hardware lacks it.
        paired: For a divergence, which holds two heads' tiles at once. It has `CACHE_TILE` columns.
        paired_heavy: Replaces it with a softcap or the JSD, where that would spill.
    """

    row_warps: int
    half: tuple[Tile, ...]
    capped: tuple[Tile, ...]
    tf32: tuple[Tile, ...]
    paired: Tile
    paired_heavy: Tile | None = None

    def offers(self, dtype: torch.dtype, size: int, capped: bool) -> dict[str, Tile | None]:
        """The ways to multiply by a head of hidden size `size`. "vendor" is BLAS, and has no tile.

        The first is the one to take without timing. float32 follows torch's TF32 setting.
        """
        if dtype == torch.float32:
            tiles = self.tf32 if gpu.allows_tf32() else ()
        else:
            tiles = self.capped if capped else self.half
        if size <= _SHALLOW:
            tiles = tuple(sorted(tiles, key=lambda tile: tile.resident == 1))
        return {**{tile.name: tile for tile in tiles}, "vendor": None}


# 96 KiB of shared memory, or twice 48. sm_86, 89 and 120 have 99, and sm_80 has 163.
_SM_80 = Tiling(
    row_warps=8,
    half=(
        Tile(128, 256, 64, warps=8, stages=3),
        Tile(128, 128, 32, warps=4, stages=4, resident=2),
    ),
    capped=(
        Tile(64, 256, 32, warps=8, stages=4),
        Tile(64, 128, 32, warps=4, stages=4, resident=2),
    ),
    tf32=(Tile(128, 128, 16, warps=8, stages=4),),
    paired=Tile(128, 128, 32, warps=8, stages=4),
    paired_heavy=Tile(64, 128, 32, warps=8, stages=4),
)
# 192 KiB, or twice 96, of the 227 that sm_90 and sm_100 have
_SM_90 = _SM_80._replace(
    half=(
        Tile(128, 256, 64, warps=8, stages=4, descriptors=True),
        Tile(128, 128, 64, warps=8, stages=3, descriptors=True, resident=2),
    ),
    capped=(
        Tile(128, 128, 64, warps=8, stages=4, descriptors=True),
        Tile(64, 128, 64, warps=4, stages=4, descriptors=True, resident=2),
    ),
    paired=Tile(128, 128, 64, warps=8, stages=4, descriptors=True),
    paired_heavy=None,
)
# There 4 warps give each thread one whole token. 128 × 256 spills.
_SM_100 = _SM_90._replace(
    half=(_SM_90.half[1]._replace(warps=4),), paired_heavy=_SM_90.paired._replace(tokens=64)
)
# 48 KiB of 64, and warps of 64 lanes
_GFX_942 = Tiling(
    row_warps=4,
    half=(
        Tile(128, 256, 64, warps=8, stages=2),
        Tile(128, 128, 64, warps=4, stages=2, resident=2),
    ),
    capped=(Tile(128, 128, 64, warps=4, stages=2),),
    tf32=(Tile(128, 128, 32, warps=4, stages=2),),
    paired=Tile(128, 128, 64, warps=8, stages=2),
)

_TABLE = {"sm_90": _SM_90, "sm_100": _SM_100, "sm_103": _SM_100, "gfx942": _GFX_942}


def tiling_for(architecture: str) -> Tiling:
    """A card that is not in the table gets its vendor's entry with the least shared memory."""
    default = _GFX_942._replace(tf32=()) if architecture.startswith("gfx") else _SM_80
    return _TABLE.get(architecture, default)
