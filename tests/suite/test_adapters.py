"""A frozen head with a LoRA or replaced rows, against the joined head in float64."""

from dataclasses import dataclass, replace

import pytest
import torch

import fastalign as fa
from fastalign.logprobs.lazy import with_adapter
from tests.suite import picks
from tests.suite.cases import (
    GRADIENT_ERROR,
    Case,
    assert_gradients,
    assert_values,
    build,
    name_of,
    peaked,
    relative_error,
    results,
)
from tests.suite.divergences import Both
from tests.targets import Target

CPU = Target("cpu", "cpu")
pytestmark = pytest.mark.parametrize("replaced", [[], [0, 7, 1300, 1499]], ids=["lora", "tokens"])


@dataclass
class Adapted(Case):
    """`tensors` are the hidden states and the adapter, and `frozen` the weight and the bias."""

    frozen: tuple = ()
    replaced: tuple = ()

    def source(self):
        plain = self.tensors[0][..., : self.frozen[0].shape[1]]
        return with_adapter(
            fa.LazyLogits(plain, *self.frozen, **self.head), *self.tensors, self.replaced
        )

    def whole_logits(self):
        hidden, adapter, weight, bias = *self.tensors, *(x.to(self.tensors[0]) for x in self.frozen)
        if self.replaced:
            joined = weight.index_copy(0, torch.tensor(self.replaced), adapter)
        else:
            joined = torch.cat([weight, adapter], 1)
        return Case((hidden, joined, bias), self.labels, self.head).whole_logits()


def adapted(target, replaced, **options):
    hidden, weight, labels = peaked((2, 9), 32, 1500)
    labels[0, 1:3], hidden[0, 1:3] = torch.tensor([7, 1300]), weight[[7, 1300]]
    case = build(target, "head", hidden, weight, labels, torch.randn(1500), **options)
    hidden, (weight, bias) = case.tensors[0], (x.detach() for x in case.tensors[1:])
    if replaced:
        adapter = weight[replaced] + 0.3 * torch.randn_like(weight[replaced])
    else:
        weight, adapter = weight[:, :16].contiguous(), weight[:, 16:].contiguous()
    case = replace(case, tensors=(hidden, adapter.requires_grad_()))
    return Adapted(**vars(case), frozen=(weight, bias), replaced=replaced)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_values_and_gradients(target, replaced, dtype):
    case = adapted(target, replaced, dtype=dtype, softcap=20.0)
    logprobs, *gradients = results(case)
    assert_values(logprobs, case.exact().naive().logprobs)
    assert_gradients(gradients, case.exact_gradients())
    if dtype == torch.float32:
        case.tensors[1].requires_grad_(False)
        assert_gradients(results(case)[1:], case.exact_gradients())


def test_with_a_shortlist(target, replaced):
    case = adapted(target, replaced, grad_noise=0.02)
    errors = list(map(relative_error, results(case)[1:], case.exact_gradients()))
    assert fa.kept_share() < 0.7
    assert max(errors) < 0.04
    assert (errors[1] <= GRADIENT_ERROR[torch.float32]) == bool(replaced)


def test_given_ids_and_a_support(replaced):
    case = adapted(CPU, replaced)
    ids = picks.likely_ids(case)
    for support in (None, picks.with_labels(case, ids)):
        picks.assert_fields(case, ["id_logprobs"], ids=ids, support=support)


def test_its_base_as_the_teacher(replaced):
    case = adapted(CPU, replaced)
    plain = case.tensors[0].detach()[..., : case.frozen[0].shape[1]]
    Both(case, Case((plain, *case.frozen), case.labels)).assert_matches_float64()
