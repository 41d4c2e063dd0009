"""Direct preference optimization (arXiv 2305.18290) and its variants, for each pair.

A loss type is one function under `@dpo_type`. Its parameters are named after the attributes of
`PairInputs` that it needs, and it returns `[pairs]` losses. `dpo_loss` works out from those names
which options the type honours, and refuses the others.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastalign.arguments import log, scalar
from fastalign.objectives.dpo_scores import bounded

Function = TypeVar("Function", bound=Callable[..., Tensor])
Sort = Callable[[Tensor], Tensor]


def dynamic_beta(margin: Tensor, base: float, w: float, k: float) -> Tensor:
    """Per-pair β of MM-DPO (arXiv 2502.10391): `base · (1 + w (1 − exp(−k · margin)))`.

    Args:
        margin: `[pairs]`, the chosen reward minus the rejected one.

    Returns:
        `[pairs]`, within `[base, (1 + w) · base]`.
    """
    return base * (1 - w * torch.expm1(-k * margin.clamp(min=0)))


@dataclass(frozen=True)
class PairInputs:
    """What a loss type can ask for. In a `[2, pairs]` tensor, row 0 is chosen and row 1 rejected.

    Attributes:
        logprobs: `[2, pairs]` sums of `log π`.
        ratios: `[2, pairs]` sums of `log π − log π_ref`.
        scores: `ratios` after the f-divergence.
        lengths: `[2, pairs]` counts of live tokens.
        beta: `[pairs]`.
        smoothing: `ε`, the share of labels that are taken to be flipped.
        tau: DiscoPOP's temperature.
        nll: A live pair's equal share of the chosen tokens' cross-entropy; None unless asked for.
    """

    logprobs: Tensor
    ratios: Tensor
    scores: Tensor
    lengths: Tensor
    beta: Tensor
    smoothing: float
    tau: float
    nll: Tensor | None

    @property
    def z(self) -> Tensor:
        """`β` times the chosen score minus the rejected one."""
        return self.beta * (self.scores[0] - self.scores[1])

    @property
    def gap(self) -> Tensor:
        """The chosen score per token minus the rejected one."""
        means = self.scores / self.lengths.clamp(min=1)
        return means[0] - means[1]

    @property
    def live(self) -> Tensor:
        """Whether the pair has any live token. The loss of any other is discarded."""
        return self.lengths.sum(0) > 0

    def sort(self, values: Tensor) -> Tensor:
        """Puts the live pairs' `values` in rising order, in the live pairs' places."""
        # Two stable sorts, rather than +∞ for the dead: a NaN would sort behind that and be lost.
        dead = (~self.live).to(torch.uint8)
        order = values.argsort(stable=True)
        order = order[dead[order].argsort(stable=True)]
        return values[order[dead.argsort(stable=True).argsort()]]


class DpoType(NamedTuple):
    """A loss type's function, and the names of its parameters."""

    function: Callable[..., Tensor]
    reads: tuple[str, ...]

    def losses(self, inputs: PairInputs) -> Tensor:
        """`[pairs]`."""
        return self.function(*[getattr(inputs, name) for name in self.reads])


DPO_TYPES: dict[str, DpoType] = {}


def dpo_type(function: Function) -> Function:
    """Makes `function` a `loss_type` of `dpo_loss`, under its own name."""
    DPO_TYPES[function.__name__] = DpoType(function, tuple(inspect.signature(function).parameters))
    return function


@dpo_type
def sigmoid(z: Tensor, smoothing: float) -> Tensor:
    """`−(1 − ε) log σ(z) − ε log σ(−z)`: DPO, or conservative DPO for `ε > 0`."""
    if smoothing == 0:  # an infinite z must not meet a factor of 0
        return -logsigmoid(z)
    return -(1 - smoothing) * logsigmoid(z) - smoothing * logsigmoid(-z)


@dpo_type
def hinge(z: Tensor) -> Tensor:
    """SLiC (arXiv 2305.10425): `max(0, 1 − z)`."""
    return torch.relu(1 - z)


@dpo_type
def ipo(gap: Tensor, beta: Tensor) -> Tensor:
    """IPO (arXiv 2310.12036): `(gap − 1 / (2β))²`, for the gap in mean log-ratio per token."""
    return (gap - 0.5 / beta).square()


@dpo_type
def robust(z: Tensor, smoothing: float) -> Tensor:
    """Robust DPO (arXiv 2403.00409): unbiased when a share `ε` of the labels is flipped."""
    if smoothing == 0:
        return -logsigmoid(z)
    return (-(1 - smoothing) * logsigmoid(z) + smoothing * logsigmoid(-z)) / (1 - 2 * smoothing)


@dpo_type
def sigmoid_norm(gap: Tensor, beta: Tensor) -> Tensor:
    """Length-normalized DPO: `−log σ(β · gap)`."""
    return -logsigmoid(beta * gap)


@dpo_type
def exo_pair(z: Tensor, smoothing: float) -> Tensor:
    """EXO (arXiv 2402.00856): `KL((σ(z), σ(−z)) ‖ (1 − ε, ε))`, for `ε > 0`."""
    agrees = z.sigmoid() * (logsigmoid(z) - log(1 - smoothing))
    return agrees + (-z).sigmoid() * (logsigmoid(-z) - log(smoothing))


@dpo_type
def udpo(z: Tensor, smoothing: float) -> Tensor:
    """UDPO (arXiv 2607.03248): `−α log(σ(z) + a σ(−z))`.

    `a = ε / (1 − ε)` is the odds of a flipped label, and `α = (1 + √a) / (1 − √a)` makes the
    steepest slope 1.
    """
    if smoothing == 0:
        return -logsigmoid(z)
    odds = smoothing / (1 - smoothing)
    scale = 2 / (1 - scalar(odds) ** 0.5) - 1
    # σ(z) + a σ(−z) = 1 − (1 − a) σ(−z), but for a tiny `a` that would round to 0.
    return -scale * torch.logaddexp(logsigmoid(z), logsigmoid(-z) + log(odds))


@dpo_type
def discopop(z: Tensor, tau: float) -> Tensor:
    """DiscoPOP (arXiv 2406.08414): `−σ(−z/τ) log σ(z) + σ(z/τ) exp(−z)`."""
    # The second term is one exponential: taken apart it is 0 · ∞ below z = −89.
    return -(-z / tau).sigmoid() * logsigmoid(z) + bounded(torch.exp, logsigmoid(z / tau) - z)


@dpo_type
def nca_pair(ratios: Tensor, beta: Tensor) -> Tensor:
    """NCA (arXiv 2402.05369): `−log σ(βc) − ½ log σ(−βc) − ½ log σ(−βr)`."""
    rewards = beta * ratios
    return -logsigmoid(rewards[0]) - logsigmoid(-rewards).mean(0)


@dpo_type
def bco_pair(ratios: Tensor, beta: Tensor) -> Tensor:
    """BCO (arXiv 2404.04656), with no reward shift: `−log σ(βc) − log σ(−βr)`."""
    return -logsigmoid(beta * ratios[0]) - logsigmoid(-beta * ratios[1])


@dpo_type
def sppo_hard(ratios: Tensor, beta: Tensor) -> Tensor:
    """SPPO (arXiv 2405.00675) with hard labels: `(c − 1 / (2β))² + (r + 1 / (2β))²`."""
    target = 0.5 / beta
    return (ratios[0] - target).square() + (ratios[1] + target).square()


@dpo_type
def apo_zero(ratios: Tensor, beta: Tensor) -> Tensor:
    """APO (arXiv 2408.06266), for data better than the model: `σ(−βc) + σ(βr)`."""
    return (-beta * ratios[0]).sigmoid() + (beta * ratios[1]).sigmoid()


@dpo_type
def apo_down(ratios: Tensor, beta: Tensor) -> Tensor:
    """APO (arXiv 2408.06266), for data worse than the model: `σ(βc) + σ(−β(c − r))`."""
    return (beta * ratios[0]).sigmoid() + (beta * (ratios[1] - ratios[0])).sigmoid()


@dpo_type
def aot(logprobs: Tensor, ratios: Tensor, beta: Tensor, smoothing: float, sort: Sort) -> Tensor:
    """AOT (arXiv 2406.05882): `sigmoid` of the policy's sorted margins minus the reference's."""
    margins = logprobs[0] - logprobs[1]
    reference_margins = (margins - (ratios[0] - ratios[1])).detach()
    return sigmoid(beta * (sort(margins) - sort(reference_margins)), smoothing)


@dpo_type
def aot_unpaired(ratios: Tensor, beta: Tensor, smoothing: float, sort: Sort) -> Tensor:
    """AOT (arXiv 2406.05882): `sigmoid` of the sorted `c` minus the sorted `r`."""
    return sigmoid(beta * (sort(ratios[0]) - sort(ratios[1])), smoothing)


@dpo_type
def sft(nll: Tensor) -> Tensor:
    """The chosen tokens' mean cross-entropy, to be mixed with another type."""
    return nll
