import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import fastalign
from fastalign.integrations import hf
from fastalign.integrations.hf.packing import find_packing
from tests.integrations import models
from tests.integrations.models import assert_matches_forward, batch, own_logprobs, tiny_model

LENGTHS = [7, 2, 1, 4]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
TOKENS = batch(rows=1, length=sum(LENGTHS))["input_ids"]
OWNER = (POSITIONS == 0).cumsum(1)
BLOCKS = (OWNER.T == OWNER).tril()[None, None]
ADDITIVE = torch.where(BLOCKS, 0, torch.finfo().min)
MIXES = "lets a packed sequence see the one before it"


def assert_each_as_alone(model, **boundaries):
    expected = torch.cat([own_logprobs(model, ids, ids) for ids in TOKENS.split(LENGTHS, 1)], 1)
    models.assert_same(model, hf.token_logprobs(model, TOKENS, TOKENS, **boundaries), expected)


def assert_refused(model, cause=MIXES, tokens=TOKENS, **boundaries):
    with pytest.raises(ValueError, match=cause):
        hf.token_logprobs(model, tokens, tokens, **boundaries)


def assert_is_one_sequence(model, tokens=TOKENS, **boundaries):
    assert_matches_forward(model, {"input_ids": tokens, "labels": tokens, **boundaries})


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "cohere", "mixtral", "lora"])
def test_packed_equals_each_sequence_alone(family, attention):
    model = models.with_lora(tiny_model()) if family == "lora" else tiny_model(family)
    model.set_attn_implementation(attention)
    assert_each_as_alone(model, position_ids=POSITIONS)


@pytest.mark.parametrize("family", ["mamba", "recurrent_gemma"])
def test_a_model_that_mixes_packed_sequences_is_refused(family):
    assert_refused(model := tiny_model(family), position_ids=POSITIONS)
    assert_is_one_sequence(model, position_ids=torch.arange(TOKENS.shape[1])[None])
    # Unmasked padding at a row's end needs no separation.
    mask = (inputs := batch()).pop("attention_mask")
    assert_matches_forward(model, inputs | {"position_ids": torch.arange(9) * mask})


def test_masks_that_would_join_the_sequences():
    model, causal = tiny_model(), torch.ones_like(BLOCKS).tril()
    for mask, cause in ((TOKENS > 0, "Drop the attention_mask"), (causal, "block-diagonal")):
        assert_refused(model, cause, position_ids=POSITIONS, attention_mask=mask)
    assert_is_one_sequence(tiny_model("falcon_h1"), attention_mask=causal)


def test_boundaries_that_the_model_ignores():
    for stated in ({"seq_idx": OWNER.int()}, {"cu_seq_lens_q": torch.tensor([0, 7, 9, 10, 14])}):
        assert_refused(tiny_model(), f"{MIXES}.*position_ids that restart", **stated)


def test_a_tree_mask_is_refused_and_not_scored_as_0():
    mask, positions = torch.ones(1, 1, 12, 12).tril().bool(), torch.tensor([[*range(9), 6, 7, 8]])
    mask[..., 9:, 6:9] = False
    assert_refused(
        tiny_model(), "is a tree", TOKENS[:, :12], attention_mask=mask, position_ids=positions
    )


@pytest.mark.parametrize("filler", [None, 0, 1, 50])
def test_padding_on_either_side_or_in_the_middle_is_not_packing(filler):
    mask = torch.tensor([[1, 1, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1, 0]])
    positions, ids = mask.cumsum(1) - mask, TOKENS.view(2, 7)
    positions = positions if filler is None else positions.masked_fill(mask == 0, filler)
    inputs = {"input_ids": ids, "labels": ids.clone(), "attention_mask": mask}
    inputs["labels"][1, :3] = inputs["labels"][1, -1] = -100
    assert_matches_forward(tiny_model(), inputs | {"position_ids": positions})


@pytest.mark.parametrize("order", [1, -1])
def test_each_form_of_multimodal_positions_has_its_own_verdict(order):
    model = models.tiny_multimodal_rotary_model()
    for positions in [POSITIONS.expand(4, 1, -1), POSITIONS.expand(3, 1, -1), POSITIONS][::order]:
        if len(positions) == 4:
            assert_each_as_alone(model, position_ids=positions)
        else:
            assert_refused(model, rf"{MIXES}.*\[4, B, T\]", position_ids=positions)
    assert_each_as_alone(model, position_ids=POSITIONS.expand(3, 1, -1), attention_mask=BLOCKS)


def test_an_image_is_not_packing():
    # Two words, two frames of 2 × 2 patches at one time, and four words.
    frames = torch.tensor([[2, 2, 2, 2], [2, 2, 3, 3], [2, 3, 2, 3]]).repeat(1, 2)
    words = torch.tensor([0, 1, 4, 5, 6, 7]).expand(3, -1)
    positions = torch.cat([words[:, :2], frames, words[:, 2:]], 1)[:, None]
    assert_is_one_sequence(model := models.tiny_multimodal_rotary_model(), position_ids=positions)
    assert_refused(model, tokens=TOKENS.repeat(1, 2), position_ids=positions.repeat(1, 1, 2))


@pytest.mark.parametrize("positions", [POSITIONS, None], ids=["restarts", "no positions"])
@pytest.mark.parametrize("mask", [BLOCKS, ADDITIVE], ids=["bool", "additive"])
def test_a_block_diagonal_mask(mask, positions):
    assert_each_as_alone(tiny_model(), attention_mask=mask, position_ids=positions)
    assert_refused(tiny_model("falcon_h1"), attention_mask=mask, position_ids=positions)


def test_a_mask_for_each_kind_of_layer():
    masks = dict.fromkeys(["full_attention", "sliding_attention"], ADDITIVE)
    assert_each_as_alone(tiny_model("gemma2"), attention_mask=masks)


def test_separation_is_checked_again_after_a_hook():
    model = tiny_model()
    assert_each_as_alone(model, position_ids=POSITIONS)
    hook = model.model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with hook:
        assert_refused(model, position_ids=POSITIONS)
    assert_each_as_alone(model, position_ids=POSITIONS)


def test_a_loss_takes_the_boundaries_from_the_statistics():
    model, advantages = tiny_model(), torch.tensor([1.0, -2.0, 5.0, 0.5])
    stats = hf.token_stats(model, TOKENS, TOKENS, position_ids=POSITIONS)
    sums = torch.stack([own_logprobs(model, ids, ids).sum() for ids in TOKENS.split(LENGTHS, 1)])
    assert_close(fastalign.sft_loss(stats, TOKENS).loss, -sums.sum().float() / 10)
    stated = {"shift": True, "cu_seqlens": torch.tensor([0, 7, 9, 10, 14])}
    expected = fastalign.reinforce_loss(stats.logprobs, TOKENS, advantages, **stated).loss
    for common in ({}, stated):
        assert_close(fastalign.reinforce_loss(stats, TOKENS, advantages, **common).loss, expected)
    with pytest.raises(ValueError, match="other sequence boundaries"):
        fastalign.sft_loss(stats, TOKENS, cu_seqlens=torch.tensor([0, 3, 14]))


@pytest.mark.parametrize(
    ("positions", "live", "offsets"),
    [
        (["01230000", "01234501"], ["11110000", "11111100"], None),
        (["11101234"], ["00011111"], None),
        (["01201200", "00012012"], ["11111100", "00111111"], [0, 3, 8, 13, 16]),
        (["012000012"], ["111000111"], [0, 6, 9]),
        (["01201012"], ["11100111"], [0, 3, 5, 8]),
    ],
)
def test_padding_makes_no_sequence(positions, live, offsets):
    positions, live = (torch.tensor([[*map(int, row)] for row in x]) for x in (positions, live))
    ids = batch(*live.shape)["input_ids"]
    labels = ids.masked_fill(live == 0, -100)
    _, got, _ = hf.token_stats(tiny_model(), ids, labels, position_ids=positions)._origin
    assert (got if got is None else got.tolist()) == offsets


def test_a_flex_mask_must_keep_the_sequences_apart():
    ids, positions = batch(rows=2)["input_ids"], torch.arange(9).expand(2, -1) % 5
    owner = (positions == 0).cumsum(1)
    causal, apart = (
        {"position_ids": positions, "attention_mask": create_block_mask(rule, 2, None, 9, 9, "cpu")}
        for rule in (
            lambda b, h, q, k: k <= q,
            lambda b, h, q, k: (k <= q) & (owner[b, q] == owner[b, k]),
        )
    )
    assert_refused(tiny_model(), "BlockMask lets a sequence see", ids, **causal)
    assert find_packing(apart, ids).starts.nonzero().tolist() == [[0, 5], [1, 5]]
