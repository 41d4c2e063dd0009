"""DPO from top to bottom, to be copied. It needs only fastalign and Transformers."""

import copy
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastalign as fa
from fastalign.integrations import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PAIRS_PER_STEP = 10, 4

# Put your own (prompt, chosen, rejected) here.
sums = [(a, b) for a in range(10, 30) for b in range(10, 30)]
pairs = [(f"What is {a} + {b}?", f"{a} + {b} = {a + b}", "I would rather not.") for a, b in sums]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# In eval mode there is no dropout, which would make the policy differ from its own reference.
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
reference_model = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)


def collate(rows: list[tuple[str, str]]) -> dict:
    """Each (prompt, reply), padded on the right. Only the reply and its end have labels."""
    ids, labels = [], []
    for prompt, reply in rows:
        turn = [{"role": "user", "content": prompt}]
        start = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        end = tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False)
        ids.append(torch.tensor(start + end, device=device))
        labels.append(torch.tensor([-100] * len(start) + end, device=device))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


for step in range(1, STEPS + 1):
    drawn = random.Random(step).sample(pairs, PAIRS_PER_STEP)
    # Every chosen reply, then every rejected one.
    batch = collate([(pair[0], pair[side]) for side in (1, 2) for pair in drawn])

    # No logits are built, and a pair's prompt goes through the model once.
    logprobs = hf.token_logprobs(model, **batch)
    with torch.no_grad():
        reference = hf.token_logprobs(reference_model, **batch)
    loss, metrics = fa.dpo_loss(logprobs, batch["labels"], reference, beta=0.1)

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}, margin {metrics['rewards/margins'].item():.2f}")
