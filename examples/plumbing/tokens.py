"""From prompts and completions to token ids, and from those to a model's inputs."""

import contextlib
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, GenerationConfig

from .layouts import as_messages
from .samples import BadRow, LeftOut, Plain, Sample

IGNORE = -100

# For conversations given to a model that has no chat template of its own.
_FALLBACK_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)


class Encoder:
    """A model's tokenizer, its chat template and the length limits.

    With `whole`, what the template writes after the end-of-turn token is kept. A reward model is
    trained and called on such texts; a policy never generates that part.
    """

    def __init__(self, args: Namespace, model: str | None = None, *, whole: bool = False) -> None:
        name = model or args.model
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise SystemExit(f"{name}: not a model's folder or Hub name: {error}") from None
        if self.tokenizer.eos_token is None:
            self.tokenizer.eos_token = self.tokenizer.sep_token
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.args, self.whole = args, whole
        self.template = None if self.tokenizer.chat_template else _FALLBACK_TEMPLATE
        self.markers = self.tokenizer.all_special_tokens
        self.shortened = 0
        self.processor: Any = None  # a vision-language model's
        self.pad_id: int = self.tokenizer.pad_token_id
        self.stop_ids: list[int] = [self.tokenizer.eos_token_id]  # the ends of a turn
        with contextlib.suppress(OSError):
            listed = GenerationConfig.from_pretrained(name).eos_token_id
            listed = [listed] if isinstance(listed, int) else listed or []
            self.stop_ids = sorted({*self.stop_ids, *listed})

    def check_pair(self, chosen: Sample, rejected: Sample) -> None:
        """Two texts that differ must still differ once they are encoded."""
        same = chosen.completion_ids == rejected.completion_ids
        if same and chosen.completion != rejected.completion:
            if len(chosen.completion_ids) == self.args.max_completion_tokens:
                raise LeftOut("chosen and rejected differ only after --max-completion-tokens")
            raise LeftOut("chosen and rejected differ only in what the template or tokenizer drops")

    def collate(self, samples: list[Sample], packed: bool, device: torch.device) -> "Batch":
        return collate(samples, self.pad_id, packed, device)

    def encode(self, sample: Sample) -> Sample:
        """A long prompt loses its start and a long completion its end."""
        prompt, full, add_special_tokens = self._render(sample)
        prompt_ids, ids = self.tokenizer(
            [prompt, full], add_special_tokens=add_special_tokens, verbose=False
        ).input_ids
        if add_special_tokens and ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        # A token that spans the seam belongs to the completion. The first is never predicted.
        same = (i for i, (a, b) in enumerate(zip(prompt_ids, ids, strict=False)) if a != b)
        seam = max(1, next(same, min(len(prompt_ids), len(ids) - 1)))
        return self._fit(sample, ids[:seam], ids[seam:])

    def encode_prompt(self, sample: Sample) -> Sample:
        prompt, _, add_special_tokens = self._render(sample)
        ids = self.tokenizer(prompt, add_special_tokens=add_special_tokens, verbose=False).input_ids
        return self._fit(sample, ids, [])

    def _fit(self, sample: Sample, prompt: list[int], completion: list[int]) -> Sample:
        prompt_ids = prompt[-self.args.max_prompt_tokens :]
        completion_ids = completion[: self.args.max_completion_tokens]
        self.shortened += prompt_ids != prompt or completion_ids != completion
        return replace(sample, prompt_ids=prompt_ids, completion_ids=completion_ids)

    def _render(self, sample: Sample) -> tuple[str, str, bool]:
        """The prompt's text, the whole text, and whether they still lack special tokens."""
        prompt, completion = sample.prompt, sample.completion
        if isinstance(prompt, str) and isinstance(completion, str):
            formatted = prompt.startswith(tuple(self.markers))
            if formatted:
                eos = self.tokenizer.eos_token
                return prompt, prompt + completion.rstrip().removesuffix(eos) + eos, False
            if self.args.plain_text or self.template or isinstance(prompt, Plain):
                return str(prompt), prompt + completion, True
        turns, reply = as_messages(prompt, "user"), as_messages(completion, "assistant")
        render = self.tokenizer.apply_chat_template
        options = {"chat_template": self.template, "tokenize": False}
        try:
            start = render(turns, add_generation_prompt=True, **options)
            full = render(turns + reply, **options)
        except jinja2.TemplateError as error:
            raise BadRow(f"the model's chat template rejects it: {error}") from None
        return start, full if self.whole else full.rstrip(), False


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # for the model: `[B, T]`, or `[1, N]` when packed
    labels: Tensor  # shaped like the inputs
    real: Tensor  # shaped like the inputs: False at padding
    starts: Tensor  # `[B]`: where each sequence begins in the flattened inputs
    index: Tensor  # `[B, C]`: where each completion token stands in the flattened inputs
    live: Tensor  # `[B, C]`: False beyond a completion's end

    def completions(self, values: Tensor, *, fill: float = 0, offset: int = 0) -> Tensor:
        """Per-token `values` as `[B, C]`, so that a loss need not know how they were laid out."""
        return values.flatten()[self.index + offset].masked_fill(~self.live, fill)

    def spread(self, rows: Sequence[Tensor], fill: float) -> Tensor:
        """The reverse: each completion's `[tokens, K]`, laid out like the labels."""
        values = torch.cat(list(rows)).to(self.index.device)
        out = values.new_full((self.labels.numel(), values.shape[1]), fill)
        return out.index_put((self.index[self.live],), values).view(*self.labels.shape, -1)


def collate(samples: list[Sample], pad_id: int, packed: bool, device: torch.device) -> Batch:
    ids = [torch.tensor(s.prompt_ids + s.completion_ids) for s in samples]
    lengths = torch.tensor([len(row) for row in ids])
    if packed:
        positions = torch.cat([torch.arange(len(row)) for row in ids])
        inputs = {"input_ids": torch.cat(ids)[None], "position_ids": positions[None]}
        real = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        starts = lengths.cumsum(0) - lengths
    else:
        input_ids = pad_sequence(ids, batch_first=True, padding_value=pad_id)
        real = torch.arange(input_ids.shape[1]) < lengths[:, None]
        inputs = {"input_ids": input_ids, "attention_mask": real.long()}
        starts = torch.arange(len(ids)) * input_ids.shape[1]
    live = completion_mask(samples)
    first = starts + torch.tensor([len(s.prompt_ids) for s in samples])
    index = torch.where(live, first[:, None] + torch.arange(live.shape[1]), 0)
    labels = torch.full_like(inputs["input_ids"], IGNORE)
    labels.view(-1)[index[live]] = inputs["input_ids"].view(-1)[index[live]]
    return Batch(
        {name: value.to(device) for name, value in inputs.items()},
        *(value.to(device) for value in (labels, real, starts, index, live)),
    )


def completion_mask(samples: list[Sample]) -> Tensor:
    """`[B, C]`, where C is the length of the longest completion."""
    lengths = torch.tensor([len(s.completion_ids) for s in samples])
    return torch.arange(int(lengths.max())) < lengths[:, None]


def count_tokens(samples: list[Sample]) -> int:
    return sum(len(s.completion_ids) for s in samples)
