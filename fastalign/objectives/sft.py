"""The losses of supervised fine-tuning, for each token. Every tensor is `[N]`."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def smoothed_nll(logprobs: Tensor, mean_logprobs: Tensor, smoothing: float) -> Tensor:
    """Label smoothing (arXiv 1512.00567): `−(1 − ε) log p − ε · mean_v log p_v`."""
    return (smoothing - 1) * logprobs - smoothing * mean_logprobs


def dft(logprobs: Tensor) -> Tensor:
    """Dynamic fine-tuning (arXiv 2508.05629): `−sg(p) log p`, which is 0 where `p` is."""
    return -logprobs.detach().exp() * torch.where(logprobs == -math.inf, 0, logprobs)
