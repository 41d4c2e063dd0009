"""ORPO and CPO, whose stock trainers compute the whole logits."""

import peft
import pytest

from fastalign.integrations.trl import patch, unpatch
from tests.integrations.models import tiny_model
from tests.integrations.trl.trainers import assert_same_training, make_trainer, train, train_patched

ON_THE_HEAD = {"r": 2, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}

# The trainer, the model family, the options and whether prefixes are shared.
CASES = {
    "orpo": ("ORPO", "gemma2", {}, True),
    "orpo-experts": ("ORPO", "mixtral", {}, False),
    "cpo": ("CPO", "llama", {"gradient_accumulation_steps": 2}, False),
    "simpo": ("CPO", "llama", {"loss_type": "simpo", "cpo_alpha": 0.0}, True),
    "ipo-lora-on-the-head": ("CPO", "llama", {"loss_type": "ipo"}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_patched_steps_match_stock_ones(case, tmp_path):
    kind, family, options, share = CASES[case]

    def build():
        model = tiny_model(family, **{"output_router_logits": True} if "experts" in case else {})
        lora = peft.LoraConfig(task_type="CAUSAL_LM", **ON_THE_HEAD) if "lora" in case else None
        return make_trainer(kind, tmp_path, model, peft_config=lora, **options)

    changes, logs = train_patched(build(), share_prefixes=share)
    assert all((step.pop("fastalign/saved_share", 0) > 0.15) == share for step in logs)
    assert_same_training((changes, logs), train(build()), apart_from=("logits/",))


def test_evaluation_logs_the_mean_logits_of_the_replies(tmp_path):
    trainer = make_trainer("ORPO", tmp_path)
    data = trainer.train_dataset
    expected = trainer.evaluate(data)
    rows = trainer.concatenated_inputs(trainer.data_collator(list(data)))
    logits = trainer.model(rows["concatenated_input_ids"]).logits[:, :-1].chunk(2)
    replies = (rows["concatenated_labels"][:, 1:] != -100).chunk(2)
    for side, values, live in zip(("chosen", "rejected"), logits, replies, strict=True):
        expected[f"eval_logits/{side}"] = values[live].mean().item()

    got = patch(trainer, share_prefixes=True).evaluate(data)
    for name in ("loss", "nll_loss", "logits/chosen", "logits/rejected"):
        assert got[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"], rel=1e-4)
    assert got["eval_fastalign/saved_share"] > 0.15
    unpatch(trainer)
    assert "concatenated_forward" not in vars(trainer)


def test_a_forward_of_the_users_own_is_refused(tmp_path):
    trainer = make_trainer("CPO", tmp_path)
    trainer.get_batch_logps = lambda *_, **__: None
    with pytest.raises(NotImplementedError, match="its own get_batch_logps"):
        patch(trainer)
