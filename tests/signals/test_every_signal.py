"""What must hold for every signal: memory, masks that are none, and scheduled numbers."""

import pytest
import torch

from benchmarks.meters import PeakMemory
from fastalign import signals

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


@pytest.mark.parametrize("name", ["adaptive_gamma", "effective_sample_size", "gae"])
def test_memory_is_a_few_times_the_inputs(name):
    # Over 32 MiB, so that the C library returns each freed tensor to the system.
    values = torch.randn(2**21 + 1, 2, dtype=torch.float64)
    mask = values > -2
    with PeakMemory("cpu") as peak:
        MASKED[name](values, mask)
    assert not peak.bytes > (10 if name == "gae" else 5.5) * values.nbytes


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_is_none(name, monkeypatch):
    signal, values = MASKED[name], torch.randn(2, 4)
    mask = torch.tensor([[1.0, 1, 0, 1], [0, 1, 1, 1]])
    expected = signal(values, mask.bool())
    with pytest.warns(UserWarning, match="fractions"):
        signal(values, mask / 2)
    bad_masks = [mask.where(mask == 1, bad) for bad in (-100, math.nan)]
    for bad in bad_masks:
        with pytest.raises(ValueError, match="negative number or NaN"):
            signal(values, bad)

    monkeypatch.setattr("fastalign.arguments.readable", lambda _: False)
    assert torch.equal(signal(values, mask), expected)
    assert all(signal(values, bad).isnan().all() for bad in bad_masks)
