"""The GPU host code on fake tensors: what it launches, what it waits for and what it compiles."""

import contextlib
from unittest import mock

import pytest
import torch

import fastalign as fa
from fastalign.backends import gpu
from fastalign.backends.choices import PIN
from tests.backends.triton.stand_in import on_card, stand_in_card, train_head

aten = torch.ops.aten
VOCABULARY, SIZE = 50_257, 4096


@pytest.fixture
def card():
    with stand_in_card("sm_90") as record:
        yield record


def dpo(batch, length, **options):
    policy = on_card(batch, length, VOCABULARY, trains=True)
    labels = on_card(batch, length, dtype=torch.long)
    reference = on_card(batch, length, VOCABULARY)
    return fa.dpo_loss(policy, labels, reference, backend="triton", **options).loss


def train_shortlist(card, runs, kept):
    """A step with runs of that many tokens, each of which keeps the same `kept` columns."""
    count = sum(runs)
    summed = max(count, 4096)
    sizes = [min(max(kept - first, 0), summed) for first in range(0, VOCABULARY, summed)]
    sizes = [size for size in sizes for _ in range(1 + len(runs))]
    card.answers += [[count, 0, 0], [count, 1, 0, *runs, *sizes]]
    head = on_card(VOCABULARY, SIZE, trains=True), on_card(VOCABULARY, trains=True)
    logits = fa.LazyLogits(on_card(1, count, SIZE, trains=True), *head, grad_noise=0.01)
    logprobs = fa.token_logprobs(logits, on_card(1, count, dtype=torch.long), backend="triton")
    forward_syncs = card.syncs
    logprobs.sum().backward()
    assert fa.kept_share() == pytest.approx(kept / VOCABULARY)
    return forward_syncs


def products(card):
    """The operands of each call to BLAS."""
    matmuls = (aten.mm, aten.addmm, aten.addmm_)
    return [tensors for function, tensors in card.operations if function.overloadpacket in matmuls]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"shift": True, "inplace_backward": True, "mask": on_card(4, 9, dtype=torch.bool)},
        lambda: {"beta": fa.DynamicBeta(on_card(2)), "normalizer": on_card()},
        lambda: {"cu_seqlens": on_card(7, dtype=torch.int32), "temperature": on_card(6)},
    ],
    ids=["plain", "shifted", "dynamic_beta", "packed"],
)
def test_dpo_from_logits_takes_three_launches_and_one(card, options):
    loss = dpo(4, 9, **options())
    assert card.names == ["score_logits", "score_logits", "finish_pairs"]
    loss.backward()
    assert card.names[3:] == ["differentiate_logits"]
    assert card.syncs == 0


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (fa.grpo_loss, {}),
        (fa.ppo_loss, {"dual_clip": 3.0}),
        (fa.is_reshape_loss, {"gamma": "adaptive", "max_weight_quantile": 0.9}),
    ],
    ids=["grpo", "ppo", "is_reshape"],
)
def test_policy_losses_from_logits_take_two_launches_and_one(card, loss, options):
    logits, labels = on_card(4, 9, VOCABULARY, trains=True), on_card(4, 9, dtype=torch.long)
    old, advantages = on_card(4, 9, dtype=torch.float32), on_card(4)
    loss(logits, labels, advantages, old_logprobs=old, backend="triton", **options).loss.backward()
    assert card.names == ["score_logits", "finish_sequences", "differentiate_logits"]
    assert card.syncs == 0


def test_dpo_from_hidden_states_syncs_once_each_way(card):
    policy = fa.LazyLogits(on_card(4, 9, SIZE, trains=True), on_card(VOCABULARY, SIZE, trains=True))
    reference = fa.LazyLogits(on_card(4, 9, SIZE), on_card(VOCABULARY, SIZE))
    card.answers += [[30, 0, 0], [30, 30]]
    loss, _ = fa.dpo_loss(policy, on_card(4, 9, dtype=torch.long), reference, backend="triton")
    assert card.syncs == 1
    loss.backward()
    assert card.syncs == 2


@pytest.mark.parametrize(
    ("count", "frozen", "slabs", "recomputes", "blas_calls"),
    [
        (SIZE, False, 2, 0, 2),
        (SIZE + 1, False, 2, 1, 2),
        (2**16, False, 7, 1, 2),
        (3 * 4096, True, 3 * 2, 0, 1),
    ],
    ids=["cached", "beyond_the_cache", "large_batch", "frozen"],
)
def test_matmuls_for_each_slab(card, count, frozen, slabs, recomputes, blas_calls):
    train_head(card, count, SIZE, VOCABULARY, frozen=frozen)
    for name in ("measure_tiles", "fold_tiles", "rescale_cache"):
        assert card.names.count(name) == slabs
    assert card.names.count("recompute_tiles") == recomputes * slabs
    assert len(products(card)) == blas_calls * slabs


@pytest.mark.parametrize("frozen", [False, True])
def test_blas_gets_aligned_operands_for_an_odd_batch_and_vocabulary(card, frozen):
    train_head(card, 1001, SIZE, VOCABULARY, frozen=frozen)
    for matrix in (matrix for operands in products(card) for matrix in operands):
        dense = matrix.stride().index(1)
        sizes = (matrix.shape[dense], matrix.stride(1 - dense), matrix.storage_offset())
        assert all(size * matrix.itemsize % 16 == 0 for size in sizes)


def test_blas_gets_one_shape_in_the_forward_of_any_batch(card, monkeypatch):
    """It picks its algorithm, and so a token's bits, by the shapes, the strides and the types."""
    monkeypatch.setenv(PIN, "vendor")
    for count, options in [(1, {}), (513, {"cache_bytes": 2**40}), (9001, {"grad_noise": 0.01})]:
        card.answers.append([count, 0, 0])
        head = on_card(VOCABULARY, SIZE, trains=True)
        logits = fa.LazyLogits(on_card(count, SIZE, trains=True), head, **options)
        fa.token_logprobs(logits, on_card(count, dtype=torch.long), backend="triton")
    calls = products(card)
    assert len({tuple((x.shape, x.stride(), x.dtype) for x in call) for call in calls}) == 1
    assert all(x.storage_offset() * x.itemsize % 256 == 0 for call in calls for x in call)


@pytest.mark.parametrize("way", ["128x256", "vendor"])
def test_a_new_batch_size_or_length_compiles_nothing(card, way, monkeypatch):
    monkeypatch.setenv(PIN, way)
    dpo(4, 32).backward()
    train_head(card, 64, SIZE, VOCABULARY)
    compiled = set(card.compiled)
    for batch, length in [(2, 1), (6, 17), (16, 16), (8, 2048)]:
        dpo(batch, length).backward()
        train_head(card, batch * length // 2, SIZE, VOCABULARY)
    assert card.compiled == compiled


@pytest.mark.parametrize(("runs", "slabs"), [([1001], 2), ([4096, 4096, 7], 4)])
def test_a_shortlist_syncs_once_each_way_and_copies_nothing_from_the_host(card, runs, slabs):
    assert train_shortlist(card, runs, 3001) == 1
    assert card.syncs == 2
    assert not any(x.is_cpu and x.ndim for _, tensors in card.operations for x in tensors)
    forward = ["measure_tiles", "fold_tiles"] * slabs + ["finish_moments"]
    assert card.names == forward + ["recompute_tiles"] * len(runs)


def test_a_shortlist_of_any_size_runs_the_exact_machine_code(card):
    train_head(card, 64, SIZE, VOCABULARY, bias=on_card(VOCABULARY))
    compiled = set(card.compiled)
    for runs, kept in [([1], 1), ([64], 16), ([4096, 17], 4118), ([4096, 4096, 1], 1001)]:
        train_shortlist(card, runs, kept)
    assert card.compiled == compiled


def test_one_machine_code_gives_every_log_prob_of_a_head(card):
    """Two compilations might sum in different orders, which no run on a CPU would show."""
    train_head(card, 100, SIZE, VOCABULARY)
    train_head(card, 7, SIZE, VOCABULARY, frozen=True)
    train_head(card, 9, SIZE, VOCABULARY, cache_bytes=2**40)
    card.answers.append([1, 0, 0])
    logits = fa.LazyLogits(on_card(1, SIZE), on_card(VOCABULARY, SIZE))
    fa.token_stats(logits, on_card(1, dtype=torch.long), temperature=0.5, backend="triton")
    names = [kernel.name for kernel in card.compiled]
    assert len(names) == len(set(names))


def test_every_launch_is_guarded_by_its_device(card):
    guarded = []

    @contextlib.contextmanager
    def guard(device):
        before = len(card.launches)
        yield
        assert device.type == "meta"
        guarded.extend(card.launches[before:])

    with mock.patch.object(gpu, "guard", guard):
        dpo(4, 9).backward()
        train_head(card, SIZE + 1, SIZE, 1000)
        train_head(card, 7, SIZE, VOCABULARY, frozen=True)
        logprobs, labels = on_card(4, 9, dtype=torch.float32), on_card(4, 9, dtype=torch.long)
        fa.grpo_loss(logprobs, labels, on_card(4), old_logprobs=logprobs, backend="triton")
    assert len(set(card.names)) == 10
    assert guarded == card.launches


def test_the_stand_in_notices_a_sync(card):
    for read in (torch.Tensor.item, torch.Tensor.cpu, lambda x: x.tolist(), bool):
        with pytest.raises(AssertionError, match="waits for the device"):
            read(on_card())
