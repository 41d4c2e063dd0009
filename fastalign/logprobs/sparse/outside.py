"""The `logsumexp` of the logits outside some ids, by a pass of its own in plain PyTorch.

It has no gradient. It is for a few tokens on the host: elsewhere, finding them takes a sync.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends.interface import Entries, Logits
from fastalign.backends.sparse import write_entries
from fastalign.backends.torch import widened_rows
from fastalign.logprobs import sharding
from fastalign.logprobs.head_call import HeadCall, call_of
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.logits_ops import logits_of
from fastalign.logprobs.operators import operator
from fastalign.logprobs.sparse.largest import plain_logits
from fastalign.logprobs.targets import Targets


class _Request(NamedTuple):
    ids: Tensor
    wanted: Tensor


class _Result(NamedTuple):
    log_sum: Tensor


def log_sum_outside(
    logits: Tensor | LazyLogits, targets: Targets, ids: Tensor, wanted: Tensor
) -> Tensor:
    """`[N]` in float64, for `Picks.ids`. It is −∞ where not `wanted`."""
    with torch.no_grad():
        if isinstance(logits, LazyLogits):
            return outside_of_head(call_of(logits, targets), _Request(ids, wanted)).log_sum
        return outside_of_logits(logits_of(logits, targets), _Request(ids, wanted)).log_sum


def _nothing(_: object, request: _Request) -> _Result:
    return _Result(request.ids.new_full(request.wanted.shape, -torch.inf, dtype=torch.float64))


def _log_sum(z: Tensor, start: int, ids: Tensor) -> Tensor:
    write_entries(z, start, Entries(ids, z.new_full(ids.shape, -torch.inf)))
    return z.logsumexp(1).double()


def _outside_of_logits(logits: Logits, request: _Request) -> _Result:
    out = _nothing(logits, request)
    for positions, _, z in widened_rows(logits, request.wanted):
        out.log_sum[positions] = _log_sum(z, 0, request.ids[positions])
    return out


def _outside_of_head(call: HeadCall, request: _Request) -> _Result:
    shard = sharding.locate(call.weight, call.targets, call.group)
    total, positions = _nothing(call, request).log_sum, request.wanted.nonzero()[:, 0]
    if len(positions) > 0:
        ids, found = request.ids[positions], total[positions]
        with torch._C._DisableAutocast():
            for start, z in plain_logits(call, shard, positions):
                found = found.logaddexp(_log_sum(z, start, ids))
        total[positions] = found
    return _Result(total if shard.group is None else shard.gather(total).logsumexp(0))


outside_of_logits = operator(_outside_of_logits, fake=_nothing)
outside_of_head = operator(_outside_of_head, fake=_nothing)
