"""Completions from the policy."""

from argparse import Namespace
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from .models import Policy
from .options import Options, count, positive, share
from .samples import Sample

#: Top-p alone keeps at most this many ids: a batch's supports are padded to the widest one.
MAX_NUCLEUS = 512


def add_options(options: Options) -> None:
    options.generated_completion_tokens = 20
    add = options.add_argument_group("sampling").add_argument
    add("--temperature", type=positive, default=1.0, help="of sampling, and of every log-prob")
    add("--top-k", type=count, help="draw from the K likeliest tokens (default: from all)")
    add("--top-p", type=share, default=1.0, help=f"then from this mass; alone, ≤{MAX_NUCLEUS} ids")
    add("--sample-batch-size", type=count, default=64, help="completions generated at once")


class _Filter(list[Tensor]):
    """Top-k, then top-p, as a logits processor. It lists each step's ids, padded with −1."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        scores = logits / self.args.temperature
        best, ids = scores.topk(min(self.args.top_k or MAX_NUCLEUS, scores.shape[1]))
        probs = (best - (best if self.args.top_k else scores).logsumexp(1, keepdim=True)).exp()
        kept = probs.cumsum(1) - probs <= self.args.top_p
        self.append(ids.where(kept, -1).to("cpu", torch.int32))
        return logits.where(torch.zeros_like(logits).bool().scatter(1, ids, kept), -torch.inf)


def sample(
    policy: Policy, prompts: list[Sample], group_size: int = 1, *, greedy: bool = False
) -> list[Sample]:
    """`group_size` completions of each prompt, next to each other."""
    args, encoder, samples = policy.args, policy.encoder, []
    prompts = [prompt for prompt in prompts for _ in range(group_size)]
    for start in range(0, len(prompts), args.sample_batch_size):
        piece = prompts[start : start + args.sample_batch_size]
        filters = [_Filter(args)] if not greedy and (args.top_k or args.top_p < 1) else []
        rows = _generate(policy, piece, greedy, filters)
        for row, (prompt, ids) in enumerate(zip(piece, rows, strict=True)):
            end = next((i for i, token in enumerate(ids) if token in encoder.stop_ids), len(ids))
            text = encoder.tokenizer.decode(ids[:end])  # an answer's tags may be special tokens
            drawn = replace(prompt, completion=text, completion_ids=ids[: end + 1])
            drawn.finished = end < len(ids)
            if filters:
                steps = filters[0][: len(drawn.completion_ids)]
                drawn.support = [step[row][step[row] >= 0].tolist() for step in steps]
            samples.append(drawn)
    return samples


def _generate(
    policy: Policy, prompts: list[Sample], greedy: bool, filters: list[_Filter]
) -> list[list[int]]:
    args, encoder = policy.args, policy.encoder
    ids = pad_sequence([torch.tensor(p.prompt_ids) for p in prompts], True, -1, "left")
    inputs = {"input_ids": ids.where(ids >= 0, encoder.pad_id), "attention_mask": (ids >= 0).long()}
    inputs = {name: tensor.to(policy.device) for name, tensor in inputs.items()}
    config = GenerationConfig(
        max_new_tokens=args.max_completion_tokens,
        eos_token_id=encoder.stop_ids,
        pad_token_id=encoder.pad_id,
        **({} if greedy else {"do_sample": True, "temperature": args.temperature, "top_k": 0}),
    )
    # `generate` fills whatever is unset from the checkpoint's own config, so that is put aside.
    network = policy.eval().network
    network = network.get_base_model() if hasattr(network, "peft_config") else network
    own, network.generation_config = network.generation_config, config
    try:
        with policy.generating(), policy.autocast():
            generated = network.generate(**inputs, logits_processor=filters, synced_gpus=False)
    finally:
        network.generation_config = own
    return generated[:, ids.shape[1] :].tolist()
