"""Distillation: a student learns a teacher's distribution over the next token.

python examples/train_distill.py                         # on policy, on TRL's DistillationTrainer
python examples/train_distill.py --store_top_k 16        # the teacher scores the replies once
python examples/train_distill.py --stored RUN/top_k.pt   # from that file, with no teacher
"""

import hashlib
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import trl
from tqdm import tqdm

import data
import fastalign as fa
import toy_data
from fastalign.integrations import hf


@dataclass
class TopKFlags(toy_data.Flags):
    store_top_k: int | None = None  # score the data's replies once, and save top_k.pt
    stored: str | None = None  # the top_k.pt of such a run
    tail: str = "bucket"  # or renormalize: what becomes of the mass beyond the top K
    sft_weight: float = 0.0  # of the replies' cross-entropy
    teacher_model_name_or_path: str | None = None
    beta: float = 0.0
    temperature: float = 1.0
    max_completion_length: int = 512
    ROWS = 320  # of the generated data, since the teacher scores them all


def divergence(beta: float) -> data.Row:
    if beta in (0, 1):
        return {"kind": "reverse_kl" if beta else "forward_kl"}
    return {"kind": "jsd", "jsd_weight": beta}


class OnPolicy(trl.DistillationTrainer):
    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        seen = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        learnt = torch.cat([inputs["prompt_mask"] * 0, inputs["completion_mask"]], 1)
        options = {"temperature": self.args.temperature, **divergence(self.args.beta)}
        options |= {"teacher": self.teacher_models[None], "attention_mask": seen}
        each = hf.token_divergence(model, ids, ids, mask=learnt, **options)
        return each.sum() * self.args.world_size / inputs["num_items_in_batch"]


class FromTopK(trl.SFTTrainer):
    def compute_loss(self, model: Any, inputs: Any, **step: Any) -> torch.Tensor:
        flags, labels, count = self.flags, inputs["labels"], step.get("num_items_in_batch")
        (ids, logprobs), live = inputs.pop("top_k"), (labels != -100)[..., None]
        spread = labels.new_full((*labels.shape, ids.shape[1]), -1).masked_scatter(live, ids.long())
        top = fa.TopK(spread, torch.zeros_like(spread).float().masked_scatter(live, logprobs))
        stats = hf.token_stats(model, **inputs, ids=top.ids, temperature=flags.temperature)
        if count is not None and self.args.average_tokens_across_devices:
            count = count / self.args.world_size
        options = {"tail": flags.tail, "sft_weight": flags.sft_weight, **divergence(flags.beta)}
        loss, metrics = fa.distill_loss(stats, labels, top, normalizer=count, **options)
        toy_data.log(self, metrics)
        return loss


def load_teacher(flags: Any, name: str | None, sets: data.Row) -> Any:
    name = name or "HuggingFaceTB/SmolLM2-360M-Instruct"
    known = data.load_processor(name).get_vocab().items()
    if not sets["processing_class"].get_vocab().items() <= known:
        sys.exit(f"The student has tokens that the teacher {name} lacks, or numbers otherwise.")
    return data.load_model(replace(flags, use_peft=False), name=name)["model"]


def add_key(flags: TopKFlags, _: data.Row, new: data.Row) -> None:
    """A stored top K holds only for the tokens that the teacher read, so they are its key."""
    del new["completion_ids"][flags.max_completion_length :]
    read = repr([new["prompt_ids"], new["completion_ids"], None])
    new["key"] = hashlib.sha256(read.encode()).hexdigest()


@torch.no_grad()
def store(flags: TopKFlags, teacher: Any, rows: list[data.Row], size: int) -> data.Row:
    options: data.Row = {"return_top_k": flags.store_top_k, "temperature": flags.temperature}
    ids, logprobs = [], []
    for start in tqdm(range(0, len(rows), size), "Teacher"):
        batch = toy_data.collate(rows[start : start + size], teacher.device)
        top: Any = hf.token_stats(teacher, **batch, **options).top_k
        ids.append(top.ids[batch["labels"] != -100].int().cpu())
        logprobs.append(top.logprobs[batch["labels"] != -100].cpu())
    index = {"keys": [x["key"] for x in rows], "lengths": [len(x["completion_ids"]) for x in rows]}
    return {"ids": torch.cat(ids), "logprobs": torch.cat(logprobs), **index, **options}


def from_top_k(flags: TopKFlags, config: Any) -> Any:
    def collate(rows: list[data.Row]) -> data.Row:
        top_k = [torch.cat(x) for x in zip(*(tops[row["key"]] for row in rows), strict=True)]
        return {**toy_data.collate(rows, "cpu"), "top_k": top_k}

    config.dataset_kwargs = {"skip_prepare_dataset": True}
    sets = data.read(flags, config, data.REPLY, toy_data.sums(flags.ROWS), partial(add_key, flags))
    trainer = FromTopK(args=config, data_collator=collate, **sets, **data.load_model(flags))
    trainer.flags, rows = flags, [*sets["train_dataset"], *(sets["eval_dataset"] or [])]
    path = Path(flags.stored or Path(config.output_dir, "top_k.pt"))
    if flags.stored or path.exists():
        stored = torch.load(path, mmap=True)
    else:
        teacher = load_teacher(flags, flags.teacher_model_name_or_path, sets).to(config.device)
        teacher.resize_token_embeddings(len(sets["processing_class"]))  # without its padding rows
        stored = store(flags, teacher, rows, config.eval_batch_size)
        trainer.accelerator.save(stored, path)
    parts = (stored[name].split(stored["lengths"]) for name in ("ids", "logprobs"))
    tops = dict(zip(stored["keys"], zip(*parts, strict=True), strict=True))
    if stored["temperature"] != flags.temperature or any(x["key"] not in tops for x in rows):
        sys.exit(f"{path} was made for other tokens or at another temperature. Use --store_top_k.")
    return trainer


def main(argv: list[str]) -> None:
    defaults: data.Row = {"learning_rate": 5e-5, "steps": 20}
    defaults["unused"] = "teacher_model_revision loss_type label_smoothing_factor packing"
    if any(flag.startswith("--store") for flag in argv):
        flags, config = toy_data.parse(TopKFlags, trl.SFTConfig, argv, **defaults)
        return toy_data.train(from_top_k(flags, config), "divergence")
    flags, config = toy_data.parse(toy_data.Flags, trl.DistillationConfig, argv, **defaults)
    sets, models = data.read(flags, config, (), toy_data.sums()), data.load_model(flags)
    teacher = load_teacher(flags, config.teacher_model_name_or_path, sets)
    # TRL refuses heads that differ only in their padding rows, which fastalign takes.
    with mock.patch.object(teacher.config, "vocab_size", models["model"].config.vocab_size):
        trainer = OnPolicy(args=config, teacher_model=teacher, **sets, **models)
    toy_data.train(trainer, "loss")


if __name__ == "__main__":
    main(sys.argv[1:])
