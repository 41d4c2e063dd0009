from argparse import Namespace

import pytest
import torch
import transformers

import train_ppo
from plumbing import models
from plumbing.samples import Sample
from plumbing.tokens import Encoder

from .runs import small_run


def test_a_token_s_value_does_not_see_that_token(tiny_model, pairs_file):
    args = train_ppo.parse(small_run(tiny_model, pairs_file))
    encoder = Encoder(args)
    policy = models.Policy(args, encoder, value_head=True)
    torch.nn.init.normal_(policy.value_head.weight)
    one, other = policy([encoder.encode(Sample("Q", text)) for text in ("ab", "ac")]).values
    assert torch.isclose(one, other).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("installed", "precision", "expected"),
    [(True, "bf16", "flash_attention_2"), (True, "fp32", None), (False, "bf16", None)],
)
def test_flash_attention_is_asked_for_where_it_can_run(monkeypatch, installed, precision, expected):
    monkeypatch.setattr(transformers.utils, "is_flash_attn_2_available", lambda: installed)
    assert models.attention(Namespace(precision=precision)) == expected
