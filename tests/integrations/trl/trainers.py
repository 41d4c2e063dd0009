"""Tiny TRL trainers that take the same steps whenever they are built the same way."""

import copy
import importlib

import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import PrinterCallback

from fastalign.integrations.trl import patch
from tests.integrations.models import Operators, tiny_model, tiny_tokenizer
from tests.integrations.steps import ARGUMENTS, train

MARGINS = [2.0, 0.0, -3.0, 0.5, 9.0, 1.0, -0.5, 4.0]


def _texts(first, shortest):
    return [
        "".join(f" {3 + (first + 7 * row + 13 * n) % 80}" for n in range(shortest + row % 3))
        for row in range(len(MARGINS))
    ]


def dataset(kind):
    columns = {"prompt": _texts(0, 2)}
    if kind in ("DPO", "ORPO", "CPO"):
        columns |= {"chosen": _texts(20, 2), "rejected": _texts(41, 3)}
    if kind == "SFT":
        columns |= {"completion": _texts(20, 2)}
    if kind == "DPO":
        columns |= {"score_chosen": [5 + x for x in MARGINS], "score_rejected": [5] * len(MARGINS)}
    if kind == "KTO":
        columns |= {"completion": _texts(20, 2), "label": [x > 0.5 for x in MARGINS]}
    return Dataset.from_dict(columns)


def _reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def make_trainer(kind, folder, model=None, *, peft_config=None, data=None, teacher=None, **options):
    """Two SGD steps of TRL's `kind` trainer. Its policy differs from its reference."""
    model = tiny_model() if model is None else model
    model.save_pretrained(folder / "model")  # TRL loads its reference from here
    if dist.is_initialized():
        dist.barrier()  # only rank 0 has saved
    model.config._name_or_path = str(folder / "model")
    defaults = ARGUMENTS | {"output_dir": str(folder)}
    arguments = {}
    if kind in ("GRPO", "RLOO"):
        defaults |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    if kind in ("GRPO", "RLOO", "AsyncGRPO"):
        arguments["reward_funcs"] = _reward
    if kind == "Distillation":
        defaults |= {"max_completion_length": 4}
        arguments["teacher_model"] = teacher
    home = trl
    if kind in ("ORPO", "CPO"):
        home = importlib.import_module(f"trl.experimental.{kind.lower()}")
        defaults |= {"remove_unused_columns": False}
    torch.manual_seed(0)
    trainer = getattr(home, f"{kind}Trainer")(
        model,
        args=getattr(home, f"{kind}Config")(**defaults | options),
        train_dataset=dataset(kind) if data is None else data,
        processing_class=tiny_tokenizer(),
        peft_config=copy.deepcopy(peft_config),
        **arguments,
    )
    trainer.remove_callback(PrinterCallback)
    if peft_config is None:  # with equal models, rounding would decide the reward accuracy
        trainer.model.get_output_embeddings().weight.data *= 0.9
    return trainer


def train_patched(trainer, **options):
    """As `train`, and every step must have gone back through fastalign's head."""
    with Operators() as seen:
        changes, logs = train(patch(trainer, **options))
    assert len(seen.arguments_of("linear_logprobs_bwd")) >= len(logs)
    return changes, logs
