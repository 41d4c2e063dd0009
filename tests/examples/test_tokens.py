from argparse import Namespace

import pytest
import torch

from plumbing.samples import Plain, Sample
from plumbing.tokens import Encoder, collate

from .conftest import save_tiny_model


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def user(content):
    return turn("user", content)


def bot(content, **fields):
    return turn("assistant", content, **fields)


FUNCTION = {"name": "ownF", "arguments": {"x": "ownX"}}
CALL = bot("", tool_calls=[{"type": "function", "id": "call12345", "function": FUNCTION}])
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "givenX"}}}
SCHEMA = {"name": "ownF", "description": "givenD", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]


def encoder_for(model, whole=False, **options):
    defaults = {"max_prompt_tokens": 99, "max_completion_tokens": 99, "plain_text": False}
    return Encoder(Namespace(model=model, **defaults | options), whole=whole)


def texts(encoder, prompt, completion):
    sample = encoder.encode(Sample(prompt, completion))
    assert encoder.encode_prompt(sample).prompt_ids == sample.prompt_ids or not prompt
    return tuple(map(encoder.tokenizer.decode, (sample.prompt_ids, sample.completion_ids)))


CHAT = "<s>user\nQ</s>\n<s>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "completion", "options", "expected"),
    [
        ("Q", "A", {}, (CHAT, "A</s>")),
        ([user("Q")], [bot("A")], {}, (CHAT, "A</s>")),
        (CHAT, "A</s>\n", {}, (CHAT, "A</s>")),
        ("Q", "", {}, (CHAT, "</s>")),
        ("Q", "A", {"whole": True}, (CHAT, "A</s>\n")),
        ("Q", " A", {"plain_text": True}, ("Q", " A</s>")),
        (Plain("Q"), " A", {}, ("Q", " A</s>")),
        (Plain(), "Once", {}, ("O", "nce</s>")),
        ("Q", "ABC", {"max_prompt_tokens": 3, "max_completion_tokens": 2}, ("nt\n", "AB")),
    ],
)
def test_only_the_completion_is_learned(tiny_model, prompt, completion, options, expected):
    assert texts(encoder_for(tiny_model, **options), prompt, completion) == expected


def test_a_model_without_a_chat_template(tmp_path):
    encoder = encoder_for(save_tiny_model(tmp_path, template=None))
    assert texts(encoder, "Q", " A") == ("Q", " A</s>")
    assert texts(encoder, [user("Q")], "A") == ("<s>User:\nQ\n\nAssistant:\n", "A</s>")


@pytest.mark.parametrize(
    ("packed", "labels"),
    [(False, [[-100, -100, 3, -100], [-100, 5, 6, 0]]), (True, [[-100, -100, 3, -100, 5, 6, 0]])],
)
def test_collate(packed, labels):
    samples = [
        Sample("", prompt_ids=[1, 2], completion_ids=[3]),
        Sample("", prompt_ids=[4], completion_ids=[5, 6, 0]),
    ]
    batch = collate(samples, 0, packed, torch.device("cpu"))
    assert batch.labels.tolist() == labels
    assert batch.completions(batch.labels, fill=-100).tolist() == [[3, -100, -100], [5, 6, 0]]
    before = batch.completions(batch.inputs["input_ids"], offset=-1)
    assert before.tolist() == [[2, 0, 0], [4, 5, 6]]
    assert batch.real.sum() == 7
