"""A patched `DistillationTrainer` beside the stock one."""

import pytest
import torch
import trl
from torch.testing import assert_close
from trl.trainer import distillation_trainer as module

from fastalign.integrations.trl import patch, unpatch
from tests.integrations import models
from tests.integrations.models import batch, gradients, tiny_model, tiny_teacher, tiny_vision_model
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import dataset, make_trainer


def build(folder, model=None, teacher=None, **options):
    return make_trainer("Distillation", folder, model, teacher=teacher or tiny_teacher(), **options)


def rollouts():
    """What the trainer has after generating, with a tool's output in one completion."""
    inputs = batch()
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    mask[1, 0] = 0
    tools = torch.ones_like(mask[:, 4:])
    tools[0, 1:3] = 0
    parts = {"prompt_ids": ids[:, :4], "completion_ids": ids[:, 4:], "tool_mask": tools}
    return parts | {"prompt_mask": mask[:, :4], "completion_mask": mask[:, 4:]}


def step(trainer, inputs):
    loss = trainer.compute_loss(trainer.model, inputs)
    return loss, trainer._metrics["eval"].pop("entropy"), gradients(trainer.model, loss)


CASES = {
    "forward": lambda: {
        "model": tiny_model("gemma2"),
        "teacher": tiny_teacher("cohere"),
        "beta": 0.0,
        "temperature": 1.6,
        "gradient_accumulation_steps": 2,
    },
    "reverse-shared": lambda: {"model": models.MODELS["lora"](), "teacher": tiny_teacher("phi")},
    "jsd-three-teachers": lambda: {
        "teacher": {
            "a": tiny_teacher("gemma2"),
            "b": tiny_model("granite"),
            "idle": tiny_teacher(),
        },
        "data": dataset("Distillation").add_column("teacher_id", list("aababbab")),
        "beta": 0.3,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_patched_steps_match_stock_ones(case, tmp_path, monkeypatch):
    expected = train(build(tmp_path, **CASES[case]()))
    trainer = patch(build(tmp_path, **CASES[case]()), share_prefixes="shared" in case)
    monkeypatch.delattr(module, "_chunked_divergence_loss")
    assert_same_training(got := train(trainer), expected)
    assert all((log.get("fastalign/saved_share", 0) > 0) == ("shared" in case) for log in got[1])


def test_tool_output_and_images(tmp_path):
    teacher, inputs = tiny_vision_model(), rollouts() | {"pixel_values": torch.randn(4, 3, 8, 8)}
    inputs["prompt_ids"][:] = models.IMAGE_TOKEN
    trainer = build(tmp_path, tiny_vision_model(), teacher)
    expected, got = step(trainer, inputs), step(patch(trainer), inputs)
    assert_close(got[:2], expected[:2], atol=1e-6, rtol=1e-5)
    models.assert_same_gradients(got[2], expected[2], tolerance=1e-4)


def test_a_teacher_in_training_mode_has_no_dropout(tmp_path):
    trainer = build(tmp_path, teacher=(teacher := tiny_teacher(attention_dropout=0.3)))
    expected = step(trainer, rollouts())[0]
    teacher.train()
    assert_close(step(patch(trainer), rollouts())[0], expected)
    assert all(part.training for part in teacher.modules())


def test_a_batch_with_nothing_to_learn(tmp_path):
    inputs = rollouts()
    inputs["tool_mask"][:] = 0
    loss, entropy, found = step(patch(build(tmp_path)), inputs)
    assert loss == 0
    assert entropy == [0]
    assert not found["lm_head.weight"].any()


def test_heads_that_trl_misreads_and_a_beta_that_changes(tmp_path):
    teacher, whole, inputs = tiny_model("modernbert-decoder"), batch(), rollouts()
    trainer, labels = build(tmp_path, tiny_model("mpt"), teacher, beta=1.0), whole["labels"]
    whole["attention_mask"][1, 0], labels[:, :4], labels[0, 5:7] = 0, -100, -100
    own = models.own_divergence(trainer.model, teacher, **whole)
    patch(trainer).beta = 0.0
    assert_close(step(trainer, inputs)[0], (own.sum() / (labels != -100).sum()).float())


def test_a_loss_replaced_later_runs_with_a_warning(tmp_path):
    trainer = patch(build(tmp_path, max_steps=1))
    trainer._compute_loss = lambda *args: trl.DistillationTrainer._compute_loss(trainer, *args)
    with pytest.warns(UserWarning, match="no effect on the loss of DistillationTrainer"):
        trainer.train()


@pytest.mark.filterwarnings("ignore:fastalign is tested up to")
def test_a_newer_trl_must_agree_on_the_first_batch(tmp_path, monkeypatch):
    trainer, inputs, stock = build(tmp_path), rollouts(), module._chunked_divergence_loss
    expected = step(trainer, inputs)[0]
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    assert_close(step(patch(trainer), inputs)[0], expected)
    unpatch(trainer)

    def with_another_term(*args, **kwargs):
        loss, *rest = stock(*args, **kwargs)
        return loss + 1, *rest

    monkeypatch.setattr(module, "_chunked_divergence_loss", with_another_term)
    with pytest.raises(NotImplementedError, match="own loss and metrics are not those"):
        step(patch(trainer), inputs)
