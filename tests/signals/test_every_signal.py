"""What must hold for every signal: memory, masks that are none, and scheduled numbers."""

import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks.meters import PeakMemory
from fastalign import signals
from tests.budget import LONG

#: Calls on `[B, T]` values and a mask.
MASKED = {
    "adaptive_gamma": lambda x, m: signals.adaptive_gamma(x, mask=m),
    "effective_sample_size": lambda x, m: signals.effective_sample_size(x, mask=m),
    "gae": lambda x, m: signals.gae(x, x, m, final_values=x[:, 0])[0],
    "group_advantages": lambda x, m: signals.group_advantages(x, mask=m),
    "high_entropy_mask": signals.high_entropy_mask,
    "kl_shaped_rewards": lambda x, m: signals.kl_shaped_rewards(x[:, 0], x, x, m, kl_coef=1),
    "leave_one_out_advantages": lambda x, m: signals.leave_one_out_advantages(x, mask=m),
    "load_balance_loss": lambda x, m: signals.load_balance_loss(x.view(len(x), 2, -1), m[:, :2]),
    "off_policy_mask": lambda x, m: signals.off_policy_mask(x, x, x[:, 0], m, threshold=1),
    "sampler_correction": lambda x, m: signals.sampler_correction(x, x, m),
    "whiten": signals.whiten,
}


def _memory_over_input(name):
    values = torch.randn(2**21 + 1, 2, dtype=torch.float64)
    mask = values > -2
    with PeakMemory("cpu") as peak:
        MASKED[name](values, mask)
    return peak.bytes / values.nbytes


@pytest.mark.parametrize("name", ["adaptive_gamma", "effective_sample_size", "gae"])
def test_memory_is_a_few_times_the_inputs(in_a_fresh_heap, name):
    assert not in_a_fresh_heap(_memory_over_input, name) > (10 if name == "gae" else 5.5)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_is_none(name, monkeypatch):
    signal, values = MASKED[name], torch.randn(2, 4)
    mask = torch.tensor([[1.0, 1, 0, 1], [0, 1, 1, 1]])
    expected = signal(values, mask.bool())
    bad_masks = [mask.where(mask == 1, bad) for bad in (-100, 0.5, math.nan)]
    for bad in bad_masks:
        with pytest.raises(ValueError, match="negative number, a fraction or NaN"):
            signal(values, bad)

    monkeypatch.setattr("fastalign.arguments.readable", lambda _: False)
    assert torch.equal(signal(values, mask), expected)
    assert all(signal(values, bad).isnan().all() for bad in bad_masks)


def moving_baseline(x, m, v):
    baseline = signals.MovingBaseline(v)
    return [baseline(x + step) for step in range(3)]


def combined(x, m, v):
    rewards, weights = {"a": x, "b": x.exp()}, {"a": v, "b": 1 - v}
    by_task = {"tasks": ["p", "q"], "task_weights": {"q": {"a": 0, "b": 2 * v}}}
    return [signals.combine_rewards(rewards, weights, **options) for options in ({}, by_task)]


#: Calls in which every float option depends on `v`, which lies between 0 and 1.
SCHEDULED = {
    "adaptive_gamma": lambda x, m, v: signals.adaptive_gamma(x, min_ess=v, max_weight_ratio=9 / v),
    "combine_rewards": combined,
    "gae": lambda x, m, v: signals.gae(x, -x, m, gamma=v, lam=1 - v, final_values=x[:, 0]),
    "high_entropy_mask": lambda x, m, v: signals.high_entropy_mask(x, m, top=v),
    "kl_shaped_rewards": lambda x, m, v: signals.kl_shaped_rewards(x[:, 0], x, -x, m, kl_coef=v),
    "length_penalty": lambda x, m, v: signals.length_penalty(x, 2 * v, ramp=v),
    "MovingBaseline": moving_baseline,
    "off_policy_mask": lambda x, m, v: signals.off_policy_mask(x, -x, x, m, threshold=v),
    "sampler_correction": lambda x, m, v: [
        signals.sampler_correction(
            x, -x, m, level="token", mode=mode, min_weight=v, max_weight=4 * v
        )
        for mode in ("mask", "truncate")
    ],
    "transform_rewards": lambda x, m, v: [
        signals.transform_rewards(x, "exp", beta=2 * v),
        signals.transform_rewards(x, "clipped_exp", beta=v, epsilon=v),
        signals.transform_rewards(x, "power", alpha=2 * v),
        signals.transform_rewards(x, "threshold", threshold=v),
    ],
}


@pytest.mark.parametrize("name", SCHEDULED)
def test_a_scheduled_number_keeps_one_graph(name):
    signal, values, mask = SCHEDULED[name], torch.randn(2, 5), torch.rand(2, 5) < 0.8
    for tensor in () if LONG else (values, mask):  # Symbolic shapes take most of the time.
        torch._dynamo.mark_static(tensor)
    torch.compiler.reset()
    compiled = torch.compile(signal, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, number in enumerate((0.31, 0.93, 0.5, 0.2, 0.77)):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found = compiled(values, mask, number)
        assert_close(found, signal(values, mask, number))
