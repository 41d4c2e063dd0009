"""Completions that are learned from after the policy has moved on."""

from collections import deque
from typing import Any

from .samples import Sample

_KEPT = ("prompt_ids", "completion_ids", "score", "sampler_logprobs", "support")


class ReplayBuffer:
    """The latest `size` groups."""

    def __init__(self, size: int) -> None:
        self.groups: deque[list[Sample]] = deque(maxlen=size)

    def add(self, samples: list[Sample], group_size: int) -> None:
        self.groups.extend(samples[i : i + group_size] for i in range(0, len(samples), group_size))

    def state_dict(self) -> dict[str, Any]:
        return {"groups": [[{n: getattr(s, n) for n in _KEPT} for s in g] for g in self.groups]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.groups.clear()
        self.groups.extend([Sample("", **kept) for kept in group] for group in state["groups"])
