"""The training study scores the right tokens."""

import pytest
import torch

from benchmarks import noise_training


def test_replies_that_share_a_row_score_as_they_do_alone():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    model = transformers.LlamaForCausalLM(config)
    example = noise_training.Example([3, 4, 5], [[6, 7], [8, 9, 10, 11], [12]], [0, 1], [1, 2])
    for row, reply in zip(noise_training.logprobs(model, example), example.replies, strict=True):
        logits = model(torch.tensor([example.prompt + reply])).logits[0, 2:-1]
        alone = logits.log_softmax(-1)[range(len(reply)), reply]
        torch.testing.assert_close(row[: len(reply)], alone, atol=1e-4, rtol=0)
