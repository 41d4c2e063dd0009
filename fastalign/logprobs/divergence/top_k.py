"""A divergence from a teacher of which only some ids are known, in plain PyTorch.

Each side becomes a distribution over a few classes: the teacher's ids, and with `tail="bucket"` one
more for all the rest. The student's come from the primitive's `ids=`. The arithmetic is float64,
since a bucket is 1 less a sum that is nearly 1, and the arrays are only `[N, K]`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.arguments import both, log, require
from fastalign.backends.interface import accumulator_dtype
from fastalign.backends.plain_divergence import widen
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.sparse.picks import PADDING, flat_ids
from fastalign.logprobs.stats import compute
from fastalign.logprobs.targets import Targets
from fastalign.logprobs.top_k import TopK

TAILS = ("bucket", "renormalize")

#: A bucket holds at least this much, so that its log is finite.
MIN_BUCKET = 1e-7

#: How far the log of a teacher's mass may exceed 0. Rounding to bfloat16 stays well below it.
MAX_EXCESS = 0.05


class Classes(NamedTuple):
    """A checked `TopK`, flat.

    Attributes:
        ids: `[N, K]`; `PADDING` at an ignored position, and for an id that came before.
        logprobs: `[N, K]`; −∞ for padding.
        valid: As in `Sequences`.
    """

    ids: Tensor
    logprobs: Tensor
    valid: Tensor | None

    def mass(self, logprobs: Tensor) -> Tensor:
        """`[N]`: the probability that either side's `logprobs[N, K]` give to these ids."""
        return logprobs.detach().exp().masked_fill(self.ids == PADDING, 0).sum(1)


def read_classes(teacher: TopK, targets: Targets) -> Classes:
    """Raises unless `teacher` has part of a distribution at each live position."""
    ids = flat_ids("teacher.ids", teacher.ids, targets)
    rising, order = ids.sort(dim=1, stable=True)
    repeats = torch.zeros_like(ids, dtype=torch.bool)
    repeats = repeats.scatter(1, order[:, 1:], rising[:, 1:] == rising[:, :-1])
    ids = ids.masked_fill(repeats, PADDING)
    logprobs = teacher.logprobs.detach().to(accumulator_dtype(teacher.logprobs.dtype))
    logprobs = widen(logprobs).reshape(ids.shape).masked_fill(ids == PADDING, -math.inf)

    log_mass = logprobs.logsumexp(1)
    covered = require(
        ~((log_mass == -math.inf) & targets.sequences.live).any(),
        "teacher holds only padding for some tokens that this call counts. A TopK lines up with "
        "the labels: give this call the labels, mask, shift and cu_seqlens that it was made with.",
    )
    normalized = require(
        ~(log_mass > MAX_EXCESS).any(),
        "teacher's probabilities add up to more than 1 at some position. A TopK holds log-probs "
        "that are normalized over the vocabulary, not logits or probabilities, and pads its ids "
        f"with {PADDING}. If only K logits are known, pass their log_softmax and "
        "tail='renormalize'.",
    )
    return Classes(ids, logprobs, both(covered, normalized))


def score_student(
    student: Tensor | LazyLogits, classes: Classes, targets: Targets, walks: bool
) -> tuple[Tensor, Tensor]:
    """The log-probs of the label and of the classes' ids.

    Args:
        walks: Whether to normalize over the vocabulary. If not, only those few logits are computed,
            and each token's log-probs are off by a constant.
    """
    shape, support = targets.sequences.shape, None
    if not walks:
        support = torch.cat([classes.ids, targets.ids[:, None]], 1)
        support = support.view(*shape, support.shape[1])
    ids = classes.ids.view(*shape, classes.ids.shape[1])
    fields = compute("student", student, targets, (), False, ids=ids, support=support)
    logprobs = fields["logprobs"]
    # Where a bad label cannot raise it makes its own log-prob NaN, which must reach the result.
    return logprobs, fields["id_logprobs"] * torch.where(logprobs.isnan(), torch.nan, 1)[:, None]


def over_classes(
    id_logprobs: Tensor, classes: Classes, kind: str, jsd_weight: float, tail: str
) -> Tensor:
    """`[N]`: the divergence of a student whose log-probs at the classes' ids are given."""
    is_padding = classes.ids == PADDING
    # An ignored position has no class. Two equal rows there give 0, and no NaN in backward.
    is_empty = is_padding.all(1, keepdim=True)
    log_p, log_q = (
        _complete(x.masked_fill(is_padding, -math.inf).masked_fill(is_empty, 0), tail)
        for x in (classes.logprobs, id_logprobs.to(classes.logprobs.dtype))
    )
    if kind == "forward_kl":
        terms = _kl_terms(log_p, log_q)
    elif kind == "reverse_kl":
        terms = _kl_terms(log_q, log_p)
    else:
        in_neither = (log_p == -math.inf) & (log_q == -math.inf)
        log_p, log_q = log_p.masked_fill(in_neither, 0), log_q.masked_fill(in_neither, 0)
        log_m = torch.logaddexp(log_p + log(jsd_weight), log_q + log(1 - jsd_weight))
        terms = jsd_weight * _kl_terms(log_p, log_m) + (1 - jsd_weight) * _kl_terms(log_q, log_m)
    divergence = terms.sum(1)
    if tail == "bucket":
        unresolved = _buckets_agree(log_p, log_q.detach(), id_logprobs.dtype)
        divergence = divergence - torch.where(unresolved, terms[:, -1].detach(), 0)
    divergence = divergence.masked_fill(is_empty[:, 0], 0).to(id_logprobs.dtype)
    if classes.valid is None:
        return divergence
    return divergence * torch.where(classes.valid, 1, torch.nan)


def _complete(logprobs: Tensor, tail: str) -> Tensor:
    """Log-probs over the classes, which add up to 1."""
    if tail == "renormalize":
        return logprobs.log_softmax(1)
    # Not `logsumexp`, whose gradient is NaN for a student that rules out every id.
    bucket = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=MIN_BUCKET)
    return torch.cat([logprobs, bucket.log()], 1)


def _buckets_agree(log_p: Tensor, log_q: Tensor, dtype: torch.dtype) -> Tensor:
    """`[N]`: whether the buckets differ by no more than the rounding of the student's log-probs.

    That rounding all lands in the bucket. Where the bucket is as small, its term is noise of the
    same size, which near agreement is more than the whole divergence. The likeliest id adds the
    least, since the primitive takes its log-prob from the other entries.
    """
    rounding = torch.finfo(dtype).eps * (16 - 64 * log_q[:, :-1].amax(1).expm1())
    return (log_p[:, -1].exp() - log_q[:, -1].exp()).abs() < rounding


def _kl_terms(log_a: Tensor, log_b: Tensor) -> Tensor:
    """`a log(a / b) − a + b`, which add up to `KL(a ‖ b)`.

    None is negative, so near agreement nothing cancels, and the rounding of either side's total
    enters only as its square. With `d = log a − log b`, a term is `a (d + expm1(−d))`.
    """
    a = log_a.exp()
    d = torch.where(log_a == -math.inf, -1, log_a - log_b)
    near = a * (d + torch.expm1(-d.clamp(min=-1)))
    return torch.where(d > -1, near, a * (d - 1) + log_b.exp())
