"""Each backend's DPO, fused or not, against the plain objective in float64."""

import math

import pytest
import torch

import fastalign as fa
from tests.suite.cases import assert_gradients, build, peaked

LINKS = [("sigmoid", 0.0), ("sigmoid", 0.2), ("hinge", 0.0), ("ipo", 0.0), ("robust", 0.2)]
BETAS = {
    "constant": lambda x: 0.3,
    "per_pair": lambda x: x.new_tensor([0.1, 0.7, 0.2]),
    "clamp": lambda x: fa.DynamicBeta(x.new_tensor([2.0, -3.0, math.inf])),
    "abs": lambda x: fa.DynamicBeta(x.new_tensor([0.5, -3.0, -math.inf]), 0.2, 0.9, 0.3, "abs"),
}


def run(policy, labels, reference, beta, backend, **options):
    options = {k: v.to(labels.device) if torch.is_tensor(v) else v for k, v in options.items()}
    policy = policy.clone().requires_grad_()
    loss, metrics = fa.dpo_loss(
        policy, labels, reference, beta=beta(policy), backend=backend, **options
    )
    return loss, metrics, torch.autograd.grad(loss * -3, policy)[0]


def assert_as_plain(target, policy, labels, reference, beta=BETAS["constant"], **options):
    on_device = (x.to(target.device) for x in (policy, labels, reference))
    found = run(*on_device, beta, target.backend, **options)
    exact = run(policy.double(), labels, reference.double(), beta, "torch", **options)
    torch.testing.assert_close(
        found, exact, rtol=1e-5, atol=1e-6, check_dtype=False, check_device=False
    )
    return found


def inputs(shape=(6, 9)):
    """Log-probs with NaN at every ignored position."""
    labels = torch.where(torch.rand(shape) < 0.7, 0, -100)
    policy = (-3 * torch.rand(shape)).masked_fill(labels < 0, math.nan)
    return policy, labels, policy + torch.randn(shape)


@pytest.mark.parametrize(("loss_type", "smoothing"), LINKS)
@pytest.mark.parametrize("beta", BETAS)
def test_links_and_betas(target, loss_type, smoothing, beta):
    assert_as_plain(target, *inputs(), BETAS[beta], loss_type=loss_type, label_smoothing=smoothing)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
@pytest.mark.parametrize("sums", [False, True], ids=["per_token", "per_sequence"])
def test_packed_with_an_empty_completion_and_an_empty_pair(target, loss_type, sums):
    policy, labels, reference = inputs((1, 20))
    if sums:
        reference = torch.tensor([-5.0, math.nan, math.nan, -2.0, -9.0, math.nan])
    offsets = torch.tensor([0, 7, 7, 7, 13, 20, 20])
    assert_as_plain(target, policy, labels, reference, loss_type=loss_type, cu_seqlens=offsets)


def test_long_sequences(target):
    policy, labels, reference = inputs((2, 2500))
    assert_as_plain(target, policy, labels, policy + (reference - policy) / 16)


@pytest.mark.parametrize(("loss_type", "smoothing"), LINKS)
def test_huge_log_ratios_stay_finite(target, loss_type, smoothing):
    policy = torch.tensor([[-1.0], [-1001.0], [-1001.0], [-1.0]])
    options = {"loss_type": loss_type, "label_smoothing": smoothing}
    labels = torch.zeros(4, 1, dtype=torch.long)
    loss, _, gradient = assert_as_plain(target, policy, labels, torch.zeros(4, 1), **options)
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo", "robust"])
def test_nan_at_a_live_position_reaches_the_loss(target, loss_type):
    policy = torch.tensor([[-1.0, math.nan], [-1.0, -2.0]], device=target.device)
    labels = torch.zeros_like(policy, dtype=torch.long)
    loss, _ = fa.dpo_loss(
        policy, labels, labels.float(), loss_type=loss_type, backend=target.backend
    )
    assert loss.isnan()


def test_nothing_live_gives_zero(target):
    policy, labels, reference = inputs()
    loss, _, gradient = assert_as_plain(target, policy, torch.full_like(labels, -100), reference)
    assert loss.item() == 0
    assert not gradient.any()


def test_second_derivative_is_right_or_refused(target):
    policy = torch.tensor([[-1.0], [-1.0]], device=target.device, requires_grad=True)
    labels = torch.zeros_like(policy, dtype=torch.long)
    loss, _ = fa.dpo_loss(policy, labels, labels.float(), beta=1.0, backend=target.backend)
    (gradient,) = torch.autograd.grad(loss, policy, create_graph=True)
    if target.backend == "torch":
        assert torch.autograd.grad(gradient[0], policy)[0].flatten().tolist() == [0.25, -0.25]
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            gradient[0].backward()


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
def test_from_the_model_to_its_gradients(target, form):
    hidden, weight, labels = peaked((4, 4))
    policy = build(target, form, hidden, weight, labels, dtype=torch.bfloat16, shift=True)
    reference = build(target, form, hidden * 0.9, weight, labels, dtype=torch.bfloat16, shift=True)
    loss, _ = fa.dpo_loss(policy.source(), policy.labels, reference.source(), **policy.common)

    exact = policy.exact()
    ratios = (exact.naive().logprobs - reference.exact().naive().logprobs).sum(1)
    wanted = -torch.nn.functional.logsigmoid(0.1 * (ratios[:2] - ratios[2:])).mean()
    assert loss.item() == pytest.approx(wanted.item(), abs=1e-5)
    assert_gradients(policy.gradients(loss), exact.gradients(wanted))
    loss.backward()
    assert all(leaf.grad is None for leaf in reference.leaves)
