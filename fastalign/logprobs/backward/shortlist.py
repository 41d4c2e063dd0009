"""An unbiased backward over part of the vocabulary: `1 + 3 · share` matmuls in all.

Forward is exact, and on the way notes `s[block, v] = Σ p²` over each block of tokens. Backward
bounds each column of the logits' gradient `G` from that, draws the columns to keep (`sampling.py`),
and runs the dense kernels on them alone. Each run of tokens has a shortlist of its own, since fewer
tokens care about fewer columns.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastalign.backends import moments as algebra
from fastalign.backends.interface import (
    Coefficient,
    Incoming,
    Rows,
    Slab,
    Squares,
    Stats,
    accumulator_dtype,
)
from fastalign.backends.per_token import chosen_first, raw_coefficients
from fastalign.logprobs.backward import sampling
from fastalign.logprobs.backward.interface import Backward, Upstream
from fastalign.logprobs.slabs import Gradients, Needs, Walk

# Blocks grow with the batch, so that `s` has at most this many rows.
_MAX_BLOCKS = 64

# The tokens of one run. Gathering a column and adding up its `dW` must cost little beside the
# matmuls, and an accelerator multiplies far faster than it moves memory.
_CPU_RUN, _ACCELERATOR_RUN = 512, 4096

# Over several runs `dW` is summed in float32, for this many kept columns at a time or for one for
# each token. Each such part costs every run some launches and a pass over its `dh`.
_CPU_SUMMED, _ACCELERATOR_SUMMED = 4096, 16384

# Above this expected share, gathering costs about what it saves.
_WORTHWHILE = 0.7

#: Why backward is exact where the logits of given ids have a gradient.
SPARSE = "id_logprobs or a support has a gradient"

_last_share: float | None = None


def kept_share() -> float | None:
    """The share of the head that the latest backward with `grad_noise` multiplied.

    It is a mean over the tokens that had a gradient, for this process's part of the head. It is 1
    if that backward was exact instead, 0 if no token had a gradient, and None before the first.
    """
    return _last_share


def give_up(reason: str | None = None) -> None:
    """Notes that a call with `grad_noise` gets the exact backward. It warns of a lasting cause."""
    global _last_share
    _last_share = 1.0
    if reason is not None:
        warnings.warn(f"grad_noise has no effect: {reason}, so backward is exact.", stacklevel=2)


class Shortlist(Backward):
    """Holds the expected squared error of `G` to `noise²` of the targets' squared entries."""

    def __init__(self, noise: float) -> None:
        self._noise = noise

    def forward(self, walk: Walk, extras: bool) -> Stats:
        rows, kernels = walk.rows, walk.kernels
        count, moments = len(rows.hidden), algebra.initial(len(rows.hidden), rows.hidden)
        noted = -(-count // kernels.block)
        merged = -(-noted // _MAX_BLOCKS)
        blocks, self._block = -(-noted // merged), merged * kernels.block
        self._rows = dataclasses.replace(rows, hidden=rows.hidden.new_empty(0))
        self._squares = moments.new_empty((blocks, len(walk.head.weight)))
        scratch = moments.new_zeros((blocks * merged, kernels.width if merged > 1 else 0))
        self._always = moments.new_zeros(len(walk.head.weight), dtype=torch.bool)
        if walk.head.adapter is not None:
            walk.head.adapter.keep(self._always)
        target_logits = _target_logits(walk)
        for slab in walk.slabs():
            own = self._squares[:, slab.start : slab.start + len(slab.weight)]
            out = own if merged == 1 else scratch[:noted, : own.shape[1]]
            kernels.forward(slab, moments, None, extras, Squares(target_logits, out))
            if merged > 1:
                torch.sum(scratch.view(blocks, merged, -1)[..., : own.shape[1]], 1, out=own)
        return walk.finish(moments, extras)

    def gradients(self, upstream: Upstream) -> Gradients:
        global _last_share
        count, vocabulary = len(self._rows.targets), self._squares.shape[1]
        run = _CPU_RUN if self._squares.is_cpu else _ACCELERATOR_RUN
        run = self._block * max(1, run // self._block)
        active, odds, kept = self._draw(upstream, run)
        tokens = _in_rows(active, run).sum(1)
        # The choice to go on must not depend on the draw, or the estimate would be biased. A NaN
        # anywhere makes the expected share NaN, and the comparison false.
        pays = (odds.sum(1) * tokens).sum() < _WORTHWHILE * vocabulary * tokens.sum()
        unbounded = _unbounded(upstream)
        obstacle = tokens.new_zeros(())  # 0, or 1 + the place of a gradient that is not 0
        for place, gradient in enumerate(unbounded.values(), 1):
            obstacle = obstacle.masked_fill(gradient.ne(0).any(), place)
        columns = chosen_first(kept.any(0))
        adds_up = len(kept) > 1 and upstream.needs.weight and upstream.call.adapter is None
        at_once = max(count, _CPU_SUMMED if kept.is_cpu else _ACCELERATOR_SUMMED)
        at_once = at_once if adds_up else max(vocabulary, 1)
        kept = _in_rows(kept[:, columns], at_once).transpose(0, 1)
        sizes = torch.cat([kept.any(1).sum(1, keepdim=True), kept.sum(2)], 1)
        total, worthwhile, reason, *counts = upstream.sync(pays, obstacle, tokens, sizes)
        if total == 0:
            _last_share = 0.0
            return Gradients()
        if reason or not worthwhile:
            give_up([None, *unbounded][reason])
            return upstream.differentiate()

        lengths, counts = counts[: len(tokens)], counts[len(tokens) :]
        sums, work = _Sums(*upstream.walk(), upstream.needs, adds_up), 0
        for part, first in enumerate(range(0, len(counts), 1 + len(lengths))):
            size, *by_run = counts[first : first + 1 + len(lengths)]
            summed = columns[part * kept.shape[2] :][:size]
            sums.start(summed)
            for index, (span, number) in enumerate(zip(_spans(lengths), by_run, strict=True)):
                if number > 0 and span.stop > span.start:
                    places = chosen_first(kept[part, index])[:number]
                    sums.add(span, places, odds[index, summed[places]].reciprocal())
                    work += number * (span.stop - span.start)
            sums.finish()
        _last_share = work / (total * vocabulary)
        return sums.gradients

    def _draw(self, upstream: Upstream, run: int) -> tuple[Tensor, Tensor, Tensor]:
        """Which of forward's rows have a gradient, and each run's `q` and draw for each column."""
        rows, vocabulary = self._rows, self._squares.shape[1]
        positions = upstream.scored
        stats = Stats(*(result.index_select(-1, positions) for result in upstream.stats))
        by_logprobs, _, by_normalizer, _ = upstream.incoming
        by_normalizer = None if by_normalizer is None else by_normalizer[positions]
        incoming = Incoming(by_logprobs[positions], None, by_normalizer)
        coefficients = raw_coefficients(rows, stats, incoming)
        coefficients = coefficients[Coefficient.BASE :] / coefficients[Coefficient.BASE].abs().max()
        gains, _, at_target, _ = coefficients.square()
        weighted = _in_rows(gains, self._block).amax(1, keepdim=True) * self._squares
        bounds = _in_rows(weighted.T, run // self._block).sum(2).T.sqrt()

        active = upstream.active[positions]
        is_ours = active & (rows.targets >= 0) & (rows.targets < vocabulary)
        targets = _in_rows(torch.where(is_ours, rows.targets + 1, 0), run)
        is_target = bounds.new_zeros((len(bounds), vocabulary + 1), dtype=torch.bool)
        is_target = is_target.scatter_(1, targets, True)[:, 1:] | self._always
        budget = self._noise**2 * at_target.sum() * (vocabulary / upstream.shard.vocabulary)
        odds = sampling.keep_probabilities(bounds, is_target, budget)
        odds = torch.where(
            stats.logprobs.isfinite().all() & bounds.isfinite().all(), odds, torch.nan
        )
        return active, odds, sampling.draw(odds, upstream.shard.start, stats.logprobs)


class _Sums:
    """The gradients, added up over the runs for one set of kept columns after another.

    Unless it `adds_up`, rows of `dW` go straight to their places: there is one run, or an adapter.
    """

    def __init__(self, walk: Walk, coefficients: Tensor, needs: Needs, adds_up: bool) -> None:
        self._walk, self._coefficients, weight = walk, coefficients, walk.head.weight
        self._adds_up = adds_up
        self.gradients = Gradients(
            coefficients.new_zeros(walk.rows.hidden.shape) if needs.hidden else None,
            walk.zero_weight_grad() if needs.weight else None,
            coefficients.new_zeros(len(weight)) if needs.bias else None,
        )

    def start(self, columns: Tensor) -> None:
        """Begins on those columns, which rise."""
        self._columns = columns
        if self._adds_up:
            self._weight_sum = self._empty(len(columns)).zero_()

    def add(self, span: slice, places: Tensor, factors: Tensor) -> None:
        """Adds the share of the tokens in `span`, for the present columns at `places`."""
        head, rows = self._walk.head, self._walk.rows
        rows_grad, weight_grad, bias_grad = self.gradients
        columns, targets = self._columns[places], rows.targets[span]
        found = torch.searchsorted(columns, targets).clamp_(max=len(columns) - 1)
        rows = Rows(
            rows.hidden[span],
            torch.where(columns[found] == targets, found, -1),
            rows.inverse_temperature[span],
            rows.scale,
            rows.softcap,
        )
        kernels, coefficients = (
            self._walk.backend.slab_kernels(rows),
            self._coefficients[:, span].contiguous(),
        )
        own_rows_grad = None if rows_grad is None else kernels.new_hidden_grad()
        stages = weight_grad is not None and head.adapter is None
        staging = self._empty(min(kernels.width, len(columns)) if stages else 0)
        for start in range(0, len(columns), kernels.width):
            some = slice(start, start + kernels.width)
            ids = columns[some]
            bias = None if head.bias is None else head.bias[ids].to(factors.dtype)
            slab = Slab(start, head.gather(ids, rows.hidden), bias, factors[some])
            kernels.gradient(slab, coefficients, None, None)
            if weight_grad is not None and head.adapter is not None:
                head.adapter.add_gradient(ids, kernels, rows.hidden, weight_grad)
            elif weight_grad is not None:
                kernels.write_weight_grad(staging[: len(ids)])
                if self._adds_up:
                    self._weight_sum.index_add_(0, places[some], staging[: len(ids)])
                else:
                    weight_grad.index_copy_(0, ids, staging[: len(ids)])
            if bias_grad is not None:
                kernels.write_bias_grad(share := factors.new_empty(len(ids)))
                bias_grad.index_add_(0, ids, share)
            if own_rows_grad is not None:
                kernels.add_hidden_grad(slab, own_rows_grad)
        if rows_grad is not None and own_rows_grad is not None:
            rows_grad[span] += own_rows_grad

    def finish(self) -> None:
        """Rounds the present columns' `dW`, once."""
        if self._adds_up and (weight_grad := self.gradients.weight) is not None:
            weight_grad.index_copy_(0, self._columns, self._weight_sum.to(weight_grad.dtype))
            del self._weight_sum

    def _empty(self, columns: int) -> Tensor:
        shape = torch.Size((columns, self._walk.rows.hidden.shape[1]))
        like = self._coefficients if self._adds_up else self._walk.head.weight
        return self._walk.backend.empty_large(shape, like)


def _unbounded(upstream: Upstream) -> dict[str, Tensor]:
    """The gradients of which `s` says nothing, by the reason to give up if one is not 0."""
    found = {
        "the entropy has a gradient": upstream.incoming.grad_entropy,
        "mean_logprobs has a gradient": upstream.incoming.grad_total,
        SPARSE: None if upstream.picked is None else upstream.picked.grads,
    }
    return {reason: gradient for reason, gradient in found.items() if gradient is not None}


def _target_logits(walk: Walk) -> Tensor:
    """Each token's own `z`, on every rank. Only `s` uses it, so its rounding does not matter."""
    (weight, bias, shard, _), rows = walk.head, walk.rows
    dtype = accumulator_dtype(rows.hidden.dtype)
    logits = rows.hidden.new_zeros(len(rows.hidden), dtype=dtype)
    if len(weight) > 0:
        columns = rows.targets.clamp(0, len(weight) - 1)
        picked = walk.head.gather(columns, rows.hidden).to(dtype)
        logits = picked.mul_(rows.hidden).sum(1) + (0 if bias is None else bias[columns].to(dtype))
        logits = torch.where(columns == rows.targets, logits, 0)
    logits = (logits if shard.group is None else shard.add_up(logits)) * rows.scale
    if rows.softcap:
        logits = rows.softcap * (logits / rows.softcap).tanh()
    return logits * rows.inverse_temperature


def _in_rows(values: Tensor, length: int) -> Tensor:
    """Cuts the last dimension into rows of `length`, with 0 after its end."""
    rows = -(-values.shape[-1] // length)
    return pad(values, (0, rows * length - values.shape[-1])).unflatten(-1, (rows, length))


def _spans(lengths: list[int]) -> Iterator[slice]:
    stop = 0
    for length in lengths:
        yield slice(stop, stop := stop + length)
