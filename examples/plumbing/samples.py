"""A prompt and one completion, as every part of the plumbing passes them on."""

from dataclasses import dataclass, field
from typing import Any

import fastalign as fa

Messages = list[dict[str, Any]]
Text = str | Messages


class BadRow(ValueError):
    """What is wrong with a row. Whoever catches it adds the file and the line."""


class LeftOut(BadRow):
    """Why a sound row has nothing to learn from. Such rows are counted, and the run goes on."""


class Plain(str):
    """The start of a text that the completion continues: never put in a chat template."""


@dataclass
class Sample:
    """`layouts` fills in the texts and what goes with them, and `tokens.Encoder` the ids."""

    prompt: Text
    completion: Text = ""
    answer: str | None = None  # what a verifier expects
    score: float | None = None
    safety: float | None = None
    reference: float | None = None  # the reference model's summed log-prob
    sampler_logprobs: list[float] | None = None  # per token, of the model that drew it
    finished: bool = True  # False if sampling stopped at the length limit
    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None  # their schemas, for the chat template
    images: list[dict[str, Any]] = field(default_factory=list)  # as `datasets.Image` stores them
    row: dict[str, Any] = field(default_factory=dict)  # every field, for a user's reward function
    learned: list[bool] | None = None  # per token; False in a tool's turn. None for all
    support: list[list[int]] | None = None  # per token, the ids that top-k and top-p left
    top_k: fa.TopK | None = None  # per token, a teacher's

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.completion_ids)
