"""A patched trainer's steps and logs, against the stock trainer's."""

from unittest import mock

import peft
import pytest
import trl
from transformers import Trainer

import fastalign as fa
from fastalign.integrations.hf.sharing import probe
from fastalign.integrations.trl import ScoreBeta, patch
from tests.integrations.models import (
    ON_THE_HEAD,
    assert_same_gradients,
    batch,
    distance,
    lora,
    prompt_tuning,
    tiny_model,
)
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import dataset, make_trainer, train_patched

SAVED = "fastalign/saved_share"
TWICE = {"gradient_accumulation_steps": 2}
HALVES = TWICE | {"per_device_train_batch_size": 2}
PACKED = {"packing": True, "max_length": 16, "per_device_train_batch_size": 2}
FLAT = {"padding_free": True, "max_length": None}
EACH_ROW_TWICE = {"data": dataset("SFT").repeat(2), "per_device_train_batch_size": 16}
PREFIX = {"peft_config": prompt_tuning(peft.PrefixTuningConfig), "gradient_checkpointing": False}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 10.0, "entropy_coef_delta": 0.5}

# The trainer, the model family and the options.
CASES = {
    "dpo": ("DPO", "llama", TWICE),
    "dpo-wpo-ld": ("DPO", "gemma2", {"use_weighting": True, "ld_alpha": 0.5}),
    "dpo-lora": ("DPO", "llama", {"peft_config": lora(modules_to_save=["lm_head"])}),
    "dpo-prefix": ("DPO", "llama", PREFIX),
    "dpo-precomputed": ("DPO", "granite", {"precompute_ref_log_probs": True}),
    "dpo-hybrid": ("DPO", "qwen3_5_text", {}),
    "dpo-experts": ("DPO", "mixtral", {}),
    "dpo-experts-without-a-loss": ("DPO", "glm4_moe", {"router_aux_loss_coef": 0.1}),
    "sft": ("SFT", "gemma2", HALVES),
    "sft-dft-on-the-prompt": ("SFT", "phi", {"loss_type": "dft", "completion_only_loss": False}),
    "sft-neftune": ("SFT", "llama", {"neftune_noise_alpha": 5, "peft_config": lora()}),
    "sft-smoothed": ("SFT", "gemma2", HALVES | {"label_smoothing_factor": 0.2}),
    "sft-smoothed-experts": ("SFT", "mixtral", HALVES | {"label_smoothing_factor": 0.2}),
    "sft-packed": ("SFT", "llama", PACKED | TWICE),
    "sft-packed-wrapped": ("SFT", "llama", PACKED | {"packing_strategy": "wrapped"}),
    "sft-padding-free-experts": ("SFT", "mixtral", FLAT | EACH_ROW_TWICE),
    "kto": ("KTO", "phi", {}),
    "grpo": ("GRPO", "qwen3", {"temperature": 1.7, "entropy_coef": 0.1, "num_iterations": 2}),
    "grpo-bonus-from-zero": ("GRPO", "llama", ADAPTIVE),
    "rloo": ("RLOO", "cohere", {"temperature": 0.6}),
    "orpo": ("ORPO", "gemma2", {}),
    "orpo-experts-unshared": ("ORPO", "mixtral", {}),
    "cpo-unshared": ("CPO", "llama", TWICE),
    "simpo": ("CPO", "llama", {"loss_type": "simpo", "cpo_alpha": 0.0}),
    "ipo-head-lora": ("CPO", "llama", {"loss_type": "ipo", "peft_config": lora(**ON_THE_HEAD)}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
def test_patched_steps_match_stock_ones(case, tmp_path, monkeypatch):
    kind, family, options = CASES[case]
    routers = {"output_router_logits": True} if "orpo-experts" in case else {}
    expected = train(make_trainer(kind, tmp_path, tiny_model(family, **routers), **options))
    trainer = make_trainer(kind, tmp_path, tiny_model(family, **routers), **options)
    if "precomputed" not in case:  # there, TRL's head is run once to check its references
        monkeypatch.delattr(trl.trainer.utils, "_ChunkedLogProbFunction")
    logits = []
    if "smoothed" in case:  # for which TRL runs a forward of its own
        trainer.model.register_forward_hook(lambda *x: logits.append("logits" in x[2]))
    got = train_patched(trainer, share_prefixes="unshared" not in case and "auto")
    # The stock ORPO and CPO trainers take the mean logit over the prompts and the padding too.
    apart_from, least = (["logits/"], 0.15) if kind in ("ORPO", "CPO") else ([], 0)
    assert_same_training(got, expected, apart_from)
    assert logits == [False] * 4 * ("smoothed" in case)
    if not any(word in case for word in ("smoothed", "packed")):
        saves = "unshared" not in case and "prefix" not in case
        assert all((step.get(SAVED, 0) > least) == saves for step in got[1])


def test_trainable_tokens_in_a_tied_head(tmp_path):
    """TRL's head cannot read such a layer, so the stock trainer gets the model's own loss."""
    tokens = {"peft_config": lora(trainable_token_indices=[23, 30, 44])}
    stock = make_trainer("SFT", tmp_path, tiny_model("qwen3"), **tokens)
    stock.compute_loss = Trainer.compute_loss.__get__(stock)
    expected = train(stock)
    got = train_patched(make_trainer("SFT", tmp_path, tiny_model("qwen3"), **tokens))
    assert_same_training(got, expected, ("entropy", "num_tokens", "mean_token_accuracy"))


@pytest.mark.parametrize("kind", ["DPO", "KTO", "SFT", "GRPO"])
def test_trls_defaults_probe_once_and_train_every_weight(kind, tmp_path):
    _, expected = train(make_trainer(kind, tmp_path, bf16=True, max_steps=1))
    trainer = patch(make_trainer(kind, tmp_path, bf16=True, max_steps=3))
    assert trainer.args.gradient_checkpointing
    with mock.patch.object(probe, "_probe", wraps=probe._probe) as probed:
        changes, logs = train(trainer)
    assert probed.call_count == 1 + (getattr(trainer, "ref_model", None) is not None)
    assert all(step[SAVED] > 0 for step in logs)
    assert all(change.any() for change in changes.values())
    assert logs[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.05)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_grad_noise_and_cache_bytes_reach_the_head(kind, tmp_path):
    exact, (exact_log,) = train(patch(make_trainer(kind, tmp_path, max_steps=1)))
    trainer = patch(make_trainer(kind, tmp_path, max_steps=1), grad_noise=0.2, cache_bytes="auto")
    with mock.patch("fastalign.integrations.hf.head.LazyLogits", wraps=fa.LazyLogits) as made:
        noisy, (log,) = train(trainer)
    assert {call.kwargs["cache_bytes"] for call in made.call_args_list} == {"auto"}
    assert 0 < log.pop("fastalign/kept_share") < 0.7
    assert (log["loss"], set(log)) == (exact_log["loss"], set(exact_log))
    assert 1e-3 < distance(noisy, exact) < 0.6


@pytest.mark.parametrize("kind", ["DPO", "KTO", "RLOO", "GRPO"])
def test_a_logged_entropy_is_detached_within_a_step(kind, tmp_path):
    masks = {"top_entropy_quantile": 0.5} if kind == "GRPO" else {}
    trainer, seen = make_trainer(kind, tmp_path, max_steps=1, **masks), []

    def record(module, args, output):
        if "log_probs" in output and output.log_probs.requires_grad:
            seen.append(output.entropy.requires_grad)

    trainer.model.register_forward_hook(record)
    patch(trainer, beta=ScoreBeta() if kind == "DPO" else None).train()
    trainer.model(**batch(), fused_lm_head=True)
    assert seen == [False, True]


def loss_with_a_bonus(self, model, inputs, **_):
    ids = inputs["input_ids"]
    bonus = model(ids, labels=ids, fused_lm_head=True).entropy.mean()
    return trl.DPOTrainer.compute_loss(self, model, inputs) - bonus


@pytest.mark.parametrize("subclass", [False, True])
def test_an_entropy_bonus_of_the_users_own_keeps_its_gradient(subclass, tmp_path):
    def changes(prepare):
        trainer = prepare(make_trainer("DPO", tmp_path, max_steps=1))
        if subclass:
            trainer.__class__ = type("Own", (trl.DPOTrainer,), {"compute_loss": loss_with_a_bonus})
        else:
            trainer.compute_loss = loss_with_a_bonus.__get__(trainer)
        return train(trainer)[0]

    assert_same_gradients(changes(patch), changes(lambda trainer: trainer), tolerance=2e-3)


def test_sft_evaluates_as_the_stock_trainer_does(tmp_path):
    expected = (trainer := make_trainer("SFT", tmp_path)).evaluate(dataset("SFT"))
    got = patch(trainer).evaluate(dataset("SFT"))
    for name in ("eval_loss", "eval_entropy", "eval_mean_token_accuracy"):
        assert got[name] == pytest.approx(expected[name], rel=1e-5)


def test_orpos_evaluation_logs_the_mean_logits_of_the_replies(tmp_path):
    trainer = make_trainer("ORPO", tmp_path)
    expected = trainer.evaluate(data := trainer.train_dataset)
    rows = trainer.concatenated_inputs(trainer.data_collator(list(data)))
    logits = trainer.model(rows["concatenated_input_ids"]).logits[:, :-1].chunk(2)
    replies = (rows["concatenated_labels"][:, 1:] != -100).chunk(2)
    for side, values, live in zip(("chosen", "rejected"), logits, replies, strict=True):
        expected[f"eval_logits/{side}"] = values[live].mean().item()

    got = patch(trainer, share_prefixes=True).evaluate(data)
    for name in ("loss", "nll_loss", "logits/chosen", "logits/rejected"):
        assert got[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"], rel=1e-4)
    assert got[f"eval_{SAVED}"] > 0.15


def test_the_saved_share_is_what_policy_and_reference_skip(tmp_path):
    trainer, rows = patch(make_trainer("DPO", tmp_path), share_prefixes=True), {}
    for model in (trainer.model, trainer.ref_model):
        model.model.layers[0].mlp.register_forward_pre_hook(
            lambda mlp, args: rows.update({mlp: args[0].shape[:2].numel()})
        )
    positions = trainer.data_collator(list(trainer.train_dataset))["input_ids"].numel()
    saved = trainer.evaluate(trainer.train_dataset)[f"eval_{SAVED}"]
    assert saved > 0.15
    assert list(rows.values()) == [pytest.approx((1 - saved) * positions)] * 2
