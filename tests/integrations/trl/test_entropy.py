"""The entropy is detached where it is only logged, and nowhere else."""

import pytest
import trl

from fastalign.integrations.trl import ScoreBeta, patch
from tests.integrations.models import assert_same_gradients, batch
from tests.integrations.trl.trainers import make_trainer, train


@pytest.mark.parametrize(
    ("kind", "options"),
    [("DPO", {}), ("KTO", {}), ("RLOO", {}), ("GRPO", {"top_entropy_quantile": 0.5})],
)
def test_a_logged_entropy_is_detached_within_a_step(kind, options, tmp_path):
    trainer, seen = make_trainer(kind, tmp_path, max_steps=1, **options), []

    def record(module, args, output):
        if "log_probs" in output and output.log_probs.requires_grad:
            seen.append(output.entropy.requires_grad)

    trainer.model.register_forward_hook(record)
    patch(trainer, beta=ScoreBeta() if kind == "DPO" else None).train()
    trainer.model(**batch(), fused_lm_head=True)
    assert seen == [False, True]


def test_an_adaptive_bonus_that_starts_at_zero(tmp_path):
    options = {"use_adaptive_entropy": True, "entropy_target": 10.0, "entropy_coef_delta": 0.5}
    expected, _ = train(make_trainer("GRPO", tmp_path, **options))
    trainer = patch(make_trainer("GRPO", tmp_path, **options))
    assert trainer.entropy_coef == 0
    changes, logs = train(trainer)
    assert logs[0]["entropy_coef"] == 0.5
    assert_same_gradients(changes, expected, tolerance=2e-3)


def loss_with_a_bonus(self, model, inputs, **_):
    ids = inputs["input_ids"]
    bonus = model(ids, labels=ids, fused_lm_head=True).entropy.mean()
    return trl.DPOTrainer.compute_loss(self, model, inputs) - bonus


@pytest.mark.parametrize("subclass", [False, True])
def test_a_bonus_of_the_users_own(subclass, tmp_path):
    def changes(prepare):
        trainer = prepare(make_trainer("DPO", tmp_path, max_steps=1))
        if subclass:
            trainer.__class__ = type("Own", (trl.DPOTrainer,), {"compute_loss": loss_with_a_bonus})
        else:
            trainer.compute_loss = loss_with_a_bonus.__get__(trainer)
        return train(trainer)[0]

    assert_same_gradients(changes(patch), changes(lambda trainer: trainer), tolerance=2e-3)
