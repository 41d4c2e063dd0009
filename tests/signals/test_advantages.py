import json
import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from fastalign import signals

REWARDS = tensor([[1, 2, 6], [5, 5, 5]])
CENTRED = tensor([[-2.0, -1, 3], [0, 0, 0]])


@pytest.mark.parametrize(
    ("scale", "divisor"), [("none", 1), ("group", 7**0.5 + 1e-4), ("batch", 2 + 1e-4)]
)
def test_group_advantages(scale, divisor):
    assert_close(
        signals.group_advantages(REWARDS, scale=scale), CENTRED / divisor, rtol=0, atol=1e-6
    )


def test_leave_one_out():
    assert signals.leave_one_out_advantages(REWARDS).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]


@pytest.mark.parametrize(
    "signal", [signals.group_advantages, signals.leave_one_out_advantages, signals.whiten]
)
class TestEveryBaseline:
    def test_equal_rewards_give_exactly_zero(self, signal):
        for reward in (0.1, 0.7, 1e6 / 3):
            assert not signal(torch.full((7,), reward)).any()

    def test_a_masked_reward_is_left_out(self, signal):
        rewards = tensor([[1, math.nan, 2, 6], [math.nan] * 4])
        found = signal(rewards, mask=~rewards.isnan())
        assert_close(found[0, [0, 2, 3]], signal(REWARDS[0]))
        assert not found[rewards.isnan()].any()
        assert signal(rewards)[0].isnan().all()

    def test_a_lone_reward_gives_zero(self, signal):
        assert signal(tensor([3.0, 9.0]), mask=tensor([1, 0])).tolist() == [0, 0]


def test_whiten():
    assert_close(signals.whiten(REWARDS), (REWARDS - 4) / 2)
    assert signals.whiten(torch.ones(0, 3)).shape == (0, 3)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least two completions"):
        signals.leave_one_out_advantages(torch.ones(4, 1))
    with pytest.raises(ValueError, match="would ignore process_group"):
        signals.group_advantages(REWARDS, process_group=object())
    with pytest.raises(ValueError, match=r"mask has shape \[3\] but values has shape \[2, 3\]"):
        signals.whiten(REWARDS, torch.ones(3))
    with pytest.raises(ValueError, match="pass labels != -100"):
        signals.whiten(REWARDS[0], tensor([-100, 7, 8]))
    with pytest.raises(TypeError, match="rewards must be a tensor, got list"):
        signals.group_advantages([1.0, 2.0])


def test_the_moving_baseline_is_used_before_it_is_updated():
    baseline = signals.MovingBaseline()
    assert baseline.value is None
    assert baseline(tensor([1, 3])).tolist() == [-1, 1]
    assert baseline(tensor([102.0])).tolist() == [100]
    assert baseline.value == pytest.approx(3)


def test_the_moving_baseline_survives_a_bad_batch():
    baseline = signals.MovingBaseline(0.5)
    baseline(torch.ones(0))
    baseline(tensor([4.0]))
    assert baseline(tensor([math.nan])).isnan()
    baseline(torch.ones(0))
    assert baseline.value == 4


@pytest.mark.parametrize("batches", [0, 3])
def test_the_moving_baseline_resumes(batches):
    first, second = signals.MovingBaseline(0.7), signals.MovingBaseline()
    second(torch.ones(1))
    for _ in range(batches):
        first(torch.randn(3))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for rewards in torch.randn(2, 3):
        assert torch.equal(first(rewards), second(rewards))
