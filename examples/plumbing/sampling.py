"""Completions from the policy."""

from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from .models import Policy
from .samples import Sample


def stop_tokens(policy: Policy) -> list[int]:
    configured = policy.network.generation_config.eos_token_id
    configured = [configured] if isinstance(configured, int) else configured or []
    return sorted({policy.encoder.tokenizer.eos_token_id, *configured})


@torch.no_grad()
def sample(
    policy: Policy, prompts: list[Sample], group_size: int = 1, *, greedy: bool = False
) -> list[Sample]:
    """`group_size` completions of each prompt, next to each other."""
    args, tokenizer, stops = policy.args, policy.encoder.tokenizer, stop_tokens(policy)
    # The losses take samples to come from the policy itself, so a model's own defaults for
    # top-k, top-p and penalties are switched off.
    unfiltered = {"temperature": args.temperature, "top_k": 0, "top_p": 1.0, "min_p": None}
    prompts = [prompt for prompt in prompts for _ in range(group_size)]
    policy.eval()
    samples = []
    for start in range(0, len(prompts), args.sample_batch_size):
        piece = prompts[start : start + args.sample_batch_size]
        rows = [torch.tensor(prompt.prompt_ids) for prompt in piece]
        ids = pad_sequence(rows, True, -1, padding_side="left").to(policy.device)
        with policy.autocast():
            generated = policy.network.generate(
                input_ids=ids.masked_fill(ids < 0, tokenizer.pad_token_id),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=args.max_completion_tokens,
                eos_token_id=stops,
                pad_token_id=tokenizer.pad_token_id,
                use_cache=True,
                num_beams=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                do_sample=not greedy,
                **({} if greedy else unfiltered),
            )
        for prompt, tokens in zip(piece, generated[:, ids.shape[1] :].tolist(), strict=True):
            length = next((i + 1 for i, token in enumerate(tokens) if token in stops), len(tokens))
            finished = tokens[length - 1] in stops
            text = tokenizer.decode(tokens[: length - finished], skip_special_tokens=True)
            samples.append(
                replace(prompt, completion=text, completion_ids=tokens[:length], finished=finished)
            )
    return samples
