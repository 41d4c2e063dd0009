"""The training study scores the right tokens."""

import torch

from benchmarks import noise_training
from tests.integrations.models import tiny_model


def test_replies_that_share_a_row_score_as_they_do_alone():
    model = tiny_model(num_hidden_layers=2)
    example = noise_training.Example([3, 4, 5], [[6, 7], [8, 9, 10, 11], [12]], [0, 1], [1, 2])
    for row, reply in zip(noise_training.logprobs(model, example), example.replies, strict=True):
        logits = model(torch.tensor([example.prompt + reply])).logits[0, 2:-1]
        alone = logits.log_softmax(-1)[range(len(reply)), reply]
        torch.testing.assert_close(row[: len(reply)], alone, atol=1e-4, rtol=0)
