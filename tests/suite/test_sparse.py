"""`ids`, `support`, `return_top_k`, `logsumexp` and `mean_logprobs` on every backend."""

import math

import pytest
import torch

import fastalign as fa
from tests.suite.cases import (
    DTYPES,
    FORMS,
    assert_gradients,
    assert_values,
    build,
    name_of,
    peaked,
    relative_error,
    with_logits,
)
from tests.suite.divergences import naive_top_k
from tests.suite.picks import FIELDS, assert_fields, fused, likely_ids, naive, with_labels

BOTH = ("logits", "head")


def elaborate(target, form, dtype=torch.float32, **options):
    hidden, weight, labels = peaked((1, 9))
    options = {"scale": 0.8, "softcap": 12.0, "shift": True, **options}
    options |= {"cu_seqlens": torch.tensor([0, 6, 9]), "temperature": torch.tensor([0.7, 1.3])}
    return build(target, form, hidden, weight, labels, torch.randn(83), dtype=dtype, **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_field_with_every_option(target, form):
    case = elaborate(target, form)
    assert_fields(case, FIELDS, ids=likely_ids(case))


@pytest.mark.parametrize("softcap", [None, 12.0])
def test_the_mean_with_a_cache(target, softcap):
    assert_fields(elaborate(target, "head", softcap=softcap), ["mean_logprobs"])


@pytest.mark.parametrize("form", ["logits", "frozen"])
def test_the_normalizer_alone(target, form):
    assert_fields(elaborate(target, form), ["logsumexp"])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("form", BOTH)
def test_a_support(target, form, dtype):
    case = elaborate(target, form, dtype)
    ids = likely_ids(case)
    assert_fields(case, ["logprobs", "id_logprobs"], ids=ids, support=with_labels(case, ids))


def test_many_tokens_and_chunks(target):
    """Some tokens come from the cache and the rest are multiplied again."""
    case = build(target, "head", *peaked((70,), 72, 2101), dtype=torch.bfloat16, cache_bytes=2**17)
    assert_fields(case, ["logprobs", "mean_logprobs", "id_logprobs"], ids=likely_ids(case))


@pytest.mark.parametrize("form", BOTH)
def test_a_support_gives_the_same_bits_with_the_entropy_and_other_padding(target, form):
    case = build(target, form, *peaked((6,), 300), dtype=torch.bfloat16)
    support = with_labels(case, likely_ids(case))
    assert_fields(case, FIELDS[:2], support=support)
    with torch.no_grad():
        padded = torch.nn.functional.pad(support.flip(-1), (14, 0), value=-1)
        alone = fa.token_logprobs(case.source(), case.labels, support=padded, **case.common)
    assert torch.equal(alone, fused(case, ["entropy"], support=support).logprobs)


@pytest.mark.parametrize("form", BOTH)
def test_near_agreement_with_a_teacher_in_bfloat16(target, form):
    """The softmax's gradient and the ids' own cancel to a hundredth of either.

    The logits' shared offset is a bias. As part of each row of the head, it would multiply the
    rounding of the logits' gradient into `dh`, as it does in plain PyTorch.
    """
    logits = torch.cat([torch.randn(4, 5), torch.randn(4, 40) - 16], 1).bfloat16()
    offset = torch.full((45,), 16)
    case = with_logits(target, form, logits, [0, 1, 7, 2], bias=offset, dtype=torch.bfloat16)
    ids, exact = torch.arange(5).repeat(4, 1), case.exact()
    teacher = (exact.whole_logits().detach()[:, :5] + 0.01 * torch.randn(4, 5)).softmax(1)
    found = fused(case, (), ids=ids.to(target.device)).id_logprobs
    wanted = exact.gradients(naive(exact, ids).id_logprobs, teacher)
    assert_gradients(case.gradients(found, teacher), wanted)


@pytest.mark.parametrize("form", BOTH)
def test_a_bucket_that_is_lost_in_the_students_rounding(target, form):
    """It holds 1e-6, and the teacher's a quarter. One label is inside it."""
    logits = torch.cat([torch.randn(3, 4) + 32, torch.randn(3, 20) + 16], 1)
    case = with_logits(target, form, logits, [0, 9, 2])
    teacher = fa.TopK(torch.arange(4).repeat(3, 1), torch.randn(3, 4).log_softmax(1) - 0.3)
    exact, given = case.exact(), teacher.to(target.device)
    found = fa.token_divergence(case.source(), case.labels, given, **case.common)
    wanted = naive_top_k(exact.whole_logits(), teacher)
    gradients = case.gradients(found), exact.gradients(wanted)
    if target.device == "cpu":
        assert_values(found, wanted)
        assert_gradients(*gradients)
    # Only a CPU sums such a bucket directly, but nothing cancels at the ids on any device.
    at_ids = [x[-1][:4] if form == "head" else x[-1][:, :4] for x in gradients]
    assert relative_error(*at_ids) < 1e-3


@pytest.mark.parametrize("form", BOTH)
def test_confident_tokens(target, form):
    """The confident entry is the label, another id, or the label within a support."""
    hidden, weight = torch.randn(3, 64).sign(), torch.randn(9, 64) / 64
    weight[0] = hidden[0] * (0.15 + torch.rand(64) / 50)
    case = build(target, form, hidden[[0, 0]], weight, [0, 4])
    exact, ids = case.exact(), torch.zeros(2, 1, dtype=torch.long, device=target.device)
    pairs = [(fused(case, (), ids=ids).id_logprobs, naive(exact, ids).id_logprobs)]
    case = build(target, form, hidden[[0, 0]], 2 * weight, [0, 0])
    support = torch.tensor([[0, 1, 2], [3, 0, 0]], device=target.device)
    other = case.exact()
    found, wanted = fused(case, (), support=support).logprobs, naive(other, None, support).logprobs
    assert relative_error(*pairs[0]) < 1e-3
    assert wanted.abs().max() < 1e-7
    assert relative_error(found, wanted) < 1e-4
    assert relative_error(case.gradients(found)[0], other.gradients(wanted)[0]) < 1e-4


@pytest.mark.parametrize("form", BOTH)
def test_minus_infinity_and_nan_in_ignored_rows(target, form):
    hidden = torch.tensor([[0.0, 0], [math.nan, math.inf]])
    bias = torch.tensor([0, 0, -math.inf, 0])
    case = build(target, form, hidden, torch.ones(4, 2), [0, -100], bias)
    ids = torch.tensor([[0, 1, 2]] * 2, device=target.device)
    whole = fused(case, ["logsumexp"], ids=ids, return_top_k=4)
    within = fused(case, (), support=ids).logprobs
    third = -math.log(3)
    assert_values(whole.id_logprobs, torch.tensor([[third, third, -math.inf], [0, 0, 0]]))
    assert_values(whole.top_k.logprobs, torch.tensor([[third] * 3 + [0], [0] * 4]))
    assert whole.top_k.ids.sort().values.tolist() == [[-1, 0, 1, 3], [-1] * 4]
    assert_values(within, torch.tensor([-math.log(2), 0]))
    for output, row in ((whole.id_logprobs[:, 1], [-1, 2, 0, -1]), (within, [1.5, -1.5, 0, 0])):
        gradients = case.gradients(output)
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert_values(gradients[-1].view(-1)[:4], torch.tensor(row) / 3)


@pytest.mark.parametrize("form", BOTH)
def test_top_k(target, form):
    case = build(target, form, *peaked((2, 3), 16, 1100), temperature=0.7, shift=True)
    exact = case.exact()
    logits, live = exact.logits_by_position(exact.whole_logits())
    values, ids = (x.view(2, 3, 5) for x in logits.log_softmax(1).topk(5))
    found, dead = fused(case, (), return_top_k=5).top_k, ~live.view(2, 3, 1)
    assert torch.equal(found.ids.cpu(), ids.masked_fill(dead, -1))
    assert_values(found.logprobs, values.masked_fill(dead, 0))
    assert not found.logprobs.requires_grad


@pytest.mark.parametrize("by_support", [False, True])
def test_in_place_on_strided_logits(target, by_support):
    case = elaborate(target, "logits")
    ids = likely_ids(case)
    picks = {"ids": ids, "support": with_labels(case, ids) if by_support else None}
    wanted = case.gradients(fused(case, (), **picks).id_logprobs)[0]
    copy = case.tensors[0].mT.contiguous().mT
    found = fa.token_stats(
        copy, case.labels, outputs=(), inplace_backward=True, **picks, **case.common
    )
    assert torch.equal(case.gradients(found.id_logprobs)[0], wanted)
    assert torch.equal(copy, wanted)
