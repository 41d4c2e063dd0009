"""A divergence between heads that are split by vocabulary, against float64 on whole ones."""

import pytest
import torch
import torch.distributed as dist

import fastalign as fa
from tests.distributed.test_sharded_head import VOCAB, assert_near, mine
from tests.suite.divergences import related
from tests.targets import Target


def models(kind, form="head"):
    torch.manual_seed(0)
    return related(Target("cpu", "cpu"), (form, "head"), kind, (2, 40), vocabulary=VOCAB)


def sharded(case, *sizes, **options):
    hidden, weight = case.tensors
    weight = mine(weight, *sizes).requires_grad_(weight.requires_grad)
    return fa.LazyLogits(hidden, weight, process_group=dist.group.WORLD, **options), weight


def against_float64(kind, form, teacher_form, cache_bytes):
    both = models(kind, form)
    student, weight = sharded(both.student, cache_bytes=cache_bytes)
    teacher = {
        "sharded": sharded(both.teacher)[0],
        "whole": both.teacher.source(),
        "logits": both.teacher.whole_logits(),
    }[teacher_form]
    found = fa.token_divergence(student, both.student.labels, teacher, **both.options)
    exact, upstream = both.exact(), torch.randn(found.shape)
    wanted = exact.naive()
    gradients = exact.student.gradients(wanted, upstream)
    found.backward(upstream)
    assert_near(found, wanted)
    assert_near(both.student.tensors[0].grad, gradients[0])
    if form == "head":
        assert_near(weight.grad, mine(gradients[1]))


@pytest.mark.parametrize(
    "arguments",
    [
        ("forward_kl", "head", "sharded", None),
        ("reverse_kl", "head", "whole", "auto"),
        ("jsd", "head", "sharded", 0),
        ("jsd", "head", "logits", 32 * 700 * 4),
        ("jsd", "frozen", "sharded", None),
    ],
    ids=str,
)
def test_uneven_and_empty_shards(ranks, arguments):
    ranks.run(against_float64, *arguments)


def other_boundaries():
    both = models("forward_kl")
    teacher, _ = sharded(both.teacher, [700, 1, 0, 300])
    for student in (sharded(both.student)[0], both.student.source()):
        with pytest.raises(ValueError, match="Shard them alike"):
            fa.token_divergence(student, both.student.labels, teacher)


def test_every_rank_refuses_other_boundaries(ranks):
    ranks.run(other_boundaries)
