"""The promises that every loss keeps, and the ways in which loss kernels fail."""

import math

import pytest
import torch

import fastalign as fa
from tests.losses import distillation
from tests.losses.cases import CALLS, LOSSES, assert_close, draw, each

CASES = {name: (loss, "logprobs") for name, loss in LOSSES.items()} | {
    f"{name}-{form}": (loss, form)
    for name, loss in distillation.LOSSES.items()
    for form in ("logits", "head")
}
every_loss = pytest.mark.parametrize(("loss", "form"), CASES.values(), ids=CASES)


def assert_finite(loss, metrics, *gradients):
    assert all(x.isfinite().all() for x in (loss, *metrics.values(), *gradients))


@each(LOSSES)
def test_float32_is_as_float64(loss):
    data, _ = draw()
    found = loss.run(data)
    assert_close(found, loss.run(data.to(torch.float64)))
    assert found[0].dtype == torch.float32


@each(LOSSES, lambda loss: "use_weighting" not in loss.options)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_log_probs_are_summed_in_float32(loss, dtype):
    data, _ = draw(lengths=(700, 690), width=701)
    data.other = data.hidden + data.other / 50 + 0.02
    half = data.to(dtype)
    found, exact = loss.on(half).loss, loss.on(half.to(torch.float64)).loss
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(exact.item(), rel=1e-4 if loss.has_beta else 1e-5)


@every_loss
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_what_ignored_positions_hold_has_no_effect(loss, form, poison):
    data, head = draw(form, (3, 0, 2, 4, 1, 2))
    live = data.labels >= 0

    def spoil(x):
        filler = poison if x.is_floating_point() else -(10**6)
        return torch.where(live.view(6, 6, *[1] * (x.ndim - 2)), x, filler)

    spoilt = data.map_tokens(spoil)
    if "advantages" in loss.fields:
        spoilt.gains = data.gains.where(live.any(1), poison)
    found, wanted = loss.run(spoilt, head, mask=live), loss.run(data.map(torch.nan_to_num), head)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert not found[2][~live].any()


@every_loss
@pytest.mark.parametrize("lengths", [(2, 0, 3, 1, 0, 2), (2, 1, 3, 0, 1, 2)], ids=str)
def test_nan_at_a_live_position_reaches_the_loss(loss, form, lengths):
    data, head = draw(form, lengths)
    data.hidden.data[0, 1:2].view(-1)[0] = math.nan
    assert loss.on(data, head).loss.isnan()


@every_loss
@pytest.mark.parametrize("lengths", [(0, 3, 2, 4), (3, 2, 0, 4), (0, 0, 2, 4)], ids=str)
def test_an_empty_completion_is_finite(loss, form, lengths):
    assert_finite(*loss.run(*draw(form, lengths)))


@every_loss
def test_an_empty_pair_adds_nothing(loss, form):
    data, head = draw(form, (3, 0, 5, 4, 0, 2))
    kept, options = [0, 2, 3, 5], loss.normalizers(7, 11)
    found, wanted = (loss.run(x, head, **options) for x in (data, data.map(lambda x: x[kept])))
    assert_close((found[0], found[2][kept]), (wanted[0], wanted[2]))


@every_loss
@pytest.mark.parametrize("part", ["masked", "no_tokens", "no_sequences", "packed"])
def test_nothing_live_gives_zero(loss, form, part):
    (data, head), layout = draw(form, (0, 0)), {}
    if part == "no_tokens":
        data = data.map_tokens(lambda x: x[:, :0])
    elif part != "masked":
        data = data.map(lambda x: x[:0])
    if part == "packed":
        data, layout = data.map_tokens(lambda x: x.flatten(0, 1)), {"cu_seqlens": torch.tensor([0])}
    for options in ({}, loss.normalizers(torch.tensor(0), 0)):
        value, metrics, *gradients = loss.run(data, head, **options, **layout)
        assert_finite(value, metrics)
        assert not any(x.any() for x in (value, *gradients))
        assert form == "logprobs" or not any(metrics.values())


@each(LOSSES)
@pytest.mark.parametrize(("size", "length"), [(100.0, 1), (100.0, 50), (1e4, 1)])
def test_huge_log_ratios_stay_finite(loss, size, length):
    data, _ = draw(lengths=[length] * 8, width=length + 1)
    # Every combination of signs, in a pair and with an advantage. Probabilities are 1 and near 0.
    ratios = size * torch.tensor([1.0, 1, -1, -1, 1, -1, 1, -1])[:, None].expand(8, length + 1)
    data.hidden, data.other = ratios.clamp(max=0), ratios.clamp(max=0) - ratios
    data.gains = torch.tensor([1.0, -1]).repeat(4)
    assert_finite(*loss.run(data, **({"beta": 1.0} if loss.has_beta else {})))


@every_loss
@pytest.mark.parametrize("lengths", [(7, 2, 2, 7), (3, 0, 0, 5, 0, 1)], ids=str)
@pytest.mark.parametrize("shift", [False, True])
def test_packed_is_as_padded(loss, form, lengths, shift):
    data, head = draw(form, lengths, width=8)
    data.labels[0, 2] = -100
    options = {} if form == "logprobs" else {"aggregation": "sequence_mean"}
    value, metrics, by_hidden, by_head = loss.run(data, head, **options)
    if shift:
        data.labels[:, 0] = data.ids[:, 0, 0]  # the shift must leave these out
    if shift and form != "logprobs":
        data, by_hidden = (
            data.map(lambda x: x.roll(-1, 1), "hidden", "other"),
            by_hidden.roll(-1, 1),
        )
    sizes = torch.tensor([0, *(length and length + 1 for length in lengths)])
    kept = torch.arange(8) < sizes[1:, None]
    packed = data.map_tokens(lambda x: x[kept][None])
    found = loss.run(packed, head, cu_seqlens=sizes.cumsum(0), shift=shift, **options)
    wanted = value, metrics, by_hidden[kept][None], by_head
    torch.testing.assert_close(
        found, wanted, rtol=1e-5 if form == "logprobs" else 1.3e-6, atol=1e-6
    )


def adds_up(loss):
    """AOT sorts its batch, and IS reshape takes statistics of it."""
    return not loss.reads("sorted") and loss.function is not fa.is_reshape_loss


@each(LOSSES | distillation.LOSSES, adds_up)
@pytest.mark.parametrize("as_given", [int, torch.tensor], ids=["number", "tensor"])
def test_micro_batches_add_up_to_the_whole(loss, as_given):
    data, head = draw("logprobs" if loss in LOSSES.values() else "head", (1, 5, 3, 4, 1, 2))
    count = 3 if loss.has_pairs else 6 if loss.has_beta else 16
    options = {} if loss.has_beta else {"aggregation": "token_mean", "normalizer": None}
    whole, _, by_hidden, by_head = loss.run(data, head, **options)
    options |= loss.normalizers(as_given(count), as_given(9))
    rows = torch.tensor([0, 3, 1, 2, 4, 5])
    first, second = (
        loss.run(data.map(lambda x, i=i: x[i]), head, **options) for i in rows.split([2, 4])
    )
    found = first[0] + second[0], torch.cat([first[2], second[2]]), first[3] + second[3]
    assert_close(found, (whole, by_hidden[rows], by_head))


@every_loss
def test_only_the_policy_gets_a_gradient_and_no_input_changes(loss, form):
    """The inputs are strided, backward runs twice, and the results are changed in place."""
    data, head = draw(form)
    wanted = loss.run(data, head)[2]
    given = data.map_tokens(lambda x: x.detach().mT.contiguous().mT).map(torch.clone, "gains")
    floats = [x.requires_grad_() for x in vars(given).values() if x.is_floating_point()]
    value, metrics = loss.on(given, head)
    assert not any(x.requires_grad or x.ndim for x in metrics.values())
    assert_close(torch.autograd.grad(value, given.hidden, retain_graph=True)[0], wanted)
    value *= -2
    for x in metrics.values():
        x.zero_()
    value.backward()
    assert_close(given.hidden.grad, -2 * wanted)
    assert wanted.any()
    assert all(x.grad is None for x in floats[1:])
    torch.testing.assert_close(vars(given), vars(data), rtol=0, atol=0, equal_nan=True)


@each(LOSSES)
def test_no_value_is_read_on_the_host(loss):
    """A meta tensor has no values, so reading one, which on a GPU is a sync, raises."""
    data = draw()[0].map(lambda x: x.to("meta"))
    options = {"normalizer": data.gains[0]}
    if loss.has_beta and loss in CALLS.values():
        options["beta"] = fa.DynamicBeta(data.gains[:3]) if loss.has_pairs else data.gains
    assert loss.run(data, **options)[2].shape == (6, 6)


@each(CALLS)
@pytest.mark.parametrize("shift", [False, True])
def test_every_form_of_policy_and_reference(loss, shift):
    data, head = draw("head")
    data, head = data.to(torch.float64), head.double() / 2
    leaves = data.hidden, head, data.other.requires_grad_()

    def forms(hidden):
        stats = fa.token_stats(
            hidden @ head.T, data.labels, outputs=["log_sum_sq_probs"], shift=shift
        )
        return [stats, hidden @ head.T, fa.LazyLogits(hidden, head), stats.logprobs]

    def result(policy, reference):
        value, metrics = loss(policy, reference, data, shift=shift)
        *gradients, by_other = torch.autograd.grad(value, leaves, None, True, allow_unused=True)
        assert by_other is None
        return value, metrics, gradients

    policies, references = forms(data.hidden), forms(data.other)
    wanted = result(policies[0], references[3].detach())
    for policy in policies[: 3 if "use_weighting" in loss.options else 4]:
        for reference in (*references, *[references[3].sum(1)] * loss.has_beta):
            torch.testing.assert_close(result(policy, reference), wanted)


@each(CALLS)
def test_common_keywords_reach_the_primitive(loss):
    data, _ = draw("logits")
    temperature = torch.tensor([0.5, 1.0, 2.0, 4.0, 1.0, 8.0])
    scale, dead = temperature[:, None, None], data.labels[..., None] < 0
    value, metrics, gradient, _ = loss.run(data.map(lambda x: x / scale, "hidden", "other"))
    data = data.map(lambda x: x.masked_fill(dead, math.nan), "hidden", "other")
    data.labels.clamp_(min=-1)
    found = loss.run(data, temperature=temperature, ignore_index=-1, inplace_backward=True)
    assert_close(found[:3], (value, metrics, gradient / scale))


@each(CALLS)
def test_bad_input_is_refused(loss):
    data, _ = draw()
    for options, error, message in [
        ({"normalizer": -1}, ValueError, "normalizer must be finite and ≥ 0"),
        ({"normalizer": torch.ones(2)}, ValueError, "expected one number"),
        ({"temperature": 0.5}, ValueError, "temperature applies to logits"),
        ({"inplace_backward": True}, ValueError, "overwrites a tensor of logits"),
        ({"average_log_prob": True}, TypeError, "Unexpected keyword argument 'average_log_prob'"),
    ]:
        with pytest.raises(error, match=message):
            loss.on(data, **options)
    for bad in (data.hidden[:, :1], data.hidden[:1], data.hidden[:, :-1], torch.zeros(6, 5, 9)):
        with pytest.raises(ValueError, match=r"policy\S* has shape \[\d, \d.*labels .* \[6, 6"):
            loss(bad, data.other, data)
    for name in loss.frozen:
        for bad in (data.other[:, :1], data.other[:3, 0], data.other[0, 0]):
            with pytest.raises(ValueError, match=rf"{name} has shape .* labels has shape \[6, 6\]"):
                loss.on(data, **{name: bad})
    data.labels[0, 1] = 99
    with pytest.raises(IndexError, match="Label 99"):
        loss(torch.zeros(6, 6, 83), data.other, data)
