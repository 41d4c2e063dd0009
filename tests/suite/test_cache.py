"""What forward stores is measured from the target's logit, and may lie in the head's gradient."""

import math
from dataclasses import replace

import pytest
import torch

from fastalign.backends import blas
from fastalign.logprobs.backward import frozen_head
from fastalign.logprobs.head_pass import HeadPass
from tests.suite.cases import (
    DTYPES,
    assert_gradients,
    assert_matches_float64,
    build,
    name_of,
    peaked,
    relative_error,
    with_logits,
)

VOCABULARY = 3 * 2048 + 70


@pytest.fixture(autouse=True)
def _narrow_chunks(monkeypatch):
    monkeypatch.setattr(blas, "_MAX_WIDTH", 2048)


@pytest.fixture
def caches(monkeypatch):
    """The cache that each backward read, or None."""
    found, backward = [], HeadPass.backward

    def recorded(head_pass, needs, coefficients, cache, *rest, **options):
        found.append(cache)
        return backward(head_pass, needs, coefficients, cache, *rest, **options)

    monkeypatch.setattr(HeadPass, "backward", recorded)
    return found


@pytest.mark.parametrize(
    ("tokens", "cache_bytes", "columns"),
    [(50, None, "all"), (100, None, "some"), (100, 2**30, "all")],
    ids=["fits", "larger-than-dW", "extended"],
)
def test_a_cache_in_the_heads_gradient(target, caches, tokens, cache_bytes, columns):
    inputs = peaked((tokens,), 64, VOCABULARY, live=1)
    options = {"cache_bytes": cache_bytes, "softcap": 20.0, "temperature": 0.8, "scale": 1.1}
    case = build(target, "head", *inputs, torch.randn(VOCABULARY), dtype=torch.bfloat16, **options)
    assert_matches_float64(case)
    assert caches[0].columns > 0
    assert (caches[0].columns == VOCABULARY) == (columns == "all")


def test_two_forwards_share_the_heads_gradient(target, caches):
    case = build(target, "head", *peaked((2, 30), 128, VOCABULARY, live=1), dtype=torch.bfloat16)
    hidden, weight = case.tensors
    halves = [replace(case, tensors=(hidden[i], weight), labels=case.labels[i]) for i in (0, 1)]
    found = case.gradients(torch.stack([half.logprobs() for half in halves]))
    assert_gradients(found, case.exact_gradients())
    assert len({cache.stretches[0][1].untyped_storage().data_ptr() for cache in caches}) == 1


@pytest.mark.parametrize("form", ["head", "frozen"])
@pytest.mark.parametrize("active", [0.2, 0.9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_tokens_without_a_gradient(target, form, active, dtype, monkeypatch):
    """A frozen head takes them in several runs."""
    monkeypatch.setattr(frozen_head, "_CPU_RUN", 16)
    monkeypatch.setattr(frozen_head, "_ACCELERATOR_RUN", 16)
    case = build(target, form, *peaked((40,), 64, 300), dtype=dtype)
    assert_matches_float64(case, upstream=torch.randn(40) * (torch.rand(40) < active))


@pytest.mark.parametrize("dropped", [0, 0.3], ids=["all_active", "some_zero"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_more_tokens_than_the_cache_holds(target, dropped, dtype):
    hidden, weight, labels = peaked((2, 110), 136, 45, live=0.9)
    case = build(target, "head", hidden, weight, labels, torch.randn(45), dtype=dtype)
    assert_matches_float64(case, upstream=torch.randn(2, 110) * (torch.rand(2, 110) >= dropped))


@pytest.mark.parametrize("idle", [0, 5, 17, 39])
def test_one_cached_row_without_a_gradient(target, idle):
    """The other rows are then almost, but not quite, a dense run of the cache."""
    upstream = torch.randn(40).index_fill(0, torch.tensor(idle), 0)
    assert_matches_float64(build(target, "head", *peaked((40,), 48, 20, live=1)), upstream=upstream)


@pytest.mark.parametrize("tokens", [3, 20, 1000])
def test_cache_of_a_given_size(target, tokens):
    hidden, weight, labels = peaked((2, 20), 8, 45, live=1)
    case = build(target, "head", hidden, weight, labels, cache_bytes=tokens * 45 * 4)
    assert_matches_float64(case, upstream=torch.randn(2, 20) * (torch.rand(2, 20) < 0.8))


@pytest.mark.parametrize("form", ["head", "frozen"])
def test_a_nan_in_a_token_without_a_gradient_reaches_nothing(target, form):
    hidden, weight, labels = peaked((20,), 64, 300, live=1)
    upstream = torch.arange(20.0)
    wanted = build(target, form, hidden, weight, labels).exact_gradients(upstream)
    hidden[0] = math.nan
    case = build(target, form, hidden, weight, labels)
    assert_gradients(case.gradients(case.logprobs(), upstream), wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("form", ["head", "frozen"])
@pytest.mark.parametrize("logprob", [-40.0, -60.0, -200.0])
def test_an_unlikely_label(target, form, dtype, logprob):
    """At −40 the cache holds e⁴⁰ and the token's factor is tiny. Beyond that it is not used."""
    logits = torch.randn(8, 200).mul(4).round()
    logits[3, 7] = (logits[3].logsumexp(0) + logprob).round()
    size = 1.0 if dtype == torch.float16 else 1e-15
    case = with_logits(target, form, logits, [7] * 8, dtype=dtype)
    assert_matches_float64(case, upstream=size * (1 + torch.rand(8)))


@pytest.mark.parametrize("form", ["head", "frozen"])
def test_gradients_are_closer_to_float64_than_plain_pytorchs(target, form):
    case = build(target, form, *peaked((60,), 64, 2100), dtype=torch.bfloat16)
    upstream, logits = torch.randn(60), case.whole_logits().float()
    plain = -torch.nn.functional.cross_entropy(logits, case.labels, reduction="none")
    gradients = [case.gradients(x, upstream) for x in (case.logprobs(), plain)]
    for ours, theirs, right in zip(*gradients, case.exact_gradients(upstream), strict=True):
        assert relative_error(ours, right) < relative_error(theirs, right)
