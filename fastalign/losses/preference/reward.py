"""The loss of a reward model."""

from __future__ import annotations

from torch import Tensor

from fastalign.arguments import check_number, check_tensor
from fastalign.backends.interface import accumulator_dtype
from fastalign.losses.common.batch import LossOutput, check_normalizer, divide
from fastalign.objectives.preference import bradley_terry


def reward_loss(
    rewards: Tensor,
    *,
    margin: float | Tensor | None = None,
    center_rewards_coefficient: float = 0.0,
    normalizer: float | Tensor | None = None,
) -> LossOutput:
    """Bradley–Terry: the mean over pairs of `−log σ(chosen − rejected − margin)`.

    Args:
        rewards: `[2 · pairs]`, or `[2 · pairs, 1]` as a sequence classifier gives them: the chosen
            sequences' scores, then the rejected ones' in the same order.
        margin: By how much the chosen score should win: a number, or `[pairs]`.
        center_rewards_coefficient: The weight of `(chosen + rejected)²`, which centres the scores.
        normalizer: Replaces the number of pairs as the denominator.

    Returns:
        The loss, and TRL's metrics `accuracy`, `margin` (the mean of `chosen − rejected`) and
        `{min,mean,max}_reward`.
    """
    check_tensor("rewards", rewards)
    if rewards.ndim == 0 or rewards.shape[1:] not in ((), (1,)) or rewards.shape[0] % 2:
        raise ValueError(
            f"rewards has shape {list(rewards.shape)}; expected one score for each sequence, "
            "[2 · pairs] or [2 · pairs, 1]: the chosen ones first, then the rejected ones."
        )
    centering = check_number("center_rewards_coefficient", center_rewards_coefficient, at_least=0)
    check_normalizer(normalizer)
    pairs = rewards.shape[0] // 2
    sides = rewards.to(accumulator_dtype(rewards.dtype)).reshape(2, pairs)
    total = bradley_terry(sides, _read_margin(margin, rewards), centering).sum()
    return LossOutput(divide(total, pairs, normalizer), _metrics(sides.detach()))


def _read_margin(margin: float | Tensor | None, rewards: Tensor) -> float | Tensor:
    if not isinstance(margin, Tensor):
        return 0.0 if margin is None else check_number("margin", margin)
    check_tensor("margin", margin, None)
    pairs = rewards.shape[0] // 2
    if margin.shape not in ((), (pairs,)) or margin.is_complex():
        raise ValueError(
            f"margin has shape {list(margin.shape)} but rewards has shape {list(rewards.shape)}; "
            f"expected a number, or real values of shape [{pairs}]."
        )
    if margin.device != rewards.device:
        raise ValueError(f"margin is on {margin.device} but rewards on {rewards.device}; move one.")
    return margin.to(accumulator_dtype(rewards.dtype))


def _metrics(sides: Tensor) -> dict[str, Tensor]:
    if sides.shape[1] == 0:
        sides = sides.new_zeros((2, 1))
    return {
        "accuracy": (sides[0] > sides[1]).to(sides.dtype).mean(),
        "margin": (sides[0] - sides[1]).mean(),
        "min_reward": sides.amin(),
        "mean_reward": sides.mean(),
        "max_reward": sides.amax(),
    }
