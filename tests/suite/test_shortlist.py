"""`grad_noise`: an exact forward, and an unbiased backward whose error keeps its bound."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fastalign as fa
from fastalign.backends import moments as algebra
from fastalign.backends.interface import Chunk, Rows, Squares
from fastalign.backends.registry import per_token, select
from fastalign.logprobs import grad_noise
from fastalign.logprobs.backward import shortlist
from tests.budget import LONG
from tests.suite.cases import (
    DTYPES,
    OUTPUTS,
    assert_gradients,
    assert_same_bits,
    build,
    name_of,
    peaked,
)

TRANSFORMS = {"plain": {}, "transformed": {"scale": 1.7, "softcap": 14.0, "temperature": 0.8}}


def is_simulated(target):
    """These take about a tenth of a second for each launch."""
    return target.device == "cpu" and target.backend in ("triton", "cuda")


def text_like(tokens=40, vocabulary=700, hidden_size=16):
    """Like a language model's: a few entries are likely everywhere, and most never are."""
    hidden, weight, _ = peaked((tokens,), hidden_size, vocabulary)
    bias = -1.8 * torch.randperm(vocabulary).add(1).log()
    labels = torch.distributions.Categorical(logits=hidden @ weight.T / 3 + bias / 1.5).sample()
    labels[1::7] = -100
    return hidden, weight / 2, labels, bias


def draws(case, upstream, count):
    """Flat gradients, for one forward and a seed each."""
    logprobs, found = case.logprobs(), []
    for seed in range(count):
        torch.manual_seed(seed)
        found.append([x.double().cpu().flatten() for x in case.gradients(logprobs, upstream)])
        assert fa.kept_share() < 0.7
    return [torch.stack(each) for each in zip(*found, strict=True)]


def record_draws(target, monkeypatch):
    steps = type(per_token(target.backend, torch.ones(1, device=target.device)))
    drawn, draw = [], steps.draw_columns
    monkeypatch.setattr(steps, "draw_columns", lambda *x: drawn.append(draw(*x)) or drawn[-1])
    return drawn


def excess(found, exact):
    """The mean's squared error over what the draws' own spread predicts: near 1 with no bias."""
    return ((found.mean(0) - exact).square().sum() / (found.var(0).sum() / len(found))).item()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_forward_has_the_same_bits(target, dtype, transform):
    inputs, options = text_like(70, 300), {"dtype": dtype, **TRANSFORMS[transform]}
    exact = build(target, "head", *inputs, **options).stats()
    for form in ("head", "frozen"):
        noisy = build(target, form, *inputs, grad_noise=0.1, **options).stats()
        for name in ("logprobs", *OUTPUTS):
            assert torch.equal(getattr(noisy, name), getattr(exact, name))


@pytest.mark.parametrize("softcap", [0.0, 9.0])
def test_forward_notes_a_close_upper_bound(target, softcap):
    """The second chunk knows the first and the target, which here is nearly all of the mass."""
    count, first, width = 150, 2048, 300
    hidden, weight, _ = peaked((count,), 16, first + width)
    bias = torch.where(torch.arange(first + width) < first, 0.0, -2.0)
    targets = torch.randint(first - 20, first + width, (count,))
    z = (hidden.double() @ weight.double().T + bias) * 0.9
    slope = 1 - (z / softcap).tanh().square() if softcap else torch.ones_like(z)
    z = (softcap * (z / softcap).tanh() if softcap else z) * 1.25
    target_logits = z.gather(1, targets[:, None])[:, 0]

    hidden, weight, bias, own = (
        x.float().to(target.device) for x in (hidden, weight, bias, target_logits)
    )
    rows = Rows(hidden, targets.to(target.device), torch.full_like(own, 1.25), 0.9, softcap)
    kernels = select(target.backend, hidden.device, hidden.dtype).chunk_kernels(rows)
    moments = algebra.initial(count, hidden)
    for start in range(0, first, kernels.width):
        some = slice(start, min(start + kernels.width, first))
        kernels.forward(Chunk(start, weight[some], bias[some]), moments, None, False)
    sums = own.new_full((math.ceil(count / kernels.block), width + 3), math.nan)
    chunk = Chunk(first, weight[first:], bias[first:])
    kernels.forward(chunk, moments, None, False, Squares(own, sums[:, 1:-2]))

    def by_block(values):
        values = values.scatter(1, targets[:, None], 0)[:, first:].square()
        return torch.stack([part.sum(0) for part in values.split(kernels.block)])

    known = torch.logaddexp(
        z.scatter(1, targets[:, None], -math.inf)[:, :first].logsumexp(1), target_logits
    )
    found = sums[:, 1:-2].double().cpu()
    assert (found >= 0.999 * by_block(z.softmax(1) * slope)).all()
    assert (found <= 1.001 * by_block((z - known[:, None]).exp().clamp(max=1)) + 1e-30).all()
    assert sums[:, [0, -2, -1]].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_a_draw_is_the_kept_columns_over_their_probabilities(target, dtype):
    """With several runs of tokens, blocks that are merged and several sets of summed columns."""
    one = {torch.float16: ("frozen", "plain")}.get(dtype, ("head", "transformed"))
    every = itertools.product(("head", "frozen"), TRANSFORMS)
    for form, transform in [one] if is_simulated(target) else every:
        with pytest.MonkeyPatch.context() as monkeypatch:
            check_a_draw(target, form, dtype, transform, monkeypatch)


def check_a_draw(target, form, dtype, transform, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(shortlist, "_CPU_RUN", 1)
    monkeypatch.setattr(shortlist, "_ACCELERATOR_RUN", 1)
    monkeypatch.setattr(shortlist, "MAX_BLOCKS", 2)
    monkeypatch.setattr(shortlist, "_CPU_SUMMED", 1)
    monkeypatch.setattr(shortlist, "_ACCELERATOR_SUMMED", 1)
    drawn = record_draws(target, monkeypatch)
    options = {"dtype": dtype, "grad_noise": 0.02, **TRANSFORMS[transform]}
    case = build(target, form, *text_like(330, 1100), **options)
    upstream = torch.randn(330) * (torch.arange(330) % 5 > 0)
    with mock.patch.object(grad_noise, "_WORTHWHILE", 1.0):
        found = case.gradients(case.logprobs(), upstream)
    odds, kept = drawn[0].odds.double().cpu(), (drawn[0].factors != 0).double().cpu()
    assert len(odds) == 2
    assert 0 < kept.mean() < 0.9

    exact = case.exact()
    hidden, weight, bias = exact.tensors
    raw = (hidden @ weight.T + bias).detach().requires_grad_()
    logits = replace(exact, tensors=(raw,))
    (gradient,) = logits.gradients(logits.naive().logprobs, upstream)
    live = exact.labels != -100
    rows = Rows(case.tensors[0].detach(), case.labels, upstream, 1.0, case.head.get("softcap", 0.0))
    block = select(target.backend, case.labels.device, dtype).chunk_kernels(rows).block
    run = block * math.ceil(math.ceil(live.sum() / block) / 2)
    gradient *= (kept / odds)[((live.cumsum(0) - 1) // run).clamp(min=0)]
    assert_gradients(found, (gradient @ weight, gradient.T @ hidden, gradient.sum(0))[: len(found)])
    active = live & (upstream != 0)
    share = kept.mean(1)[(live.cumsum(0) - 1)[active] // run].mean()
    assert fa.kept_share() == pytest.approx(share.item())


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_mean_of_many_draws_converges_as_an_unbiased_one_does(target, transform):
    case = build(target, "head", *text_like(), grad_noise=0.05, **TRANSFORMS[transform])
    upstream = torch.rand(40) + 0.5  # of one sign, so that a bias would not cancel
    count = 12 if is_simulated(target) else 400
    pairs = zip(draws(case, upstream, count), case.exact_gradients(upstream), strict=True)
    for found, exact in pairs:
        for size in {count, max(count // 16, 12)}:
            assert excess(found[:size], exact.flatten()) < 3


def logits_of(kind, tokens, vocabulary):
    if kind == "flat":
        return 0.1 * torch.randn(tokens, vocabulary)
    if kind == "peaked":
        return 6 * torch.randn(tokens, vocabulary)
    return torch.randn(tokens, vocabulary) - 1.2 * torch.randperm(vocabulary).add(1).log()


@pytest.mark.parametrize("kind", ["flat", "peaked", "heavy_tailed"])
def test_the_error_keeps_its_bound(target, kind):
    pairs = [(0.03, 1e25), (0.25, 1e-25), (0.03, 1e-25), (0.25, 1e25)]
    for noise, size in pairs[: 1 if is_simulated(target) else 4 if LONG else 2]:
        with pytest.MonkeyPatch.context() as monkeypatch:
            check_the_error(target, kind, noise, size, monkeypatch)


def check_the_error(target, kind, noise, size, monkeypatch):
    """With the identity as hidden states, `dW` is the logits' gradient itself."""
    torch.manual_seed(0)
    monkeypatch.setattr(grad_noise, "_WORTHWHILE", 1.1)
    drawn = record_draws(target, monkeypatch)
    logits = logits_of(kind, 16, 900)
    labels = torch.distributions.Categorical(logits=logits / 2).sample()
    case = build(target, "head", torch.eye(16), logits.T.contiguous(), labels, grad_noise=noise)
    upstream = size * torch.randn(16).double() * torch.randn(16).exp()
    exact = case.exact_gradients(upstream)[1]
    logprobs, errors = case.logprobs(), []
    for seed in range(2 if is_simulated(target) else 100):
        torch.manual_seed(seed)
        errors.append((case.gradients(logprobs, upstream)[1].double().cpu() - exact).square().sum())
    allowed = noise**2 * exact.square().sum()
    expected = ((1 / drawn[0].odds[0].double().cpu() - 1) * exact.square().sum(1)).sum()
    assert 0 < expected <= allowed
    assert torch.stack(errors).median() <= 2 * allowed
    if not is_simulated(target):
        assert torch.stack(errors).mean() <= 1.1 * allowed


@pytest.mark.parametrize("form", ["head", "frozen"])
@pytest.mark.parametrize(
    "cause", ["flat", "entropy", "nan", "infinite_upstream", "impossible_label"]
)
def test_where_a_shortlist_does_not_serve_backward_is_exact(target, form, cause, recwarn):
    hidden, weight, labels, bias = text_like()
    upstream = torch.randn(40)
    if cause == "flat":
        weight, bias = weight / 100, bias * 0
    elif cause == "nan":
        hidden[0, 0] = math.nan
    elif cause == "infinite_upstream":
        upstream[0] = math.inf
    elif cause == "impossible_label":
        bias[labels[0]] = -math.inf

    def gradients(**options):
        case = build(target, form, hidden, weight, labels, bias, cache_bytes=0, **options)
        # A frozen head then recomputes, as the fallback does, and so rounds alike.
        stats = case.stats(**{} if options else {"detach_entropy": False})
        return case.gradients(
            stats.logprobs + stats.entropy if cause == "entropy" else stats.logprobs, upstream
        )

    torch.testing.assert_close(
        gradients(grad_noise=0.01), gradients(), rtol=0, atol=0, equal_nan=True
    )
    assert fa.kept_share() == 1
    assert any("entropy has a gradient" in str(w.message) for w in recwarn) == (cause == "entropy")


def test_the_draw_follows_the_seed_and_the_inputs_and_advances_no_generator(target):
    hidden, weight, labels, bias = text_like()

    def kept(seed, hidden):
        torch.manual_seed(seed)
        case = build(target, "head", hidden, weight, labels, bias, grad_noise=0.05)
        before = torch.get_rng_state()
        gradient = case.gradients(case.logprobs())[1]
        assert torch.equal(torch.get_rng_state(), before)
        return gradient

    first = kept(1, hidden)
    assert torch.equal(first, kept(1, hidden))
    for other in (kept(2, hidden), kept(1, hidden * (1 + 1e-6))):
        assert (first.any(1) != other.any(1)).sum() > 10


def test_no_gradient_costs_nothing_and_ignored_positions_reach_nothing(target):
    case = build(target, "head", *text_like(), grad_noise=0.05)
    assert not any(x.any() for x in case.gradients(case.logprobs(), torch.zeros(40)))
    assert fa.kept_share() == 0
    dead, expected = case.labels == -100, case.gradients(case.logprobs())
    case.tensors[0].data[dead] = math.nan
    assert_same_bits(case.gradients(case.logprobs(), torch.where(dead, math.nan, 1)), expected)
    assert fa.kept_share() < 0.7
