"""GRPO's and RLOO's rows return to their groups, where that leaves the gradient as it is."""

import re

import pytest
import torch

from fastalign.integrations.trl import patch
from fastalign.integrations.trl.groups import _ADDITIVE
from tests.integrations.models import tiny_model
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import make_trainer, train_patched

# These are means of the micro-batches' means, so they depend on which rows meet.
MEANS = ("fastalign/", "entropy", "kl", "clip_ratio/")
GROUPS = {"num_generations": 4, "gradient_accumulation_steps": 2}


def count_prompts(trainer):
    """The distinct prompts of each micro-batch of the last generation, summed."""
    return sum(len(batch["prompt_ids"].unique(dim=0)) for batch in trainer._buffered_inputs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RLOO", {}),
        ("GRPO", {}),
        # A generation batch feeds several optimizer steps, and rows must stay in theirs.
        ("GRPO", {"steps_per_generation": 4, "loss_type": "grpo"}),
        ("GRPO", {"steps_per_generation": 6, "gradient_accumulation_steps": 4}),
    ],
)
def test_regrouped_steps_match_stock_ones(kind, options, tmp_path):
    expected = train(stock := make_trainer(kind, tmp_path, **GROUPS | options))
    trainer = make_trainer(kind, tmp_path, **GROUPS | options)
    assert_same_training(train_patched(trainer, share_prefixes=True), expected, MEANS)
    assert count_prompts(trainer) < count_prompts(stock)
    if not options:
        assert count_prompts(trainer) == 2


def test_only_the_additive_losses_do_not_depend_on_which_rows_meet(tmp_path):
    trainer = patch(make_trainer("GRPO", tmp_path, **GROUPS))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 2
    rows = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    rows["completion_mask"] = (torch.arange(4) <= torch.arange(8)[:, None] // 2).long()

    def in_halves(turn):
        halves = torch.arange(8).roll(turn).chunk(2)
        parts = ({name: x[half] if x.dim() else x for name, x in rows.items()} for half in halves)
        return sum(trainer.compute_loss(trainer.model, part).item() for part in parts)

    for loss_type in _ADDITIVE:
        trainer.loss_type = loss_type
        assert in_halves(0) == pytest.approx(in_halves(3), 1e-5), loss_type
    trainer.loss_type = "bnpo"
    assert in_halves(0) != pytest.approx(in_halves(3), 1e-2)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"loss_type": "bnpo"}, "bnpo"),
        ("llama", {"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("llama", {"entropy_coef": 0.1}, "entropy bonus"),
        ("mixtral", {}, "balance loss"),
    ],
)
def test_rows_stay_where_moving_them_would_matter(family, options, cause, tmp_path, caplog):
    def build():
        return make_trainer("GRPO", tmp_path, tiny_model(family), **GROUPS | options)

    got = train(patch(build()))
    assert re.search(f"stay shuffled.*{cause}", caplog.text)
    assert_same_training(got, train(build()))
