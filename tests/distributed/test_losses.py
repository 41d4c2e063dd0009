"""Whole losses under DDP, where one rank has no live token, against the batch in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fastalign import LazyLogits, adaptive_gamma, is_reshape_loss, kto_loss, sft_loss
from fastalign.integrations import hf
from tests.distributed.test_wrappers import global_batch, share_of
from tests.integrations.models import assert_same_gradients, gradients, own_logprobs, tiny_model
from tests.losses import distillation


def sft(logprobs, labels, reference, score, group, **options):
    return sft_loss(logprobs, labels, **options)


def kto(logprobs, labels, reference, score, group, **options):
    return kto_loss(
        logprobs, labels, reference, score > 1, kl=3 * score, process_group=group, **options
    )


def reshape(**variant):
    def loss(logprobs, labels, reference, score, group, **options):
        options |= {"gamma": "adaptive", "min_ess": 0.8, "process_group": group} | variant
        return is_reshape_loss(logprobs, labels, score, old_logprobs=reference, **options)

    return loss


# Each loss, and the metric that must be the whole batch's on every rank.
LOSSES = {
    "sft": (sft, None),
    "kto": (kto, "kl"),
    "sequence weights": (reshape(self_normalize=True), "gamma"),
    "token weights": (reshape(level="token", max_weight_quantile=0.9), "gamma"),
}


def whole_batch_on_each_rank(name):
    loss, shared = LOSSES[name]
    model, inputs = tiny_model(), global_batch(0, idle=True)
    alone = copy.deepcopy(model)
    logprobs = own_logprobs(alone, **inputs)
    extras = {"reference": (logprobs.detach() + torch.randn(8, 9)).float()}
    extras["score"] = torch.tensor([0.1, 2.0, 1.5, 0.3, 3.0, -1.0, 0.7, 1.2])
    expected = loss(logprobs, inputs["labels"], **extras, group=None, normalizer=20, shift=True)

    (mine, size), (extras, _) = share_of(inputs), share_of(extras)
    wrapped = DistributedDataParallel(model)
    logprobs = hf.token_logprobs(wrapped, **mine)
    options = {"group": dist.group.WORLD, "normalizer": 20 / size, "shift": True}
    got = loss(logprobs, mine["labels"], **extras, **options)
    assert_same_gradients(gradients(model, got.loss), gradients(alone, expected.loss))
    if shared:
        (key,) = (key for key in got.metrics if key.split("/")[-1] == shared)
        assert expected.metrics[key] not in (0, 0.5, 1)
        assert_close(got.metrics[key], expected.metrics[key].float())


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_batch_statistics(ranks, name):
    ranks.run(whole_batch_on_each_rank, name)


def with_a_sharded_head():
    torch.manual_seed(0)
    usual, head = distillation.Data.draw()
    sharp = usual.map(lambda x: 3 * x, "hidden")  # whose buckets are summed directly
    rows = torch.arange(len(head)).tensor_split(dist.get_world_size())[dist.get_rank()]
    for name, loss in distillation.LOSSES.items():
        data, results = sharp if name == "bucket" else usual, []
        for part, group in ((head, None), (head[rows], dist.group.WORLD)):
            sides = (LazyLogits(x, part, process_group=group) for x in (data.hidden, data.other))
            found = loss(*sides, data)
            by_hidden, by_head = torch.autograd.grad(found.loss, (data.hidden, head))
            results.append({name: (found, by_hidden, by_head[rows])})
        assert_close(*results)


def test_losses_that_read_more_than_the_label_with_a_sharded_head(ranks):
    ranks.run(with_a_sharded_head)


def gamma():
    torch.manual_seed(0)
    log_weights = torch.randn(40) * 1.5
    mine = log_weights.split([25, 0, 1, 14])[dist.get_rank()]
    expected = adaptive_gamma(log_weights, min_ess=0.7)
    assert 0 < expected < 1
    assert_close(adaptive_gamma(mine, min_ess=0.7, process_group=dist.group.WORLD), expected)


def test_adaptive_gamma_over_uneven_ranks(ranks):
    ranks.run(gamma)
