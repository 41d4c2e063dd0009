import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file

from plumbing.trainer import Trainer

from .runs import PAIRS, assert_same_run, curve, main, metrics, stopping_at, write_rows


@pytest.fixture
def interrupted(train, tmp_path):
    """Like `train`, but stopped during step 4, which is one step after its checkpoint."""

    def run(name, *arguments):
        with stopping_at(4), pytest.raises(KeyboardInterrupt):
            train(name, "--save-every", 2, *arguments, "--output", tmp_path / "stopped")
        return tmp_path / "stopped"

    return run


@pytest.mark.parametrize(
    "command",
    [
        "sft",
        "reward --lora 2",
        "dpo --precompute-reference",
        "grpo --passes 2",
        "ppo --sft-weight 1 --lora 2",
        "is_reshape --online --buffer-size 6",
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(train, interrupted, command):
    command = [*command.split(), "--steps", 5]
    run = interrupted(*command)
    main(command[0], "--resume", run)
    unbroken = train(*command)
    assert_same_run(run, unbroken, exact=True)
    assert metrics(run) == metrics(unbroken)
    assert not [*run.glob("checkpoint*"), *run.glob("state-*")]


def test_what_resume_refuses(interrupted, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", PAIRS)
    run = interrupted("sft", "--steps", 5, "--data", data)
    for arguments, message in [
        (("sft", "--resume", run, "--lr", 1), "was started with --lr 0.003"),
        (("dpo", "--resume", run), "started by train_sft.py"),
        (("sft", "--resume", tmp_path), "no run's options.json"),
    ]:
        with pytest.raises(SystemExit):
            main(*arguments)
        assert message in capsys.readouterr().err
    write_rows(data, PAIRS[:-2])
    with pytest.raises(SystemExit, match="the data has changed"):
        main("sft", "--resume", run)
    assert len(curve(run, "loss")) == 3
    options = json.loads((run / "options.json").read_text())
    (run / "options.json").write_text(json.dumps(options | {"format": options["format"] + 1}))
    with pytest.raises(SystemExit):
        main("sft", "--resume", run)
    assert "a later release" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "field"), [("dpo", "score_chosen"), ("grpo", "answer")])
def test_resume_sees_a_change_beside_the_tokens(interrupted, tmp_path, name, field):
    data = write_rows(tmp_path / "a.jsonl", PAIRS)
    run = interrupted(name, "--steps", 5, "--data", data)
    write_rows(data, [*PAIRS[:-1], PAIRS[-1] | {field: 99}])
    with pytest.raises(SystemExit, match=r"its scores, answers or images\) has changed"):
        main(name, "--resume", run)


def test_resume_sees_another_reward_model(train, interrupted):
    judge = train("reward") / "model"
    run = interrupted("dpo", "--steps", 5, "--reward-model", judge)
    shutil.copy(train("reward", "--seed", 1) / "model" / "model.safetensors", judge)
    with pytest.raises(SystemExit, match="the model in --reward-model has changed"):
        main("dpo", "--resume", run)


def test_a_kill_in_the_first_checkpoint(train, tmp_path, monkeypatch, capsys):
    def killed(*_, **__):
        raise KeyboardInterrupt

    run = tmp_path / "killed"
    with monkeypatch.context() as patch:
        patch.setattr("torch.save", killed)
        with pytest.raises(KeyboardInterrupt):
            train("dpo", "--save-every", 2, "--output", run)
    with pytest.raises(SystemExit):
        train("dpo", "--output", run)
    assert f"pass --resume {run}" in capsys.readouterr().err
    main("dpo", "--resume", run)
    assert "starts again from step 0" in capsys.readouterr().err
    assert metrics(run) == metrics(train("dpo"))


def test_a_truncated_checkpoint(train, interrupted):
    run = interrupted("sft", "--steps", 5)
    for name in ("state-2/optimizer.bin", "state-2/model.safetensors", "checkpoint.pt"):
        os.truncate(run / name, (run / name).stat().st_size // 2)
        with pytest.raises(SystemExit, match=r"damaged.*delete .*checkpoint\.pt to resume"):
            main("sft", "--resume", run)
    (run / "checkpoint.pt").unlink()
    main("sft", "--resume", run)
    assert metrics(run) == metrics(train("sft", "--steps", 5))


def test_resuming_from_another_folder(train, interrupted, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "here" / "tiny")
    monkeypatch.chdir(tmp_path / "here")
    run = interrupted("dpo", "--steps", 5, "--model", "tiny", "--lora", 2)
    assert all("lora" in name for name in load_file(run / "state-2" / "model.safetensors"))
    monkeypatch.chdir(tmp_path)
    main("dpo", "--resume", run)
    assert metrics(run) == metrics(train("dpo", "--steps", 5, "--lora", 2))


def test_ctrl_c_ends_the_step_and_saves_it(train, tmp_path, monkeypatch, capsys):
    run, update = tmp_path / "run", Trainer.update

    def pressed(self, *arguments):
        signal.raise_signal(signal.SIGINT)
        update(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", pressed)
        with pytest.raises(SystemExit, match="130"):
            train("sft", "--output", run)
    assert f"stopped after step 1; --resume {run}" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    main("sft", "--resume", run)
    assert "from step 0" not in capsys.readouterr().err
    assert metrics(run) == metrics(train("sft"))


def test_a_finished_run_is_never_overwritten(train, capsys):
    run = train("sft")
    before = metrics(run)
    with pytest.raises(SystemExit):
        train("sft", "--output", run)
    assert capsys.readouterr().err.endswith("is in use; name a new folder\n")
    with pytest.raises(SystemExit):
        main("sft", "--resume", run)
    assert "has finished" in capsys.readouterr().err
    assert metrics(run) == before


def test_an_epoch_sees_every_item_once(tiny_model, pairs_file, train, tmp_path, monkeypatch):
    seen, update = [], Trainer.update

    def record(self, objective, items, *arguments):
        seen.extend(sample.prompt for sample in items)
        update(self, objective, items, *arguments)

    monkeypatch.setattr(Trainer, "update", record)
    options = ["--model", tiny_model, "--data", pairs_file, "--output", tmp_path / "run"]
    main("sft", *options, "--epochs", 2, "--batch-size", 8, "--held-out", 0)
    assert sorted(seen[:20]) == sorted(seen[20:]) == sorted(row["prompt"] for row in PAIRS)
    assert seen[:20] != seen[20:]


def test_a_diverged_run_stops_and_saves_no_model(train, tmp_path):
    with pytest.raises(SystemExit, match="gradient's norm is nan"):
        train("sft", "--lr", 1e30, "--output", tmp_path / "run")
    assert not (tmp_path / "run" / "model").exists()
