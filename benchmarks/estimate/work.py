"""What each torch operation and each of our kernels has to do, from its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.estimate import rates


class Work(NamedTuple):
    """One thing that the host does.

    Attributes:
        kind: "view", "allocation", "operation", "matmul", "launch", "sync" or "pass".
        bytes: Moved while it multiplies.
        serial_bytes: Moved while it does not: a matmul's float32 result.
        tiles: The programs of a Triton matmul.
        overlaps: Whether two of them share a multiprocessor.
        instructions: Of all those programs' epilogues, counted once for each warp.
    """

    name: str
    kind: str
    flops: float = 0
    bytes: float = 0
    serial_bytes: float = 0
    kernels: int = 0
    descriptors: int = 0
    tiles: int = 0
    tile_logits: int = 0
    overlaps: bool = False
    instructions: float = 0


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATIONS = _names("empty empty_like empty_strided new_empty new_empty_strided")
#: These do not read their first argument.
OVERWRITES = _names("copy_ fill_ zero_ new_full new_ones new_zeros full_like ones_like zeros_like")
_GATHERS = _names("embedding gather index index_select searchsorted take")
#: How many times each moves its source.
_SCATTERS = {"index_copy_": 2, "index_put_": 2, "scatter_": 2, "index_add_": 3, "scatter_add_": 3}
#: Beside those that torch tags as pointwise, these move each argument and result once.
_ONE_PASS = OVERWRITES | _names(
    "_to_copy all amax amin aminmax any arange cat clone constant_pad_nd count_nonzero cumsum full "
    "linalg_vector_norm masked_fill masked_fill_ max mean min ones roll scalar_tensor stack sum "
    "where zeros __lshift__ __rshift__"
)


def _size(tensor: Tensor) -> int:
    """The bytes that it really has, which are fewer for a broadcast tensor."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(n if stride else min(n, 1) for n, stride in steps) * tensor.itemsize


def of_matmul(name: str, left: Tensor, right: Tensor, out: Tensor, adds: bool) -> Work:
    """BLAS's rate covers writing a half-precision result, but not a float32 one."""
    if left.itemsize != 2:
        raise LookupError(f"the estimate has no rate for a matmul in {left.dtype}")
    moved, result = left.nbytes + right.nbytes, out.nbytes * (1 + adds)
    serial = result if out.itemsize == 4 else 0
    flops = 2 * left.numel() * right.shape[-1]
    return Work(name, "matmul", flops, moved + result - serial, serial, kernels=1)


def of_operation(function: Any, read: Sequence[Tensor], written: Sequence[Tensor]) -> Work:
    """Raises LookupError for an operation that it does not know."""
    name, kernels = function.overloadpacket.__name__, 1
    moved = sum(map(_size, (*read, *written)))
    if name in ("mm", "bmm", "addmm", "addmm_"):
        return of_matmul(name, read[-2], read[-1], written[0], adds=name.startswith("add"))
    if name in _GATHERS:
        moved += _size(written[0]) - _size(read[0])
    elif name in _SCATTERS:
        moved = _SCATTERS[name] * _size(read[-1]) + sum(map(_size, read[1:-1]))
    elif name == "sort":
        kernels, moved = rates.SORT_PASSES, rates.SORT_PASSES * moved
    elif name not in _ONE_PASS and not _is_pointwise(name):
        raise LookupError(f"benchmarks/estimate/work.py does not know the operation {function}")
    return Work(name, "operation", bytes=moved, kernels=kernels if written[0].numel() else 0)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) or getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


Counts = dict[str, Any]
_PIECE = 128


def _over_region(name: str, a: SimpleNamespace, stored: float, **taken: float) -> Counts:
    """It stores `stored` bytes for each product. `taken` is the share of tiles in each branch."""
    tokens, columns, matmul = a.to_token - a.from_token, a.to_column - a.from_column, a.MATMUL
    if a.right is None:  # BLAS has written them
        return {"bytes": (4 + stored) * tokens * columns}
    taken |= {"always": 1, "target": rates.TARGET_SHARE}
    per_thread = sum(length * taken[branch] for branch, length in rates.EPILOGUE[name].items())
    logits = a.programs * matmul.tokens * matmul.columns  # a tile at an edge is multiplied whole
    return {
        "flops": 2 * logits * matmul.size,
        "bytes": 2 * (tokens + columns) * matmul.size + stored * tokens * columns,
        "tiles": a.programs,
        "tile_logits": matmul.tokens * matmul.columns,
        "overlaps": a.resident > 1,
        "instructions": per_thread * logits / (128 * 32),
        "descriptors": 2 * matmul.descriptors,
    }


def _measure_tiles(a: SimpleNamespace) -> Counts:
    cached = min(max((a.cached - a.from_token) / (a.to_token - a.from_token), 0), 1)
    stored = 8 / _PIECE + cached * (2 + 4 / _PIECE)
    return _over_region("measure_tiles", a, stored, cache=cached, squares=a.has_squares)


def _scale_rows(a: SimpleNamespace) -> Counts:
    """It skips a token whose maximum stays. In a random order, slab k raises one in k."""
    raised = a.previous["width"] / (a.previous["start"] + a.previous["width"])
    return {"bytes": 2 * a.out.nbytes * raised + a.drops.nbytes}


def _compare_tiles(a: SimpleNamespace) -> Counts:
    from fastalign.backends.triton.divergence_tiles import MEASURE, MIX

    logits, shape = a.count * a.width, a.SHAPE
    step = {MEASURE.value: "measure", MIX.value: "mix"}.get(a.PASS, "gradient")
    moved = logits * a.out.itemsize if step == "gradient" else a.out.nbytes
    matmuls = []
    for matmul, values, stride in (
        (a.Z_MATMUL, a.z_values, a.z_column_stride),
        (a.T_MATMUL, a.t_values, a.t_column_stride),
    ):
        moved += logits * values.itemsize if stride else 0  # read, or kept
        matmuls += [matmul] if matmul else []
    if not matmuls:
        return {"bytes": moved}
    size, tile = sum(x.size for x in matmuls), shape.tokens * shape.columns * shape.pieces
    return {
        "flops": 2 * a.programs * tile * size,
        "bytes": 2 * (a.count + a.width) * size + moved,
        "tiles": a.programs,
        "tile_logits": tile,
        "instructions": rates.DIVERGENCE_EPILOGUE[step] * a.programs * a.num_warps,
        "descriptors": 2 * sum(x.descriptors for x in matmuls),
    }


def _each_tensor_once(a: SimpleNamespace) -> Counts:
    return {"bytes": sum(_size(x) for x in vars(a).values() if isinstance(x, Tensor))}


_KERNELS: dict[str, Callable[[SimpleNamespace], Counts]] = {
    "measure_tiles": _measure_tiles,
    "recompute_tiles": lambda a: _over_region("recompute_tiles", a, 2, factors=a.has_factors),
    "scale_rows": _scale_rows,
    "fold_tiles": lambda a: {"bytes": 8 * a.count * a.pieces + 2 * a.moments.nbytes},
    "rescale_cache": lambda a: {"bytes": (4 + 4 / _PIECE) * a.cached * a.width},
    "dot_chosen_rows": lambda a: {"bytes": a.ids.numel() * a.SIZE * a.table.itemsize},
    "compare_tiles": _compare_tiles,
    "fold_gaps": _each_tensor_once,
    "score_logits": _each_tensor_once,
    "differentiate_logits": _each_tensor_once,
    "finish_moments": _each_tensor_once,
    "finish_pairs": _each_tensor_once,
    "finish_sequences": _each_tensor_once,
}


def of_launch(name: str, grid: Sequence[int], arguments: dict[str, Any]) -> Work:
    """Raises LookupError for a kernel that it does not know.

    Beside the kernel's own, `arguments` has the tile's `resident`, and as `previous` the latest
    value of each number that an earlier launch took.
    """
    if name not in _KERNELS:
        raise LookupError(f"benchmarks/estimate/work.py does not know the kernel {name}")
    programs = math.prod(grid)
    counts = _KERNELS[name](SimpleNamespace(**arguments, programs=programs))
    if programs == 0:  # which costs the host as much
        return Work(name, "launch", descriptors=counts.get("descriptors", 0))
    return Work(name, "launch", kernels=1, **counts)
