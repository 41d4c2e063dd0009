"""The divergences where the suite does not reach: tiles' edges and layouts."""

import math
import warnings
from unittest import mock

import pytest
import torch

import fastalign as fa
from fastalign.backends import registry
from fastalign.backends.divergence import (
    RESULT_ROWS,
    Comparison,
    FusedDivergence,
    Kind,
    Model,
    Stored,
)
from fastalign.backends.torch.divergence import PlainKernels
from fastalign.logprobs.targets import Targets
from tests.suite.cases import assert_gradients, assert_values
from tests.suite.divergences import related


def laid_out(values, layout):
    """A view of the same values, with NaN around it, and all of its memory."""
    if layout.startswith("tokens"):
        view, memory = laid_out(values.T, layout.replace("tokens", "columns"))
        return view.T, memory
    rows, columns = values.shape
    first, step = {"columns": (0, 1), "columns+1": (1, 1), "strided": (0, 2)}[layout]
    memory = values.new_full((rows + 1, (first + columns * step) // 16 * 16 + 16), math.nan)
    return memory[:rows, first : first + columns * step : step].copy_(values), memory


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts"),
    [
        ((1, 16 * 4096 + 3), torch.bfloat16, ("columns", "columns+1", "columns")),
        ((3, 4101), torch.float32, ("strided", "columns", "columns+1")),
        ((37, 131), torch.float32, ("tokens", "tokens+1", "tokens")),
        ((37, 131), torch.float16, ("columns", "tokens", "tokens+1")),
    ],
    ids=["wide", "strided", "kept", "mixed"],
)
def test_stored_chunks_of_every_layout(target, real_shapes, shape, dtype, layouts):
    """The first has more tiles than a fold takes at once, and exactly `out` is written."""
    z, t = (4 * torch.randn(2, *shape)).to(dtype)
    ones = torch.ones(shape[0], device=target.device)
    backend = registry.select(target.backend, ones.device, dtype)
    model = Model(ones.new_ones(shape[0], 8, dtype=dtype) if shape[0] > 3 else None)
    make = backend.divergence_kernels if isinstance(backend, FusedDivergence) else PlainKernels
    kernels = make(Comparison(model, model, ones, Kind.FORWARD_KL, 0.5))
    values = (x.to(ones.device) for x in (z, t, torch.full_like(z, math.nan)))
    (student, _), (teacher, _), (out, memory) = map(laid_out, values, layouts)

    found = ones.new_empty(RESULT_ROWS, shape[0])
    kernels.finish(kernels.add_gaps([(Stored(student), Stored(teacher))]), None, found)
    kernels.gradient(Stored(student), Stored(teacher), found[2:], Stored(out))
    log_q, log_p = z.double().log_softmax(1), t.double().log_softmax(1)
    assert_values(found[0], (log_p.exp() * (log_p - log_q)).sum(1))
    assert_gradients([out], [log_q.exp() - log_p.exp()])
    assert memory.isfinite().sum() == out.numel()


@pytest.fixture
def real_shapes(target):
    """Undoes the larger tiles that the interpreter's target has."""
    if target.id == "triton-interpreter":
        from fastalign.backends.triton import divergence
        from tests.backends.triton.targets import DIVERGENCE_SHAPES

        with mock.patch.multiple(divergence, **DIVERGENCE_SHAPES):
            yield
    else:
        yield


@pytest.fixture
def in_place(monkeypatch):
    """The path of logits on an accelerator, which finds no live rows and so needs no sync."""
    labels = Targets.labels
    monkeypatch.setattr(Targets, "labels", lambda self, dtype, *_: labels(self, dtype, False))


def test_logits_that_are_read_where_they_lie(target, in_place):
    mask = torch.tensor([[1, 1, 0, 1], [1, 0, 1, 1]])
    both = related(target, ("logits", "logits"), "jsd", (2, 4), shift=True, mask=mask)
    both.student.labels.clamp_(min=0)
    wide = torch.nn.functional.pad(both.student.tensors[0].detach(), (0, 5, 0, 1))
    both.student.tensors = (wide[:, :-1].requires_grad_(),)
    upstream = torch.randn(2, 4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*taken for padding")
        clean, gradients = both.assert_matches_float64(upstream)
        for case in (both.student, both.teacher):
            case.tensors[0].data[(clean == 0).roll(-1, 1)] = math.nan
        found = both.divergence()
    assert torch.equal(found, clean)
    upstream[clean.cpu() == 0] = math.nan
    assert torch.equal(*both.student.gradients(found, upstream), *gradients)


def test_a_label_out_of_range_gives_nan_where_nothing_can_raise(in_place):
    found = fa.token_divergence(torch.randn(3, 7), torch.tensor([0, 7, -100]), torch.randn(3, 7))
    assert found.isnan().tolist() == [False, True, False]
