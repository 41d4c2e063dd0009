"""Completions that are learned from after the policy has moved on."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .data import Group
from .samples import Sample

_KEPT = ("prompt_ids", "completion_ids", "score", "sampler_logprobs")


def remember_sampler(samples: list[Sample], logprobs: Callable[[list[Sample]], Tensor]) -> None:
    """Give each sample that lacks them its tokens' log-probs under the model that drew it."""
    if new := [sample for sample in samples if sample.sampler_logprobs is None]:
        for sample, row in zip(new, logprobs(new).tolist(), strict=True):
            sample.sampler_logprobs = row[: len(sample.completion_ids)]


class ReplayBuffer:
    """The latest `size` groups."""

    def __init__(self, size: int) -> None:
        self.groups: deque[Group] = deque(maxlen=size)

    def add(self, samples: list[Sample], group_size: int) -> None:
        self.groups.extend(samples[i : i + group_size] for i in range(0, len(samples), group_size))

    def state_dict(self) -> dict[str, Any]:
        groups = [[{name: getattr(s, name) for name in _KEPT} for s in g] for g in self.groups]
        return {"groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.groups.clear()
        self.groups.extend([Sample("", **kept) for kept in group] for group in state["groups"])
