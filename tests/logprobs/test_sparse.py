"""What `ids`, `support` and `return_top_k` do alike on every backend."""

import io
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastalign as fa
from fastalign.backends import sparse
from fastalign.logprobs import from_hidden, from_logits
from fastalign.logprobs.head_pass import HeadPass
from tests.suite.cases import assert_gradients, assert_values, build, peaked, relative_error
from tests.suite.picks import FIELDS, assert_fields, fused, likely_ids, naive, with_labels
from tests.suite.test_saved_tensors import with_gaps
from tests.targets import Target

CPU, TORCH = Target("cpu", "cpu"), Target("torch", "torch")
BOTH = ("logits", "head")


def picks_for(case, by_support):
    ids = likely_ids(case)
    return {"ids": ids, "support": with_labels(case, ids) if by_support else None}


def test_a_top_k_is_saved_loaded_and_moved():
    top_k, file = fa.TopK(torch.tensor([[3, -1]]), torch.tensor([[-0.5, 0]])), io.BytesIO()
    torch.save(top_k.to(torch.bfloat16), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert (loaded.ids.tolist(), loaded.ids.dtype) == ([[3, -1]], torch.int64)
    assert (loaded.logprobs.tolist(), loaded.logprobs.dtype) == ([[-0.5, 0]], torch.bfloat16)
    assert loaded.to("meta").ids.is_meta


@pytest.mark.parametrize(
    ("ids", "logprobs", "message"),
    [
        (torch.zeros(2), torch.zeros(2).long(), "ids has dtype"),
        (torch.zeros(2).long(), torch.zeros(3), r"shape \[2\].*shape \[3\]"),
        (torch.zeros(2, 0).long(), torch.zeros(2, 0), "K ≥ 1"),
    ],
)
def test_a_bad_top_k(ids, logprobs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa.TopK(ids, logprobs)


BAD_VALUES = [
    ({"ids": [[0], [9]]}, r"ids holds 9, .*\[0, 9\)"),
    ({"ids": [[0], [-100]]}, "ids holds -100"),
    ({"support": [[1, 0], [2, 11]]}, "support holds 11"),
    ({"support": [[1, 0], [3, -1]]}, "Label 2 is not in its position's support"),
]


def small(form):
    return build(CPU, form, torch.randn(2, 4), torch.randn(9, 4), [1, 2])


def as_tensors(options):
    return {name: torch.tensor(x) if isinstance(x, list) else x for name, x in options.items()}


@pytest.mark.parametrize("form", BOTH)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        *BAD_VALUES,
        ({"ids": [[0]]}, r"ids has shape \[1, 1\] but labels has shape \[2\]"),
        ({"support": [1, 2]}, r"support has shape \[2\]"),
        ({"support": [[1.0], [2.0]]}, "support has dtype"),
        ({"return_top_k": 10}, "only 9 entries"),
        ({"return_top_k": 0}, "at least 1"),
        ({"return_top_k": True}, "must be an integer"),
    ],
)
def test_bad_input(form, options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        fused(small(form), (), **as_tensors(options))


@pytest.mark.parametrize("form", BOTH)
@pytest.mark.parametrize("options", [options for options, _ in BAD_VALUES])
def test_bad_values_give_nan_where_they_cannot_be_read(monkeypatch, form, options):
    for module in (from_hidden, from_logits):
        monkeypatch.setattr(module, "check_bounds", lambda *_: None)
    case = small(form)
    stats = fused(case, (), **as_tensors(options))
    values = stats.id_logprobs[:, 0] if "ids" in options else stats.logprobs
    assert values.isnan().tolist() == [False, True]
    assert case.gradients(values)[0][0].isfinite().all()


def test_nothing_is_read_back_from_logits(monkeypatch):
    """A meta tensor raises on any sync."""
    logits = torch.empty(2, 3, 50, device="meta", requires_grad=True)
    labels, ids = (torch.empty(2, 3, *k, dtype=torch.long, device="meta") for k in ((), (4,)))
    monkeypatch.setattr("fastalign.logprobs.from_logits.check_allocated", lambda *_: None)
    monkeypatch.setattr("fastalign.torch_compat.needs_operator", lambda *_: False)
    for support in (None, ids):
        stats = fa.token_stats(
            logits, labels, outputs=FIELDS[1:4], ids=ids, support=support, return_top_k=2
        )
        sum(getattr(stats, name).sum() for name in FIELDS).backward()
    assert logits.grad.shape == logits.shape


@pytest.mark.parametrize("by_support", [False, True])
@pytest.mark.parametrize("labels", [[-100, -100], []])
@pytest.mark.parametrize("form", BOTH)
def test_nothing_live(form, labels, by_support):
    hidden, labels = torch.full((len(labels), 4), math.nan), torch.tensor(labels).long()
    case, ids = build(CPU, form, hidden, torch.randn(9, 4), labels), labels[:, None].repeat(1, 2)
    stats = fused(case, ids=ids, support=ids if by_support else None, return_top_k=2)
    assert (stats.top_k.ids == -1).all()
    for name in FIELDS:
        output = getattr(stats, name)
        assert not any(x.any() for x in (output, *case.gradients(output)))


@pytest.mark.parametrize("by_support", [False, True])
@pytest.mark.parametrize("form", BOTH)
def test_a_live_nan_reaches_the_result(form, by_support):
    case = build(CPU, form, [[0.0], [math.nan]], torch.ones(3, 1), [0, 0])
    ids = torch.tensor([[0, 1]] * 2)
    stats = fused(case, (), ids=ids, support=ids if by_support else None)
    assert stats.id_logprobs.isnan().tolist() == [[False] * 2, [True] * 2]


def test_a_support_passes_over_the_head_only_for_other_outputs():
    case = build(CPU, "head", *peaked())
    support = with_labels(case, likely_ids(case))
    with mock.patch.object(HeadPass, "chunks", autospec=True, side_effect=HeadPass.chunks) as walk:
        case.gradients(fused(case, (), support=support).logprobs)
        assert walk.call_count == 0
        case.gradients(fused(case, ["entropy"], support=support).logprobs)
        assert walk.call_count == 1


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("where", [CPU, TORCH], ids=lambda where: where.id)
@pytest.mark.parametrize("layout", ["transposed", "autocast"])
def test_a_head_that_is_converted_is_gathered_in_runs(monkeypatch, where, layout):
    monkeypatch.setattr(sparse, "_CPU_ELEMENTS", 2000)
    hidden, weight, labels = (x.bfloat16().to(x.dtype) for x in peaked((60,)))
    case = build(where, "head", hidden, weight, labels)
    support, exact = with_labels(case, likely_ids(case)), case.exact()
    if layout == "transposed":
        case = replace(case, tensors=(case.tensors[0], case.tensors[1].T.contiguous().T))
    monkeypatch.setattr("fastalign.torch_compat.needs_operator", lambda *_: False)
    with torch.autocast("cpu", enabled=layout == "autocast"), Largest() as largest:
        found = fused(case, (), support=support).logprobs
        gradients = case.gradients(found)
    wanted = naive(exact, None, support).logprobs
    assert_values(found, wanted)
    assert_gradients(gradients, exact.gradients(wanted))
    assert largest.elements < support.numel() * 24 / 3


def test_one_id_in_many_supports_and_a_wide_head():
    hidden, weight, labels = peaked((300,), 1100, 7, live=1)
    case = build(CPU, "head", hidden, weight, labels, torch.randn(7))
    assert_fields(case, ["logprobs"], support=torch.arange(7).repeat(300, 1))


@pytest.mark.parametrize(
    ("name", "by_support", "reason"),
    [
        ("mean_logprobs", False, "mean_logprobs"),
        ("id_logprobs", False, "id_logprobs"),
        ("logprobs", True, "a support"),
    ],
)
def test_grad_noise_gives_way(name, by_support, reason):
    case = build(CPU, "head", *peaked(), grad_noise=0.25)
    with pytest.warns(UserWarning, match=f"grad_noise has no effect: .*{reason}"):
        assert_fields(case, [name], **picks_for(case, by_support))
    assert fa.kept_share() == 1


def test_grad_noise_takes_the_normalizer():
    hidden, weight, labels = peaked((40,), 24, 3000)
    case = build(CPU, "head", hidden, 4 * weight, labels, grad_noise=0.01)
    exact = case.exact()
    found, wanted = (
        each.gradients(stats.logsumexp * 3 - stats.logprobs)[0]
        for each, stats in ((case, fused(case, ["logsumexp"])), (exact, naive(exact)))
    )
    assert fa.kept_share() < 0.5
    assert relative_error(found, wanted) < 0.02


@pytest.mark.parametrize("by_support", [False, True])
@pytest.mark.parametrize("form", BOTH)
def test_saved_tensors_with_other_strides(form, by_support):
    case = build(CPU, form, *peaked(), temperature=0.7)
    with torch.autograd.graph.saved_tensors_hooks(with_gaps, lambda x: x):
        names = ["logprobs", "id_logprobs"] if by_support else FIELDS
        assert_fields(case, names, **picks_for(case, by_support))


@pytest.mark.parametrize("form", BOTH)
def test_backward_twice_and_no_second_derivative(form):
    case = build(CPU, form, *peaked())
    output = fused(case, (), **picks_for(case, False)).id_logprobs
    output *= 2
    assert_gradients(case.gradients(output), [x.double() for x in case.gradients(output)])
    first = torch.autograd.grad(output.sum(), case.leaves, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_offsets_beyond_32_bits():
    logits = torch.empty(2**31 + 50, dtype=torch.bfloat16).as_strided((2, 50), (2**31, 1))
    logits.copy_(torch.randn(2, 50))
    labels, ids = torch.tensor([1, 2]), torch.tensor([[1, 49], [2, 49]])
    far, near = (
        fa.token_stats(x, labels, outputs=(), ids=ids, return_top_k=2)
        for x in (logits, logits.contiguous())
    )
    assert torch.equal(far.id_logprobs, near.id_logprobs)
    assert torch.equal(far.top_k.ids, near.top_k.ids)


@pytest.mark.parametrize(
    ("form", "by_support"), [("logits", False), ("head", False), ("head", True)]
)
def test_compiles_into_one_graph(form, by_support):
    case = build(CPU, form, *peaked(), shift=True, temperature=0.7)

    @torch.compile(fullgraph=True, dynamic=by_support, backend="aot_eager")
    def run(case, outputs, **picks):
        return fused(case, outputs, return_top_k=None if by_support else 3, **picks)

    names = ["logprobs", "id_logprobs"] if by_support else FIELDS
    assert_fields(case, names, run=run, **picks_for(case, by_support))
