import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from fastalign import signals


def gae_by_loop(rewards, values, mask, gamma, lam, final):
    advantages = torch.zeros_like(rewards)
    for row in range(len(mask)):
        next_value, running = 0 if final is None else final[row], 0
        for t in reversed(mask[row].nonzero().flatten().tolist()):
            running = rewards[row, t] + gamma * next_value - values[row, t] + gamma * lam * running
            advantages[row, t], next_value = running, values[row, t]
    return advantages, torch.where(mask, advantages + values, 0)


def test_gae_by_hand():
    rewards, values = tensor([[0.0, 0, 8]]), tensor([[1.0, 2, 4]])
    advantages, returns = signals.gae(rewards, values, torch.ones(1, 3), gamma=0.5, lam=0.5)
    assert (advantages.tolist(), returns.tolist()) == ([[0.25, 1, 4]], [[1.25, 3, 8]])


@pytest.mark.parametrize(("gamma", "lam"), [(1, 0.95), (0.9, 1), (0.9, 0), (1, 1)])
@pytest.mark.parametrize("length", [0, 1, 8, 9, 70])
@pytest.mark.parametrize("final", [None, tensor([3, math.nan, 0, -2]).double()])
def test_gae_steps_over_masked_tokens_padded_and_packed(gamma, lam, length, final):
    mask = torch.rand(4, length) < tensor([[0.7], [0], [1], [0.5]])
    rewards, values = torch.randn(2, 4, length, dtype=torch.float64).masked_fill(~mask, math.nan)
    expected = gae_by_loop(rewards, values, mask, gamma, lam, final)
    options = {"gamma": gamma, "lam": lam, "final_values": final}
    assert_close(signals.gae(rewards, values, mask, **options), expected)

    offsets = torch.cat([tensor([0]), mask.sum(1).cumsum(0)])
    packed = (x[mask][None] for x in (rewards, values, mask))
    found = signals.gae(*packed, cu_seqlens=offsets, **options)
    assert_close(found, [x[mask][None] for x in expected])


def test_a_nan_stays_in_its_sequence():
    advantages, _ = signals.gae(
        tensor([[1.0, 1], [1, math.nan]]), torch.zeros(2, 2), torch.ones(2, 2)
    )
    assert advantages.isnan().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("packed", [False, True])
def test_the_score_lands_on_the_last_live_token(packed):
    mask = tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    logprobs = torch.where(mask == 1, -1.0, math.nan).requires_grad_()
    arguments = [x.flatten() if packed else x for x in (logprobs, logprobs - 2, mask)]
    offsets = tensor([0, 3, 9, 12]) if packed else None
    rewards = signals.kl_shaped_rewards(
        tensor([10, math.nan, 20]), *arguments, kl_coef=0.5, cu_seqlens=offsets
    )
    assert rewards.view(3, 4).tolist() == [[-1, 0, 9, 0], [0, 0, 0, 0], [0, -1, -1, 19]]
    assert not rewards.requires_grad


def test_the_last_token_is_found_beyond_float32s_integers():
    mask = torch.ones(1, 2**24 + 1, dtype=torch.bool)
    zeros = torch.zeros(()).expand(mask.shape)
    rewards = signals.kl_shaped_rewards(torch.ones(1), zeros, zeros, mask, kl_coef=0)
    assert rewards[0, -2:].tolist() == [0, 1]


def test_the_shaped_reward_takes_another_estimator():
    one = torch.ones(1, 1)
    reward = signals.kl_shaped_rewards(one[0], -one, -4 * one, one, kl_coef=2, kl_estimator="k2")
    assert reward.item() == 1 - 9


def test_bad_arguments():
    ones = torch.ones(2, 3)
    with pytest.raises(
        ValueError, match=r"values has shape \[2, 3, 1\] but mask has shape \[2, 3\]"
    ):
        signals.gae(ones, ones[..., None], ones)
    with pytest.raises(ValueError, match=r"scores has shape \[2, 1\]"):
        signals.kl_shaped_rewards(ones[:, :1], ones, ones, ones, kl_coef=0.1)
    with pytest.raises(ValueError, match=r"final_values has shape \[2, 3\]"):
        signals.gae(ones, ones, ones, final_values=ones)
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        signals.gae(ones, ones, ones, cu_seqlens=tensor([0, 5]))
