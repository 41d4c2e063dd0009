"""Whole logits, until the operators exist."""

import torch

from fastalign.backends.interface import IGNORED, accumulator_dtype
from fastalign.logprobs.head_ops import from_hidden
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.logits_ops import from_logits
from fastalign.logprobs.sparse.picks import Measured, check_bounds


def _z(logits, targets):
    live = (targets.ids != IGNORED)[:, None]
    lazy = isinstance(logits, LazyLogits)
    z = logits._hidden if lazy else logits
    dtype = accumulator_dtype(z.dtype)
    z = z.reshape(-1, z.shape[-1]).roll(targets.shift, 0).where(live, 0).to(dtype)
    if lazy:
        z = z @ logits._weight.to(dtype).T + (0 if logits._bias is None else logits._bias)
        scale, cap, _ = logits._numbers
        z = cap * (z * scale / cap).tanh() if cap else z * scale
    inverse = targets.inverse_temperature(dtype)
    return (z if inverse is None else z * inverse[:, None]), live


def measure(logits, targets, picks, walks, dense_grad, extras, entropy_grad):
    z, live = _z(logits, targets)
    if isinstance(logits, LazyLogits):
        stats = from_hidden(logits, targets, extras, entropy_grad)
    else:
        stats = from_logits(logits, targets, extras)
    if not torch.compiler.is_compiling():
        check_bounds(picks.bounds, z.shape[1])
    log_sum = (z.logsumexp(1) - stats.details[0]).where(live[:, 0], 0)
    picked = z.gather(1, picks.ids.clamp(min=0)).where(picks.ids >= 0, 0)
    return Measured(*stats, log_sum, z.mean(1).where(live[:, 0], 0), picked, picked)


def largest(logits, targets, count):
    z, live = _z(logits, targets)
    values, ids = z.detach().topk(count)
    return ids.where(live, -1), values.where(live, 0)
