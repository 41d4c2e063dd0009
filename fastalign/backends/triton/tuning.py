"""Which of a card's ways to multiply a head gets: the pinned one, or else the fastest.

The choice is for a card, a type, a hidden size and a softcap or none. It must not follow the batch,
or a token would get other bits when it is scored again among other tokens.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
import triton

from fastalign.backends import choices, gpu
from fastalign.backends import moments as algebra
from fastalign.backends.blas import WIDTH_STEP
from fastalign.backends.interface import Backend, Cache, Coefficient, Rows, Slab
from fastalign.backends.triton.slab_forward import measure_tiles
from fastalign.backends.triton.slabs import slab_kernels
from fastalign.backends.triton.tiles import CACHE_TILE, Tile, Tiling

# The sample fills a large card several times over, and takes under 0.5 GiB.
_TOKENS, _WEIGHTS, _MAX_COLUMNS = 4096, 2**25, 8 * WIDTH_STEP
_REPEATS = 3

_TIMED_DEVICES = ("cuda",)

Offers = tuple[tuple[str, Tile | None], ...]


def choose_tile(rows: Rows, tiling: Tiling) -> Tile | None:
    """The tile for the head that `rows` meet; None stands for the vendor's matmul."""
    device, dtype, size = rows.hidden.device, rows.hidden.dtype, rows.hidden.shape[1]
    capped = rows.softcap != 0
    offers = tiling.offers(dtype, size, capped)
    name = choices.pinned(list(offers), lambda: _every_name(tiling, size))
    if name is not None or device.type not in _TIMED_DEVICES:
        return offers[name or next(iter(offers))]
    sample = functools.cache(lambda: _sample(device, dtype, size, capped))
    choice = _choice(_card(device), dtype, size, capped, tuple(offers.items()))
    return offers[choice.get(device, lambda way: functools.partial(sample(), offers[way]))]


def _every_name(tiling: Tiling, size: int) -> set[str]:
    heads = itertools.product(Backend.dtypes, (False, True))
    return {name for dtype, capped in heads for name in tiling.offers(dtype, size, capped)}


_card = functools.cache(gpu.model)


@functools.cache
def _choice(
    card: str, dtype: torch.dtype, size: int, capped: bool, offers: Offers
) -> choices.Choice:
    job = {
        "card": card,
        "head": f"{dtype}, H {size}{', softcap' * capped}",
        "versions": f"torch {torch.__version__}, Triton {triton.__version__}",
        "kernels": f"{getattr(measure_tiles, 'cache_key', '')} {offers}",
    }
    return choices.Choice(job, [name for name, _ in offers])


def _sample(
    device: torch.device, dtype: torch.dtype, size: int, capped: bool
) -> Callable[[Tile | None], None]:
    """A step over one slab, with half of the tokens cached. It leaves out `dh` and `dW`.

    The operands are random, since a card multiplies zeros faster.
    """
    columns = min(max(_WEIGHTS // size // WIDTH_STEP, 1) * WIDTH_STEP, _MAX_COLUMNS)
    generator = torch.Generator(device).manual_seed(0)
    hidden, weight = (
        torch.randn((count, size), dtype=dtype, device=device, generator=generator)
        for count in (_TOKENS, columns)
    )
    ones = hidden.new_ones(_TOKENS, dtype=torch.float32)
    # A head is many slabs wide, so most tokens have their target in another.
    targets = torch.randint(16 * columns, (_TOKENS,), device=device, generator=generator)
    rows, slab = Rows(hidden, targets, ones, size**-0.5, 30.0 * capped), Slab(0, weight, None)
    cache = Cache(
        hidden.new_empty((columns, _TOKENS // 2)),
        ones.new_empty((columns // CACHE_TILE, _TOKENS // 2)),
    )
    moments, coefficients = algebra.initial(_TOKENS, hidden), ones.repeat(len(Coefficient), 1)

    def step(tile: Tile | None) -> None:
        kernels = slab_kernels(rows, tile)
        for _ in range(_REPEATS):
            kernels.forward(slab, moments, cache, False)
            kernels.gradient(slab, coefficients, cache, None)

    return step
