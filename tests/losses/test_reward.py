import math

import pytest
import torch

import fastalign as fa

REWARDS = torch.tensor([3.0, -1.0, 1.0, 0.0])


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, (0.126928 + 1.313262) / 2),
        ({"margin": 1.0}, (0.313262 + 2.126928) / 2),
        ({"margin": torch.tensor([2, -1])}, math.log(2)),
        ({"center_rewards_coefficient": 0.1}, (0.126928 + 1.313262 + 1.7) / 2),
        ({"normalizer": 8}, (0.126928 + 1.313262) / 8),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_literal_values(options, value, dtype):
    for rewards in (REWARDS, REWARDS[:, None], REWARDS.repeat_interleave(2)[::2]):
        loss, metrics = fa.reward_loss(rewards.to(dtype), **options)
        assert loss.item() == pytest.approx(value, abs=1e-6)
        assert {name: x.item() for name, x in metrics.items()} == {
            "accuracy": 0.5,
            "margin": 0.5,
            "min_reward": -1,
            "mean_reward": 0.75,
            "max_reward": 3,
        }


def test_gradcheck():
    def loss(rewards, margin):
        return fa.reward_loss(rewards, margin=margin, center_rewards_coefficient=0.1).loss

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (6, 3)]
    assert torch.autograd.gradcheck(loss, inputs)


def test_huge_differences():
    rewards = torch.tensor([100.0, -100.0, -100.0, 100.0], requires_grad=True)
    loss, _ = fa.reward_loss(rewards)
    assert loss == 100
    assert torch.autograd.grad(loss, rewards)[0].tolist() == [0, -0.5, 0, 0.5]


def test_an_empty_batch():
    loss, metrics = fa.reward_loss(torch.zeros(0, 1, requires_grad=True))
    loss.backward()
    assert all(value == 0 for value in (loss, *metrics.values()))


def test_nan_reaches_the_loss():
    assert fa.reward_loss(torch.tensor([0.0, math.nan])).loss.isnan()
    assert fa.reward_loss(REWARDS, margin=torch.tensor([0.0, math.nan])).loss.isnan()


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        (torch.zeros(3), {}, r"rewards has shape \[3\]"),
        (torch.zeros(2, 2), {}, r"rewards has shape \[2, 2\]"),
        (torch.zeros(()), {}, r"rewards has shape \[\]"),
        (REWARDS, {"margin": torch.zeros(2, 1)}, r"shape \[2, 1\] but rewards has shape \[4\]"),
        (REWARDS, {"margin": torch.zeros(1)}, r"shape \[1\] but rewards has shape \[4\]"),
        (REWARDS, {"margin": torch.zeros(2, device="meta")}, "margin is on meta"),
        (REWARDS, {"margin": math.inf}, "margin must be finite"),
        (REWARDS, {"center_rewards_coefficient": -1}, "must be finite and ≥ 0"),
        (REWARDS, {"normalizer": -1}, "normalizer must be finite and ≥ 0"),
    ],
)
def test_bad_input_is_refused(rewards, options, message):
    with pytest.raises(ValueError, match=message):
        fa.reward_loss(rewards, **options)
