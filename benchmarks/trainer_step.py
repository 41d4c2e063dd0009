"""A whole step of TRL's trainers and of a plain `Trainer`, at their defaults, stock and patched.

The command takes a real model and real text. The GPU check, which has no network, generates both.
"""

from __future__ import annotations

import argparse
import copy
import gc
import importlib.util
import os
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import meters, real_model, texts
from benchmarks.contenders import OWN_BACKENDS
from benchmarks.publish import new_file, report

Record = dict[str, Any]

GROUP = 4
#: The rows or pairs of each task's step.
TASKS = {"DPO": 4, "GRPO": 2 * GROUP, "SFT": 8, "Trainer": 8}
# A tuned trainer computes no padding, and its head skips the prompt as it does on a GPU.
_STOCK, _TUNED, _LIGER = "Stock", "Stock, tuned", "`use_liger_kernel=True`"
_PATCHED_TRAINER, _PATCHED_MODEL = "`patch(trainer)`", "`hf.patch(model)`"
_QUIET = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
_KEPT = ("loss", "grad_norm", "fastalign/")

# The sizes of Qwen2.5-0.5B, and those of a rehearsal
_SIZES = {
    "hidden_size": (896, 16),
    "intermediate_size": (4864, 16),
    "num_hidden_layers": (24, 1),
    "num_attention_heads": (14, 2),
    "num_key_value_heads": (2, 2),
    "vocab_size": (151_936, 256),
}
_GENERATED_PAIRS, _WORDS, _UNTIMED, _TIMED = 8, 254, 2, 4


def _trainer(task: str, model: Any, tokenizer: Any, rows: list[Record], **config: Any) -> Any:
    """A row has a `prompt`, and `chosen` and `rejected`, stored `answers` or a `completion`."""
    config |= _QUIET | {"use_cpu": model.device.type == "cpu"}
    if task == "Trainer":
        from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

        ids = (tokenizer([row["prompt"], row["completion"]]).input_ids for row in rows)
        rows = [{"input_ids": x + y, "labels": [-100] * len(x) + y} for x, y in ids]
        return Trainer(model, TrainingArguments(**config), DataCollatorForSeq2Seq(tokenizer), rows)

    import datasets
    import trl

    datasets.disable_progress_bars()
    own: Record = {"ref_model": copy.deepcopy(model)} if task == "DPO" else {}
    if task == "GRPO":
        groups = {row["prompt"]: row["answers"] for row in rows}
        rows = [{"prompt": prompt} for prompt in groups]
        own["reward_funcs"] = lambda correct, **_: correct
        own["rollout_func"] = lambda prompts, _: _rollouts(tokenizer, groups, prompts)
    return getattr(trl, f"{task}Trainer")(
        model,
        args=getattr(trl, f"{task}Config")(**config),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **own,
    )


def _rollouts(tokenizer: Any, groups: Record, prompts: list[str]) -> Record:
    """Stored solutions stand in for generation."""
    answers = [answer for prompt in prompts[::GROUP] for answer in groups[prompt]]
    solutions = [answer["solution"] + tokenizer.eos_token for answer in answers]
    return {
        "prompt_ids": tokenizer(prompts).input_ids,
        "completion_ids": tokenizer(solutions).input_ids,
        "logprobs": None,
        "correct": [float(answer["is_correct"]) for answer in answers],
    }


def _train(trainer: Any, setting: str, untimed: int, backend: str = "auto") -> Record:
    """Gives means over the timed steps."""
    from transformers import PrinterCallback, TrainerCallback

    from fastalign.integrations import hf

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if trainer.model.device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.remove_callback(PrinterCallback)
    if setting == _PATCHED_MODEL:
        hf.patch(trainer.model, backend=backend)
    elif setting == _PATCHED_TRAINER:
        from fastalign.integrations import trl

        trl.patch(trainer, backend=backend)
    with meters.PeakMemory(trainer.model.device.type) as peak:
        trainer.train()
    logs, steps = trainer.state.log_history[untimed:-1], len(ends) - untimed
    return {
        "seconds": (ends[-1] - ends[untimed - 1]) / steps,
        "peak_mib": peak.bytes / meters.MIB,
        **{key: [log[key] for log in logs] for key in logs[0] if key.startswith(_KEPT)},
    }


def _real_rows(task: str, tokenizer: Any, data: Path, steps: int) -> list[Record]:
    """The first step's are toys, and pay for what happens only once."""
    size = TASKS[task]
    if task == "GRPO":
        groups = [
            (
                f"What is {n} + 0?\n",
                [{"solution": f"{k}", "is_correct": k == n} for k in range(GROUP)],
            )
            for n in range(size // GROUP)
        ]
        for question, answers in texts.read_solutions(data):
            if len({answer["is_correct"] for answer in answers}) > 1:  # or there is no gradient
                groups.append((texts.templated(tokenizer, question), answers))
        return [{"prompt": prompt, "answers": answers} for prompt, answers in groups]
    toy = texts.Exchange("Say yes.", ("Yes.", "No."))
    chats = [toy] * size + texts.read(data, "chat")[: size * steps]
    prompts = [texts.templated(tokenizer, chat.prompt) for chat in chats]
    if task == "DPO":
        prompts[:size] = ["Say yes.\n"] * size
    end = tokenizer.eos_token if task == "Trainer" else ""  # which TRL adds itself
    return [
        {"prompt": prompt, "chosen": better, "rejected": worse}
        if task == "DPO"
        else {"prompt": prompt, "completion": better + end}
        for prompt, (_, (better, worse)) in zip(prompts, chats, strict=True)
    ]


def measure_real(task: str, setting: str, data: Path, steps: int, device: str, name: str) -> Record:
    model, tokenizer = real_model.load(torch.float32, device, name)
    size = 1 if setting == _TUNED else TASKS[task]
    config: Record = {"train_sampling_strategy": "sequential"}
    if task == "GRPO":
        config = {"num_generations": GROUP, "shuffle_dataset": False}
    config |= {"max_steps": steps + 1, "learning_rate": 1e-5, "per_device_train_batch_size": size}
    config["gradient_accumulation_steps"] = TASKS[task] // size
    rows = _real_rows(task, tokenizer, data, steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(task, model, tokenizer, rows, output_dir=folder, **config)
        # The name only decides whether TRL's head gathers the live rows first.
        live_rows = mock.patch("trl.trainer.utils._use_triton", return_value=True)
        with live_rows if setting == _TUNED else nullcontext():
            return _train(trainer, setting, untimed=1)


def _generated_model(device: str) -> tuple[Any, Any]:
    """With random weights, and a tokenizer in which each number below `_WORDS` is a token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

    words = [*map(str, range(_WORDS)), "<pad>", "<end>"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    sizes = {name: both[device == "cpu"] for name, both in _SIZES.items()}
    sizes |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    gc.collect()
    torch.manual_seed(0)
    with torch.device(device):
        config = Qwen2Config(**sizes, tie_word_embeddings=True)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32), tokenizer


def generated_settings(device: str) -> dict[str, list[str]]:
    """By task. Liger needs a GPU, and comes last since it changes Transformers' classes."""
    if not all(map(importlib.util.find_spec, ("trl", "datasets"))):
        return {}
    liger = [_LIGER] if device == "cuda" and importlib.util.find_spec("liger_kernel") else []
    return {"DPO": [_STOCK, _PATCHED_TRAINER], "Trainer": [_STOCK, _PATCHED_MODEL, *liger]}


def measure_generated(task: str, setting: str, device: str) -> Record:
    """Every step takes the same rows, so that no timed one meets a shape that must be compiled."""
    draw, longest = random.Random(0), 8 if device == "cpu" else 500

    def text() -> str:
        length = draw.randint(longest // 4, longest)
        return "".join(f" {draw.randrange(_WORDS)}" for _ in range(length))

    rows = [{x: text() for x in ("prompt", "chosen", "rejected")} for _ in range(_GENERATED_PAIRS)]
    config: Record = {"max_steps": _UNTIMED + _TIMED}
    if task == "Trainer":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
        config |= {"bf16": True, "use_liger_kernel": setting == _LIGER}
    model, tokenizer = _generated_model(device)
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(task, model, tokenizer, rows, output_dir=folder, **config)
        return _train(trainer, setting, _UNTIMED, OWN_BACKENDS[device])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=2, help="that are timed")
    parser.add_argument("--model", default=real_model.MODEL)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=new_file, help="a JSON file for `benchmarks.publish`")
    options = parser.parse_args()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    common = options.data, options.steps, options.device, options.model
    found = {}
    for task in options.tasks:
        others = [_PATCHED_MODEL] if task == "Trainer" else [_TUNED, _PATCHED_TRAINER]
        found[task] = {name: measure_real(task, name, *common) for name in (_STOCK, *others)}
    report({"steps": found}, options.device, options.output)


if __name__ == "__main__":
    main()
