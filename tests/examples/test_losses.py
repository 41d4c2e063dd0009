"""Each script's steps, against TRL's own trainer, or against the formula in float64."""

import importlib

import pytest
import torch
import transformers
import trl
from torch.nn.functional import logsigmoid

import toy_data
import train_dpo
import train_grpo
import train_is_reshape
import train_ppo

from .conftest import save_tiny_model
from .runs import PAIRS, SAMPLING, assert_same_steps, curve, write_rows

TWICE = "--gradient_accumulation_steps 2"
OFF_POLICY = f"grpo {SAMPLING} --steps_per_generation 2 --num_iterations 2"


@pytest.mark.parametrize(
    "command",
    [
        f"sft {TWICE}",
        "sft --loss_type dft --packing --use_peft",
        f"reward {TWICE}",
        f"dpo --beta_w 0 {TWICE} --gradient-checkpointing",
        "dpo --beta_w 0 --loss_type ipo sft --loss_weights 1 0.5 --ld_alpha 0.5 --use_peft",
        "dpo --beta_w 0 --use_weighting --label_smoothing 0.1 --loss_type robust",
        f"grpo {SAMPLING} {TWICE} --temperature 0.7",
        f"{OFF_POLICY} --loss_type grpo --epsilon 0.001 --importance_sampling_level sequence",
        f"{OFF_POLICY} --use_peft",
        *(f"{OFF_POLICY} --loss_type {kind}" for kind in ("dr_grpo", "cispo", "sapo", "vespo")),
        f"distill --max_completion_length 6 --beta 0.3 --temperature 0.8 {TWICE}",
    ],
)
def test_it_takes_the_steps_of_trls_own_loss(train, teacher, command, monkeypatch):
    more = ["--teacher_model_name_or_path", teacher] * command.startswith("distill")
    ours, script = train(command, *more), importlib.import_module(f"train_{command.split()[0]}")
    monkeypatch.delattr(script.OnPolicy if more else script.Trainer, "compute_loss")
    monkeypatch.setattr(train_grpo, "patch", lambda trainer: trainer)
    assert_same_steps(ours, train(command, *more))


@pytest.mark.parametrize("command", ["sft", "dpo --beta_w 0", f"grpo {SAMPLING}"])
def test_so_does_a_mixture_of_experts(train, command, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "experts", "mixtral", num_local_experts=4)
    command += f" {TWICE} --router_aux_loss_coef 0.5 --model_name_or_path {model}"
    ours = train(command)
    monkeypatch.delattr(f"train_{command.split()[0]}.Trainer.compute_loss")
    assert_same_steps(ours, train(command))


def test_grpo_corrects_for_vllm_as_trl_does(train, monkeypatch):
    def sample(self, prompts):
        self.args.use_vllm = self.use_vllm = False
        batch = trl.GRPOTrainer._generate_and_score_completions(self, prompts)
        self.args.use_vllm = self.use_vllm = True
        drawn = batch["ref_per_token_logps"] + torch.randn(batch["completion_ids"].shape) / 3
        return batch | {"sampling_per_token_logps": drawn}

    monkeypatch.setattr(train_grpo.Trainer, "_generate_and_score_completions", sample)
    ours = train(f"grpo {SAMPLING}")
    monkeypatch.delattr(train_grpo.Trainer, "compute_loss")
    assert_same_steps(ours, train(f"grpo {SAMPLING}"))


@pytest.fixture
def calls(monkeypatch):
    """Each training call of a trainer's loss: a float64 copy of the model, the batch, the loss."""

    def watch(kind):
        def compute_loss(self, model, batch, own=kind.compute_loss, **step):
            copy = transformers.AutoModelForCausalLM.from_config(model.config).double().eval()
            copy.value_head = torch.nn.Linear(model.config.hidden_size, 1).double()
            copy.load_state_dict(model.state_dict(), strict=False)
            seen.append((self, copy, batch.copy(), loss := own(self, model, batch, **step)))
            return loss

        monkeypatch.setattr(kind, "compute_loss", compute_loss)
        return seen

    seen = []
    return watch


def logprobs(model, ids, labels, **inputs):
    logits = model(ids, **inputs).logits[:, :-1].mT
    return -torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")


def test_two_margins_set_two_betas(train, calls):
    seen = calls(train_dpo.Trainer)
    folder = train("dpo --safety_weight 0.5 --beta_w 2 --beta_k 0.3")
    assert curve(folder, "loss")[0] == pytest.approx(0.693147, abs=1e-6)  # so dropout is off
    (_, reference, *_), (_, model, batch, loss) = seen[0], seen[-1]
    labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
    ours, theirs = (logprobs(x, batch["input_ids"], labels).sum(1) for x in (model, reference))
    margins = {(row["margin"], 2 - row["safety_rejected"]) for row in PAIRS}
    assert set(map(tuple, batch["margins"])) <= margins
    betas = 0.1 * (1 + 2 * (1 - (-0.3 * torch.tensor(batch["margins"]).clamp(min=0)).exp()))
    losses = -logsigmoid(betas * torch.sub(*(ours - theirs).chunk(2))[:, None]).mean(0)
    assert loss.item() == pytest.approx((losses[0] + 0.5 * losses[1]).item() / 1.5, abs=1e-5)


def test_a_precomputed_reference_changes_nothing(train):
    assert_same_steps(train("dpo --precompute_ref_log_probs"), train("dpo"))


@pytest.mark.parametrize("kind", ["simpo", "cpo", "orpo", "aot"])
def test_dpos_other_losses_learn(train, kind):
    before, after = curve(train(f"dpo --loss_type {kind} --eval_size 4"), "eval_loss")
    assert after < before


@pytest.mark.parametrize("level", ["sequence", "token"])
def test_offline_weights_belong_to_the_whole_step(train, calls, tmp_path, level):
    rows = [{"prompt": i // 2, "completion": "ab" * (i + 1), "reward": i % 3} for i in range(8)]
    rows[0]["logprobs"] = [-4.0, -5.0, -4.5]
    path, seen = write_rows(tmp_path / "scored.jsonl", rows), calls(train_is_reshape.Reshaping)
    train(f"is_reshape --dataset_name {path} --gamma 0.5 --level {level} {TWICE}")
    model, step = seen[-1][1], seen[-2][2] + seen[-1][2]
    batch = toy_data.collate(step, "cpu")
    now = logprobs(model, batch["input_ids"], batch["labels"])[batch["labels"][:, 1:] >= 0]
    ratios = now - torch.tensor([x for row in step for x in row["sampler_logprobs"]])
    lengths = torch.tensor([len(row["completion_ids"]) for row in step])
    rewards = torch.tensor([row["reward"] for row in rows]).view(4, 2)
    phi = (2 * (rewards / 0.25).softmax(1)).flatten()[(lengths - 3) // 2]
    if level == "sequence":
        now, ratios = (torch.segment_reduce(x, "sum", lengths=lengths) for x in (now, ratios))
    else:
        phi = phi.repeat_interleave(lengths)
    wanted = -((0.5 * ratios).softmax(0) * phi * now).sum()
    assert (seen[-2][3] + seen[-1][3]).item() == pytest.approx(wanted.item(), rel=1e-4)


def test_ppo_s_targets_and_loss(train, calls):
    seen = calls(train_ppo.Trainer)
    train(f"ppo {SAMPLING} --steps_per_generation 1 --beta 0.5 --lam 1 --learning_rate 0.03")
    (_, reference, *_), (trainer, model, batch, loss) = seen[0], seen[-1]
    old, values, advantages, returns = batch["targets"].unbind(2)
    ids, live = (
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
        batch["completion_mask"],
    )
    ours, theirs = (logprobs(x, ids, ids)[:, -live.shape[1] :] * live for x in (model, reference))
    texts = trainer.processing_class.batch_decode(batch["completion_ids"], skip_special_tokens=True)
    scores = torch.tensor(trainer.reward_funcs[0](texts))[:, None]
    to_go = scores - 0.5 * (ours - theirs).flip(1).cumsum(1).flip(1)
    live = live.bool()
    gaps = (to_go - values)[live]
    before = model.model(ids).last_hidden_state[:, -live.shape[1] - 1 : -1]
    estimates = model.value_head(before / before.square().mean(-1, keepdim=True).sqrt())[..., 0]
    assert values[live].std() > 0.01
    for found, wanted in (old, ours[live]), (returns, to_go[live]), (values, estimates[live]):
        torch.testing.assert_close(found[live].double(), wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        advantages[live].double(), (gaps - gaps.mean()) / gaps.std(), atol=1e-3, rtol=0
    )
    # On policy the whitened advantages cancel, which leaves the value loss.
    assert loss.item() == pytest.approx(0.1 * 0.5 * gaps.square().mean().item(), abs=1e-5)


def test_a_top_k_of_the_whole_vocabulary_gives_the_whole_divergence(train, teacher, calls):
    seen = calls(importlib.import_module("train_distill").FromTopK)
    first = train(f"distill --store_top_k 99 --teacher_model_name_or_path {teacher}")
    _, model, batch, loss = seen[-1]
    frozen = transformers.AutoModelForCausalLM.from_pretrained(teacher).double()
    q, p = (x(batch["input_ids"]).logits[:, :-1].log_softmax(-1) for x in (model, frozen))
    wanted = (p.exp() * (p - q)).sum(-1)[batch["labels"][:, 1:] >= 0].mean()
    assert loss.item() == pytest.approx(wanted.item(), abs=1e-5)
    assert_same_steps(train(f"distill --stored {first}/top_k.pt"), first)
    for change in ("--temperature 2", "--plain_text"):
        with pytest.raises(SystemExit, match="made for other tokens or at another temperature"):
            train(f"distill --stored {first}/top_k.pt {change}")
