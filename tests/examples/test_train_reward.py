import json

import pytest
import torch
import transformers

from .runs import assert_same_run, curve


def test_sft_learns_however_the_batch_is_cut(train):
    run = train("sft")
    assert_same_run(
        run,
        train("sft", "--micro-batch-size", 3, "--packed"),
        ("loss", "grad_norm", "held_out/loss"),
    )
    before, after = curve(run, "held_out/loss")
    assert after < before - 0.1


@pytest.mark.parametrize("lora", [(), ("--lora", 4)])
def test_the_reward_model_learns_packed_as_padded(train, lora):
    run = train("reward", "--steps", 6, *lora)
    assert_same_run(run, train("reward", "--steps", 6, "--packed", "--micro-batch-size", 6, *lora))
    before, after = curve(run, "held_out/loss")
    assert after < before
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert saved.config.num_labels == 1
    (margin,) = curve(train("reward", "--steps", 1, "--model", run / "model"), "held_out/margin")[
        :1
    ]
    assert margin == pytest.approx(curve(run, "held_out/margin")[-1], abs=1e-4)


def test_sft_then_a_reward_model_then_dpo(train):
    sft = train("sft") / "model"
    judge = train("reward", "--model", sft) / "model"
    run = train(
        "dpo",
        "--model",
        sft,
        "--reward-model",
        judge,
        "--batch-size",
        16,
        "--max-completion-tokens",
        99,
    )

    # The scores are those of the saved model, called as Transformers' documentation does.
    rows = [json.loads(line) for line in (run / "pairs.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    chat = [
        {"role": "user", "content": rows[5]["prompt"]},
        {"role": "assistant", "content": rows[5]["chosen"]},
    ]
    score = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
    assert rows[5]["score_chosen"] == pytest.approx(score, abs=1e-4)

    margins = torch.tensor([row["score_chosen"] - row["score_rejected"] for row in rows[:16]])
    betas = 0.1 * (1.5 - 0.5 * torch.exp(-0.5 * margins.clamp(min=0)))
    assert curve(run, "beta/mean")[0] == pytest.approx(betas.mean().item(), rel=1e-5)


def test_a_language_model_is_no_reward_model(train, tiny_model):
    with pytest.raises(SystemExit, match="not a reward model"):
        train("dpo", "--reward-model", tiny_model)
