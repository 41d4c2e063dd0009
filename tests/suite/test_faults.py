"""The ways in which loss kernels are known to fail, each with its right value."""

import math
from dataclasses import replace

import pytest
import torch

import fastalign as fa
from tests.suite.cases import (
    DTYPES,
    FORMS,
    HEAD_FORMS,
    assert_same_bits,
    build,
    name_of,
    peaked,
    relative_error,
    results,
    with_logits,
)
from tests.suite.divergences import EVERY_FORM, draw, models

every_form = pytest.mark.parametrize("form", FORMS)


@every_form
def test_padding_lanes_stay_out_of_the_sum(target, form):
    plain = with_logits(target, form, [[-20.0] * 3], [1])
    capped = with_logits(target, form, [[-20.0] * 3], [1], bias=[-5.0] * 3, softcap=30.0)
    for case in (plain, capped):
        stats = case.stats()
        assert stats.logprobs.item() == pytest.approx(-math.log(3), abs=1e-6)
        assert stats.entropy.item() == pytest.approx(math.log(3), abs=1e-6)


@pytest.mark.parametrize("form", ["logits", "frozen"])
@pytest.mark.parametrize(("vocabulary", "label"), [(4500, 2500), (100_000, 77_777)])
def test_only_the_target_is_finite(target, form, vocabulary, label):
    bias = torch.full((vocabulary,), -math.inf)
    bias[label] = 3.0
    case = build(target, form, torch.ones(1, 1), torch.zeros(vocabulary, 1), [label], bias)
    stats = case.stats()
    assert (stats.logprobs.item(), stats.entropy.item()) == (0, 0)
    assert not case.gradients(stats.logprobs)[0].any()


@every_form
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
def test_entropy_with_an_impossible_column(target, form, low):
    case = with_logits(target, form, [[0.0] * 3], [0], bias=[0.0, 0.0, low])
    stats = case.stats()
    assert stats.entropy.item() == pytest.approx(math.log(2), abs=1e-6)
    assert all(g.isfinite().all() for g in case.gradients(stats.logprobs + stats.entropy))


@every_form
def test_impossible_target(target, form):
    case = with_logits(target, form, [[0.0, 1.0, 0.0]], [0], bias=[-math.inf, 0.0, 0.0])
    stats = case.stats()
    assert stats.logprobs.item() == -math.inf
    assert stats.entropy.item() == pytest.approx(0.582203, abs=1e-5)
    assert all(g.isfinite().all() for g in case.gradients(stats.logprobs))


@every_form
@pytest.mark.parametrize("probability", [0.999, 1 - 1e-9])
def test_confident_token(target, form, probability):
    logits = torch.randn(1, 50)
    logits[0, 7] = -math.inf
    logits[0, 7] = logits.logsumexp(1) + math.log(probability / (1 - probability))
    case = with_logits(target, form, logits, [7], dtype=torch.bfloat16)
    assert max(map(relative_error, results(case)[1:], case.exact_gradients())) < 0.01


@pytest.mark.parametrize("form", HEAD_FORMS)
def test_logits_are_not_rounded_to_bf16(target, form):
    weight = [[16.0, 0.06], [16.0, 0.0]]
    case = build(target, form, [[1.0, 1.0]], weight, [0], dtype=torch.bfloat16)
    assert case.logprobs().item() == pytest.approx(-0.6636, abs=1e-4)


@pytest.mark.parametrize("form", ["head", "uncached"])
def test_sums_over_many_sequences_stay_in_float32(target, form):
    hidden, weight, labels = peaked((2, 1), 16, 20, live=1)
    errors = []
    for copies in (1, 256):
        repeated = hidden.repeat(copies, 1, 1), weight, labels.repeat(copies, 1)
        case = build(target, form, *repeated, dtype=torch.bfloat16)
        errors.append(relative_error(results(case)[2], case.exact_gradients()[1]))
    assert errors[1] <= 1.5 * errors[0]


@every_form
def test_transforms_are_applied(target, form):
    capped = with_logits(target, form, [[60.0, 0.0]], [1], softcap=30.0)
    assert capped.logprobs().item() == pytest.approx(-28.9208, abs=1e-4)
    cooled = with_logits(target, form, [[0.0, math.log(3)]], [1], temperature=0.5).stats()
    assert cooled.logprobs.item() == pytest.approx(-0.10536, abs=1e-5)
    assert cooled.entropy.item() == pytest.approx(0.32508, abs=1e-5)


def _transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _sliced(tensor):
    """The same values, off every alignment, with gaps that hold NaN."""
    padded = torch.nn.functional.pad(tensor, (1, 2) * tensor.ndim, value=math.nan)
    return padded[(slice(1, -2),) * tensor.ndim]


@every_form
@pytest.mark.parametrize("layout", [_transposed, _sliced])
def test_strides(target, form, layout):
    case = build(target, form, *peaked(), torch.randn(83), dtype=torch.bfloat16)
    if form == "head" and layout is _transposed:  # its gradient has no room for the default cache
        case.head["cache_bytes"] = 2**16
    strided = replace(case.map(layout), labels=case.labels.repeat_interleave(2, 1)[:, ::2])
    assert_same_bits(results(strided), results(case))


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_ignored_positions_reach_nothing(target, form, poison):
    mask = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1]])
    case = draw(target, form, dtype=torch.bfloat16, mask=mask)
    dead = (case.common["mask"] == 0) | (case.labels == -100)

    def run(upstream):
        stats = case.stats() if form in FORMS else fa.TokenStats(case.logprobs())
        return vars(stats), case.gradients(stats.logprobs, upstream)

    expected = run(None)
    case.labels[case.common["mask"] == 0] = 10**12
    for model in models(case):
        model.tensors[0].data[dead] = poison
    assert_same_bits(run(torch.where(dead, math.nan, 1)), expected)


@every_form
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("column", [3, 40], ids=["at_target", "elsewhere"])
def test_nan_at_a_live_position_reaches_the_result(target, form, poison, column):
    bias = torch.zeros(83)
    bias[column] = poison
    hidden, weight, _ = peaked((2,))
    case = build(target, form, hidden, weight, [3, -100], bias, dtype=torch.bfloat16)
    logprobs = case.logprobs()
    assert logprobs.isnan().tolist() == [True, False]
    assert case.gradients(logprobs)[0][0].isnan().any()


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("shape", [(2, 5), (0, 5), (2, 0)], ids=["masked", "no_rows", "no_length"])
def test_nothing_live(target, form, shape):
    case = draw(target, form, shift=True)
    case.labels = case.labels.new_full(shape, -100)
    for model in models(case):
        first = model.tensors[0].detach()[: shape[0], : shape[1]]
        model.tensors = first.requires_grad_(), *model.tensors[1:]
    found = results(case)
    assert found[0].shape == shape
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("form", ["logits", "frozen", "logits-forward_kl"])
def test_offsets_past_32_bits(target, form):
    """Two rows that are 2³¹ elements apart. The memory between them is never touched."""
    case = draw(target, form, (1,), 64, 211, dtype=torch.bfloat16)
    expected = results(case)
    case.labels = torch.cat([case.labels.new_tensor([-100]), case.labels])
    for model in models(case):
        row, storage = model.tensors[0][0], torch.UntypedStorage(2**32 + 1024, device=target.device)
        rows = row.new_empty(0).set_(storage, 0, (2, len(row)), (2**31, 1))
        rows[0], rows[1] = 0, row.detach()
        model.tensors = rows.requires_grad_(), *model.tensors[1:]
    assert_same_bits([x[1:] for x in results(case)], expected)


@every_form
@pytest.mark.parametrize("label", [88, -1, 2**32 + 5])
def test_label_out_of_range(target, form, label):
    hidden, weight, _ = peaked((2,))
    case = build(target, form, hidden, weight, [5, label])
    if form == "logits" and target.device != "cpu":
        assert case.logprobs().isnan().tolist() == [False, True]
    else:
        with pytest.raises(IndexError, match=f"Label {label} is outside"):
            case.logprobs()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_kernels_turn_an_unchecked_label_into_nan(target, dtype, monkeypatch):
    """What a GPU does, where raising would take a sync."""
    monkeypatch.setattr("fastalign.logprobs.from_logits.check_label_range", lambda *_: None)
    hidden, weight, _ = peaked((4,))
    case = build(target, "logits", hidden, weight, [5, 83, -1, 2**32 + 5], dtype=dtype)
    logprobs = case.logprobs()
    assert logprobs.isnan().tolist() == [False, True, True, True]
    assert case.gradients(logprobs)[0].isnan().any(1).tolist() == [False, True, True, True]
