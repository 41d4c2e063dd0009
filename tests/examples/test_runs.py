"""A run's flags and its folder: defaults, resuming, and several processes."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import trl

import toy_data

from .runs import EXAMPLES, SAMPLING, assert_same_steps, curve, run

SCRIPTS = {"sft": "", "reward": "", "dpo": "", "grpo": SAMPLING}
SCRIPTS |= {"ppo": f"{SAMPLING} --sft_weight 1", "is_reshape": f"{SAMPLING} --online"}


def test_generated_data_is_learnt_and_plotted(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("dpo", "--model_name_or_path", tiny_model, "--eval_size", 16, "--max_steps", 16)
    (folder,) = Path("runs").iterdir()
    before, after = curve(folder, "eval_loss")
    assert f"Held-out loss: 0.693 -> {after:.3f}" in capsys.readouterr().out
    assert after < before
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_verifier_pays_for_the_answer_and_for_stopping(tiny_model, tmp_path):
    (path := tmp_path / "sums.csv").write_text("Question,Answer\nQ,007\n")
    flags = toy_data.RewardFlags(tiny_model, dataset_name=str(path))
    task = toy_data.task(flags, trl.GRPOConfig(use_cpu=True, max_completion_length=3))
    given = {"answer": list(task["train_dataset"]["answer"]) * 3, "log_metric": lambda *_: None}
    assert task["reward_funcs"][0](["7", "7", "8."], [[1], [1] * 3, [1]], **given) == [1.2, 1, 0.2]


@pytest.mark.parametrize(
    "command",
    ["dpo --use_peft", f"ppo {SCRIPTS['ppo']}", f"is_reshape {SCRIPTS['is_reshape']}"],
    ids=lambda command: command.split()[0],
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, command):
    whole, broken = train(f"{command} --save_steps 2 --max_steps 4"), tmp_path / "broken"
    shutil.copytree(whole / "checkpoint-2", broken / "checkpoint-2")
    (kept := broken / "checkpoint-2-keep").mkdir()
    resume = f"--output_dir {broken} --resume_from_checkpoint {broken}/checkpoint-2"
    with pytest.raises(SystemExit, match="--save_total_limit cannot be used"):
        train(f"{command} --max_steps 4 {resume} --save_total_limit 1")
    train(f"{command} --max_steps 4 {resume}")
    assert_same_steps(broken, whole)
    assert kept.exists()


def test_a_folder_in_use_is_refused(train, pairs_file):
    folder = train("sft --save_steps 2")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    for more in ("", f"--resume_from_checkpoint {folder}/checkpoint-2"):
        with pytest.raises(SystemExit, match="is in use"):
            train(f"sft --output_dir {folder} {more}")
    with pytest.raises(SystemExit, match="is in use"):
        train(f"sft --output_dir {pairs_file}")
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "dpo --model_revision v1",
        "sft --chat_template_path a.jinja",
        f"grpo {SAMPLING} --top_entropy_quantile 0.5",
        f"ppo {SAMPLING} --use_vllm",
        f"is_reshape {SAMPLING} --online=true --beta 5",
        "distill --stored a --label_smoothing_factor 0.1",
        "dpo --safety_model_name_or_path a",
        "dpo --reward_model_name_or_path a --beta_w 0",
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(train, command):
    with pytest.raises(SystemExit, match=r"cannot be used|model needs"):
        train(command)


#: The flags of the last release that keep their meaning. CHANGELOG.md translates the others.
SAME = """plain-text gradient-checkpointing max-grad-norm seed loss-weights beta beta-w beta-k
label-smoothing safety-weight pictures epsilon epsilon-high entropy-coef temperature top-k top-p
gamma lam sft-weight online min-ess max-weight level transform reward-beta store-top-k stored
tail"""


@pytest.mark.parametrize(
    "command", [*SCRIPTS, "is_reshape --dataset_name a", "distill", "distill --stored a"]
)
def test_no_old_flag_is_read_as_something_else(command, monkeypatch):
    with tarfile.open(EXAMPLES.parent / "tests/release/7ab8f64/examples.tar.xz") as archive:
        old = json.load(archive.extractfile("flags.json"))[command.split()[0]]
    changes = (EXAMPLES.parent / "CHANGELOG.md").read_text(encoding="utf-8")

    def check(parser, argv, *peek):
        if peek:
            return own(parser, argv, *peek)
        for flag in {f"--{name}" for name in SAME.split()} ^ set(old):
            if flag in old:
                assert parser.parse_known_args([flag, "1"])[1] == [flag, "1"]
                assert f"`{flag}" in changes
        raise StopIteration

    own = trl.TrlParser.parse_args_and_config
    monkeypatch.setattr(trl.TrlParser, "parse_args_and_config", check)
    with pytest.raises(StopIteration):
        run(*command.split())
