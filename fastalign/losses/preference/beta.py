"""The forms that β can take: a number, one value for each pair, or MM-DPO's rule."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fastalign.arguments import check_choice, check_number, check_tensor, positive_or_nan, readable
from fastalign.losses.common.batch import Batch
from fastalign.objectives.dpo import dynamic_beta


@dataclass(frozen=True)
class DynamicBeta:
    """MM-DPO's β (arXiv 2502.10391), which trusts a pair more the larger its reward margin is.

    `β = base · (1 + w (1 − exp(−k · margin)))`, within `[base, (1 + w) · base]`.

    Attributes:
        margin: `[pairs]`, the chosen reward minus the rejected one. It gets no gradient.
        base: β at a margin of 0.
        w: How far above `base` β can rise, as a share of it.
        k: How quickly it gets there.
        negative: "clamp" gives a negative margin `base`. "abs" drops its sign, which pushes harder
            on the very pairs that the reward model disputes.
    """

    margin: Tensor
    base: float = 0.1
    w: float = 0.5
    k: float = 0.5
    negative: str = "clamp"

    def __post_init__(self) -> None:
        check_tensor("margin", self.margin, None)
        check_number("base", self.base, above=0)
        check_number("w", self.w, at_least=0)
        check_number("k", self.k, above=0)
        check_choice("negative", self.negative, ("clamp", "abs"))
        if readable(self.margin) and self.margin.isnan().any():
            pair = self.margin.isnan().flatten().nonzero()[0].item()
            raise ValueError(f"margin is NaN for pair {pair}; give an unscored pair a margin of 0.")


Beta = float | Tensor | DynamicBeta


def check_beta(beta: Beta, batch: Batch, count: int) -> Tensor | None:
    """Checks `beta`, and returns its `[count]` margins or values; None for a number."""
    if isinstance(beta, DynamicBeta):
        return batch.vector("margin", beta.margin, count, beta.margin.dtype).detach()
    if isinstance(beta, Tensor):
        values = beta.expand(count) if beta.ndim == 0 else beta
        return positive_or_nan("beta", batch.vector("beta", values, count, beta.dtype))
    check_number("beta", beta, above=0)
    return None


def beta_values(beta: Beta, given: Tensor | None, like: Tensor) -> Tensor:
    """β in the shape and type of `like`, from what `check_beta` returned."""
    if given is None:
        assert not isinstance(beta, DynamicBeta)
        return torch.ones_like(like) * beta
    given = given.to(like.dtype)
    if not isinstance(beta, DynamicBeta):
        return given
    margin = given.abs() if beta.negative == "abs" else given
    return dynamic_beta(margin, beta.base, beta.w, beta.k)
