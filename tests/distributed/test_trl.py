"""A patched TRL trainer on two ranks."""

import pytest

from fastalign.integrations.trl import ScoreBeta, patch
from tests.distributed.test_wrappers import MODELS, full, global_batch, shard, share_of
from tests.integrations.divergences import own_divergence
from tests.integrations.models import (
    assert_same_gradients,
    gradients,
    own_logprobs,
    tiny_model,
    uneven_sum,
)
from tests.integrations.trl.trainers import assert_same_training, dataset, make_trainer, train


def trainers(folder):
    # Under DDP, with w = 0 making the dynamic β the stock one.
    expected_changes, expected_logs = train(make_trainer("DPO", folder / "stock"))
    trainer = patch(make_trainer("DPO", folder / "patched"), beta=ScoreBeta(w=0))
    changes, logs = train(trainer)
    assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
    assert_same_gradients(changes, expected_changes, tolerance=2e-3)
    for step, expected in zip(logs, expected_logs, strict=True):
        assert step.pop("beta/negative_margins") == 0.25  # of the whole data set
        assert {name: step[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    # Distillation under DDP, where a rank may have no row for a teacher.
    def distiller(name):
        teachers = {"a": tiny_model("gemma2", seed=1), "b": tiny_model(seed=2)}
        data = dataset("Distillation").add_column("teacher_id", list("aaaaaaab"))
        return make_trainer("Distillation", folder / name, teacher=teachers, data=data)

    assert_same_training(train(patch(distiller("taught"))), train(distiller("taught by TRL")))

    # And with both models under FSDP2.
    student, teacher, inputs = tiny_model(), tiny_model("phi", seed=1), global_batch(0)
    trainer = patch(make_trainer("Distillation", folder / "sharded", student, teacher=teacher))
    own = own_divergence(student, teacher, "reverse_kl", **inputs)
    expected = gradients(student, own.sum())
    student.zero_grad()
    shard(student, "head"), shard(teacher, "head")
    mine, size = share_of(inputs)
    parts = {
        f"{part}_{name}": mine[key][:, columns]
        for part, columns in (("prompt", slice(3)), ("completion", slice(3, None)))
        for name, key in (("ids", "input_ids"), ("mask", "attention_mask"))
    }
    got = gradients(student, trainer.compute_loss(student, parts, num_items_in_batch=1 / size))
    assert_same_gradients({name: full(x) for name, x in got.items()}, expected)

    # Under FSDP2 with the head as its own unit.
    for kind in ("biased", "saved head"):
        trainer = make_trainer("DPO", folder / kind, MODELS[kind]())
        alone = MODELS[kind]()
        alone.load_state_dict(trainer.model.state_dict(), strict=False)
        model = shard(patch(trainer).model, "head")
        inputs = global_batch(0)
        expected = gradients(alone, uneven_sum(own_logprobs(alone, **inputs)[:, 1:]))
        mine, size = share_of(inputs)
        got = gradients(model, size * uneven_sum(model(**mine, fused_lm_head=True).log_probs))
        assert_same_gradients({name: full(x) for name, x in got.items()}, expected)


def test_ddp_and_fsdp2(fresh_ranks, tmp_path):
    fresh_ranks.run(trainers, tmp_path)
