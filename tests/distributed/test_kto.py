"""KTO's baseline over several ranks, against one process with the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fastalign


def _matches_one_process(estimates):
    torch.manual_seed(0)
    policy, reference = -3 * torch.rand(2, 6, 4)
    labels, desirable = torch.zeros(6, 4, dtype=torch.long), torch.arange(6) % 2 == 0
    kl, rank = torch.tensor(estimates), dist.get_rank()
    batch = (policy.requires_grad_(), labels, reference, desirable)
    whole = fastalign.kto_loss(*batch, beta=0.5, kl=kl)

    # Rank 1 has no sequences, and rank 2 no estimates.
    mine = [tensor.split([3, 0, 1, 2])[rank] for tensor in batch]
    options = {"beta": 0.5, "kl": kl.split([2, 1, 0, 1])[rank], "normalizer": 6}
    loss, metrics = fastalign.kto_loss(*mine, process_group=dist.group.WORLD, **options)
    totals = (loss.detach().clone(), *torch.autograd.grad(loss, policy))
    for total in totals:
        dist.all_reduce(total)
    assert_close(totals, (whole.loss, *torch.autograd.grad(whole.loss, policy)))
    assert metrics["kl"] == max(sum(estimates) / 4, 0)
    assert kl.tolist() == estimates


@pytest.mark.parametrize("estimates", [[4.0, 2.0, -3.0, 1.0], [4.0, 2.0, -9.0, 1.0]], ids=str)
def test_the_baseline_spans_ranks(ranks, estimates):
    ranks.run(_matches_one_process, estimates)
