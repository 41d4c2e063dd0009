import json
import math

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from plumbing.models import Policy

from .runs import PAIRS, assert_same_run, curve, main, metrics, write_rows


def naive_logprob(model, tokenizer, prompt, completion):
    start = tokenizer(f"<s>user\n{prompt}</s>\n<s>assistant\n").input_ids
    ids = torch.tensor(start + tokenizer(f"{completion}</s>").input_ids)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[len(start) - 1 :].sum()


@pytest.mark.parametrize("safety", [0, 3])
def test_it_follows_a_naive_trainer(train, tiny_model, tmp_path, safety):
    rows = PAIRS[1::5]
    data = write_rows(tmp_path / "four.jsonl", rows)
    run = train("dpo", "--data", data, "--micro-batch-size", 6, "--safety-weight", safety)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)

    def gaps():
        return torch.stack(
            [
                naive_logprob(model, tokenizer, row["prompt"], row["chosen"])
                - naive_logprob(model, tokenizer, row["prompt"], row["rejected"])
                for row in rows
            ]
        )

    def loss_at(gap, margin):
        beta = 0.1 * (1 + 0.5 * (1 - torch.exp(-0.5 * torch.tensor(margin).clamp(min=0))))
        return -logsigmoid(beta * gap).mean()

    reference, losses, norms = gaps().detach(), [], []
    margins = [row["score_chosen"] - row["score_rejected"] for row in rows]
    for lr in (3e-3, 2e-3, 1e-3):
        gap = gaps() - reference
        loss = (loss_at(gap, margins) + safety * loss_at(gap, 2.0)) / (1 + safety)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert losses[-1] < 0.5

    expected = gaps()
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(gaps(), expected, rtol=1e-3, atol=1e-3)


def test_the_demo_twice_in_a_row(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("plumbing.run.time.strftime", lambda *_: "same-second")
    for _ in range(2):
        main("dpo", "--model", tiny_model, "--steps", 6, "--lr", 3e-3, "--held-out", 16)
    first, second = sorted((tmp_path / "runs").iterdir())
    assert metrics(first) == metrics(second)
    assert curve(first, "held_out/loss")[0] == pytest.approx(math.log(2), abs=1e-2)
    assert curve(first, "held_out/rewards/margins")[-1] > 0.1
    assert 0.1 < curve(first, "beta/min")[0] < curve(first, "beta/max")[0] < 0.15
    written = {path.name for path in first.iterdir()}
    assert written == {"curves.png", "metrics.jsonl", "model", "options.json"}
    assert (first / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "loss",
    [
        "hinge",
        "ipo",
        "robust --label-smoothing 0.1",
        "sigmoid sft --loss-weights 1 0.5",
        "simpo",
        "cpo",
        "orpo",
    ],
)
def test_each_loss_falls_however_the_batch_is_cut(train, loss):
    run = train("dpo", "--loss", *loss.split())
    assert_same_run(run, train("dpo", "--loss", *loss.split(), "--micro-batch-size", 6, "--packed"))
    before, after = curve(run, "held_out/loss")
    assert after < before


def test_aot_gets_a_constant_beta(train):
    assert "beta/mean" not in metrics(train("dpo", "--loss", "aot"))[1]


def test_gradient_checkpointing_only_adds_a_forward_pass(train):
    calls = []

    def count(module, inputs):
        if type(module).__name__ == "LlamaMLP" and torch.is_grad_enabled():
            calls.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        plain = train("dpo")
        assert len(calls) == 3
        assert_same_run(plain, train("dpo", "--gradient-checkpointing"))
        assert len(calls) == 3 + 6


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora_saves_a_merged_model(train, tiny_model, precision):
    run = train("dpo", "--lora", 4, "--precision", precision)
    assert curve(run, "held_out/rewards/margins")[-1] > 0.01
    before, after = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tiny_model, run / "model")
    )
    for name, weight in before.named_parameters():
        same = torch.allclose(weight, after.get_parameter(name), rtol=2**-8, atol=0)
        assert same != ("proj" in name), name
    assert (run / "adapter" / "adapter_config.json").exists()


def test_precomputed_reference_logprobs(train, monkeypatch, capsys):
    live = train("dpo")
    monkeypatch.setattr(Policy, "reference", lambda self: pytest.fail("made a second model"))
    precomputed = train("dpo", "--precompute-reference")
    assert_same_run(precomputed, live)
    saved = precomputed / "pairs.jsonl"
    assert_same_run(train("dpo", "--data", saved), live, ("loss", "beta/mean", "held_out/loss"))
    assert "warning" not in capsys.readouterr().err
    assert json.loads(saved.read_text().splitlines()[0])["ref_chosen_logps"] < 0

    train("dpo", "--data", saved, "--max-completion-tokens", 1)
    assert "other length limits" in capsys.readouterr().err


def test_reference_logprobs_for_only_some_pairs(train, tmp_path):
    saved = train("dpo", "--precompute-reference") / "pairs.jsonl"
    rows = [json.loads(line) for line in saved.read_text().splitlines()]
    for row in rows[::2]:
        del row["ref_chosen_logps"], row["ref_rejected_logps"]
    assert_same_run(train("dpo", "--data", write_rows(tmp_path / "a.jsonl", rows)), saved.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--loss sigmod", "sigmod"),
        ("--loss hinge --label-smoothing 0.1", "label_smoothing"),
        ("--loss simpo --precompute-reference", "no effect with simpo"),
        ("--loss simpo hinge", "cannot be mixed"),
        ("--loss aot --beta-w 1", "--beta-w has no effect"),
        ("--beta-w 0 --safety-weight 1", "while β is constant"),
        ("--safety-model x", "without --safety-weight"),
        ("--beta nan", "a number above 0"),
    ],
)
def test_bad_options_stop_it_at_once(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main("dpo", "--model", "/nowhere", *arguments.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_second_margin_must_come_from_somewhere(train, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    with pytest.raises(SystemExit, match="needs --safety-model"):
        train("dpo", "--data", data, "--safety-weight", 1)
