"""The GRPO loop that is there to be copied."""

import runpy

import torch

from .runs import EXAMPLES


def test_only_replies_are_scored_and_the_better_ones_get_likelier(tiny_model, tmp_path):
    source = (EXAMPLES / "simple_grpo.py").read_text()
    for old, new in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model,
        "= 16, 16, 20": "= 1, 16, 60",
        # A random model never answers rightly.
        'reply.rstrip(".").endswith(f" {answer}")': "len(reply) % 2",
    }.items():
        assert old in source
        source = source.replace(old, new)
    (script := tmp_path / "simple_grpo.py").write_text(source)
    names = runpy.run_path(str(script))

    ids, labels, start = names["ids"], names["labels"], names["start"]
    lengths = [[*row, 0].index(0) + 1 for row in ids[:, start:].tolist()]  # 0 is the stop token
    assert min(lengths) < 60
    for row, kept, length in zip(ids, labels, lengths, strict=True):
        assert torch.equal(kept[kept != -100], row[start : start + length])
    gains = names["hf"].token_logprobs(names["model"], ids, labels) - names["logprobs"]
    gains, better = gains.sum(1) / (labels != -100).sum(1), names["rewards"][0] > 0
    assert gains[better].mean() > gains[~better].mean()
