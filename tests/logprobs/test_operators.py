"""gradcheck, `opcheck` and `torch.compile`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastalign as fa
from tests.suite.cases import FORMS, assert_gradients, peaked
from tests.suite.divergences import EVERY_FORM, draw
from tests.targets import Target


@pytest.mark.parametrize("form", EVERY_FORM)
def test_gradcheck(form):
    options = {
        "scale": 0.8,
        "softcap": 6.0,
        "temperature": 1.3,
        "shift": True,
        "bias": torch.randn(5),
    }
    case = draw(Target("torch", "torch"), form, (2, 3), 3, 5, dtype=torch.float64, **options)
    assert torch.autograd.gradcheck(lambda *_: case.logprobs(), case.leaves)
    if form in FORMS:
        assert torch.autograd.gradcheck(lambda *_: case.stats().entropy, case.leaves)


def test_forward_mode_is_refused():
    with forward_ad.dual_level():
        logits = forward_ad.make_dual(torch.zeros(2, 3), torch.ones(2, 3))
        with pytest.raises(NotImplementedError, match="jvp"):
            fa.token_logprobs(logits, torch.zeros(2, dtype=torch.long))


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastalign":
            self.calls[op] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
        return op(*args, **(kwargs or {}))


def test_opcheck_passes_for_every_operator():
    hidden, weight, labels = peaked()
    hidden.requires_grad_()
    with Recorder() as recorder:
        head = fa.LazyLogits(hidden, weight.requires_grad_(), torch.zeros(83, requires_grad=True))
        fa.dpo_loss(head, labels, torch.zeros(2), shift=True).loss.backward()
        fa.token_divergence(head, labels, fa.LazyLogits(hidden / 2, weight)).sum().backward()
        teacher = fa.TopK(labels[..., None], torch.full((*labels.shape, 1), -1.0))
        fa.token_divergence(head, labels, teacher)
        options = {"ids": labels[..., None], "return_top_k": 2}
        fa.token_stats(hidden @ weight.T, labels, **options).id_logprobs.sum().backward()

    registered = {x for x in torch._C._dispatch_get_all_op_names() if x.startswith("fastalign::")}
    # The compiler looks inside these three, so no mode sees them.
    transparent = {f"fastalign::{x}" for x in ("logprobs", "linear_logprobs", "divergence")}
    assert {op.name() for op in recorder.calls} == registered - transparent
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def dpo(policy, labels, reference, margin, _):
    return fa.dpo_loss(policy, labels, reference, beta=fa.DynamicBeta(margin), shift=True).loss


def jsd(student, labels, teacher, _, weight):
    return fa.token_divergence(student, labels, teacher, kind="jsd", jsd_weight=weight, shift=True)


@pytest.mark.parametrize("function", [dpo, jsd])
@pytest.mark.parametrize("form", ["head", "logits"])
def test_it_compiles_whole_and_once_for_all_shapes(function, form):
    def call(student, labels, teacher, *more):
        ours, theirs = (fa.LazyLogits(*x) if form == "head" else x[0] for x in (student, teacher))
        return function(ours, labels, theirs, *more)

    torch.compiler.reset()
    compiler = "inductor" if (function, form) == (dpo, "head") else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=compiler)
    for step, shape in enumerate([(4, 5), (6, 9)]):
        case = draw(Target("cpu", "cpu"), f"{form}-jsd", shape)
        numbers = torch.randn(shape[0] // 2), 0.3 + step / 10
        arguments = (case.tensors, case.labels, case.teacher.tensors, *numbers)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(*arguments)
        expected = call(*arguments)
        torch.testing.assert_close(found, expected)
        gradients = torch.autograd.grad(found.sum(), case.leaves)
        assert_gradients(gradients, [x.double() for x in case.gradients(expected)])


def test_corrupt_offsets_give_nan_where_they_cannot_be_read():
    def loss(policy, labels, offsets):
        return fa.sft_loss(policy, labels, cu_seqlens=offsets).loss

    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    policy, labels = -torch.ones(6), torch.zeros(6, dtype=torch.long)
    assert compiled(policy, labels, torch.tensor([0, 4, 6])) == 1
    assert compiled(policy, labels, torch.tensor([0, 9, 6])).isnan()
