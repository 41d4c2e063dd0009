"""From prompts and completions to token ids, within the length limits."""

import contextlib
import itertools
import json
import sys
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import find_adapter_config_file, has_file
from trl.data_utils import common_prefix_length

from .batches import IGNORE, Batch, collate, completion_mask, count_tokens
from .chat import Chat
from .images import MARK, Vision, as_turns
from .samples import BadRow, LeftOut, Messages, Plain, Sample

__all__ = ["IGNORE", "Batch", "Encoder", "collate", "completion_mask", "count_tokens"]


class Encoder:
    """A model's tokenizer, its chat template, its image processor and the length limits.

    With `whole`, a text is just what the template writes, as a reward model reads it. A trained
    one, named by `model`, keeps its own padding and its own length limit.
    """

    def __init__(self, args: Namespace, model: str | None = None, *, whole: bool = False) -> None:
        self.args, self.whole, self.name = args, whole, model or args.model
        try:
            self.base = _base(self.name)
            saved = self.base != self.name and has_file(self.name, "tokenizer_config.json")
            source = self.name if saved else self.base
            self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        except (OSError, ValueError) as error:
            raise SystemExit(f"{self.name}: not a model's folder or Hub name: {error}") from None
        if tokenizer.eos_token is None:
            tokenizer.eos_token = tokenizer.sep_token
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        config, listed = transformers.PretrainedConfig(), None
        with contextlib.suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(self.base)
        with contextlib.suppress(OSError):
            listed = transformers.GenerationConfig.from_pretrained(self.base).eos_token_id
        listed = [listed] if isinstance(listed, int) else listed or []
        self.chat = Chat(tokenizer, [tokenizer.eos_token_id, *listed])
        self.stop_ids = self.chat.stop_ids  # the ends of a turn
        self.pad_id, self.room, self.shortened = tokenizer.pad_token_id, None, 0
        self.sees = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        if getattr(args, "image_size", None) and not (self.sees or model):
            raise SystemExit(f"--image-size has no effect with {self.name}, which reads only text")
        self.processor: Any = None  # a vision-language model's, once it is needed
        if self.sees and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            self._load_processor()
            self.chat = self.image_chat
        if whole and model:
            text = config.get_text_config()
            positions = getattr(text, "max_position_embeddings", None) or sys.maxsize
            self.room = min(positions, tokenizer.model_max_length)
            # It scores the last token that is not padding. A late merge is too rare to end a text.
            rare = next(i for i in range(tokenizer.vocab_size)[::-1] if i not in self.stop_ids)
            self.pad_id = rare if getattr(text, "pad_token_id", None) is None else text.pad_token_id

    def encode(self, sample: Sample) -> Sample:
        """A long prompt loses its oldest text, and a long completion its end."""
        limits = self.args.max_prompt_tokens, self.args.max_completion_tokens
        if self.room is None:
            return self._encode(sample, *limits)
        if (uncut := self._encode(sample, sys.maxsize, sys.maxsize)).length <= self.room:
            return uncut
        warnings.warn(f"{self.name} reads {self.room} tokens; longer texts are cut", stacklevel=1)
        return self._encode(sample, self.room // 2, self.room // 2)

    def encode_prompt(self, sample: Sample) -> Sample:
        if sample.images:
            raise BadRow("it has images, and the examples sample from text alone")
        if raw := self._raw(sample):
            ids = self._ids(raw[0], special=raw[2])
            ids, cut = self._cut_ids(ids, self.args.max_prompt_tokens)
        else:
            _, prompt, cut = self._cut_turns(sample, self.args.max_prompt_tokens)
            ids = self._ids(prompt)
        self.shortened += cut
        return replace(sample, prompt_ids=ids, completion_ids=[], learned=None)

    def check_pair(self, chosen: Sample, rejected: Sample) -> None:
        """Two texts that differ must still differ once they are encoded."""
        same = chosen.completion_ids == rejected.completion_ids
        if same and chosen.completion != rejected.completion:
            if len(chosen.completion_ids) == self.args.max_completion_tokens:
                raise LeftOut("chosen and rejected differ only after --max-completion-tokens")
            raise LeftOut("chosen and rejected differ only in what the template or tokenizer drops")

    def collate(self, samples: list[Sample], packed: bool, device: torch.device) -> Batch:
        batch = collate(samples, self.pad_id, packed, device)
        if any(sample.images for sample in samples):
            limit = self.args.max_prompt_tokens
            prompts = [self._cut_turns(s, limit)[1] if s.images else "" for s in samples]
            seen = self.vision.inputs(prompts, samples, batch.labels.shape[1])
            batch.inputs.update({name: value.to(device) for name, value in seen.items()})
        return batch

    def _encode(self, sample: Sample, prompt_limit: int, limit: int) -> Sample:
        if sample.images:
            self._check_images(sample)
        learned: list[bool] = []
        if raw := self._raw(sample):
            prompt_ids, ids = self._divide(*raw)
            prompt_ids, cut = self._cut_ids(prompt_ids, prompt_limit)
        else:
            turns, text, cut = self._cut_turns(sample, prompt_limit)
            reply = as_turns(sample.completion, "assistant")
            if self.whole:
                whole = self.chat.whole(turns + reply, sample.tools)
                prompt_ids, ids = self._divide(text, whole, special=False)
            else:
                prompt_ids = self.vision.ids(text, sample) if sample.images else self._ids(text)
                ids = []
                for piece, own in self._chat(sample).reply(turns, reply, sample.tools):
                    new = self._continuation(text, piece)
                    text, ids, learned = text + piece, ids + new, learned + [own] * len(new)
        text_ids = ids if sample.images else prompt_ids + ids
        if getattr(self.processor, "image_token_id", None) in text_ids:
            raise BadRow("its text holds the model's image token where there is no image")
        self.shortened += cut or len(ids) > limit
        mask = None if all(learned[:limit]) else learned[:limit]
        return replace(sample, prompt_ids=prompt_ids, completion_ids=ids[:limit], learned=mask)

    def _raw(self, sample: Sample) -> tuple[str, str, bool] | None:
        """If no template applies: the prompt, the whole text, and whether they lack BOS and EOS."""
        prompt, completion, eos = sample.prompt, sample.completion, self.tokenizer.eos_token
        if not isinstance(prompt, str) or not isinstance(completion, str):
            return None
        formatted = prompt.startswith(tuple(self.tokenizer.all_special_tokens))
        plain = self.args.plain_text or self._chat(sample).own or isinstance(prompt, Plain)
        if sample.tools and (formatted or plain):
            warnings.warn("tools need a chat template; the model will not see them", stacklevel=1)
        if formatted:
            return prompt, prompt + completion.rstrip().removesuffix(eos) + eos, False
        return (str(prompt), prompt + completion, True) if plain else None

    def _ids(self, text: str, special: bool = False) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        return ids

    def _divide(self, prompt: str, whole: str, special: bool) -> tuple[list[int], list[int]]:
        """A token that spans the seam belongs to the completion. The first is never predicted."""
        ids = self._ids(whole, special)
        if special and ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        seam = max(1, min(common_prefix_length(self._ids(prompt, special), ids), len(ids) - 1))
        return ids[:seam], ids[seam:]

    def _continuation(self, before: str, piece: str) -> list[int]:
        """No token may span the seam: sampling cannot change the tokens that it starts from."""
        old, new = self._ids(before), self._ids(before + piece)
        return new[len(old) :] if new[: len(old)] == old else self._ids(piece)

    def _cut_ids(self, ids: list[int], limit: int) -> tuple[list[int], bool]:
        """Keep the end of a text, after its BOS or its template's header."""
        if len(ids) <= limit:
            return ids, False
        header = common_prefix_length(ids, self._ids(self.chat.header))
        keep = min(max(header, ids[0] in self.tokenizer.all_special_ids), limit - 1)
        return ids[:keep] + ids[keep - limit :], True

    def _cut_turns(self, sample: Sample, limit: int) -> tuple[Messages, str, bool]:
        """The prompt's turns, their text, and whether they were cut. An image counts as its tag."""
        turns, cut = as_turns(sample.prompt, "user", len(sample.images)), False
        while True:
            text = self._chat(sample).prompt(turns, sample.tools)
            if (excess := len(self._ids(text)) - limit) <= 0:
                return turns, text, cut
            turns, cut = self._shorter(turns, excess), True

    def _shorter(self, turns: Messages, excess: int) -> Messages:
        """Drop the oldest exchange that has no image, or else the start of the longest text."""
        users = [i for i, turn in enumerate(turns) if turn["role"] == "user"]
        for first, after in itertools.pairwise(users):
            if not any(MARK in turn["content"] for turn in turns[first:after]):
                return turns[:first] + turns[after:]
        turn = max(turns, key=lambda turn: len(turn["content"].replace(MARK, "")))
        text = turn["content"].replace(MARK, "")
        if len(text) < 2:
            raise BadRow("the chat template and the tools alone fill --max-prompt-tokens")
        drop = min(max(1, len(self.tokenizer.decode(self._ids(text)[:excess]))), len(text) // 2)
        pieces = turn["content"].split(MARK)
        for i, piece in enumerate(pieces):
            pieces[i], drop = piece[drop:], max(0, drop - len(piece))
        turn["content"] = MARK.join(pieces)
        return turns

    def _chat(self, sample: Sample) -> Chat:
        return self.image_chat if sample.images else self.chat

    def _check_images(self, sample: Sample) -> None:
        if self.whole:
            raise SystemExit(f"the data has images, which a reward model ({self.name}) cannot see")
        if not self.sees:
            raise BadRow(f"it has images, but {self.name} is not a vision-language model")
        if getattr(self.args, "packed", False):
            raise SystemExit("--packed cannot take images; --share-prefixes also skips the padding")
        if self.processor is None:
            self._load_processor()
        if self.image_chat.own or self._raw(sample):
            raise BadRow("images need a prompt that goes through the model's own chat template")

    def _load_processor(self) -> None:
        self.vision = Vision(self.base, getattr(self.args, "image_size", None))
        self.processor = self.vision.processor
        self.image_chat = Chat(self.processor, self.stop_ids)
        self.stop_ids = self.image_chat.stop_ids


def _base(name: str) -> str:
    """The model under an adapter, or else `name` itself."""
    if file := find_adapter_config_file(name):
        return str(json.loads(Path(file).read_text(encoding="utf-8"))["base_model_name_or_path"])
    return name
