"""Losses and statistics over a process group, against the same call on the whole batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fastalign as fa
from fastalign import signals

pytestmark = pytest.mark.usefixtures("ranks")


def mine(tensor, sizes=(5, 0, 1, 3)):
    return tensor.split(sizes)[dist.get_rank()]


def assert_adds_up(loss, dtype, idle, **own):
    """Rank 1 has no sequence, and with `idle` rank 2 no live token. Returns both metrics."""
    torch.manual_seed(0)
    policy, scores = -torch.rand(9, 4, dtype=dtype).requires_grad_(), torch.randn(9)
    labels, old = torch.where(torch.rand(9, 4) < 0.8, 0, -100), policy.detach() + torch.randn(9, 4)
    labels[5] = -100 if idle else 0
    whole = loss(policy, labels, old, scores, normalizer=20)
    rows = map(mine, (policy, labels, old, scores))
    part = loss(*rows, normalizer=20, process_group=dist.group.WORLD, **own)
    totals = (part.loss.detach().clone(), *torch.autograd.grad(part.loss, policy))
    for total in totals:
        dist.all_reduce(total)
    assert_close(totals, (whole.loss, *torch.autograd.grad(whole.loss, policy)))
    return part.metrics, whole.metrics


@pytest.mark.parametrize("idle", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"level": "token", "max_weight_quantile": 0.9},
        {"level": "token", "max_weight_quantile": 0.2, "self_normalize": True},
        {"level": "token", "max_weight_quantile": 1.0, "self_normalize": True},
        {"level": "sequence", "max_weight_quantile": 0.7, "self_normalize": True},
        {"self_normalize": True},
    ],
)
def test_importance_weights_span_the_ranks(options, dtype, idle):
    def loss(policy, labels, old, advantages, **common):
        common |= {"gamma": "adaptive", "min_ess": 0.8, **options}
        return fa.is_reshape_loss(policy, labels, advantages, old_logprobs=old, **common)

    metrics = assert_adds_up(loss, dtype, idle)
    found, expected = ({name: x for name, x in each.items() if "is/" in name} for each in metrics)
    assert expected["is/gamma"] not in (0, 0.5, 1)
    assert_close(found, expected)


@pytest.mark.parametrize("idle", [False, True])
@pytest.mark.parametrize("estimates", [[4.0, 2.0, -3.0, 1.0], [4.0, 2.0, -9.0, 1.0]], ids=str)
def test_ktos_baseline_spans_the_ranks(estimates, idle):
    def loss(policy, labels, reference, scores, **common):
        return fa.kto_loss(policy, labels, reference, scores > 0, beta=0.5, **common)

    kl = torch.tensor(estimates)
    found, _ = assert_adds_up(partial(loss, kl=kl), torch.float32, idle, kl=mine(kl, (2, 1, 0, 1)))
    assert found["kl"] == max(sum(estimates) / 4, 0)
    assert kl.tolist() == estimates


def test_signals():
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
    many = 3 * torch.randn(20_010, dtype=torch.float64)
    found = fa.adaptive_gamma(mine(many, (20_000, 0, 1, 9)), process_group=group)
    assert 0 < found == fa.adaptive_gamma(many) < 1
