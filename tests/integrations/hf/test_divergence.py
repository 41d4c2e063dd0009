"""`hf.token_divergence`, against the logits of both models' own forwards."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch.testing import assert_close

from fastalign.integrations import hf
from tests.budget import LONG
from tests.integrations import models
from tests.integrations.models import (
    IMAGE_TOKEN,
    MODELS,
    VOCAB,
    Operators,
    batch,
    divergence_of,
    own_distribution,
    own_divergence,
    tiny_model,
    tiny_teacher,
    with_lora,
)

assert_same = partial(models.assert_same, rtol=1e-5)


@pytest.mark.parametrize(
    ("student", "teacher", "options"),
    [
        ("tied", partial(tiny_teacher, "cohere"), {}),
        ("plain", partial(tiny_teacher, "gemma2"), {"kind": "reverse_kl", "temperature": 0.7}),
        ("biased", partial(tiny_teacher, "phi"), {"kind": "jsd", "jsd_weight": 0.2}),
        ("head lora", lambda: with_lora(tiny_teacher(), target_modules=["lm_head"]), {}),
        ("lora", lambda: peft.get_peft_model(tiny_teacher(), models.prompt_tuning()), {}),
    ],
)
def test_it_matches_the_forwards(student, teacher, options):
    model, teacher, inputs = MODELS[student](), teacher(), batch() | options
    got = hf.token_divergence(model, teacher=teacher, **inputs)
    assert_same(model, got, own_divergence(model, teacher, **inputs))
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_a_teacher_runs_without_dropout_and_keeps_each_module_s_mode():
    model, inputs = tiny_model(attention_dropout=0.3), batch()
    teacher = copy.deepcopy(model).train()
    teacher.model.norm.eval()
    modes = [module.training for module in teacher.modules()]
    assert hf.token_divergence(model, teacher=teacher, **inputs).abs().max() < 1e-6
    assert [module.training for module in teacher.modules()] == modes

    teacher.model.layers[0].forward = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        hf.token_divergence(model, teacher=teacher, **inputs)
    assert [module.training for module in teacher.modules()] == modes


def test_both_models_share_prefixes_and_neither_builds_logits_or_copies_its_head():
    model, teacher, inputs, lengths = tiny_model(), tiny_teacher(), batch(), []
    inputs["input_ids"][:, :3] = inputs["input_ids"][0, :3]
    hf.token_divergence(model, teacher=teacher, **inputs)
    with Operators() as seen:
        hf.token_divergence(model, teacher=teacher, **inputs).sum().backward()
    assert not seen.built_logits()
    (arguments,) = seen.arguments_of("divergence_fwd")
    addresses = {x.data_ptr() for x in arguments if isinstance(x, torch.Tensor)}
    assert teacher.lm_head.weight.data_ptr() in addresses
    for x in (model, teacher):
        x.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[:2]))
    got = hf.token_divergence(model, teacher=teacher, share_prefixes=True, **inputs)
    assert lengths.count((1, inputs["attention_mask"].sum() - 9)) == 2
    assert_same(model, got, own_divergence(model, teacher, **inputs))


def test_a_trimmed_or_padded_head_is_compared_over_the_shared_rows():
    model, teacher, inputs = tiny_model("inkling_text"), tiny_teacher(), batch()
    with pytest.warns(UserWarning, match="97 logits and the teacher 101"):
        got = hf.token_divergence(model, teacher=teacher, **inputs)
    assert_same(model, got, own_divergence(model, teacher, columns=97, **inputs))


def test_packed_sequences_are_compared_as_alone():
    model, teacher, ids = tiny_model(), tiny_teacher(), batch(rows=1)["input_ids"]
    alone = [own_divergence(model, teacher, input_ids=x, labels=x) for x in ids.split(5, 1)]
    run = partial(
        hf.token_divergence, model, ids, ids, teacher, position_ids=torch.arange(9)[None] % 5
    )
    assert_same(model, run(), torch.cat(alone, 1))
    with pytest.raises(ValueError, match="start at other positions"):
        run(teacher_kwargs={"position_ids": None})


def test_a_model_teaches_itself_from_other_inputs():
    model, inputs = with_lora(tiny_model()).eval(), batch()
    hinted = inputs["input_ids"].index_fill(1, torch.tensor([1]), 95)
    with model.disable_adapter():
        p = own_distribution(model, **inputs | {"input_ids": hinted})
    expected = divergence_of(own_distribution(model, **inputs), p, inputs["labels"])
    changes = {"input_ids": hinted, "adapter_names": ["__base__"] * 4}
    got = hf.token_divergence(model.train(), teacher=model, teacher_kwargs=changes, **inputs)
    assert_same(model, got, expected)


def test_images_reach_the_teacher():
    model, teacher, inputs = models.tiny_vision_model(), models.tiny_vision_model(), batch(rows=2)
    teacher.lm_head.weight.data *= 0.5
    inputs["input_ids"][:, :4] = IMAGE_TOKEN
    inputs["pixel_values"] = torch.randn(2, 3, 8, 8)
    got = hf.token_divergence(model, teacher=teacher, **inputs)
    assert_same(model, got, own_divergence(model, teacher, **inputs))


def test_the_students_embeddings_do_not():
    model, teacher, inputs = tiny_model(), tiny_model(seed=1), batch()
    expected, ids = own_divergence(model, teacher, **inputs), inputs.pop("input_ids")
    inputs |= {"inputs_embeds": model.get_input_embeddings()(ids), "teacher": teacher}
    with pytest.raises(ValueError, match="inputs_embeds mean nothing to the teacher"):
        hf.token_divergence(model, None, **inputs)
    got = hf.token_divergence(model, None, teacher_kwargs={"input_ids": ids}, **inputs)
    assert_same(model, got, expected)


def test_autocast_reaches_both_heads():
    model, teacher, inputs = tiny_model(), tiny_teacher(), batch()
    with torch.autocast("cpu", torch.bfloat16):
        got = hf.token_divergence(model, teacher=teacher, **inputs)
        sides = [
            hf.token_stats(x, **inputs).hidden.bfloat16().double()
            @ x.lm_head.weight.bfloat16().double().T
            for x in (model, teacher)
        ]
    expected = divergence_of(*(x.log_softmax(-1).roll(1, 1) for x in sides), inputs["labels"])
    assert_close(got.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("teaches", [True, False] if LONG else [True])
def test_inside_a_compiled_step(teaches):
    model, inputs = tiny_model("cohere"), batch() | ({"teacher": tiny_teacher()} if teaches else {})
    step = partial(hf.token_divergence if teaches else hf.token_logprobs, model, **inputs)
    expected = (own_divergence if teaches else models.own_logprobs)(model, **inputs)
    models.assert_compiles_once(model, partial(torch.compile, lambda: step()), expected)


@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
def test_a_stored_top_k_teaches(tail):
    model, teacher, inputs = (
        tiny_model("gemma2"),
        tiny_teacher("cohere"),
        batch() | {"temperature": 1.5},
    )
    with torch.no_grad():
        top = hf.token_stats(teacher, outputs=(), return_top_k=5, **inputs).top_k
    p, ids = own_distribution(teacher, **inputs).topk(5)
    sides = own_distribution(model, **inputs).gather(-1, ids), p
    if tail == "bucket":
        sides = (torch.cat([x, (1 - x.exp().sum(-1, keepdim=True)).log()], -1) for x in sides)
    expected = divergence_of(*(x.log_softmax(-1) for x in sides), inputs["labels"])
    assert_same(model, hf.token_divergence(model, teacher=top, tail=tail, **inputs), expected)
    with pytest.raises(ValueError, match="teacher_kwargs would be ignored"):
        hf.token_divergence(model, teacher=top, teacher_kwargs={}, **inputs)


@pytest.mark.parametrize(("size", "sign"), [(2000, "101 and 2000 logits"), (50, "teacher only 50")])
def test_another_tokenizer_is_named(size, sign):
    teacher = tiny_model(vocab_size=size)
    teacher.name_or_path = "other/model"
    with pytest.raises(ValueError, match=f"other/model have different tokenizers: .*{sign}"):
        hf.token_divergence(tiny_model(), teacher=teacher, **batch())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"teacher": torch.zeros(4, 9, VOCAB)}, TypeError, "causal LM or a TopK, got Tensor"),
        ({"kind": "kl"}, ValueError, "kind"),
        ({"jsd_weight": 0.1}, ValueError, "ignore jsd_weight"),
        ({"tail": "renormalize"}, ValueError, "tail"),
        ({"grad_noise": 0.01}, ValueError, "leave grad_noise out"),
        ({"teacher_kwargs": {"top_p": 0.9}}, TypeError, "declares top_p"),
        ({"teacher_kwargs": {"labels": None}}, TypeError, "cannot hold labels"),
        ({"teacher_kwargs": {"input_ids": torch.ones(4, 12).long()}}, ValueError, r"\(4, 12\)"),
    ],
)
def test_bad_arguments_are_refused_before_the_teacher_runs(options, error, message):
    teacher = tiny_teacher()
    teacher.register_forward_pre_hook(lambda *_: pytest.fail("the teacher ran"))
    with pytest.raises(error, match=message):
        hf.token_divergence(tiny_model(), **batch() | {"teacher": teacher} | options)
