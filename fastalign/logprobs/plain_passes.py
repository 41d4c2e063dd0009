"""Two further passes over the vocabulary, in plain PyTorch and with no gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastalign import torch_compat
from fastalign.backends.interface import IGNORED, Entries, Logits, accumulator_dtype
from fastalign.backends.sparse import write_entries
from fastalign.backends.torch import widened_rows
from fastalign.logprobs import sharding
from fastalign.logprobs.calls import Head, Labels, NeedsInputGrad, Request, without_autocast
from fastalign.logprobs.head_call import HeadCall
from fastalign.logprobs.ids import PADDING
from fastalign.logprobs.targets import Targets


class Largest(NamedTuple):
    """`[N, K]`, the largest first. Ignored positions and logits of −∞ have the id `PADDING`."""

    ids: Tensor
    logits: Tensor


class _Outside(NamedTuple):
    log_sum: Tensor


def largest(head: Head, targets: Targets, count: int) -> Largest:
    """The `count` largest logits of each token."""
    found: Largest = _run(largest_logits, _largest_operator, head, targets, count)
    return found


def log_sum_outside(head: Head, targets: Targets, ids: Tensor, wanted: Tensor) -> Tensor:
    """`[N]` in float64: the `logsumexp` outside `ids`, or −∞ where it is not `wanted`.

    It is for a few tokens on the host. Elsewhere, finding them takes a sync.
    """
    found: _Outside = _run(logsumexp_outside, _outside_operator, head, targets, ids, wanted)
    return found.log_sum


def _run(
    direct: Callable[..., Any], traced: Callable[..., Any], head: Head, targets: Targets, *more: Any
) -> Any:
    labels = targets.labels(head.options.dtype, head.weight is not None)
    is_traced = torch.compiler.is_compiling() or torch_compat.needs_operator(*head[:4])
    with torch.no_grad():
        return (traced if is_traced else direct)(head, labels, targets.shift, *more)


def _logits(
    head: Head, labels: Labels, shift: int, wanted: Tensor | None
) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Pieces of this rank's logits at the `wanted` or the live positions, each with its corner."""
    if head.weight is None:
        logits = Logits(head.hidden, labels.targets, labels.inverse_temperature, shift)
        wanted = labels.targets != IGNORED if wanted is None else wanted
        yield from ((positions, 0, z) for positions, _, z in widened_rows(logits, wanted))
        return
    call = HeadCall(head, labels, Request("torch", shift, NeedsInputGrad()), checks=False)
    positions = call.order[: call.live_count] if wanted is None else wanted.nonzero()[:, 0]
    if len(positions) > 0:
        head_pass = call.start(positions)
        kernels: Any = head_pass.kernels
        with without_autocast(head.hidden):
            for chunk in head_pass.chunks():
                for start, z in kernels.logits(chunk):
                    yield positions, call.shard.start + start, z


def _no_largest(head: Head, labels: Labels, _: int, count: int) -> Largest:
    ids = labels.targets.new_full((labels.targets.shape[0], count), PADDING)
    return Largest(
        ids, torch.full_like(ids, -torch.inf, dtype=accumulator_dtype(head.options.dtype))
    )


def _best(ids: list[Tensor], logits: list[Tensor], count: int) -> Largest:
    values, places = torch.cat(logits, 1).topk(count)
    return Largest(torch.cat(ids, 1).gather(1, places), values)


def largest_logits(head: Head, labels: Labels, shift: int, count: int) -> Largest:
    """`largest`, as an operator takes it."""
    shard = sharding.locate(head, labels.targets, shift, checks=False)
    if count > shard.vocabulary:
        raise ValueError(
            f"return_top_k is {count}, but the vocabulary has only {shard.vocabulary} entries."
        )
    ids, logits = _no_largest(head, labels, shift, count)
    for positions, start, z in _logits(head, labels, shift, None):
        values, places = z.topk(min(count, z.shape[1]), sorted=False)
        ids[positions], logits[positions] = _best(
            [ids[positions], places + start], [logits[positions], values], count
        )
    if shard.group is not None:
        ids, logits = _best(list(shard.gather(ids)), list(shard.gather(logits)), count)
    absent = (logits == -torch.inf) | (labels.targets == IGNORED)[:, None]
    return Largest(ids.masked_fill_(absent, PADDING), logits)


def _nothing_outside(head: Head, labels: Labels, *_: object) -> _Outside:
    return _Outside(torch.full_like(labels.targets, -torch.inf, dtype=torch.float64))


def logsumexp_outside(
    head: Head, labels: Labels, shift: int, ids: Tensor, wanted: Tensor
) -> _Outside:
    """`log_sum_outside`, as an operator takes it."""
    shard = sharding.locate(head, labels.targets, shift, checks=False)
    total = _nothing_outside(head, labels).log_sum
    for positions, start, z in _logits(head, labels, shift, wanted):
        own = ids[positions]
        write_entries(z, start, Entries(own, z.new_full(own.shape, -torch.inf)))
        total[positions] = total[positions].logaddexp(z.logsumexp(1).double())
    return _Outside(total if shard.group is None else shard.gather(total).logsumexp(0))


_largest_operator = torch_compat.operator(largest_logits, _no_largest, syncs=True)
_outside_operator = torch_compat.operator(logsumexp_outside, _nothing_outside)
