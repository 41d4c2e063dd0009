"""The functions of docs/your-own-loss.md, against verl's values and against their theory."""

import itertools
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import fastalign as fa
from tests.losses.cases import LOSSES, draw
from tests.losses.test_policy import run

POLICY = tensor([[-0.2, -0.1, -3.0, -0.5], [-4.0, -0.9, -0.3, 0]])
OLD = tensor([[-0.8, -0.15, -3.5, -0.4], [-3.9, -0.3, -0.6, 0]])
LABELS, ADVANTAGES = tensor([[0, 0, 0, 0], [0, 0, 0, -100]]), tensor([1.5, -1.0])

#: The losses and gradients of verl 0.9.1's `compute_policy_loss_*`, at a clip ratio of 0.2. Its
#: DPPO reports `−sg(ρ) A log π`, so only that gradient is comparable.
VERL = [
    ("dppo", {}, None, [0, -0.225272, -0.353297, -0.193894, 0.129263, 0, 0.192837, 0]),
    ("clip_cov", {"share": 0.5}, -0.401057, [0, 0, 0, -0.193894, 0, 0, 0.192837, 0]),
    (
        "kl_cov",
        {"share": 0.3},
        -0.740988,
        [-0.390454, -0.082415, -0.353297, -0.193894, -0.013595, 0.078402, 0.192837, 0],
    ),
]


@pytest.fixture(scope="module")
def page():
    text = (Path(__file__).parents[2] / "docs/your-own-loss.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), names)
    return names


def with_function(function):
    return partial(fa.grpo_loss, loss_type=function, old_logprobs=OLD)


@pytest.mark.parametrize(("name", "options", "value", "slopes"), VERL, ids=[x[0] for x in VERL])
@pytest.mark.parametrize("compiled", [False, True])
def test_surrogates_are_verls(page, name, options, value, slopes, compiled):
    call = with_function(partial(page[name], **options))
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="eager")
    loss, _, gradient = run(call, POLICY, ADVANTAGES, LABELS)
    assert gradient.flatten().tolist() == pytest.approx(slopes, abs=1e-6)
    assert value is None or loss == pytest.approx(value, abs=1e-6)


def test_clip_cov_drops_its_share_at_random(page):
    call = with_function(partial(page["clip_cov"], share=0.15))
    gradients = [run(call, POLICY, ADVANTAGES, LABELS)[2].flatten() for _ in range(30)]
    assert {tuple(g.nonzero().flatten().tolist()) for g in gradients} == {(1, 3, 6), (3, 4, 6)}


def test_gdpo_is_verls(page):
    """These are verl's values for completions of one token. It adds 1e-6 where we add 1e-4."""
    rewards = tensor([[1.0, 0, 0], [0, 1, 1]]), tensor([[0.2, 0.9, 0.4], [3, 1, 0]])
    expected = [0.623709, 1.028492, -1.652201, -0.122963, 0.69423, -0.571267]
    assert page["gdpo_advantages"](*rewards).tolist() == pytest.approx(expected, abs=3e-4)


def test_maxrl_follows_the_series_of_the_log_likelihood(page):
    p, groups = 0.3, tensor([*itertools.product((0.0, 1.0), repeat=4)])
    chances = torch.where(groups == 1, p, 1 - p).prod(1)
    scores = torch.where(groups == 1, 1 / p, -1 / (1 - p))
    estimates = (page["maxrl_advantages"](groups).view_as(groups) * scores).mean(1)
    assert (chances @ estimates).item() == pytest.approx(1 + (1 - p) + (1 - p) ** 2, rel=1e-5)


def test_sampled_distillation_is_verls(page):
    """These are verl's values for its k1 loss with `use_policy_gradient`, on policy."""
    policy = POLICY.clone().requires_grad_()
    loss, _ = page["sampled_distillation"](policy, LABELS, POLICY, OLD)
    slopes = [0.085714, 0.007143, 0.071429, -0.014286, -0.014286, -0.085714, 0.042857, 0]
    assert loss.item() == pytest.approx(0.092857, abs=1e-6)
    assert_close(torch.autograd.grad(loss, policy)[0].flatten(), tensor(slopes), rtol=0, atol=1e-6)


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "sequence_sum"])
def test_a_function_keeps_the_rest_of_the_loss(aggregation):
    data = draw("logits")[0].to(torch.float64)
    options = {"aggregation": aggregation, "entropy_coef": 0.2}
    own = {"loss_type": lambda x: -x.advantages * x.logprobs, "old_logprobs": None}
    assert_close(
        LOSSES["grpo"].run(data, **own, **options), LOSSES["reinforce"].run(data, **options)
    )
