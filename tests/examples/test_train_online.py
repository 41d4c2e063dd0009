"""GRPO, PPO and IS reshape."""

import io
import re
import sys

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import fastalign as fa
import train_grpo
import train_is_reshape
from fastalign.objectives.policy_types import POLICY_TYPES
from plumbing import data, rollouts
from plumbing.replay import ReplayBuffer
from plumbing.samples import BadRow, Sample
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


@pytest.fixture
def many_stops(monkeypatch):
    """They give unequal lengths, without which every denominator would be alike."""

    def encoder(args):
        made = Encoder(args)
        made.stop_ids = list(range(20))
        return made

    monkeypatch.setattr(train_grpo, "Encoder", encoder)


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


@pytest.mark.usefixtures("letters_pay", "many_stops")
@pytest.mark.parametrize("loss", POLICY_TYPES)
def test_grpo_losses_do_not_depend_on_the_cut(train, loss):
    options = ("grpo", "--loss", loss, "--steps", 1, "--passes", 2, "--held-out", 0)
    run = train(*options, "--micro-batch-size", 32)
    assert_same_run(run, train(*options, *RECUT))
    assert 2 < curve(run, "length")[0] < 7


@pytest.mark.usefixtures("letters_pay", "many_stops")
@pytest.mark.parametrize("loss", POLICY_TYPES)
def test_grpo_normalizers_are_the_losses_own(train, loss, monkeypatch):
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


def test_the_replay_buffer_stores_supports_and_loads_a_state_without_them():
    buffer, file = ReplayBuffer(2), io.BytesIO()
    old = {"prompt_ids": [1], "completion_ids": [2], "score": 1.0, "sampler_logprobs": [-0.5]}
    buffer.load_state_dict({"groups": [[old]]})
    buffer.add([Sample("", **old, support=[[2, 7]])], 1)
    torch.save(buffer.state_dict(), file)
    buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert list(buffer.groups) == [[Sample("", **old)], [Sample("", **old, support=[[2, 7]])]]


@pytest.mark.usefixtures("letters_pay", "many_stops")
@pytest.mark.parametrize("command", ["grpo --passes 2", "ppo", "is_reshape --online"])
def test_filtered_sampling_does_not_depend_on_the_cut(train, command):
    options = (*command.split(), "--top-p", 0.5, "--top-k", 40, "--steps", 2, "--held-out", 0)
    run = train(*options)
    assert_same_run(run, train(*options, *RECUT))
    assert min(curve(run, "grad_norm")) > 0


@pytest.fixture
def reward_file(tmp_path, monkeypatch):
    """Writes my_rewards.py in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield (tmp_path / "my_rewards.py").write_text
    sys.modules.pop("my_rewards", None)


@pytest.mark.parametrize(
    ("command", "chat"), [("grpo", False), ("ppo", True), ("is_reshape --online", False)]
)
def test_a_user_s_reward_gets_what_trl_gives_it(train, reward_file, tmp_path, command, chat):
    reward_file(
        "calls = []\n"
        "def pay(Level, **given):\n"
        "    calls.append(given)\n"
        "    return [None if level == 0 else level for level in Level]\n"
    )
    prompts = [[{"role": "user", "content": f"Q{i}"}] if chat else f"Q{i}" for i in range(4)]
    rows = [{"prompt": prompt, "Level": i} for i, prompt in enumerate(prompts)]
    path = write_rows(tmp_path / "prompts.jsonl", rows)
    run = train(*command.split(), "--data", path, "--reward", "my_rewards:pay", "--steps", 1)
    assert (curve(run, "reward"), curve(run, "unscored")) == ([1.5], [0.25])
    (given,) = sys.modules["my_rewards"].calls
    assert given.keys() == {"prompts", "completions", "completion_ids"}
    assert all(prompt in given["prompts"] for prompt in prompts)
    ids = [token for token in given["completion_ids"][0] if token != 0]
    text = transformers.AutoTokenizer.from_pretrained(run / "model").decode(ids)
    assert given["completions"][0] == ([{"role": "assistant", "content": text}] if chat else text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_module", "No module named 'absent_module'"),
        ("def pay(:", "SyntaxError"),
        ("other = 1", "no attribute 'pay'"),
        ("pay = 1", "not a callable"),
        ("def pay(completions, level, **_): ...", "argument: 'level'.* takes .*answer"),
        ("def pay(**_): ...", "returned None; expected a list of 4 finite"),
        ("def pay(**_): return [1.0]", r"returned \[1.0\]"),
        ("def pay(prompts, **_): return ['good'] * len(prompts)", "'good'"),
        ("def pay(prompts, **_): return [float('nan')] * len(prompts)", "nan"),
    ],
)
def test_a_bad_reward_function_stops_it_before_a_step(train, reward_file, source, message):
    reward_file(source)
    with pytest.raises(SystemExit, match=f"--reward my_rewards:pay.*{message}"):
        train("grpo", "--reward", "my_rewards:pay")


def test_grpo_reads_verl_s_parquet(train, tmp_path, monkeypatch):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{i}+1"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(i + 1)},
            "extra_info": {"split": "train", "index": i},
        }
        for i in range(4)
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "train.parquet")
    sample = rollouts.sampling.sample

    def every_other_is_right(*arguments, **options):
        samples = sample(*arguments, **options)
        for drawn in samples[::2]:
            drawn.completion = f"#### {int(drawn.prompt[0]['content'][0]) + 1}"
        return samples

    monkeypatch.setattr(rollouts.sampling, "sample", every_other_is_right)
    run = train("grpo", "--data", tmp_path / "train.parquet", "--steps", 1, "--group-size", 2)
    assert curve(run, "accuracy") == [0.5]
    assert curve(run, "grad_norm")[0] > 0


@pytest.mark.parametrize("summed", [False, True])
def test_is_reshape_takes_the_file_s_log_probs(train, tiny_model, tmp_path, capsys, summed):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    rows = []
    for completion, gap in (("yes", 0.25), ("no", 0.5), ("maybe", 1.0), ("so", None)):
        ids = torch.tensor(tokenizer(f"<s>user\nQ</s>\n<s>assistant\n{completion}</s>").input_ids)
        own = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        rows.append({"prompt": "Q", "completion": completion, "reward": len(completion)})
        if gap:
            theirs = own[-len(completion) - 1 :, 0] - gap
            rows[-1]["logprobs"] = (theirs.sum() if summed else theirs).tolist()
    path = write_rows(tmp_path / "scored.jsonl", rows)
    run = train("is_reshape", "--data", path, "--steps", 1, "--max-completion-tokens", 4)
    # "maybe" is cut to four tokens, and its sum cannot be.
    gaps = [4 * 0.25, 3 * 0.5, 0.0] + ([] if summed else [4 * 1.0])
    assert curve(run, "is/log_weight") == pytest.approx([sum(gaps) / len(gaps)], abs=1e-4)
    said = capsys.readouterr().err
    assert re.search(f"1 of {len(gaps)} completions .* the initial model stands in", said)
    assert ("a summed log-prob cannot be cut" in said) == summed


def test_stored_log_probs_are_checked_against_the_tokens(tiny_model, pairs_file):
    options = [*small_run(tiny_model, pairs_file), "--level", "token"]
    encoder = train_is_reshape.ScoredEncoder(train_is_reshape.parse(options))

    def encode(text, count, ids=()):
        sample = Sample("Q", text, sampler_logprobs=[-1.0] * count, completion_ids=list(ids))
        encoded = encoder.encode(sample)
        assert len(encoded.sampler_logprobs) == len(encoded.completion_ids)
        return encoded.completion_ids

    assert encode("yes", 10, range(10, 20)) == list(range(10, 18))
    with pytest.warns(UserWarning, match="stop token has no log-prob"):
        assert encode("yes", 3) == encode("yes", 4)[:3]
    for arguments, message in [
        (("yes", 2), "2 log-probs for 4 tokens"),
        (("x" * 20, 12), "12 log-probs for 21 tokens"),
        (("yes", 1), "--level token"),
        (("yes", 2, [5, 99]), "holds 99"),
    ]:
        with pytest.raises(BadRow, match=message):
            encode(*arguments)


def test_ppo_s_sft_term_leaves_held_out_prompts_alone():
    kept = data.without([Sample("a", "1"), Sample("b", "2")], [Sample("b")])
    assert kept == [Sample("a", "1")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("grpo --loss ppo", "loss_type"),
        ("grpo --group-size 1", "at least 2"),
        ("grpo --loss sapo --epsilon 0.1", "would ignore epsilon"),
        ("grpo --top-k 1", "no gradient"),
        ("grpo --top-k 9 --grad-noise 0.01", "--grad-noise has no effect"),
        ("grpo --top-p 0", "no gradient"),
        ("grpo --reward a:b --format-weight 1", "with --reward"),
        ("ppo --reward a:b --reward-model x", "with --reward-model"),
        ("is_reshape --data x --top-p 0.9", "without --online"),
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
