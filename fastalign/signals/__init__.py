"""What feeds the policy losses: rewards, advantages, per-token weights and their statistics."""

from fastalign.signals.advantages import (
    MovingBaseline,
    group_advantages,
    leave_one_out_advantages,
    whiten,
)
from fastalign.signals.balance import load_balance_loss
from fastalign.signals.importance import adaptive_gamma, effective_sample_size
from fastalign.signals.returns import gae, kl_shaped_rewards
from fastalign.signals.rewards import combine_rewards, length_penalty, transform_rewards
from fastalign.signals.weights import high_entropy_mask, off_policy_mask, sampler_correction

__all__ = [
    "MovingBaseline",
    "adaptive_gamma",
    "combine_rewards",
    "effective_sample_size",
    "gae",
    "group_advantages",
    "high_entropy_mask",
    "kl_shaped_rewards",
    "leave_one_out_advantages",
    "length_penalty",
    "load_balance_loss",
    "off_policy_mask",
    "sampler_correction",
    "transform_rewards",
    "whiten",
]
