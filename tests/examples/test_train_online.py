"""GRPO, PPO and IS reshape."""

from argparse import Namespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import fastalign as fa
import train_grpo
import train_is_reshape
from fastalign.objectives.policy_types import POLICY_TYPES
from plumbing import data, rollouts, sampling
from plumbing.models import Policy
from plumbing.replay import ReplayBuffer
from plumbing.samples import Sample
from plumbing.tokens import Encoder

from .conftest import save_tiny_model
from .runs import assert_same_run, curve, main, small_run, write_rows

RECUT = ("--micro-batch-size", 5, "--packed")


@pytest.fixture
def letters_pay(monkeypatch):
    """A random model solves no sums, so reward what it can learn in a few steps."""

    def verify(args, samples):
        return {"reward": torch.tensor([sum(map(str.islower, s.completion)) / 8 for s in samples])}

    monkeypatch.setattr(rollouts, "verify", verify)


@pytest.mark.usefixtures("letters_pay")
@pytest.mark.parametrize(
    ("command", "logged"),
    [
        ("grpo", ["kl", "entropy", "clip_ratio/region_mean", "length"]),
        ("ppo --batch-size 32", ["kl", "value/loss", "clip_ratio/region_mean"]),
        ("is_reshape --online --reward-beta 0.05 --buffer-size 6", ["is/gamma", "is/ess"]),
    ],
)
def test_the_reward_rises(train, command, logged):
    run = train(*command.split(), "--steps", 14, "--lr", 2e-2)
    rewards = curve(run, "reward")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15
    assert all(len(curve(run, name)) == 14 for name in logged)
    transformers.AutoModelForCausalLM.from_pretrained(run / "model")


@pytest.mark.usefixtures("letters_pay")
@pytest.mark.parametrize("loss", POLICY_TYPES)
def test_grpo_losses_do_not_depend_on_the_cut(train, loss, monkeypatch):
    # Many stop tokens give unequal lengths, without which every denominator would be alike.
    monkeypatch.setattr(sampling, "stop_tokens", lambda policy: list(range(20)))
    options = ("grpo", "--loss", loss, "--steps", 1, "--passes", 2, "--held-out", 0)
    run = train(*options, "--micro-batch-size", 32)
    assert_same_run(run, train(*options, *RECUT))
    assert 2 < curve(run, "length")[0] < 7


@pytest.mark.usefixtures("letters_pay")
@pytest.mark.parametrize("loss", POLICY_TYPES)
def test_grpo_normalizers_are_the_losses_own(train, loss, monkeypatch):
    monkeypatch.setattr(sampling, "stop_tokens", lambda policy: list(range(20)))
    checked, policy_loss = [], train_grpo.policy_loss

    def compare(*arguments, normalizer=None, **given):
        result = policy_loss(*arguments, normalizer=normalizer, **given)
        checked.append((result.loss.item(), policy_loss(*arguments, **given).loss.item()))
        return result

    monkeypatch.setattr(train_grpo, "policy_loss", compare)
    options = ("--steps", 1, "--entropy-coef", 1, "--micro-batch-size", 32, "--held-out", 0)
    train("grpo", "--loss", loss, *options)
    assert checked[-1][0] == pytest.approx(checked[-1][1], rel=1e-5)


def test_the_balance_loss_evens_out_the_experts(train, tmp_path):
    model = save_tiny_model(tmp_path / "experts", "mixtral", num_local_experts=4)
    options = ("--format-weight", 0, "--kl-coef", 0, "--steps", 4, "--group-size", 2)
    balance = curve(train("grpo", "--model", model, *options), "balance")
    assert balance[-1] < balance[0] / 2
    with pytest.raises(SystemExit, match="has no experts"):
        train("grpo", "--balance-weight", 1)


@pytest.mark.usefixtures("letters_pay")
def test_ppo_does_not_depend_on_the_cut(train):
    options = ("ppo", "--batch-size", 16, "--steps", 2, "--sft-weight", 0.5)
    run = train(*options)
    assert_same_run(run, train(*options, *RECUT), ("loss", "grad_norm", "value/loss", "nll_loss"))
    assert load_file(run / "value_head.safetensors")["weight"].abs().max() > 0


def test_ppo_follows_a_reward_model(train, tmp_path):
    rows = [
        {"prompt": f"Q{i}", "chosen": c * 7, "rejected": c.upper() * 7}
        for i, c in enumerate("abcdefghijklmnopqrstuvwxyz")
    ]
    judge = train("reward", "--data", write_rows(tmp_path / "pairs.jsonl", rows)) / "model"
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Q{i}"} for i in range(10)])
    options = ("--data", prompts, "--batch-size", 32, "--steps", 8, "--lr", 2e-2)
    rewards = curve(train("ppo", "--reward-model", judge, *options), "reward")
    assert rewards[-1] > rewards[0] + 0.1


@pytest.mark.parametrize("level", ["sequence", "token"])
def test_is_reshape_from_a_file(train, tmp_path, level):
    rows = [
        {"prompt": f"Q{i}", "completion": completion, "reward": reward}
        for completion, reward in (("yes", 1), ("no", 0), ("maybe so", 0))
        for i in range(10)
    ]
    path = write_rows(tmp_path / "scored.jsonl", rows)
    options = (
        "is_reshape",
        "--data",
        path,
        "--level",
        level,
        "--steps",
        6,
        "--lr",
        1e-2,
        "--min-ess",
        0.8,
    )
    run = train(*options)
    assert_same_run(run, train(*options, *RECUT), ("loss", "grad_norm", "is/gamma"))
    gamma, ess = curve(run, "is/gamma"), curve(run, "is/ess")
    assert (gamma[0], ess[0]) == pytest.approx((1, 1))
    assert gamma[-1] < 0.5
    assert ess[-1] == pytest.approx(0.8, abs=1e-3)
    assert curve(run, "held_out/ranking_accuracy")[-1] == 1
    before, after = curve(run, "held_out/nll")
    assert after < before - 1


@pytest.mark.parametrize("level", ["sequence", "token"])
@pytest.mark.parametrize("clip", [None, 1.2])
def test_is_reshape_s_loss_is_the_whole_batch_s(train, monkeypatch, level, clip):
    expected, learn = [], train_is_reshape.learn

    def compare(trainer, policy, groups):
        samples = data.flatten(groups)
        with torch.no_grad():
            out = policy(samples)
        rewards = torch.tensor([sample.score for sample in samples]).view(-1, 2)
        loss, metrics = fa.is_reshape_loss(
            out.stats,
            out.labels,
            2 * (rewards / 0.25).softmax(-1).flatten(),
            old_logprobs=pad_sequence([torch.tensor(s.sampler_logprobs) for s in samples], True),
            gamma="adaptive",
            max_weight=clip,
            self_normalize=True,
            level=level,
        )
        expected.append([loss.item(), metrics["is/gamma"].item(), metrics["is/ess"].item()])
        learn(trainer, policy, groups)

    monkeypatch.setattr(train_is_reshape, "learn", compare)
    options = ("--max-weight", clip) if clip else ()
    run = train("is_reshape", "--level", level, "--micro-batch-size", 3, *options)
    logged = [curve(run, name) for name in ("loss", "is/gamma", "is/ess")]
    torch.testing.assert_close(torch.tensor(logged).T, torch.tensor(expected), rtol=1e-4, atol=0)


def test_the_replay_buffer_keeps_the_latest_groups():
    buffer = ReplayBuffer(2)
    buffer.add([Sample("Q", score=score) for score in range(6)], 2)
    assert [[sample.score for sample in group] for group in buffer.groups] == [[2, 3], [4, 5]]


def test_samples_come_from_the_unfiltered_policy(tiny_model, pairs_file):
    args = train_grpo.parse([*small_run(tiny_model, pairs_file), "--temperature", "0.7"])
    args = Namespace(
        **vars(args)
        | {"max_completion_tokens": 1, "sample_batch_size": 2000, "micro_batch_size": 2000}
    )
    encoder = Encoder(args)
    policy = Policy(args, encoder)
    policy.network.generation_config.update(do_sample=True, top_k=3, top_p=0.5, temperature=0.1)
    short, long = (encoder.encode_prompt(Sample(prompt)) for prompt in ("Q", "A longer one"))
    drawn = sampling.sample(policy, [short] * 30 + [long], 50)[:1500]
    with torch.no_grad():
        out = policy(drawn[:1], entropy=True)
    # The mean surprise of a distribution's own samples is its entropy.
    assert -policy.logprobs(drawn).mean() == pytest.approx(out.stats.entropy.item(), abs=0.07)
    assert any(sample.finished and sample.completion == "" for sample in drawn)


def test_ppo_s_sft_term_leaves_held_out_prompts_alone():
    kept = data.without([Sample("a", "1"), Sample("b", "2")], [Sample("b")])
    assert kept == [Sample("a", "1")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("grpo --loss ppo", "loss_type"),
        ("grpo --group-size 1", "at least 2"),
        ("grpo --loss sapo --epsilon 0.1", "would ignore epsilon"),
        ("ppo --sft-data x", "without --sft-weight"),
        ("ppo --lam 1.5", "from 0 to 1"),
        ("is_reshape --gamma 0 --min-ess 0.5", "with a fixed --gamma"),
        ("is_reshape --data x --replays 2", "without --online"),
    ],
)
def test_bad_options_stop_it_at_once(capsys, command, message):
    with pytest.raises(SystemExit):
        main(*command.split(), "--model", "/nowhere")
    assert message in capsys.readouterr().err.splitlines()[-1]
