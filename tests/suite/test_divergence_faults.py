"""The ways in which loss kernels fail, tried on `token_divergence`."""

import math
from dataclasses import replace

import pytest
import torch

from tests.suite.cases import assert_gradients, assert_values, build, relative_error, with_logits
from tests.suite.divergences import KINDS, Both, related

alike = pytest.mark.parametrize("form", ["head", "logits"])


@pytest.mark.parametrize("kind", KINDS)
def test_both_models_are_confident(target, kind):
    """The others have 1e-7 between them, which a float32 `1 − p` would lose."""
    logits = torch.randn(2, 2, 400).round() - 23
    logits[..., 250] = 0
    student, teacher = (with_logits(target, "logits", x, [0, 0]) for x in logits)
    both = Both(student, teacher, kind)
    exact = both.exact()
    found, wanted = both.divergence(), exact.naive()
    assert relative_error(found, wanted) < 0.01
    assert relative_error(*student.gradients(found), *exact.student.gradients(wanted)) < 0.01


def test_logits_are_not_rounded_to_bfloat16(target):
    hidden, options = [[1.0, 1.0]], {"dtype": torch.bfloat16}
    student = build(target, "head", hidden, [[16.0, 0.0625], [16.0, 0.0]], [0], **options)
    teacher = build(target, "head", hidden, [[16.0, 0.0], [16.0, 0.0]], [0], **options)
    wanted = math.log(math.cosh(0.0625 / 2))
    assert Both(student, teacher).divergence().item() == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("form", ["head", "frozen"])
def test_autocast_multiplies_in_its_type(target, form):
    both = related(target, (form, "head"), "reverse_kl")
    torch.manual_seed(0)
    with torch.autocast(torch.device(target.device).type, dtype=torch.bfloat16):
        found = both.divergence()
        gradients = both.student.gradients(found)
    assert {found.dtype, *(gradient.dtype for gradient in gradients)} == {torch.float32}
    exact = both.exact()
    for tensor in (*exact.student.tensors, *exact.teacher.tensors):
        tensor.data = tensor.data.bfloat16().double()
    wanted = exact.naive()
    assert_values(found, wanted)
    assert_gradients(gradients, exact.student.gradients(wanted), torch.bfloat16)


def test_offsets_past_32_bits(target):
    """Two rows that are 2³¹ elements apart. The memory between them is never touched."""
    alone = related(target, ("logits", "logits"), "forward_kl", (1,), dtype=torch.bfloat16)

    def far(case):
        storage = torch.UntypedStorage(2**32 + 1024, device=target.device)
        rows = case.tensors[0].new_empty(0).set_(storage, 0, (2, 211), (2**31, 1))
        rows[0], rows[1] = 0, case.tensors[0].detach()[0]
        labels = torch.cat([case.labels.new_tensor([-100]), case.labels])
        return replace(case, tensors=(rows.requires_grad_(),), labels=labels)

    both = Both(far(alone.student), far(alone.teacher))
    found, expected = both.divergence(), alone.divergence()
    assert torch.equal(found[1:], expected)
    assert torch.equal(both.student.gradients(found)[0][1:], alone.student.gradients(expected)[0])


@alike
def test_saved_tensors_come_back_with_other_strides(target, form):
    def spread(x):
        return torch.stack([x, x], -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), spread):
        related(target, (form, form), "jsd").assert_matches_float64()


@alike
def test_the_result_may_change_and_the_inputs_do_not(target, form):
    both = related(target, (form, form), "forward_kl")
    tensors = (*both.student.tensors, *both.teacher.tensors)
    before, exact = [x.detach().clone() for x in tensors], both.exact()
    found = both.divergence()
    found *= 3
    assert_gradients(both.student.gradients(found), exact.student.gradients(3 * exact.naive()))
    assert all(map(torch.equal, tensors, before))
