"""What `patch` does to a trainer's models, what it refuses, and that `unpatch` undoes it."""

import copy
import math
import pickle
from functools import partial

import peft
import pytest
import torch
import trl
from torch.testing import assert_close

from fastalign.integrations import hf
from fastalign.integrations.trl import ScoreBeta, patch, unpatch
from tests.integrations import models
from tests.integrations.models import Operators, assert_near, batch, own_logprobs, tiny_model
from tests.integrations.steps import train
from tests.integrations.trl.trainers import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
SMOOTHED = {"label_smoothing_factor": 0.2}


def fused(model):
    return model(**batch(), fused_lm_head=True).log_probs


def own(model):
    return own_logprobs(model, **batch())[:, 1:]


def test_a_loss_that_never_reaches_the_head_gets_a_warning(tmp_path):
    trainer = make_trainer("SFT", tmp_path, max_steps=1)
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    with pytest.warns(UserWarning, match="patch has no effect on the loss of SFTTrainer"):
        patch(trainer).train()


@pytest.mark.parametrize("family", ["recurrent_gemma", "mpt", "modernbert-decoder", "inkling_text"])
def test_families_whose_head_trl_misreads(family, tmp_path):
    trainer = make_trainer("DPO", tmp_path, model := tiny_model(family))
    assert (fused(model) - own(model)).abs().max() > 0.01
    assert_near(fused(patch(trainer).model), own(model))


def test_references_from_a_misread_head_are_refused(tmp_path):
    trainer = make_trainer("DPO", tmp_path, tiny_model("mpt"), precompute_ref_log_probs=True)
    with pytest.raises(NotImplementedError, match="precompute_ref_log_probs=False"):
        patch(trainer).train()


def test_every_field_of_the_output(tmp_path):
    trainer = make_trainer("DPO", tmp_path, tiny_model("mixtral"), use_weighting=True)
    inputs = batch() | {"fused_lm_head": True}
    calls = [
        inputs,
        inputs | {"output_router_logits": True, "num_items_in_batch": 50},
        inputs | {"shift_labels": inputs["labels"].roll(-1, 1), "labels": None},
    ]
    expected = [dict(trainer.model(**call)) for call in calls]
    patch(trainer)
    assert_close([dict(trainer.model(**call)) for call in calls], expected)


def test_a_compiled_policy_stays_compiled(tmp_path):
    trainer = make_trainer("DPO", tmp_path, precompute_ref_log_probs=True)
    expected, model = fused(trainer.model), patch(trainer).model

    def compile(backend):
        return partial(fused, torch.compile(model, backend=backend))

    # The first step also checks the references.
    models.assert_compiles_once(model, compile, expected, after=2)


def test_float32_head_under_autocast(tmp_path):
    options = {"bf16": True, "cast_lm_head_to_fp32": True}
    trainer = make_trainer("GRPO", tmp_path, tiny_model().bfloat16(), **options)
    for model in (both := (trainer.model, trainer.ref_model)):
        model.lm_head.weight.data *= 1.003  # no longer bfloat16 values
    with trainer.accelerator.autocast():
        expected = list(map(fused, both))
    patch(trainer)
    with trainer.accelerator.autocast():
        assert_close(list(map(fused, both)), expected)


def state(trainer):
    both = trainer.model, getattr(trainer, "ref_model", None)
    return dict(vars(trainer)), [getattr(model, "forward", None) for model in both]


@pytest.mark.parametrize("kind", ["DPO", "GRPO", "SFT", "ORPO", "Distillation"])
def test_unpatch_undoes_all_that_patch_does(kind, tmp_path):
    options = {"SFT": SMOOTHED, "Distillation": {"teacher": tiny_model()}}.get(kind, {})
    (trainer := make_trainer(kind, tmp_path, **options))._set_signature_columns_if_needed()
    before, noise = state(trainer), 0.1 * (kind != "Distillation")
    patch(trainer, beta=ScoreBeta() if kind == "DPO" else None, grad_noise=noise)
    with pytest.raises(RuntimeError, match="patched already"):
        patch(trainer)
    unpatch(trainer)
    assert state(trainer) == before
    with pytest.raises(RuntimeError, match="not patched"):
        unpatch(trainer)


@pytest.mark.parametrize("bf16", [False, True])
def test_unpatch_after_training(bf16, tmp_path):
    trainer = make_trainer("DPO", tmp_path, bf16=bf16)

    def ours_ran():
        with Operators() as seen:
            trainer.evaluate(trainer.train_dataset)
        return len(seen.arguments_of("linear_logprobs_fwd"))

    patch(trainer, backend="torch").train()
    assert ours_ran() == 2
    unpatch(trainer)
    assert ours_ran() == 0
    patch(trainer)
    assert ours_ran() == 2


@pytest.mark.parametrize("name", ["model", "ref_model"])
def test_a_copy_uses_its_own_weights_and_a_model_follows_its_config(name, tmp_path):
    trainer = patch(make_trainer("DPO", tmp_path, tiny_model("gemma2")))
    before = fused(model := getattr(trainer, name))
    uniform = (before != 0).double() * -math.log(models.VOCAB)
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (twin, loaded):
        other.lm_head.weight.data.zero_()
        assert_near(own(other), uniform)
        assert_near(hf.token_logprobs(other, **batch())[:, 1:], uniform)
    assert_near(fused(twin), uniform)
    assert_close(fused(model), before)
    model.config.final_logit_softcapping = 1.5
    assert_near(fused(model), own(model))
    unpatch(trainer)
    assert_near(fused(twin), uniform)


def assert_refused(trainer, cause, error=NotImplementedError, **options):
    before = state(trainer)
    with pytest.raises(error, match=cause):
        patch(trainer, **options)
    assert state(trainer) == before


@pytest.mark.parametrize(
    ("kind", "options", "method", "cause"),
    [
        ("SFT", {}, "compute_loss_func", "With compute_loss_func, SFTTrainer"),
        ("SFT", SMOOTHED, "label_smoother", "its own label_smoother"),
        ("SFT", SMOOTHED, "compute_loss", "its own compute_loss and label smoothing"),
        ("CPO", {}, "get_batch_logps", "its own get_batch_logps"),
        ("Distillation", {"teacher": tiny_model()}, "_compute_loss", "its own _compute_loss"),
    ],
)
def test_a_loss_that_may_need_the_logits_is_refused(kind, options, method, cause, tmp_path):
    setattr(trainer := make_trainer(kind, tmp_path, **options), method, lambda *_: None)
    assert_refused(trainer, cause)


def test_other_refusals_name_their_cause_and_change_nothing(tmp_path):
    with pytest.raises(NotImplementedError, match="RewardTrainer is not supported"):
        patch(object.__new__(trl.RewardTrainer))
    trainer = make_trainer("Distillation", tmp_path)
    assert_refused(trainer, "has no teacher_model")
    assert_refused(trainer, "leave grad_noise out", ValueError, grad_noise=0.01)
    assert_refused(trainer, "beta is for a DPOTrainer", ValueError, beta=ScoreBeta())
    (trainer := make_trainer("DPO", tmp_path))._set_signature_columns_if_needed()
    assert_refused(trainer, "backend", ValueError, backend="fast")
    assert_refused(trainer, "grad_noise must be", ValueError, grad_noise=-1)
    assert_refused(trainer, "must be 'auto', True or False", ValueError, share_prefixes="false")
    assert_refused(trainer, "ScoreBeta", TypeError, beta=0.2)
    assert_refused(trainer, "no field 'helpful'", ValueError, beta=ScoreBeta(chosen="helpful"))
    trainer.loss_types = ["sigmoid", "aot"]
    assert_refused(trainer, "'aot'", beta=ScoreBeta())
    ia3 = peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
    trainer.ref_model = peft.get_peft_model(tiny_model(), ia3)
    assert_refused(trainer, "only one plain LoRA")


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("bloom", None, "attention interface"),
        ("llama", models.lora(alora_invocation_tokens=[5]), "activated LoRA"),
        ("llama", models.prompt_tuning(), "prompt or prefix tuning"),
    ],
)
def test_sharing_is_refused_in_patch_and_auto_carries_on(family, config, cause, tmp_path):
    trainer = make_trainer("SFT", tmp_path, tiny_model(family), peft_config=config)
    assert_refused(trainer, cause, share_prefixes=True)
    if "prompt" not in cause:
        assert not any(step.get("fastalign/saved_share") for step in train(patch(trainer))[1])
