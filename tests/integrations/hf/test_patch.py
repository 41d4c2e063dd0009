"""`hf.patch(model)`, against the model's own `.loss` and a stock `Trainer`'s steps."""

import copy
import pickle
from functools import partial

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer, TrainingArguments

import fastalign as fa
from fastalign.integrations import hf
from tests.integrations import models
from tests.integrations.models import VOCAB, Operators, assert_same_gradients, gradients, tiny_model
from tests.integrations.sharing import forked_batch, packed
from tests.integrations.steps import ARGUMENTS, assert_same_training, train

BAMBA = {"mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
BAMBA |= {"num_hidden_layers": 2, "attn_layer_indices": [1], "z_loss_coefficient": 0.1}
MODELS = {
    "softcap": lambda: tiny_model("gemma2"),
    "experts": lambda: tiny_model("mixtral", output_router_logits=True),
    "z-loss": lambda: tiny_model("bamba", **BAMBA),
    "lora": lambda: models.with_lora(tiny_model("granite")),
}


ROWS = [
    dict(zip(inputs, row, strict=True))
    for inputs in (forked_batch(seed=seed) for seed in range(4))
    for row in zip(*inputs.values(), strict=True)
]


def assert_same_loss(stock, patched, inputs):
    expected = stock.train()(**inputs, use_cache=False).loss
    patched.train()(**inputs)
    with Operators() as seen:
        found = patched(**inputs).loss
    assert not seen.built_logits()
    assert_close(found, expected)
    assert_same_gradients(gradients(patched, found), gradients(stock, expected))


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_the_models_own(name):
    stock, patched, inputs = MODELS[name](), hf.patch(MODELS[name]()), forked_batch()
    labels = inputs["labels"]
    for more in (
        {},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": labels.roll(-2, 1), "num_items_in_batch": 7},
        {"labels": labels.where(labels != -100, 1), "ignore_index": 1},
    ):
        assert_same_loss(stock, patched, inputs | more)
    assert_same_loss(stock, patched, packed(inputs))


def test_a_model_that_computes_the_mean_itself_ignores_the_keywords_too():
    class Inline(LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids, **kwargs)
            if labels is not None:
                logits = output.logits[:, :-1].mT
                output.loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:])
            return output

    stock, model = tiny_model(), tiny_model()
    stock.__class__ = model.__class__ = Inline
    assert_same_loss(stock, hf.patch(model), forked_batch() | {"num_items_in_batch": 50})


def test_the_output_has_no_logits_and_can_be_passed_around():
    model, inputs = hf.patch(MODELS["experts"]()).train(), forked_batch()
    output = convert_to_fp32(model(**inputs))
    assert output[0] is output["loss"] is output.loss
    assert output.aux_loss > 0
    output["extra"] = torch.ones(())
    leaves, structure = tree_flatten(output)  # as DDP does to find unused parameters
    assert tree_unflatten(leaves, structure).keys() == output.keys()
    for read in (lambda: output.logits, lambda: output["logits"], lambda: output[1]):
        with pytest.raises((AttributeError, KeyError), match=r"after hf\.patch"):
            read()
    assert model(inputs["input_ids"]).logits.shape[-1] == VOCAB
    assert model(**inputs, return_dict=False)[2].shape[-1] == VOCAB
    assert model.eval()(**inputs).logits.shape[-1] == VOCAB


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("softcap", {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        ("experts", {"gradient_accumulation_steps": 2}),
        ("lora", {"label_smoothing_factor": 0.1}),
        ("lora", {"neftune_noise_alpha": 5}),
    ],
)
def test_a_trainer_takes_the_stock_steps_evaluates_and_resumes(name, options, tmp_path):
    def build(patch, folder):
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
        args = TrainingArguments(tmp_path / folder, **ARGUMENTS | options | saving)
        metrics = None if name == "experts" else lambda x: {"mean": x.predictions.mean()}
        return Trainer(patch(MODELS[name]()), args, train_dataset=ROWS, compute_metrics=metrics)

    ours = build(hf.patch, "ours")
    with Operators() as seen:
        got = train(ours)
    assert bool(seen.arguments_of("linear_logprobs_bwd")) != ("label_smoothing_factor" in options)
    assert_same_training(got, train(stock := build(lambda x: x, "stock")))
    found, expected = ours.evaluate(ROWS), stock.evaluate(ROWS)
    for key in {"eval_loss", "eval_mean"} & set(expected):
        assert found[key] == pytest.approx(expected[key], rel=1e-4)
    weights = []
    for patch, folder in ((hf.patch, "ours"), (lambda x: x, "stock")):
        (resumed := build(patch, "resumed")).train(str(tmp_path / folder / "checkpoint-1"))
        weights.append(resumed.model.state_dict())
    assert_close(*weights)


def test_generating_saving_copying_pickling_and_unpatching(tmp_path):
    stock, inputs = tiny_model().train(), forked_batch()
    model, names = copy.deepcopy(stock), set(vars(stock))
    assert hf.patch(hf.patch(model)) is model
    prompt = {"input_ids": inputs["input_ids"][:1, :5], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))
    model.save_pretrained(tmp_path)
    assert "fastalign" not in (tmp_path / "config.json").read_text()
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert_same_loss(stock, hf.patch(AutoModelForCausalLM.from_pretrained(tmp_path)), inputs)
    model.lm_head.weight.data.zero_()
    assert_same_loss(stock, twin, inputs)
    assert_close(loaded(**inputs).loss, stock(**inputs).loss)
    for each in (twin, model):
        hf.unpatch(each)
        assert set(vars(each)) == names
        assert each(**inputs).logits.shape[-1] == VOCAB
    with pytest.raises(RuntimeError, match="not patched"):
        hf.unpatch(model)


def test_unpatching_after_mixed_precision_has_wrapped_the_forward(tmp_path):
    model, args = hf.patch(tiny_model()), TrainingArguments(tmp_path, **ARGUMENTS | {"bf16": True})
    changes, _ = train(Trainer(model, args, train_dataset=ROWS))
    assert all(change.any() for change in changes.values())
    hf.unpatch(model)
    assert model.train()(**forked_batch()).logits.shape[-1] == VOCAB


def assert_refused(model, cause, **options):
    before = dict(vars(model))
    with pytest.raises(NotImplementedError, match=cause):
        hf.patch(model, **options)
    assert vars(model) == before


def test_patch_itself_refuses_and_leaves_the_model_as_it_was():
    def with_a_further_term(**kwargs):
        output = type(model).forward(model, **kwargs)
        if output.loss is not None:
            output.loss = output.loss + 1e-3 * output.logits.square().mean()
        return output

    model = tiny_model()
    model.forward = with_a_further_term
    assert_refused(model, "further term that reads the logits")
    model.loss_function = lambda logits, **_: logits.mean()
    assert_refused(model, "its loss_function is <lambda>")
    assert_refused(tiny_model("bloom"), "attention interface", share_prefixes=True)
    for seed in range(60):  # A loss that does not shift is never taken for the mean by chance.
        assert_refused(tiny_model("bart", seed), "its loss is its own")


@pytest.mark.parametrize("inputs", [forked_batch("left"), packed(forked_batch())])
def test_labels_as_trainers_pass_them(inputs):
    model, inputs = tiny_model(), dict(inputs)
    labels, ids = inputs.pop("labels"), inputs["input_ids"]
    expected = models.own_logprobs(model, labels=labels, **inputs).float()
    assert_close(hf.token_logprobs(model, **inputs, mask=labels != -100), expected)
    every = hf.token_logprobs(model, **inputs)
    assert every.count_nonzero() == ids.count_nonzero() - 6
    assert_close(every.where(labels != -100, 0), expected)
    shifted = labels.roll(-1, 1)
    found = hf.token_logprobs(model, **inputs, labels=ids, shift_labels=shifted)
    assert_close(found, expected.roll(-1, 1))
    means = (
        fa.sft_loss(x, y, aggregation="sequence_mean").loss
        for x, y in ((found, shifted), (every, labels))
    )
    assert_close(*means)
    divergence = partial(hf.token_divergence, model, teacher=tiny_model(seed=1), **inputs)
    assert_close(
        divergence(labels=None, shift_labels=shifted), divergence(labels=labels).roll(-1, 1)
    )
    with pytest.raises(ValueError, match="negative number"):
        hf.token_logprobs(model, **inputs, mask=labels)
