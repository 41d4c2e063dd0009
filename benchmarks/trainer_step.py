"""A whole training step of TRL's DPO trainer on a real model, stock and patched."""

from __future__ import annotations

import concurrent.futures
import itertools
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import torch

from benchmarks import real_model
from benchmarks.contenders import OWN_BACKENDS
from benchmarks.limits import float32_is_faster
from benchmarks.meters import MIB, PeakMemory

PAIRS, PROMPT_TOKENS, COMPLETION_TOKENS, STEPS = 4, 192, 64, 5


def _pairs(tokenizer: Any) -> list[dict[str, str]]:
    """Stretches of text; the rejected completion is the one that follows another prompt."""
    ids = tokenizer(real_model.text()).input_ids
    length = PROMPT_TOKENS + COMPLETION_TOKENS - 1  # the trainer adds an end token
    cuts = [ids[start : start + length] for start in range(0, length * (PAIRS + 1), length)]
    return [
        {
            "prompt": tokenizer.decode(own[:PROMPT_TOKENS]),
            "chosen": tokenizer.decode(own[PROMPT_TOKENS:]),
            "rejected": tokenizer.decode(other[PROMPT_TOKENS:]),
        }
        for own, other in itertools.pairwise(cuts)
    ]


def _train(patched: bool, device: str, dtype: str) -> dict[str, float]:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    from fastalign.integrations import trl

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    model, tokenizer = real_model.load(getattr(torch, dtype), device)
    reference, _ = real_model.load(getattr(torch, dtype), device)
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            per_device_train_batch_size=PAIRS,
            max_steps=STEPS,
            bf16=dtype == "bfloat16",
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(_pairs(tokenizer))
        trainer = DPOTrainer(
            model, reference, config, train_dataset=data, processing_class=tokenizer
        )
        trainer.add_callback(Clock())
        trainer.remove_callback(PrinterCallback)
        if patched:
            trl.patch(trainer, backend=OWN_BACKENDS[device])
        with PeakMemory(device) as peak:
            loss = trainer.train().training_loss
    steps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return {"seconds": statistics.median(steps), "peak_mib": peak.bytes / MIB, "loss": loss}


def measure_trainer(device: str) -> dict[str, dict[str, Any]]:
    """The median step after the first, and how far memory rises in training, in a process each."""
    dtype = "float32" if float32_is_faster("bfloat16", device) else "bfloat16"
    found = {}
    for name in ("stock", "patched"):
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            figures = pool.submit(_train, name == "patched", device, dtype).result()
        found[name] = {"dtype": dtype, **figures}
    return found
