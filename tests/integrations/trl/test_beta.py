import math
import pickle

import pytest
import torch
import trl
from packaging.version import Version
from torch.testing import assert_close

import fastalign
from fastalign.integrations.trl import ScoreBeta, patch, unpatch
from tests.integrations.models import own_logprobs
from tests.integrations.steps import train
from tests.integrations.trl.trainers import MARGINS, dataset, make_trainer


@pytest.mark.parametrize("negative", ["clamp", "abs"])
def test_the_loss_is_fastaligns_dynamic_dpo(negative, tmp_path):
    data = dataset("DPO").rename_columns({"score_chosen": "good", "score_rejected": "bad"})
    trainer = make_trainer("DPO", tmp_path, data=data, beta=0.2)
    patch(trainer, beta=ScoreBeta("good", "bad", w=0.8, k=0.3, negative=negative))
    inputs = next(iter(trainer.get_eval_dataloader(trainer.train_dataset)))
    pickle.dumps(trainer.data_collator)

    labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
    policy, reference = (
        own_logprobs(model, inputs["input_ids"], labels, attention_mask=inputs["attention_mask"])
        for model in (trainer.model, trainer.ref_model)
    )
    beta = fastalign.DynamicBeta(torch.tensor(MARGINS), base=0.2, w=0.8, k=0.3, negative=negative)
    loss, metrics = fastalign.dpo_loss(policy, labels, reference, beta=beta, shift=True)
    assert_close(trainer.compute_loss(trainer.model, inputs), loss.float())
    logged = trainer._metrics["eval"]
    for name in ("beta/mean", "beta/min", "beta/max", "beta/negative_margins", "rewards/margins"):
        assert logged[name] == [pytest.approx(metrics[name].item(), rel=1e-4)]
    assert trainer.beta == 0.2


def test_each_loss_type_gives_each_pair_its_own_beta(tmp_path):
    trainer = make_trainer("DPO", tmp_path, label_smoothing=0.1)
    rows = [trainer.train_dataset[index] for index in (0, 2)]
    loss_types = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"]
    loss_types += ["sppo_hard", "apo_zero", "apo_down", "discopop", "sigmoid_norm"]
    if Version(trl.__version__) >= Version("1.20"):
        loss_types += ["udpo"]
    trainer.loss_types, trainer.loss_weights = loss_types, [1.0] * len(loss_types)
    alone = []
    for row, beta in zip(rows, (0.131606, 0.1), strict=True):
        trainer.beta = beta
        alone.append(trainer.compute_loss(trainer.model, trainer.data_collator([row])))
    patch(trainer, beta=ScoreBeta())
    together = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    assert_close(together, sum(alone) / 2, rtol=1e-5, atol=0)


def test_training_and_evaluating_with_precomputed_references(tmp_path):
    options = {"precompute_ref_log_probs": True}
    trainer = patch(make_trainer("DPO", tmp_path, **options), beta=ScoreBeta())
    held_out = trainer.evaluate(dataset("DPO").select([0, 1]))
    assert held_out["eval_beta/max"] == pytest.approx(0.131606, rel=1e-5)
    trainer.state.log_history.clear()
    _, logs = train(trainer)
    assert sum(step["beta/negative_margins"] for step in logs) == 0.5
    unpatch(trainer)
    assert "score_chosen" not in trainer._signature_columns


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="negative"):
        ScoreBeta(negative="drop")
    trainer = patch(make_trainer("DPO", tmp_path), beta=ScoreBeta())
    for score in (None, math.nan, "7"):
        with pytest.raises(ValueError, match="'score_rejected' of every row"):
            trainer.data_collator([trainer.train_dataset[0] | {"score_rejected": score}])
