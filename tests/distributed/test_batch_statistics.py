"""Statistics over a process group, against the same call on the whole batch."""

import torch
import torch.distributed as dist
from torch.testing import assert_close

import fastalign as fa
from fastalign import signals

SIZES = [5, 0, 1, 3]


def mine(tensor):
    return tensor.split(SIZES)[dist.get_rank()]


def reshaped_loss(dtype):
    torch.manual_seed(0)
    policy, advantages = -torch.rand(9, 4, dtype=dtype).requires_grad_(), torch.randn(9)
    labels, old = torch.where(torch.rand(9, 4) < 0.8, 0, -100), policy + torch.randn(9, 4)
    for level, quantile in (("token", 0.2), ("token", 1.0), ("sequence", 0.7)):
        options = {"gamma": "adaptive", "min_ess": 0.7, "max_weight_quantile": quantile}
        options |= {"self_normalize": True, "level": level, "normalizer": 1}
        whole, expected = fa.is_reshape_loss(
            policy, labels, advantages, old_logprobs=old, **options
        )
        part, found = fa.is_reshape_loss(
            *map(mine, (policy, labels, advantages)),
            old_logprobs=mine(old),
            process_group=dist.group.WORLD,
            **options,
        )
        assert_close(*(mine(torch.autograd.grad(loss, policy)[0]) for loss in (part, whole)))
        assert_close(*({k: v for k, v in x.items() if "is/" in k} for x in (found, expected)))


def pooled_signals():
    torch.manual_seed(0)
    values, mask, group = 3 * torch.randn(9, 4), torch.rand(9, 4) < 0.8, dist.group.WORLD
    values[0], values[1, :2] = 0.0, -0.0
    for signal in (signals.adaptive_gamma, signals.effective_sample_size):
        found = signal(mine(values), mask=mine(mask), process_group=group)
        assert_close(found, signal(values, mask=mask))
    for signal, options in (
        (signals.whiten, {}),
        (signals.group_advantages, {"scale": "batch"}),
        *((signals.high_entropy_mask, {"top": top / 10}) for top in range(1, 11)),
    ):
        found = signal(mine(values), mask=mine(mask), process_group=group, **options)
        assert_close(found, mine(signal(values, mask=mask, **options)))
    baseline = signals.MovingBaseline(process_group=group)
    assert_close(baseline(mine(values)), mine(values) - values.mean())
    assert not signals.high_entropy_mask(values, mask & False, process_group=group).any()


def gamma_of_many_weights_and_few():
    torch.manual_seed(0)
    values = 3 * torch.randn(20_010, dtype=torch.float64)
    part = values.split([20_000, 0, 1, 9])[dist.get_rank()]
    assert fa.adaptive_gamma(part, process_group=dist.group.WORLD) == fa.adaptive_gamma(values)


def test_is_reshape_loss(ranks):
    ranks.run(reshaped_loss, torch.float32)
    ranks.run(reshaped_loss, torch.float64)


def test_signals(ranks):
    ranks.run(pooled_signals)
    ranks.run(gamma_of_many_weights_and_few)
