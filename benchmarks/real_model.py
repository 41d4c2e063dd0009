"""A real model and real text for it: this project's licence, which every clone has."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(dtype: torch.dtype, device: str = "cpu") -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    return model, AutoTokenizer.from_pretrained(MODEL)


def text() -> str:
    return " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())


def activations(tokens: int, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
    """The final hidden states `[tokens, H]` in bfloat16, the head, and each next token."""
    model, tokenizer = load(torch.bfloat16, device)
    ids = tokenizer(text(), return_tensors="pt").input_ids[:, : tokens + 1].to(device)
    with torch.no_grad():
        hidden = model.model(ids[:, :-1]).last_hidden_state[0]
    return hidden, model.lm_head.weight.detach(), ids[0, 1:]
