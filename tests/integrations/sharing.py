"""Batches with prefixes to share, and the comparison with a model's own forward."""

import contextlib
from unittest import mock

import torch

from fastalign.integrations import hf
from fastalign.integrations.hf.sharing import tree
from tests.integrations.models import assert_same, own_logprobs


def padded(sequences, padding="right"):
    """A batch of (prompt, reply) lists, labelled on the replies."""
    prompts, replies = (max(len(pair[part]) for pair in sequences) for part in (0, 1))
    rows = []
    for prompt, reply in sequences:
        before, after = [0] * (prompts - len(prompt)), [0] * (replies - len(reply))
        labelled = [-token for token in reply]
        rows.append(
            {
                "right": prompt + labelled + before + after,
                "left": before + after + prompt + labelled,
                "both": before + prompt + labelled + after,
                "within": prompt[:2] + after + prompt[2:] + labelled + before,
            }[padding]
        )
    signed = torch.tensor(rows)
    labels = torch.where(signed < 0, -signed, -100)
    return {"input_ids": signed.abs(), "attention_mask": (signed != 0).long(), "labels": labels}


def forked_batch(padding="right", seed=0, scale=1):
    """Two groups. Replies begin alike, one occurs twice, and one also follows the other prompt."""
    generator = torch.Generator().manual_seed(seed)
    long, short, a, b, c = (
        torch.randint(3, 60, (scale * size,), generator=generator).tolist()
        for size in (7, 4, 6, 3, 4)
    )
    pairs = [(long, a), (short, c), (long, a[:2] + b), (long, b), (short, a), (short, c)]
    return padded(pairs, padding)


def packed(inputs):
    """The same sequences in one row."""
    real = inputs["attention_mask"].bool()
    return {name: x[real][None] for name, x in numbered(inputs).items() if name != "attention_mask"}


def numbered(inputs):
    """With positions that skip the padding."""
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


@contextlib.contextmanager
def attending(way):
    """Forces a way that the batch's size would otherwise choose."""
    costs = tree.Costs(10**9 if way == "joined" else 0, 0)
    pays = mock.patch.object(tree.Tree, "pays", return_value=way != "sequences")
    with pays, mock.patch.object(tree, "_CPU", costs):
        yield


def assert_shares_exactly(model, inputs, ways=("segments", "joined", "sequences")):
    for way in ways:
        expected = own_logprobs(model, **inputs)
        with attending(way):
            stats = hf.token_stats(model, **inputs, outputs=(), share_prefixes=True)
        assert stats.saved_share > 0
        assert_same(model, stats.logprobs, expected)
    return stats
