"""The scripts on two processes: with whole models (DDP), and with shards (FSDP2)."""

import os

import pytest
import torch
from accelerate import DistributedType, state
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import toy_data
from tests.distributed.ranks import Ranks

from .runs import SAMPLING, assert_same_steps, run
from .test_upgrade import resume, stored, upgrade  # noqa: F401


def on_a_rank(function, *given):
    """accelerate switches FSDP on only for accelerators, though its FSDP2 code runs on gloo."""

    def init(self, *args, own=state.AcceleratorState.__init__, fsdp_plugin=None, **options):
        own(self, *args, **options)
        if fsdp_plugin:
            self.distributed_type = state.PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    state.AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state.AcceleratorState, "__init__", init)
        patch.setattr(toy_data, "plot", lambda *_: None)
        patch.setattr(os, "environ", os.environ.copy())
        function(*given)


@pytest.fixture
def two(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield lambda *call: ranks.run(on_a_rank, *call)
    ranks.stop()


def test_two_processes_take_the_steps_of_one(train, two, tiny_model, teacher, pairs_file, tmp_path):
    def halves(command, *more):
        given = f"--model_name_or_path {tiny_model} --dataset_name {pairs_file} --output_dir"
        folder = tmp_path / f"two{len(os.listdir(tmp_path))}"
        two(run, *f"{command} {given} {folder} --per_device_train_batch_size 2".split(), *more)
        return folder

    top_k = f"distill --store_top_k 4 --teacher_model_name_or_path {teacher}"
    for command in ("sft", "dpo --precompute_ref_log_probs", "is_reshape", top_k):
        assert_same_steps(halves(command), train(command))
    assert_same_steps(halves("dpo", "--fsdp"), train("dpo"))
    for command in (f"ppo {SAMPLING}", f"is_reshape --online {SAMPLING}"):
        assert_same_steps(halves(command, "--fsdp"), halves(command))


def test_sharded_runs_resume_sharded(two, stored, upgrade):  # noqa: F811
    def load(name, part):
        dcp_to_torch_save(stored / "2" / name / "state-2" / part, stored / "whole.pt")
        return torch.load(stored / "whole.pt").popitem()[1]

    # The last has the first's state, gathered.
    for name in ("ppo_sharded", "dpo_sharded", "ppo_gathered"):
        source = name.replace("gathered", "sharded")
        weights, optimizer = load(source, "pytorch_model_fsdp_0"), load(source, "optimizer_0")
        script, flags = upgrade(f"2/{name}")
        assert "--fsdp" in flags
        two(resume, script, flags, weights, optimizer["state"])
