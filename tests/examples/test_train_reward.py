import json

import pytest
import torch
import transformers

from .conftest import TEMPLATE, save_tiny_model
from .runs import PAIRS, assert_same_run, curve, write_rows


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


@pytest.mark.parametrize("pad", [None, 2])
def test_a_reward_model_scores_as_its_own_forward(train, tmp_path, pad):
    """Its tokenizer has no pad token, its texts end in the EOS, and the policy cuts the replies."""
    judge = save_tiny_model(tmp_path / "judge", template=TEMPLATE.replace("</s>\n", "</s>"))
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(judge, num_labels=1, pad_token_id=pad)
    model.save_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    run = train("dpo", "--reward-model", judge, "--max-completion-tokens", 3, "--steps", 1)
    for row in map(json.loads, (run / "pairs.jsonl").read_text().splitlines()):
        chat = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["rejected"]},
        ]
        score = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert row["score_rejected"] == pytest.approx(score, abs=1e-5)


def test_a_margin_column_is_what_the_winner_must_win_by(train, tmp_path):
    row = {name: PAIRS[0][name] for name in ("prompt", "chosen", "rejected")} | {"margin": 3}
    run = train("reward", "--data", write_rows(tmp_path / "a.jsonl", [row]), "--center", 0)
    gap = torch.tensor(curve(run, "margin"))
    assert curve(run, "loss") == pytest.approx((3 - gap).exp().log1p().tolist(), rel=1e-5)
