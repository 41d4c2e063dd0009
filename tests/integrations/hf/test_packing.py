import pytest
import torch
from torch.testing import assert_close

from fastalign.integrations import hf
from tests.integrations.models import (
    assert_matches_forward,
    assert_same_gradients,
    batch,
    gradients,
    own_logprobs,
    tiny_model,
    uneven_sum,
    with_lora,
)

LENGTHS = [7, 2, 1, 4]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
TOKENS = batch(rows=1, length=sum(LENGTHS))["input_ids"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "cohere", "mixtral", "lora"])
def test_packed_equals_each_sequence_alone(family, attention):
    model = with_lora(tiny_model()) if family == "lora" else tiny_model(family)
    model.set_attn_implementation(attention)
    got = hf.token_logprobs(model, TOKENS, TOKENS, position_ids=POSITIONS)
    expected = torch.cat([own_logprobs(model, ids, ids) for ids in TOKENS.split(LENGTHS, 1)], 1)
    assert_close(got.double(), expected, atol=2e-5, rtol=0)
    assert_same_gradients(gradients(model, uneven_sum(got)), gradients(model, uneven_sum(expected)))


@pytest.mark.parametrize("family", ["mamba", "recurrent_gemma"])
def test_a_model_that_mixes_packed_sequences_is_refused(family):
    model = tiny_model(family)
    with pytest.raises(ValueError, match="lets a packed sequence see the one before it"):
        hf.token_logprobs(model, TOKENS, TOKENS, position_ids=POSITIONS)
    unpacked = torch.arange(TOKENS.shape[1])[None]
    assert_matches_forward(model, {"input_ids": TOKENS, "labels": TOKENS, "position_ids": unpacked})


def test_an_attention_mask_would_join_the_sequences():
    mask = torch.ones_like(TOKENS)
    with pytest.raises(ValueError, match="Drop the attention_mask"):
        hf.token_logprobs(tiny_model(), TOKENS, TOKENS, position_ids=POSITIONS, attention_mask=mask)


@pytest.mark.parametrize("filler", [0, 1])
def test_padding_on_both_sides_is_not_packing(filler):
    inputs = batch()
    mask = inputs["attention_mask"]
    mask[1, :2] = 0
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)
    assert_matches_forward(tiny_model(), inputs | {"position_ids": positions})


def test_positions_of_another_shape():
    with pytest.raises(
        ValueError, match=r"position_ids have shape \(1, 13\), but labels \(1, 14\)"
    ):
        hf.token_logprobs(tiny_model(), TOKENS, TOKENS, position_ids=POSITIONS[:, 1:])
