"""What each of the two processes of test_sharding.py runs: `python -m ... JOBS.json`."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

from .conftest import EXAMPLES
from .runs import main, stopping_at


def watch(trainer_class):
    """Between updates, no model may hold more than its shard."""
    from plumbing.models import Model

    update, init, models = trainer_class.update, Model.__init__, []

    def remember(self, *arguments):
        init(self, *arguments)
        models.append(self)

    def checked(self, *arguments, **tensors):
        update(self, *arguments, **tensors)
        weights = [weight for model in models for weight in model.parameters()]
        assert all(isinstance(weight, DTensor) for weight in weights)
        held = sum(weight.to_local().numel() for weight in weights)
        assert held < 0.51 * sum(weight.numel() for weight in weights)

    Model.__init__, trainer_class.update = remember, checked


def run(unbroken, resumed):
    for command in unbroken:
        main(*command)
    for command in resumed:
        with stopping_at(3), contextlib.suppress(KeyboardInterrupt):
            main(*command, "--save-every", 2)
        assert Path(command[-1], "state-2").exists()
        main(command[0], "--resume", command[-1])


if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLES))
    from plumbing.run import Run
    from plumbing.trainer import Trainer

    Run.plot = lambda self: None
    Accelerator.end_training = Accelerator.wait_for_everyone  # the next job needs the group
    jobs = json.loads(Path(sys.argv[1]).read_text())

    launched = os.environ.pop("ACCELERATE_USE_FSDP")
    run(jobs["replicated"], jobs["replicated, resumed"])
    os.environ["ACCELERATE_USE_FSDP"] = launched
    AcceleratorState._reset_state(reset_partial_state=True)
    watch(Trainer)
    run(jobs["sharded"], jobs["sharded, resumed"])
    torch.distributed.destroy_process_group()
