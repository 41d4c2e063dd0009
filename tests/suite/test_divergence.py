"""`token_divergence` over the whole vocabulary, against float64."""

import math
from unittest import mock

import pytest
import torch

from fastalign.logprobs.divergence import schedule
from tests.suite.cases import (
    DTYPES,
    assert_gradients,
    build,
    name_of,
    peaked,
    relative_error,
    with_logits,
)
from tests.suite.divergences import KINDS, Both, related

PAIRINGS = [("head", "head"), ("frozen", "logits"), ("logits", "head"), ("logits", "logits")]
alike = pytest.mark.parametrize("form", ["head", "logits"])
kinds = pytest.mark.parametrize("kind", KINDS)


@kinds
@pytest.mark.parametrize("forms", PAIRINGS, ids="-".join)
def test_values_and_gradients_with_every_option(target, forms, kind):
    dtype = DTYPES[(KINDS.index(kind) + PAIRINGS.index(forms)) % 3]
    student = {"bias": torch.randn(211), "scale": 1.25, "softcap": 12.0, "dtype": dtype}
    teacher = {"bias": torch.randn(211), "scale": 0.9, "softcap": 20.0}
    common = {"shift": True, "temperature": torch.tensor([0.7, 1.6])}
    related(target, forms, kind, teacher=teacher, **student, **common).assert_matches_float64()


@pytest.mark.parametrize(("kind", "dtype"), list(zip(KINDS, DTYPES, strict=True)), ids=name_of)
def test_what_forward_keeps_changes_no_result(target, kind, dtype):
    """A cache of 32 tokens, of 80 in runs of 64, of all and of none, and a frozen head."""
    results, upstream = [], torch.randn(2, 60)
    caches = [None, 80 * 211 * dtype.itemsize, "auto", 0]
    for form, cache_bytes in [*(("head", size) for size in caches), ("frozen", None)]:
        torch.manual_seed(1)
        both = related(
            target, (form, "head"), kind, (2, 60), (32, 48), dtype=dtype, cache_bytes=cache_bytes
        )
        with mock.patch.multiple(
            schedule, _CPU=schedule._Budget(0, 128), _ACCELERATOR=schedule._Budget(0, 128)
        ):
            results.append(both.assert_matches_float64(upstream)[0])
    for found in results[1:]:
        torch.testing.assert_close(found, results[0], rtol=1e-5, atol=1e-7)


@kinds
@pytest.mark.parametrize("form", ["head", "uncached", "logits"])
def test_models_that_differ_by_a_thousandth(target, form, kind):
    hidden, weight, labels = peaked((2, 4), 16, 300, live=1)
    dtype = torch.float32 if form == "logits" else torch.bfloat16
    # A real model's logits share an offset. Here it comes from one more hidden unit.
    hidden, weight = (torch.nn.functional.pad(x, (0, 1), value=4) for x in (hidden, weight))
    gap = 1e-3 * torch.randn(300)
    student = build(target, form, hidden, weight, labels, torch.zeros(300), dtype=dtype)
    both = Both(student, build(target, form, hidden, weight, labels, gap, dtype=dtype), kind)
    exact = both.exact()
    found, wanted = both.divergence(), exact.naive()
    torch.testing.assert_close(found.detach().cpu().double(), wanted.detach(), rtol=0.01, atol=0)
    gradients = student.gradients(found), exact.student.gradients(wanted)
    assert max(map(relative_error, *gradients)) < 0.01


@kinds
@alike
def test_equal_models_give_exactly_zero(target, form, kind):
    case = build(target, form, *peaked(), dtype=torch.bfloat16)
    found = Both(case, case, kind).divergence()
    assert not found.any()
    assert not any(gradient.any() for gradient in case.gradients(found))


@alike
def test_padding_lanes_stay_out(target, form):
    student = with_logits(target, form, [[-20.0, -20, -20]], [0])
    teacher = with_logits(target, form, [[-20.0, -20, -120]], [0])
    assert Both(student, teacher).divergence().item() == pytest.approx(math.log(1.5), abs=1e-6)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min], ids=["inf", "min"])
@kinds
def test_masked_logits(target, kind, masked):
    """Whole tiles of either side, where the divergence is still finite."""
    both = related(target, ("logits", "logits"), kind, (1, 3), vocabulary=900)
    more, fewer = (both.student, both.teacher)[:: 1 if kind == "reverse_kl" else -1]
    more.tensors[0].data[..., 100:] = masked
    fewer.tensors[0].data[..., 500:] = masked
    both.assert_matches_float64()


def test_an_infinite_divergence_and_a_nan_reach_the_result(target):
    both = related(target, ("logits", "logits"), "forward_kl", (1, 3))
    both.student.labels.fill_(0)
    both.student.tensors[0].data[0, 0, 5] = -math.inf
    both.student.tensors[0].data[0, 1, 5] = both.teacher.tensors[0].data[0, 2, 5] = math.nan
    found = both.divergence()[0]
    assert found[0] == math.inf
    assert found[1:].isnan().all()


@kinds
def test_both_models_are_confident(target, kind):
    """The others have 1e-7 between them, which a float32 `1 − p` would lose."""
    logits = torch.randn(2, 2, 400).round() - 23
    logits[..., 250] = 0
    student, teacher = (with_logits(target, "logits", x, [0, 0]) for x in logits)
    both = Both(student, teacher, kind)
    exact = both.exact()
    found, wanted = both.divergence(), exact.naive()
    assert relative_error(found, wanted) < 0.01
    assert relative_error(*student.gradients(found), *exact.student.gradients(wanted)) < 0.01


def test_logits_are_not_rounded_to_bfloat16(target):
    hidden, options = [[1.0, 1.0]], {"dtype": torch.bfloat16}
    student = build(target, "head", hidden, [[16.0, 0.0625], [16.0, 0.0]], [0], **options)
    teacher = build(target, "head", hidden, [[16.0, 0.0], [16.0, 0.0]], [0], **options)
    wanted = math.log(math.cosh(0.0625 / 2))
    assert Both(student, teacher).divergence().item() == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("forms", PAIRINGS[1:3], ids="-".join)
def test_a_masked_position_has_no_effect_between_logits_and_a_head(target, forms):
    both = related(target, forms, "jsd", mask=torch.tensor([[1, 0, 1, 1, 0], [0] * 5]))
    clean = both.divergence()
    wanted = both.student.gradients(clean)
    for case in (both.student, both.teacher):
        case.tensors[0].data[both.student.common["mask"] == 0] = math.nan
    found = both.divergence()
    assert torch.equal(found, clean)
    assert all(map(torch.equal, both.student.gradients(found), wanted))


@alike
def test_strides_and_packing(target, form):
    offsets = torch.tensor([0, 3, 10])
    both = related(target, (form, form), "reverse_kl", (1, 10), shift=True, cu_seqlens=offsets)
    for case in (both.student, both.teacher):
        case.tensors = tuple(x.detach().mT.contiguous().mT.requires_grad_() for x in case.tensors)
    both.assert_matches_float64()


def test_sliced_and_expanded_logits(target):
    both = related(target, ("logits", "logits"), "forward_kl", (3, 4))
    wide = torch.nn.functional.pad(both.student.tensors[0].detach(), (0, 3, 0, 1), value=math.nan)
    both.student.tensors = (wide[:, :-1, :-3].requires_grad_(),)
    both.teacher.tensors = (both.teacher.tensors[0][:1].expand(3, -1, -1),)
    both.assert_matches_float64()


@alike
@pytest.mark.parametrize("padded", ["student", "teacher"])
def test_padding_rows_are_left_out(target, form, padded):
    both = related(target, (form, form), "forward_kl")
    case = getattr(both, padded)
    dim = -1 if form == "logits" else 0
    more = torch.cat([case.tensors[-1]] * 2, dim).detach().requires_grad_()
    case.tensors = (*case.tensors[:-1], more)
    with pytest.warns(UserWarning, match="taken for padding"):
        both.assert_matches_float64()


def test_each_side_has_its_own_type(target):
    teacher = {"dtype": torch.bfloat16}
    related(target, ("head", "head"), "forward_kl", teacher=teacher).assert_matches_float64()


@pytest.mark.parametrize("form", ["head", "frozen"])
def test_backward_twice_and_beside_the_log_probs(target, form):
    both = related(target, (form, "head"), "forward_kl")
    exact = both.exact()
    found = both.student.logprobs() + both.divergence()
    wanted = exact.student.gradients(exact.student.naive().logprobs + exact.naive())
    for _ in range(2):
        assert_gradients(both.student.gradients(found), wanted)
