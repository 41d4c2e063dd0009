"""Work goes to the caller's stream and device, waits for nothing, and can be captured."""

import warnings
from dataclasses import replace

import pytest
import torch

from tests.gpu.steps import DIVERGENCES, LOSSES, dpo, make_case, step
from tests.suite.cases import FORMS, assert_same_bits


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_side_stream(gpu, form, loss):
    case = make_case(gpu, form)
    expected = step(loss, case)
    first = torch.full_like(case.tensors[0], torch.nan).requires_grad_()
    late = replace(case, tensors=(first, *case.tensors[1:]))
    torch.cuda.synchronize()
    # Both streams are kept busy, the default one for longer. A kernel on it would run too late,
    # and one on any third stream would read the input before it is written.
    torch.cuda._sleep(400_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        first.detach().copy_(case.tensors[0].detach())
        found = [result.clone() for result in step(loss, late)]
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_device_that_is_not_current(gpu, form, loss):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    with torch.cuda.device(1):
        case = make_case(gpu, form)
        expected = step(loss, case)
    with torch.cuda.device(0):
        found = step(loss, case)
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in found} == {1}
    assert_same_bits(found, expected)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("backend", [None, "auto"], ids=["named", "auto"])
def test_a_step_from_logits_replays_in_a_graph(gpu, loss, backend):
    captured, other = make_case(gpu, "logits"), make_case(gpu, "logits")
    for case in (captured, other):
        case.common["backend"] = backend or gpu.backend
    expected = step(loss, other)  # and every kernel is compiled
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(loss, captured)
    captured.tensors[0].detach().copy_(other.tensors[0].detach())
    captured.labels.copy_(other.labels)
    graph.replay()
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("form", "loss", "allowed"),
    [("head", dpo, 2), ("frozen", dpo, 2), *(("logits", x, 0) for x in (dpo, *DIVERGENCES))],
)
def test_syncs(gpu, form, loss, allowed):
    case = make_case(gpu, form)
    step(loss, case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn" if allowed else "error")
        try:
            step(loss, case)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) <= allowed
