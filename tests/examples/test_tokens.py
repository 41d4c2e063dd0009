import shutil
from argparse import Namespace
from functools import partial

import pytest
import torch
import transformers

from plumbing.samples import BadRow, LeftOut, Plain, Sample
from plumbing.tokens import Encoder, collate, completion_mask, count_tokens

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
        ("Q", "ABC", {"max_completion_tokens": 2}, (CHAT, "AB")),
        (Plain("<s>long"), "A", {"max_prompt_tokens": 3}, ("<s>ng", "A</s>")),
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


def with_template(tmp_path, tiny_model, template, **options):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tiny_model}/{name}", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    return encoder_for(str(tmp_path), **options)


def template(body="m.content", end="</s>", cue=""):
    return (
        "{% for m in messages %}{{ '<s>' + m.role + '\n' + " + body + f" + '{end}' }}}}"
        "{% endfor %}{{ '<s>assistant\n" + cue + "' if add_generation_prompt }}"
    )


LAST_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "{{ '[' + (messages[0].content if loop.last else '') + m.content + ']' }}"
    "{% else %}{{ ' ' + m.content + '</s>' }}{% endif %}{% endfor %}"
)
OPEN = "<s>user\nQ</s><s>assistant\n"
THOUGHT = "<think>T</think>A"


@pytest.mark.parametrize(
    ("source", "prompt", "reply", "expected"),
    [
        (template("m.content.split('</think>')[-1]"), "Q", THOUGHT, (OPEN, THOUGHT + "</s>")),
        (template(cue="(no thought)"), "Q", "A", (OPEN + "(no thought)", "A</s>")),
        (template(cue="<think>"), "Q", THOUGHT, (OPEN + "<think>", "T</think>A</s>")),
        (LAST_SYSTEM, [turn("system", "S"), user("Q")], "A", ("[SQ]", " A</s>")),
        (template(end="\n"), "Q", "A", ("<s>user\nQ\n<s>assistant\n", "A</s>")),
        (template(end="<unk>"), "Q", "A", ("<s>user\nQ<unk><s>assistant\n", "A<unk>")),
    ],
)
def test_templates_that_trl_does_not_know(tmp_path, tiny_model, source, prompt, reply, expected):
    encoder = with_template(tmp_path, tiny_model, source)
    assert texts(encoder, prompt, reply) == expected
    assert encoder.encode(Sample(prompt, reply)).completion_ids[-1] in encoder.stop_ids


def test_a_template_that_rejects_an_empty_reply(tmp_path, tiny_model):
    source = template("(m.content or raise_exception('empty'))")
    encoder = with_template(tmp_path, tiny_model, source)
    assert encoder.tokenizer.decode(encoder.encode_prompt(Sample("Q")).prompt_ids) == OPEN
    with pytest.raises(BadRow, match="rejects it: empty"):
        encoder.encode(Sample("Q", ""))
    assert texts(encoder_for(str(tmp_path), whole=True), "Q", "") == (OPEN, "</s>")


@pytest.mark.parametrize("packed", [False, True])
def test_a_tools_turn_is_read_and_not_learned(tmp_path, tiny_model, packed):
    encoder = with_template(tmp_path, tiny_model, template())
    samples = [
        encoder.encode(Sample("Q", r)) for r in ([bot("A"), turn("tool", "T"), bot("B")], "C")
    ]
    decode, batch = encoder.tokenizer.decode, encoder.collate(samples, packed, torch.device("cpu"))
    assert decode(samples[0].completion_ids) == "A</s><s>tool\nT</s><s>assistant\nB</s>"
    assert decode(batch.labels[batch.labels >= 0]) == "A</s>B</s>C</s>"
    assert decode(batch.completions(batch.labels)[completion_mask(samples)]) == "A</s>B</s>C</s>"
    assert count_tokens(samples) == 6
    spread = batch.spread([torch.tensor(s.completion_ids)[:, None] for s in samples], -1)[..., 0]
    assert spread[batch.labels >= 0].equal(batch.labels[batch.labels >= 0])


def test_nothing_is_dropped_without_a_word(tiny_model):
    encoder = encoder_for(tiny_model)
    with pytest.raises(BadRow, match="drops the tool calls"):
        encoder.encode(Sample("Q", [CALL]))
    for sample, lost in [
        (Sample("Q", "A", tools=TOOLS), "drops the tools"),
        (Sample(Plain("Q"), "A", tools=TOOLS), "tools need a chat template"),
        (Sample([user("Q"), CALL, user("Q")], "A"), "drops tool calls"),
        (Sample("Q", [bot("A", reasoning_content="R")]), "reasoning_content"),
    ]:
        with pytest.warns(UserWarning, match=lost):
            encoder.encode(sample)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("0123456789abcdefghijklmnopqrstuvwxyz", "<s>user\njklmnopqrstuvwxyz</s>\n<s>assistant\n"),
        ([user("old"), bot("older"), user("Q")], CHAT),
        (
            [turn("system", "S"), user("0123456789")],
            "<s>system\nS</s>\n<s>user\n456789</s>\n<s>assistant\n",
        ),
        (CHAT.replace("Q", "x" * 50 + "Q"), CHAT.replace("Q", "x" * 16 + "Q")),
    ],
)
def test_a_long_prompt_keeps_its_frame(tiny_model, prompt, expected):
    encoder = encoder_for(tiny_model, max_prompt_tokens=36)
    assert texts(encoder, prompt, "A") == (expected, "A</s>")
    assert encoder.shortened == 2


def test_a_limit_that_the_template_alone_fills(tiny_model):
    with pytest.raises(BadRow, match="alone fill --max-prompt-tokens"):
        encoder_for(tiny_model, max_prompt_tokens=3).encode(Sample("Q", "A"))


def test_sides_that_encode_alike_are_left_out(tiny_model):
    encoder = encoder_for(tiny_model, max_completion_tokens=3)

    def check(*sides):
        encoder.check_pair(*(encoder.encode(Sample("Q", side)) for side in sides))

    check("abc", "abd")
    with pytest.raises(LeftOut, match="only after --max-completion-tokens"):
        check("abcd", "abce")
    with pytest.raises(LeftOut, match="template or tokenizer"):
        check("é", "è")


@pytest.mark.parametrize("pad", [None, 0, 2])
def test_a_reward_model_reads_its_own_input(tmp_path, pad):
    name = save_tiny_model(tmp_path, template=template(), pad_token_id=pad)
    limits = Namespace(max_prompt_tokens=20, max_completion_tokens=2, plain_text=False)
    encoder = Encoder(limits, name, whole=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    talks = [[user("Why so?"), bot(reply)] for reply in ("No", "Because")]
    render = partial(encoder.tokenizer.apply_chat_template, return_tensors="pt")
    own = torch.cat([model(**render(talk)).logits for talk in talks])

    model.config.pad_token_id = encoder.pad_id
    samples = [encoder.encode(Sample(talk[:1], talk[1:])) for talk in talks]
    torch.testing.assert_close(model(**encoder.collate(samples, False, "cpu").inputs).logits, own)
    with pytest.warns(UserWarning, match="reads 2048 tokens"):
        assert encoder.encode(Sample("Q" * 3000, "A" * 3000)).length == 2048


def test_a_real_models_ids_are_its_templates():
    encoder = encoder_for("HuggingFaceTB/SmolLM2-135M-Instruct")
    talk = [user("What is 2 + 2?"), bot("It is 4.")]
    sample = encoder.encode(Sample(talk[:1], talk[1:]))
    own = encoder.tokenizer.apply_chat_template(talk, return_dict=False)
    assert sample.prompt_ids + sample.completion_ids == own[:-1]
    assert encoder.tokenizer.decode(sample.completion_ids) == "It is 4.<|im_end|>"
