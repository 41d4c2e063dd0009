"""Fused kernels for the losses that align language models."""

from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.stats import TokenStats, token_logprobs, token_stats
from fastalign.losses.batch import LossOutput
from fastalign.losses.beta import DynamicBeta
from fastalign.losses.dpo import dpo_loss
from fastalign.losses.sft import sft_loss

__version__ = "0.1.0"

__all__ = [
    "DynamicBeta",
    "LazyLogits",
    "LossOutput",
    "TokenStats",
    "dpo_loss",
    "sft_loss",
    "token_logprobs",
    "token_stats",
]
