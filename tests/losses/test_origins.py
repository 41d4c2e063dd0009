"""A loss counts what its `TokenStats` scored, and cuts the sequences where they were cut."""

import dataclasses
import io
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from tests.losses.cases import CALLS, LOSSES, Data, each

WAYS = {
    "shift": {"shift": True},
    "mask": {"mask": torch.arange(12).view(2, 6) % 5 > 0},
    "ignore_index": {"ignore_index": 3},
    "packed": {"cu_seqlens": torch.tensor([0, 2, 6, 9, 12])},
    "packed_and_shifted": {"cu_seqlens": torch.tensor([0, 2, 6, 9, 12]), "shift": True},
}
LABELS = torch.arange(12).view(2, 6) % 7


@pytest.fixture
def logits():
    return (3 * torch.randn(2, 6, 7)).requires_grad_()


@each(CALLS | {"ipo": LOSSES["dpo-ipo"]}, lambda loss: "use_weighting" not in loss.options)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("score", [fa.token_logprobs, partial(fa.token_stats, outputs=())])
def test_the_loss_is_that_of_the_logits(logits, loss, way, repeated, score):
    again = {k: v.clone() if torch.is_tensor(v) else v for k, v in way.items()} if repeated else {}
    gains = torch.randn(4 if "cu_seqlens" in way else 2)
    data = dataclasses.replace(Data.draw((2, 6))[0], labels=LABELS, gains=gains)
    found = loss(score(logits, LABELS, **way), -data.weights, data, **again)
    expected = loss(logits, -data.weights, data, **way)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.loss, logits) for x in (found, expected)))


def test_it_compiles_whole(logits):
    def loss(logits):
        return fa.simpo_loss(
            fa.token_logprobs(logits, LABELS, **WAYS["packed_and_shifted"]), LABELS
        )

    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    assert_close(compiled(logits), fa.simpo_loss(logits, LABELS, **WAYS["packed_and_shifted"]))


@pytest.mark.parametrize(
    ("made", "used", "message"),
    [
        (WAYS["packed"], {"cu_seqlens": torch.tensor([0, 3, 6, 9, 12])}, "other sequence bound"),
        ({"shift": True}, {"shift": False}, "made with shift=True"),
        ({}, {"shift": True}, "made with shift=False"),
    ],
)
def test_a_conflict_is_an_error(logits, made, used, message):
    with pytest.raises(ValueError, match=message):
        fa.sft_loss(fa.token_stats(logits, LABELS, **made), LABELS, **used)


@pytest.mark.parametrize("way", ["shift", "mask"])
def test_a_reference_must_cover_the_live_tokens(logits, way):
    reference = fa.token_stats(logits.detach(), LABELS, **WAYS[way])
    with pytest.raises(ValueError, match="reference holds no log-prob for some tokens"):
        fa.dpo_loss(logits, LABELS, reference)
    with pytest.raises(ValueError, match="old_logprobs holds no log-prob for some tokens"):
        fa.grpo_loss(logits, LABELS, torch.ones(2), old_logprobs=reference)
    torch.compiler.reset()  # other tests may have used up this function's compiles
    compiled = torch.compile(fa.dpo_loss, fullgraph=True, backend="eager")
    assert compiled(logits, LABELS, reference).loss.isnan()


@pytest.mark.filterwarnings("error")
def test_what_is_no_conflict(logits):
    stats = fa.token_stats(logits, LABELS, shift=True)
    narrower = {"shift": True, "mask": LABELS > 2}
    assert_close(fa.sft_loss(stats, LABELS, **narrower), fa.sft_loss(logits, LABELS, **narrower))
    packed = WAYS["packed_and_shifted"]
    assert_close(fa.sft_loss(stats, LABELS, **packed), fa.sft_loss(logits, LABELS, **packed))
    assert_close(
        fa.sft_loss(fa.TokenStats(**vars(stats)), LABELS, shift=True), fa.sft_loss(stats, LABELS)
    )
    half = dataclasses.replace(stats, logprobs=stats.logprobs[:1])
    assert_close(*(fa.sft_loss(x, LABELS[:1], shift=True) for x in (half, logits[:1])))


def test_a_shift_that_may_have_been_forgotten(logits):
    prompted = LABELS.index_fill(1, torch.tensor(0), -100)
    with pytest.raises(ValueError, match="made with shift=False"):
        fa.sft_loss(fa.token_stats(logits, prompted), prompted, shift=True)
    shifted = fa.token_logprobs(logits, LABELS, shift=True)
    assert fa.dpo_loss(shifted, LABELS, logits).loss.item() == pytest.approx(math.log(2))
    with pytest.raises(ValueError, match="Pass shift=True, or shift=False"):
        fa.sft_loss(shifted.clone(), LABELS)
    assert fa.sft_loss(shifted.clone(), LABELS, shift=False).metrics["num_tokens"] == 12


def test_saved_statistics_keep_their_origin(logits):
    file = io.BytesIO()
    torch.save(fa.token_stats(logits.detach(), LABELS, shift=True), file)
    with torch.serialization.safe_globals([fa.TokenStats]):
        stats = torch.load(io.BytesIO(file.getvalue()))
    assert fa.sft_loss(stats, LABELS).metrics["num_tokens"] == 10
