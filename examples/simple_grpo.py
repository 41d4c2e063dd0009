"""GRPO from top to bottom, to be copied. It needs only fastalign and Transformers."""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastalign as fa
from fastalign.integrations import hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, GROUP_SIZE, LENGTH = 16, 16, 20

# Put your own (question, answer) here, and your own reward below.
tasks = [(f"What is {a} + {b}?", str(a + b)) for a in range(1, 10) for b in range(1, 10)]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0.0, fused=True)
sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}  # the policy itself

for step in range(1, STEPS + 1):
    question, answer = random.Random(step).choice(tasks)
    turns = [[{"role": "user", "content": question}]] * GROUP_SIZE
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompts.to(device), **sampling, max_new_tokens=LENGTH)
    start = prompts.input_ids.shape[1]
    replies = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
    rewards = torch.tensor([[float(reply.rstrip(".").endswith(f" {answer}")) for reply in replies]])

    # Only a reply has labels, up to and with its first stop token.
    stops, labels = ids[:, start:] == tokenizer.eos_token_id, ids.clone()
    labels[:, :start] = -100
    labels[:, start:][stops.cumsum(1) > stops] = -100

    # No logits are built, and the group's prompt goes through the model once.
    logprobs = hf.token_logprobs(model, ids, labels)
    loss, _ = fa.grpo_loss(logprobs, labels, fa.signals.group_advantages(rewards)[0].to(device))

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: {rewards.mean():.0%} right, as in {replies[0]!r}")
