"""How many operations one `dpo_loss` and its backward start, which is what a small batch pays."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastalign as fa
from fastalign import torch_compat

#: By start and live positions: torch operations and launches.
BOUNDS = {
    ("logits", 8): {"cpu": (16, 7), "card": (17, 4)},
    ("hidden", 8): {"cpu": (33, 14), "card": (51, 13)},
    ("hidden", 6): {"cpu": (49, 14), "card": (68, 13)},
}
#: How torch breaks an operation into parts depends on its version.
SLACK = 2


def prepare(start, labels, backend):
    """The step on 2 × 4 positions."""

    def source(trains):
        shapes = [(2, 4, 64)] if start == "logits" else [(2, 4, 16), (64, 16)]
        options = {"dtype": torch.bfloat16, "device": labels.device, "requires_grad": trains}
        tensors = [torch.ones(shape, **options) for shape in shapes]
        return (tensors[0] if start == "logits" else fa.LazyLogits(*tensors)), tensors

    (policy, leaves), (reference, _) = source(True), source(False)
    return lambda: torch.autograd.grad(
        fa.dpo_loss(policy, labels, reference, backend=backend).loss, leaves
    )


class Operations(TorchDispatchMode):
    """Lists the aten calls that are not views, those inside our operators included."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        keys = torch._C.DispatchKey
        ours = op.namespace == "fastalign"
        key = keys.CompositeExplicitAutograd if ours else keys.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(key):
            with self:
                return op._op_dk(key, *args, **(kwargs or {}))
        if not op.is_view:
            self.found.append(op)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def native_calls():
    calls, before = [], sys.getprofile()

    def note(frame, event, function):
        if event == "c_call" and function.__module__ == "fastalign.backends._cpu":
            calls.append(function)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(before)


def on_cpu(start, live):
    step = prepare(start, torch.tensor([-100] * (8 - live) + [3] * live).view(2, 4), "cpu")
    step()
    direct = mock.patch.object(torch_compat, "needs_operator", return_value=False)
    with direct, native_calls() as calls, Operations() as operations:
        step()
    return operations.found, len(calls)


def on_stand_in_card(start, live):
    from triton.runtime.jit import JITFunction

    from tests.backends.triton.stand_in import on_card, stand_in_card

    # Counting the launches needs no kernel to be compiled.
    with stand_in_card("sm_90") as card, mock.patch.object(JITFunction, "run") as launch:
        step = prepare(start, on_card(2, 4, dtype=torch.long), "triton")
        card.answers += [[live, 0, 0], [live, 1]]
        card.clear()
        step()
        return [op for op, _ in card.operations], launch.call_count


COUNTERS = {"cpu": on_cpu}
if importlib.util.find_spec("triton") is not None:
    COUNTERS["card"] = on_stand_in_card


@pytest.mark.parametrize("where", COUNTERS)
@pytest.mark.parametrize(("start", "live"), BOUNDS)
def test_a_step_starts_few_operations(where, start, live):
    operations, launches = COUNTERS[where](start, live)
    most_operations, most_launches = BOUNDS[start, live][where]
    assert 0 < len(operations) <= most_operations + SLACK, operations
    assert 0 < launches <= most_launches
