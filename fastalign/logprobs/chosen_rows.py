"""The logits of a few ids for each token, and their gradients, with no pass over the head."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fastalign.backends.sparse import Bags, items_at_once, sparse_kernels
from fastalign.logprobs.calls import Gradients, NeedsInputGrad
from fastalign.logprobs.head_pass import HeadPass
from fastalign.logprobs.ids import IdGrads, chain_rule


def logits_at(head_pass: HeadPass, ids: Tensor) -> Tensor:
    """`z[n, K]` on every rank, for ids that count from this rank's first column."""
    return _logits(head_pass, _own(head_pass, ids))


def target_logits(head_pass: HeadPass) -> Tensor:
    """Each token's own `z`, on every rank. It may round otherwise than the chunk's matmul does."""
    ids = head_pass.rows.targets[:, None]
    return _logits(head_pass, ids if head_pass.shard.group is None else _own(head_pass, ids))[:, 0]


def _logits(head_pass: HeadPass, ids: Tensor) -> Tensor:
    weight, bias, shard, rows = head_pass.weight, head_pass.bias, head_pass.shard, head_pass.rows
    kernels = sparse_kernels(head_pass.backend)
    if weight.shape[0] > 0 and not head_pass.converts:
        logits = kernels.dot_rows(rows.hidden, weight, ids)
    else:
        logits = rows.inverse_temperature.new_zeros(ids.shape)
        for run, table, places in _tables(head_pass, ids):
            logits[run] = kernels.dot_rows(rows.hidden[run], table, places)
    if bias is not None and weight.shape[0] > 0:
        logits += bias[ids].masked_fill_(ids < 0, 0)
    if shard.group is not None:
        shard.add_up(logits)
    if rows.scale != 1:
        logits *= rows.scale
    if rows.softcap:
        logits.div_(rows.softcap).tanh_().mul_(rows.softcap)
    return logits.mul_(rows.inverse_temperature[:, None])


def gradients_at(head_pass: HeadPass, at_ids: IdGrads, needs: NeedsInputGrad) -> Gradients:
    """From the gradients of `logits_at` alone."""
    weight, adapter, hidden = head_pass.weight, head_pass.adapter, head_pass.rows.hidden
    kernels = sparse_kernels(head_pass.backend)
    factor, slope = chain_rule(head_pass.rows, at_ids.logits)
    ids = _own(head_pass, at_ids.ids).masked_fill_(at_ids.grads == 0, -1)
    weights = (at_ids.grads * factor * slope).masked_fill_(ids < 0, 0).contiguous()
    rows_grad = weight_grad = bias_grad = None
    if needs.hidden:
        rows_grad = weights.new_zeros(hidden.shape)
        for run, table, places in _tables(head_pass, ids):
            offsets = torch.arange(len(places) + 1, device=ids.device) * ids.shape[1]
            bags = Bags(places.view(-1), weights[run].view(-1), offsets)
            kernels.sum_bags(table, bags, rows_grad[run])
    if needs.weight and len(weight) > 0:
        places, operand = (ids, hidden) if adapter is None else adapter.rows_of(ids, hidden)
        weight_grad = (
            head_pass.empty_weight_grad() if adapter is None else head_pass.zero_weight_grad()
        )
        kernels.sum_bags(operand, _by_id(places, weights, len(weight_grad)), weight_grad)
    if needs.bias and len(weight) > 0:
        bias_grad = weights.new_empty(len(weight))
        ones = weights.new_ones(len(hidden), 1)
        kernels.sum_bags(ones, _by_id(ids, weights, len(weight)), bias_grad[:, None])
    return Gradients(rows_grad, weight_grad, bias_grad)


def _own(head_pass: HeadPass, ids: Tensor) -> Tensor:
    """−1 for the ids that are not this rank's."""
    return ids.masked_fill((ids < 0) | (ids >= len(head_pass.weight)), -1).contiguous()


def _tables(head_pass: HeadPass, ids: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of tokens, rows that the kernels can read, and the places of the run's ids in those."""
    hidden = head_pass.rows.hidden
    if len(head_pass.weight) == 0:
        return
    if not head_pass.converts:
        yield slice(None), head_pass.weight, ids
        return
    step = items_at_once(hidden, ids.shape[1] * hidden.shape[1])
    step += -step % 8  # so that each run's hidden states are aligned as the first's
    for first in range(0, len(ids), step):
        some = ids[first : first + step]
        places = torch.arange(some.numel(), device=ids.device).view_as(some)
        table = head_pass.gather(some.clamp(min=0).view(-1)).contiguous()
        yield slice(first, first + step), table, places.masked_fill_(some < 0, -1)


def _by_id(ids: Tensor, weights: Tensor, count: int) -> Bags:
    """For each of `count` ids, the tokens that at_ids it, in their order."""
    rising, order = ids.masked_fill(ids < 0, count).view(-1).sort(stable=True)
    offsets = torch.searchsorted(rising, torch.arange(count + 1, device=ids.device))
    return Bags(order // ids.shape[1], weights.view(-1)[order], offsets)
