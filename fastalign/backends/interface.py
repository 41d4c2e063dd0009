"""What a backend supplies, and the arrays that cross the boundary.

Notation: `x` is a raw logit, `z` the logit after bias, scale, softcap and temperature, `y` a row's
target, and the "others" are the vocabulary entries `v ≠ y`. A chunk has `c` of the `V` entries. A
per-token array is contiguous and float32 (float64 for float64 input), unless its description says
otherwise.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

#: The target of a position that is not live.
IGNORED = -(2**62)

#: `z − max` is clamped here. Its exponential is 0 either way, and `0 · (z − max)` stays 0 at −∞.
FLOOR = -1e4


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which values of `dtype` are summed, and in which results are given."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Moment(IntEnum):
    """The rows of `moments[:, n]`: a token's softmax statistics over the chunks seen so far.

    The target stays out of the sums, so that `1 − p` is exact for a confident token. After the
    sums come as many residuals: what rounding has dropped from each, for the next chunk to add.
    """

    TARGET = 0  # z_y; 0 until its chunk is seen
    MAX = 1  # m, the largest z of the others; at least the lowest finite number
    SUM = 2  # Σ exp(z − m) over the others. The rest of `moments.REDUCTIONS` follow it.


class Detail(IntEnum):
    """The rows of `Stats.details`. Backward gets any `log p` as `(z − MAX) − LOG_SUM`."""

    MAX = 0
    LOG_SUM = 1
    IS_TOP1 = 2
    LOG_SUM_SQ = 3  # from here on, the results of `moments.REDUCTIONS` after the entropy
    MEAN_LOGIT = 4


_DETAILS = len(Detail)

#: The public name of each statistic, and its row. The entropy has a gradient, and its own tensor.
OUTPUTS = {
    "entropy": None,
    "mean_logits": Detail.MEAN_LOGIT,
    "is_top1": Detail.IS_TOP1,
    "log_sum_sq_probs": Detail.LOG_SUM_SQ,
}


class Stats(NamedTuple):
    """Results per token, in three separate allocations.

    Without `extras`, `entropy` and the details after `LOG_SUM` hold 0.
    """

    logprobs: Tensor
    entropy: Tensor
    details: Tensor

    @classmethod
    def empty(cls, count: int, like: Tensor) -> Stats:
        """Allocates results for `count` tokens whose logits or hidden states are `like`."""
        logprobs = like.new_empty(count, dtype=accumulator_dtype(like.dtype))
        return cls(logprobs, torch.empty_like(logprobs), logprobs.new_empty(_DETAILS, count))

    def output(self, name: str) -> Tensor:
        """Returns one of `OUTPUTS`. It may share memory with what backward reads."""
        if (row := OUTPUTS[name]) is None:
            return self.entropy
        return self.details[int(row)] > 0 if name == "is_top1" else self.details[int(row)]


class GradOutputs(NamedTuple):
    """The gradients of the loss with respect to the per-token results.

    Attributes:
        grad_normalizer: The gradient of `logsumexp(z)`.
        grad_total: The gradient of `Σ z` over the vocabulary.
    """

    grad_logprobs: Tensor
    grad_entropy: Tensor | None
    grad_normalizer: Tensor | None = None
    grad_total: Tensor | None = None

    def is_nonzero(self) -> Tensor:
        """Returns for each token whether any of its gradients is not 0."""
        found = self.grad_logprobs != 0
        for gradient in self[1:]:
            found = found if gradient is None else found | (gradient != 0)
        return found


class Logits(NamedTuple):
    """Logits and their targets. Flat position `n` is scored by flat row `n − shift`.

    Attributes:
        values: `[B, T, V]`, with any strides.
        targets: `[B · T]`, int64. `IGNORED` where not live, as position 0 always is with `shift`.
            Any other value outside `[0, V)` gives NaN results and is never used as an index.
        inverse_temperature: `[B · T]` by position, or None for 1.
        shift: 0 or 1.
    """

    values: Tensor
    targets: Tensor
    inverse_temperature: Tensor | None
    shift: int


@dataclass(frozen=True)
class Rows:
    """The gathered tokens of a pass over the head.

    `z = softcap(scale · (hidden · w + bias)) · inverse_temperature`.

    Attributes:
        hidden: `[n, H]`, contiguous, in the matmul's type; `n > 0`.
        targets: `[n]`, int64. With a sharded head a target may lie outside every chunk.
        inverse_temperature: `[n]`.
        softcap: 0 for none.
    """

    hidden: Tensor
    targets: Tensor
    inverse_temperature: Tensor
    scale: float
    softcap: float

    def __getitem__(self, run: slice) -> Rows:
        parts = self.hidden[run], self.targets[run], self.inverse_temperature[run]
        return Rows(*parts, self.scale, self.softcap)


class HeadKind(NamedTuple):
    """What a backend may specialize its kernels on, besides the type. It omits the batch."""

    size: int
    biased: bool
    capped: bool


class Chunk(NamedTuple):
    """The vocabulary entries `[start, start + c)` of a head.

    Attributes:
        weight: `[c, H]`, contiguous, in the matmul's type.
        bias: `[c]` in the accumulator's type, or None.
        factors: `[c]` in the same type. They multiply the others' `dlogits` before it is rounded.
            A chunk that has them has no cache.
    """

    start: int
    weight: Tensor
    bias: Tensor | None
    factors: Tensor | None = None


class Cache(NamedTuple):
    """What forward keeps of a chunk, to save backward a matmul.

    Attributes:
        values: `[c, n]` in the matmul's type. It holds `exp(z − anchors) · slope`, where
            `slope = 1 − tanh²` is the softcap's (1 without one), and 0 at the target. Its rows are
            dense, and each has room for `ChunkKernels.padded` tokens.
        anchors: `[n]`, about each token's `z_y`. The values are then already `dlogits`, apart from
            the target's entry and one factor for each token. Kernels that rescale a cache anyway
            also take `[⌈c / tile⌉, n]`, contiguous, where forward writes each tile's maximum. The
            largest values are then exactly 1, and so are rounded only once, after rescaling.
    """

    values: Tensor
    anchors: Tensor


class Squares(NamedTuple):
    """What forward notes of a chunk for a shortlist. A chunk that has them has no cache.

    The final normalizer is not known yet. In its place stands the sum over the target, the earlier
    chunks (the `moments` that forward is given) and at least the entry's own tile, which can only
    overstate `p`.

    Attributes:
        target_logits: `[n]`, each token's `z_y`, in whichever chunk it lies.
        sums: `[⌈n / block⌉, c]`, with strides `(≥ c, 1)`, to be written: `Σ p²` over each `block`
            tokens, without those whose target the entry is. `p` may carry the softcap's slope.
        likely: The moments of some vocabulary entries that hold much of the mass. Their sum may
            stand in for the normalizer where it is the larger.
    """

    target_logits: Tensor
    sums: Tensor
    likely: Tensor | None = None


class Coefficient(IntEnum):
    """The rows of `coefficients[6, n]`, which give `dlogits`, the gradient of the raw logits.

    With `log p = (z − MAX) − LOG_SUM`, the others have
    `dlogits = (p · (BASE + PER_LOG · log p) + CONSTANT) · slope`. The target has
    `dlogits = TARGET`.
    """

    MAX = 0
    LOG_SUM = 1
    BASE = 2
    PER_LOG = 3  # 0 unless the entropy has a gradient, and then no cache is offered
    TARGET = 4
    CONSTANT = 5  # unless it is 0, no cache is offered under a softcap


class Entries(NamedTuple):
    """Some elements of `dlogits`, `[n, K]` and contiguous. A token's equal ids have equal values.

    Attributes:
        ids: int64. They count as `Rows.targets` do, and may lie outside every chunk.
    """

    ids: Tensor
    values: Tensor


class ChunkKernels(ABC):
    """The per-chunk steps for one set of rows. An instance owns the one chunk of scratch memory."""

    #: The most vocabulary entries that a chunk may have: a multiple of `step`.
    width: int
    #: Chunks may end at any multiple of this, and forward's results keep their bits.
    step: int
    #: How many vocabulary entries are reduced together, with one maximum.
    tile: int
    #: The number of tokens, rounded up as the rows of a cache are.
    padded: int
    #: How many tokens share a row of `Squares.sums`.
    block: int = 64

    @abstractmethod
    def forward(
        self,
        chunk: Chunk,
        moments: Tensor,
        cache: Cache | None,
        extras: bool,
        squares: Squares | None = None,
    ) -> None:
        """Folds the chunk into `moments`, and fills `cache` or `squares`. Neither changes a bit."""

    @abstractmethod
    def gradient(
        self, chunk: Chunk, coefficients: Tensor, cache: Cache | None, slots: Tensor | None
    ) -> None:
        """Leaves the chunk's `dlogits[c, n]` in the scratch memory, for the methods below.

        Without a `cache` the logits are computed again. With one, token `i` is read from slot
        `slots[i]`; `slots` is int64 and rising, and None stands for every slot in order.
        """

    def adopt(self, chunk: Chunk, values: Tensor) -> None:
        """Does the work of `gradient` where a cache's `values` already are `dlogits`."""
        dtype = accumulator_dtype(values.dtype)
        coefficients = values.new_zeros((len(Coefficient), values.shape[1]), dtype=dtype)
        coefficients[Coefficient.BASE].fill_(1)
        self.gradient(chunk, coefficients, Cache(values, coefficients[Coefficient.MAX]), None)

    @abstractmethod
    def overwrite(self, chunk: Chunk, entries: Entries) -> None:
        """Replaces the given elements of the `dlogits` that `gradient` has left for `chunk`."""

    @abstractmethod
    def new_hidden_grad(self) -> Tensor:
        """Returns zeros `[n, H]` in the accumulator's type, padded for `add_hidden_grad`."""

    @abstractmethod
    def add_hidden_grad(self, chunk: Chunk, out: Tensor) -> None:
        """Adds `dlogitsᵀ · chunk.weight` to an `out` that came from `new_hidden_grad`."""

    @abstractmethod
    def write_weight_grad(self, out: Tensor) -> None:
        """Writes `dlogits · hidden`, rounded once, to a contiguous `out[c, H]` of any type."""

    @abstractmethod
    def multiply_gradient(self, columns: slice | Tensor, operand: Tensor) -> Tensor:
        """Returns `dlogits[columns] · operand[n, r]` in the accumulator's type."""

    @abstractmethod
    def write_bias_grad(self, out: Tensor) -> None:
        """Writes the sum of `dlogits` over the tokens to `out[c]`, in the accumulator's type."""


class Backend(ABC):
    """Kernels for one kind of device. Arguments are checked before they get here."""

    name: str
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Returns why this backend cannot run on `device`, or None if it can."""

    @abstractmethod
    def logits_forward(self, logits: Logits, extras: bool) -> Stats:
        """Returns the results by position. An ignored position gets 0, whatever its logits are."""

    @abstractmethod
    def logits_backward(
        self, logits: Logits, stats: Stats, grad_outputs: GradOutputs, out: Tensor
    ) -> None:
        """Writes every element of `out[B, T, V]`, which has any strides and may be the logits.

        A row gets 0 if it scores no live position, or if its `grad_outputs` are exactly 0.
        """

    @abstractmethod
    def chunk_kernels(self, rows: Rows) -> ChunkKernels:
        """Prepares a pass over the vocabulary."""

    @abstractmethod
    def finish(self, moments: Tensor, vocabulary: int, extras: bool) -> Stats:
        """Turns the moments of a whole vocabulary into results."""

    def empty_large(self, shape: torch.Size, like: Tensor) -> Tensor:
        """Allocates a large contiguous tensor that is about to be written in full."""
        return like.new_empty(shape)

    def copy(self, source: Tensor, out: Tensor) -> None:
        """Moves a chunk between the head's own type and layout and the kernels'."""
        out.copy_(source)
