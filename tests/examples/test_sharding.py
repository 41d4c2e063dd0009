"""DDP, and every trainer under FSDP2, on two processes that `accelerate launch` starts once."""

import json
import math
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from .conftest import EXAMPLES, save_tiny_model
from .runs import assert_same_metrics, curve, main, small_run, write_rows

# Three items held out, or one, and small micro-batches: the processes' shares are unequal.
ALONE = {
    "sft": "sft --held-out 1 --gradient-checkpointing --model {adapter}",
    "reward": "reward --held-out 3 --packed",
    "dpo": "dpo --held-out 3 --loss sigmoid sft --micro-batch-size 2 --reward-model {judge}",
    "lora": "dpo --held-out 1 --lora 2",
    "groups": "is_reshape --data {groups} --micro-batch-size 2",
    "top_k": "distill --teacher {teacher} --store-top-k 4 --held-out 3 --micro-batch-size 1",
}
# Each process draws its own samples, so these compare with two processes under DDP.
SAMPLING = {
    "grpo": "grpo --held-out 1 --group-size 2 --reward tests.examples.runs:length",
    "ppo": "ppo --held-out 3 --micro-batch-size 1 --sft-weight 1 --reward-model {judge}",
    "distill": "distill --teacher {teacher} --held-out 1",
}
RESUMED = ("lora", "ppo")


@pytest.fixture(scope="module")
def runs(tiny_model, pairs_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    groups = [
        {"prompt": f"q{i}", "completion": "ab" * (j + 1), "reward": j}
        for i in range(15)
        for j in range(2 + i % 4)
    ]
    paths = {
        "judge": folder / "judge" / "model",
        "adapter": folder / "tuned" / "adapter",
        "teacher": save_tiny_model(folder / "teacher", "mistral", hidden_act="relu"),
        "groups": write_rows(folder / "groups.jsonl", groups),
    }

    def command(line, output):
        name, *options = (word.format(**paths) for word in line.split())
        small = small_run(tiny_model, pairs_file)
        return [name, *small, *options, "--output", str(folder / output)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plumbing.run.Run.plot", lambda self: None)
        main(*command("reward", "judge"))
        main(*command("sft --lora 2", "tuned"))
        for name, line in ALONE.items():
            main(*command(line, f"whole-{name}"))
    lines = ALONE | SAMPLING
    jobs = {
        "replicated": [command(line, f"whole-{name}") for name, line in SAMPLING.items()],
        "replicated, resumed": [
            command(ALONE["dpo"] + " --precompute-reference", "replicated-dpo")
        ],
        "sharded": [command(line, f"sharded-{name}") for name, line in lines.items()],
        "sharded, resumed": [command(lines[name], f"resumed-{name}") for name in RESUMED],
    }
    jobs["sharded"].append(command("dpo --precision bf16 --held-out 0", "bf16"))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"""accelerate.commands.launch --num_processes 2 --main_process_port {port}
        --use_fsdp --fsdp_version 2 --fsdp_reshard_after_forward true -m tests.examples.ranks"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(EXAMPLES.parent), *sys.path])
    subprocess.run(
        [sys.executable, "-m", *launch.split(), folder / "jobs.json"],
        env=environment,
        check=True,
        timeout=600,
    )
    return folder


def weights(run):
    return {str(path.relative_to(run)): load_file(path) for path in run.rglob("*.safetensors")}


def test_shards_train_save_and_resume_as_whole_models(runs):
    """One test, so that a parallel run of the suite starts the processes only once."""
    assert_same_metrics(runs / "replicated-dpo", runs / "whole-dpo", ignore="accurac")
    for name in ALONE | SAMPLING:
        whole, sharded = runs / f"whole-{name}", runs / f"sharded-{name}"
        assert_same_metrics(sharded, whole, ignore="accurac")  # at step 0 it counts rounding
        torch.testing.assert_close(weights(sharded), weights(whole), rtol=0, atol=1e-4)
    for name in RESUMED:
        unbroken, resumed = runs / f"sharded-{name}", runs / f"resumed-{name}"
        assert_same_metrics(resumed, unbroken, ignore="accurac")
        torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=1e-6)
        assert not list(resumed.glob("state-*"))
    first, *_, last = curve(runs / "bf16", "loss")
    assert first == pytest.approx(math.log(2))
    assert last < 0.6
    assert {w.dtype for w in weights(runs / "bf16")["model/model.safetensors"].values()} == {
        torch.float32
    }
