"""`TopK`: the likeliest entries of a distribution, for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastalign.arguments import INTEGER_DTYPES, check_alike, check_tensor


@dataclass(frozen=True)
class TopK:
    """Some ids and their log-probs, lined up with the labels. Padding is id −1, with log-prob 0.

    `torch.load` reads one back with its default `weights_only=True`, once fastalign is imported.

    Attributes:
        ids: `[..., K]`, integers.
        logprobs: `[..., K]`, normalized over the whole vocabulary.
    """

    ids: Tensor
    logprobs: Tensor

    def __post_init__(self) -> None:
        check_tensor("TopK's ids", self.ids, INTEGER_DTYPES)
        check_tensor("TopK's logprobs", self.logprobs)
        check_alike("TopK's ids", self.ids, "its logprobs", self.logprobs)
        if self.ids.ndim == 0 or self.ids.shape[-1] == 0:
            raise ValueError(
                f"TopK's ids has shape {list(self.ids.shape)}; expected [..., K] with K ≥ 1."
            )

    def to(self, *args: Any, **kwargs: Any) -> TopK:
        """As `Tensor.to`. A dtype applies to the log-probs alone."""
        logprobs = self.logprobs.to(*args, **kwargs)
        ids = self.ids.to(logprobs.device, non_blocking=kwargs.get("non_blocking", False))
        return TopK(ids, logprobs)


# Stored files name this module, so the class must stay importable from it.
torch.serialization.add_safe_globals([TopK])
