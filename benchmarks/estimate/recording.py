"""Runs the `triton` backend's host code on meta tensors, and notes all that it asks of the card."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.estimate import rates, work
from benchmarks.estimate.values import Values
from benchmarks.estimate.work import Work
from fastalign.backends import blas, choices, registry
from fastalign.backends.triton.tiles import Tile, tiling_for
from fastalign.logprobs.backward import cached, sampling

_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Recorder(TorchDispatchMode):
    """`schedule` is what the host has done, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.schedule: list[Work] = []
        self.values = Values()

    def known(self, values: Tensor) -> Tensor:
        """A meta tensor that stands for `values` on the card."""
        return self.values.give(torch.empty_like(values, device="meta"), values)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Our operators run their real bodies, and torch's composite ones their parts.
        key = _EXPLICIT if function.namespace == "fastalign" else _IMPLICIT
        if function.has_kernel_for_dispatch_key(key):
            with self:
                return function._op_dk(key, *args, **kwargs)
        name, read = function.overloadpacket.__name__, _tensors(args)
        to_host = name == "_to_copy" and str(kwargs.get("device")) == "cpu"
        if (to_host or name == "_local_scalar_dense") and read[0].is_meta:
            self.schedule.append(Work(name, "sync"))
            return function(self.values.of(read[0]), **kwargs)

        # Not every torch has a meta version of a matmul with `out_dtype`.
        result = kwargs["out"] if "out" in kwargs else function(*args, **kwargs)
        written = _tensors(result)
        if name in work.ALLOCATIONS:
            self.schedule.append(Work(name, "allocation"))
        elif function.is_view or name == "_unsafe_view" or not any(x.is_meta for x in written):
            self.schedule.append(Work(name, "view"))
        else:
            read = read[name in work.OVERWRITES :]
            self.schedule.append(work.of_operation(function, read, written))
            self.values.follow(function, (args, kwargs), read, written)
        return result


def offers(card: rates.Card, size: int) -> dict[str, Tile | None]:
    """The card's ways to multiply a head of hidden size `size`."""
    return tiling_for(card.architecture).offers(torch.bfloat16, size, False)


@contextlib.contextmanager
def pretending(
    card: rates.Card, offer: str, size: int, kept_share: float, recorder: Recorder
) -> Iterator[None]:
    """Inside, meta tensors stand for those on `card`, and nothing is compiled or launched.

    Args:
        offer: One of `offers(card, size)`, for a head of hidden size `size`.
    """
    if isinstance(backend := registry.load("triton"), str):
        raise ImportError(f"the estimate needs the triton backend, but {backend}")
    from triton.runtime.jit import JITFunction

    tile = offers(card, size)[offer]
    previous: dict[str, int] = {}

    def launch(kernel: Any, *args: Any, grid: tuple[int, ...], **kwargs: Any) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        more = {"previous": previous, "resident": tile.resident if tile else 1}
        recorder.schedule.append(work.of_launch(kernel.__name__, grid, arguments | more))
        previous.update({name: x for name, x in arguments.items() if isinstance(x, int)})

    def draw(odds: Tensor, *args: Any, real: Any = sampling.draw) -> Tensor:
        """The real operations, but with the assumed share as their result."""
        kept = real(odds, *args)
        with _disable_current_modes():
            recorder.values.give(odds, torch.tensor(kept_share))
            chance = torch.rand(kept.shape, generator=torch.Generator().manual_seed(0))
            return recorder.values.give(kept, chance < kept_share)

    with (
        mock.patch.dict(os.environ, {choices.PIN: offer}),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(backend, "refusal", return_value=None),
        mock.patch.object(backend, "tiling", return_value=tiling_for(card.architecture)),
        mock.patch.object(blas, "support", return_value=blas.Support.ADDS),
        mock.patch.object(cached, "free_bytes", return_value=rates.FREE_SHARE * card.memory),
        mock.patch.object(sampling, "draw", draw),
        recorder,
    ):
        yield
