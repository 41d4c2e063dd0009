"""A patched TRL trainer on two ranks."""

import copy
from functools import partial

import pytest

from fastalign.integrations.trl import ScoreBeta, patch
from tests.distributed.test_wrappers import compare, shard
from tests.integrations.models import MODELS, own_divergence, own_logprobs, tiny_model
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import dataset, make_trainer


@pytest.mark.usefixtures("fresh_ranks")
def test_ddp_and_fsdp2(tmp_path):
    # Under DDP, with w = 0 making the dynamic β the stock one.
    expected = train(make_trainer("DPO", tmp_path / "stock"))
    got = train(trainer := patch(make_trainer("DPO", tmp_path / "patched"), beta=ScoreBeta(w=0)))
    assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
    assert_same_training(got, expected, apart_from=["beta/"])
    assert [step["beta/negative_margins"] for step in got[1]] == [0.25] * 2  # of the whole data set

    # Distillation under DDP, where a rank may have no row for a teacher.
    def distiller(name):
        teachers = {"a": tiny_model("gemma2", seed=1), "b": tiny_model(seed=2)}
        data = dataset("Distillation").add_column("teacher_id", list("aaaaaaab"))
        return make_trainer("Distillation", tmp_path / name, teacher=teachers, data=data)

    assert_same_training(train(patch(distiller("taught"))), train(distiller("taught by TRL")))

    # And with both models under FSDP2.
    def distill(student, input_ids, attention_mask, labels):
        inputs = {"prompt_ids": input_ids[:, :3], "prompt_mask": attention_mask[:, :3]}
        inputs |= {"completion_ids": input_ids[:, 3:], "completion_mask": attention_mask[:, 3:]}
        return trainer.compute_loss(student, inputs, num_items_in_batch=1)[None]

    teacher = tiny_model("phi", seed=1)
    own = partial(own_divergence, teacher=copy.deepcopy(teacher), kind="reverse_kl")
    trainer = patch(make_trainer("Distillation", tmp_path / "sharded", teacher=teacher))
    shard(teacher)
    compare(trainer.model, shard, distill, lambda x, **y: own(x, **y).sum()[None])

    # Under FSDP2 with the head as its own unit.
    for kind in ("biased", "saved head"):
        model = patch(make_trainer("DPO", tmp_path / kind, MODELS[kind]())).model
        compare(
            model,
            shard,
            lambda model, **inputs: model(**inputs, fused_lm_head=True).log_probs,
            lambda model, **inputs: own_logprobs(model, **inputs)[:, 1:],
        )
