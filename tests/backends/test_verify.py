from functools import partial
from unittest import mock

import pytest
import torch

from fastalign.backends import registry
from fastalign.backends.preference_epilogue import PreferenceEpilogue
from fastalign.backends.verify import comparison
from tests.backends import faulty
from tests.suite.cases import DTYPES, name_of

CPU = torch.device("cpu")
FAULTY = partial(faulty.FaultyDivergence, "triton")


def failures(backend, part, device=CPU, dtype=torch.bfloat16):
    findings = comparison.compare(backend, device, dtype, part, thorough=True)
    return {finding.quantity for finding in findings if not finding.passed}


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("part", comparison.PARTS)
def test_every_backend_passes(target, part, dtype):
    device = torch.empty(0, device=target.device).device
    assert not failures(registry.select(target.backend, device, dtype), part, device, dtype)


@pytest.mark.parametrize(
    ("backend", "part", "quantity"),
    [
        (faulty.WrongGradient("triton"), "logits", "the logits' gradient"),
        (faulty.LosesLastColumn("triton"), "logits", "the logits' gradient"),
        (faulty.RoundsItsLogits("triton"), "head", "the log-probs from hidden states"),
        (FAULTY(faulty.subtracts_the_sums), "divergence", "close models' divergence"),
        (FAULTY(faulty.keeps_no_bias), "divergence", "the jsd divergence's gradient"),
    ],
)
def test_a_planted_fault_is_found_in_its_own_part(backend, part, quantity):
    found = {each: failures(backend, each) for each in comparison.PARTS}
    assert quantity in found.pop(part)
    assert not any(found.values())


@pytest.mark.parametrize(
    ("backend", "quantity"),
    [
        (faulty.IgnoresFactors("triton"), "a shortlist's gradient"),
        (faulty.MisreadsTargetLogits("triton", 0.01), "a shortlist's squares"),
        (faulty.MisreadsTargetLogits("triton", -0.01), "a shortlist's squares"),
    ],
    ids=["no_factors", "understated", "overstated"],
)
def test_the_first_use_check_finds_a_fault_that_only_a_shortlist_would_meet(backend, quantity):
    findings = comparison.compare(backend, CPU, torch.bfloat16, "head", thorough=False)
    assert [finding.quantity for finding in findings if not finding.passed] == [quantity]


def test_faults_in_the_epilogues_are_found():
    backend = registry.load("cpu")
    if not isinstance(backend, PreferenceEpilogue):
        pytest.skip(backend)
    pairs, tokens = backend.preference_epilogue, backend.policy_epilogue
    with mock.patch.multiple(
        backend,
        preference_epilogue=lambda x, options, out: pairs(x, options._replace(smoothing=0.01), out),
        policy_epilogue=lambda arrays, options, out: tokens(
            arrays, options._replace(log_high=0.2), out
        ),
    ):
        assert len(failures(backend, "epilogues")) == 4
