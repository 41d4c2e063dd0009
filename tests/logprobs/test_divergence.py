"""`token_divergence`: bad input, autograd, `torch.compile` and adapters."""

import pytest
import torch

import fastalign as fa
from fastalign.logprobs.lazy import with_adapter
from tests.suite.cases import assert_gradients, assert_values, peaked
from tests.suite.divergences import KINDS, naive_divergence, related
from tests.targets import Target

CPU = Target("cpu", "cpu")
LOGITS, LABELS = torch.zeros(2, 3, 50), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kind": "kl"}, ValueError, "kind.*forward_kl"),
        ({"jsd_weight": 0.3}, ValueError, "would ignore jsd_weight"),
        ({"kind": "jsd", "jsd_weight": 1.0}, ValueError, "jsd_weight"),
        ({"teacher": torch.zeros(2, 3, 1075)}, ValueError, "different tokenizers"),
        ({"teacher": LOGITS[:, :2]}, ValueError, r"teacher has shape \[2, 2, 50\].*\[2, 3\]"),
        ({"teacher": LOGITS[..., 0]}, ValueError, "teacher has shape"),
        ({"labels": LABELS + 50}, IndexError, "Label 50 is outside"),
        ({"inplace_backward": True}, ValueError, "would ignore inplace_backward"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        fa.token_divergence(**{"student": LOGITS, "labels": LABELS, "teacher": LOGITS, **changes})


@pytest.mark.parametrize(
    ("form", "kind"), list(zip(("head", "frozen", "logits"), KINDS, strict=True))
)
def test_gradcheck_and_no_second_derivative(form, kind):
    options = {"dtype": torch.float64, "scale": 0.8, "softcap": 6.0, "temperature": 1.3}
    both = related(Target("torch", "torch"), (form, form), kind, (2, 2), (2, 3), 4, **options)
    leaves = both.student.leaves
    assert torch.autograd.gradcheck(lambda *_: both.divergence(), leaves)
    first = torch.autograd.grad(both.divergence().sum(), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match=r"second|twice"):
        first[0].square().sum().backward()


@pytest.mark.parametrize("form", ["head", "logits"])
def test_it_compiles_whole_and_once(form):
    def divergence(student, teacher, labels, weight):
        sides = (fa.LazyLogits(*x) if form == "head" else x[0] for x in (student, teacher))
        ours, theirs = sides
        return fa.token_divergence(ours, labels, theirs, kind="jsd", jsd_weight=weight, shift=True)

    torch.compiler.reset()
    compiled = torch.compile(divergence, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, shape in enumerate([(4, 5), (6, 9)]):
        both = related(CPU, (form, form), "jsd", shape)
        student = both.student
        arguments = (student.tensors, both.teacher.tensors, student.labels, 0.3 + step / 10)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(*arguments)
        expected = divergence(*arguments)
        torch.testing.assert_close(found, expected)
        gradients = torch.autograd.grad(found.sum(), student.leaves)
        assert_gradients(gradients, [x.double() for x in student.gradients(expected)])


@pytest.mark.parametrize("replaced", [(), (0, 7, 1499)], ids=["low rank", "replaced"])
def test_a_student_with_an_adapter_and_its_base_as_teacher(replaced):
    hidden, joined, labels = peaked((2, 9), 32, 1500, live=1)
    if replaced:
        weight, adapter = joined, joined[list(replaced)] + hidden[0, :3]
    else:
        weight, adapter = joined[:, :24].contiguous(), joined[:, 24:].contiguous()
    base = fa.LazyLogits(hidden[..., : weight.shape[1]].clone(), weight)
    leaves = [hidden.requires_grad_(), adapter.requires_grad_()]
    student = with_adapter(fa.LazyLogits(hidden[..., : weight.shape[1]], weight), *leaves, replaced)
    found = fa.token_divergence(student, labels, base)

    states, rows = wide = [x.detach().double().requires_grad_() for x in leaves]
    weight = weight.double()
    head = (
        weight.index_copy(0, torch.tensor(replaced), rows)
        if replaced
        else torch.cat([weight, rows], 1)
    )
    theirs = states.detach()[..., : weight.shape[1]] @ weight.T
    wanted = naive_divergence(
        (states @ head.T).log_softmax(-1), theirs.log_softmax(-1), "forward_kl"
    )
    assert_values(found, wanted)
    assert_gradients(
        torch.autograd.grad(found.sum(), leaves), torch.autograd.grad(wanted.sum(), wide)
    )


def test_grad_noise_leaves_the_gradient_exact():
    with pytest.warns(UserWarning, match="a divergence has a gradient"):
        related(CPU, ("head", "head"), "forward_kl", grad_noise=0.2).assert_matches_float64()
    assert fa.kept_share() == 1
