"""Supports, ids, the top K and the normalizer's outputs, through a model."""

import pytest
import torch
from torch.testing import assert_close

from fastalign.integrations import hf
from tests.integrations.divergences import own_distribution, where_live
from tests.integrations.models import (
    VOCAB,
    assert_same_gradients,
    batch,
    gradients,
    tiny_model,
    uneven_sum,
    with_lora,
)

MODELS = {
    "capped": lambda: tiny_model("gemma2"),
    "head lora": lambda: with_lora(tiny_model("phi"), target_modules=["q_proj", "lm_head"]),
}


def near(ids, *offsets):
    return (ids[..., None] + torch.tensor(offsets)) % VOCAB


def assert_same(model, got, expected, labels):
    expected = [where_live(x, labels) for x in expected]
    assert_close([x.double() for x in got], expected, atol=2e-5, rtol=0)
    losses = (sum(n * uneven_sum(x) for n, x in enumerate(xs, 1)) for xs in (got, expected))
    assert_same_gradients(*(gradients(model, loss) for loss in losses))


@pytest.mark.parametrize("name", MODELS)
def test_a_support_lines_up_with_the_labels(name):
    model, inputs = MODELS[name](), batch() | {"temperature": 0.8}
    support = near(inputs["input_ids"], 0, 5, 31)
    expected = own_distribution(model, **inputs).gather(-1, support).log_softmax(-1)[..., 0]
    got = hf.token_logprobs(model, support=support, share_prefixes=name == "capped", **inputs)
    assert_same(model, [got], [expected], inputs["labels"])


@pytest.mark.parametrize("name", MODELS)
def test_the_other_fields(name):
    model, inputs = MODELS[name](), batch()
    labels, ids = inputs["labels"], near(inputs["input_ids"], 3, 40)
    outputs = ("logsumexp", "mean_logprobs")
    stats = hf.token_stats(model, outputs=outputs, ids=ids, return_top_k=3, **inputs)
    logits = model(inputs["input_ids"], inputs["attention_mask"]).logits.double().roll(1, 1)
    own = logits.log_softmax(-1)
    got = stats.logsumexp, stats.mean_logprobs, stats.id_logprobs
    assert_same(model, got, [logits.logsumexp(-1), own.mean(-1), own.gather(-1, ids)], labels)
    top = own.topk(3)
    assert_close(stats.top_k.logprobs.double(), where_live(top.values, labels), atol=2e-5, rtol=0)
    assert torch.equal(stats.top_k.ids + 1, where_live(top.indices + 1, labels))
