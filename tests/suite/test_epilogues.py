"""Each backend's DPO and policy losses, fused or not, against the plain objective in float64."""

import math
import random
from functools import partial

import pytest
import torch

import fastalign as fa
from fastalign.backends.policy_epilogue import PolicyEpilogue
from fastalign.backends.registry import select
from tests.suite.cases import assert_gradients, build, peaked

assert_close = partial(torch.testing.assert_close, check_dtype=False, check_device=False)

LINKS = [("sigmoid", 0.0), ("sigmoid", 0.2), ("hinge", 0.0), ("ipo", 0.0), ("robust", 0.2)]
every_link = pytest.mark.parametrize(("loss_type", "smoothing"), LINKS)
BETAS = {
    "constant": {},
    "per_pair": {"beta": torch.tensor([0.1, 0.7, 0.2])},
    "clamp": {"margin": torch.tensor([2.0, -3.0, math.inf])},
    "abs": {"margin": torch.tensor([0.5, -3.0, -math.inf]), "rule": (0.2, 0.9, 0.3, "abs")},
}


def dpo(policy, labels, old_logprobs, advantages=None, beta=0.3, margin=None, rule=(), **options):
    """It takes a policy loss's arguments. The old log-probs are its reference."""
    beta = beta if margin is None else fa.DynamicBeta(margin, *rule)
    return fa.dpo_loss(policy, labels, old_logprobs, beta=beta, **options)


LOSSES = {
    "grpo": fa.grpo_loss,
    "gspo": partial(fa.grpo_loss, loss_type="gspo"),
    "cispo": partial(fa.grpo_loss, loss_type="cispo"),
    "is_token": partial(fa.is_reshape_loss, level="token", gamma=1.0),
    "is_sequence": partial(fa.is_reshape_loss, gamma="adaptive", self_normalize=True),
}


def run(loss, arguments, backend, device, dtype):
    def place(x):
        if not torch.is_tensor(x):
            return x
        return x.to(device, dtype if x.is_floating_point() else None, copy=True)

    arguments = {name: place(value) for name, value in arguments.items()}
    leaves = [arguments.pop(x).requires_grad_() for x in ("policy", "entropy") if x in arguments]
    total, metrics = loss(fa.TokenStats(*leaves), **arguments, backend=backend)
    gradients = torch.autograd.grad(total * 3, leaves, materialize_grads=True)
    return total, metrics, gradients


def assert_as_plain(target, loss, **arguments):
    found = run(loss, arguments, target.backend, target.device, torch.float32)
    exact = run(loss, arguments, "torch", "cpu", torch.float64)
    assert_close(found[:2], exact[:2], rtol=1e-5, atol=2e-6)
    if loss is dpo:
        assert_close(found, exact, rtol=1e-5, atol=1e-6)
    assert_gradients(found[2], exact[2])
    for gradient, wanted in zip(found[2], exact[2], strict=True):
        assert not gradient.cpu()[wanted == 0].any(), "a row with no gradient would cost a matmul"
    return found


def rollouts(shape=(4, 6), drift=0.4):
    """Arguments that hold NaN at every ignored position."""
    labels = torch.where(torch.rand(shape) < 0.75, 0, -100)
    policy = (-3 * torch.rand(shape)).masked_fill(labels < 0, math.nan)
    return {
        "policy": policy,
        "labels": labels,
        "advantages": torch.randn(shape[0]),
        "old_logprobs": policy + drift * torch.randn(shape),
    }


def random_call(seed):
    """Any loss that is fused, with any of its options, padded or packed."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    packed, count = pick([False, True]), 5
    arguments = rollouts((1, 23) if packed else (count, 7))
    policy = arguments["policy"]
    if packed:
        arguments["cu_seqlens"] = torch.tensor([0, 1, 1, 9, 20, 23])

    def sometimes_zero():
        values = (
            torch.randn(count) if pick([False, True]) else torch.randn_like(policy) + 0 * policy
        )
        return values * (torch.rand_like(values) < 0.8)

    arguments["advantages"] = sometimes_zero()
    arguments["weights"] = pick([None, sometimes_zero().abs()])
    arguments["aggregation"] = pick(["token_mean", "sequence_mean", "sequence_sum"])
    arguments["normalizer"] = pick([None, None, 11, torch.tensor(3.0)])
    if pick([False, True, True]):
        arguments["reference"] = policy + torch.randn_like(policy)
        arguments["kl_coef"] = pick([0.0, 0.3, 0.3])
        arguments["kl_estimator"] = pick(["k1", "k2", "k3"])
        arguments["kl_ratio_correction"] = pick([False, True])
    if pick([False, True]):
        arguments["entropy"], arguments["entropy_coef"] = -policy / 2, pick([0.0, 0.2, 0.2])

    kind, level = seed % 6, pick(["token", "sequence"])
    if kind == 0:
        del arguments["old_logprobs"]
        return pick([fa.reinforce_loss, partial(fa.grpo_loss, level=level)]), arguments
    if kind == 1:
        return partial(fa.grpo_loss, loss_type="cispo", epsilon_high=1.1, level=level), arguments
    if kind in (2, 3):
        clip = {"epsilon": pick([0.05, 1.0]), "epsilon_high": 0.1, "dual_clip": pick([None, 1.15])}
        return partial(fa.ppo_loss, level=level, **clip), arguments
    gamma = pick([{"gamma": 0.0}, {"gamma": 0.7}, {"gamma": "adaptive", "min_ess": 0.95}])
    cap = pick([{}, {"max_weight": 1.1}, {"max_weight_quantile": 0.613}])
    options = {"level": level, "self_normalize": pick([False, True]), **gamma, **cap}
    return partial(fa.is_reshape_loss, **options), arguments


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(target, seed):
    loss, arguments = random_call(seed)
    assert_as_plain(target, loss, **arguments)


@every_link
@pytest.mark.parametrize("beta", BETAS.values(), ids=BETAS)
def test_dpos_links_and_betas(target, loss_type, smoothing, beta):
    options = {"loss_type": loss_type, "label_smoothing": smoothing, **beta}
    assert_as_plain(target, dpo, **rollouts((6, 9), drift=1), **options)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
@pytest.mark.parametrize("sums", [False, True], ids=["per_token", "per_sequence"])
def test_packed_pairs_with_an_empty_completion_and_an_empty_pair(target, loss_type, sums):
    arguments = rollouts((1, 20), drift=1) | {"cu_seqlens": torch.tensor([0, 7, 7, 7, 13, 20, 20])}
    if sums:
        arguments["old_logprobs"] = torch.tensor([-5.0, math.nan, math.nan, -2.0, -9.0, math.nan])
    assert_as_plain(target, dpo, loss_type=loss_type, **arguments)


@every_link
def test_dpo_stays_finite_for_huge_log_ratios_and_keeps_a_nan(target, loss_type, smoothing):
    policy, labels = torch.tensor([[-1.0], [-1001], [-1001], [-1]]), torch.zeros(4, 1).long()
    arguments = {"policy": policy, "labels": labels, "old_logprobs": torch.zeros(4, 1)}
    arguments |= {"loss_type": loss_type, "label_smoothing": smoothing}
    loss, _, (gradient,) = assert_as_plain(target, dpo, **arguments)
    assert loss.isfinite()
    assert gradient.isfinite().all()
    policy[0] = math.nan
    assert run(dpo, arguments, target.backend, target.device, None)[0].isnan()


@pytest.mark.parametrize("name", LOSSES)
def test_a_backend_with_the_epilogue_uses_it(target, name, monkeypatch):
    backend, calls = select(target.backend, torch.device(target.device), torch.float32), []
    assert isinstance(backend, PolicyEpilogue) == (target.backend != "torch")
    if isinstance(backend, PolicyEpilogue):
        fused = backend.policy_epilogue
        monkeypatch.setattr(backend, "policy_epilogue", lambda *x: calls.append(fused(*x)))
    assert_as_plain(target, LOSSES[name], **rollouts())
    assert len(calls) == (target.backend != "torch")


@pytest.mark.parametrize("loss", [dpo, LOSSES["grpo"], LOSSES["gspo"], LOSSES["is_sequence"]])
def test_long_sequences(target, loss):
    assert_as_plain(target, loss, **rollouts((2, 2500), drift=0.02))


def test_strided_arguments(target):
    arguments = rollouts((1, 12)) | {"weights": torch.rand(1, 12), "advantages": torch.randn(6)}
    arguments = {name: x.to(target.device)[..., ::2] for name, x in arguments.items()}
    options = {
        "cu_seqlens": torch.tensor([0, 1, 4, 6]).to(target.device),
        "backend": target.backend,
    }
    dense = {name: x.contiguous() for name, x in arguments.items()}
    assert fa.grpo_loss(**arguments, **options) == fa.grpo_loss(**dense, **options)


@pytest.mark.parametrize("name", LOSSES)
def test_log_ratios_of_100_stay_finite(target, name):
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    policy = torch.full((8, 1), -101.0)
    loss, _, (gradient,) = assert_as_plain(
        target,
        LOSSES[name],
        policy=policy,
        labels=torch.zeros(8, 1, dtype=torch.long),
        advantages=signs[:, 0] + 0.5,
        old_logprobs=policy + 100 * signs[:, 1:2],
        reference=policy + 100 * signs[:, 2:],
        kl_coef=0.1,
        kl_ratio_correction=True,
    )
    assert loss.isfinite()
    assert gradient.isfinite().all()


def test_k3_keeps_its_gradient_close_to_the_reference(target):
    arguments = rollouts()
    arguments |= {"advantages": torch.zeros(4), "reference": arguments["policy"] + 1e-4}
    found = run(fa.grpo_loss, arguments | {"kl_coef": 1.0}, target.backend, target.device, None)
    exact = run(fa.grpo_loss, arguments | {"kl_coef": 1.0}, "torch", "cpu", torch.float64)
    assert_gradients(found[2], exact[2])


@pytest.mark.parametrize("name", ["grpo", "gspo", "is_sequence"])
@pytest.mark.parametrize(
    "where", ["policy", "entropy", "old_logprobs", "reference", "advantages", "weights"]
)
def test_nan_at_a_live_position_reaches_the_loss(target, name, where):
    """Even where the token is clipped, or has a weight of 0."""
    policy = torch.full((1, 2), -1.0)
    arguments = {"policy": policy, "old_logprobs": policy - 5, "reference": policy * 2}
    arguments |= {"entropy": -policy, "advantages": -policy, "weights": policy * 0}
    arguments[where][0, 1] = math.nan
    arguments |= {"labels": torch.zeros(1, 2, dtype=torch.long), "kl_coef": 1, "entropy_coef": 1}
    assert run(LOSSES[name], arguments, target.backend, target.device, None)[0].isnan()


@pytest.mark.parametrize("loss", [dpo, *LOSSES.values()])
def test_nothing_live_gives_zero(target, loss):
    arguments = rollouts()
    arguments |= {"labels": arguments["labels"] * 0 - 100, "advantages": torch.full((4,), math.nan)}
    total, metrics, (gradient,) = assert_as_plain(target, loss, **arguments)
    assert total.item() == 0
    assert not gradient.any()
    assert all(value.isfinite() for value in metrics.values())


@pytest.mark.parametrize(
    ("loss", "slope", "curvature"), [(dpo, -0.15, 0.0225), (fa.grpo_loss, -1, -1)]
)
def test_backward_twice_and_the_second_derivative(target, loss, slope, curvature):
    policy = torch.tensor([[-1.0], [-1.0]], device=target.device, requires_grad=True)
    labels, old = torch.zeros_like(policy, dtype=torch.long), policy.detach()
    total, _ = loss(policy, labels, advantages=labels + 2, old_logprobs=old, backend=target.backend)
    (scaled,) = torch.autograd.grad(total * 4, policy, retain_graph=True)
    (gradient,) = torch.autograd.grad(total, policy, create_graph=True)
    assert scaled[0] == 4 * gradient[0] == 4 * policy.new_tensor(slope)
    if target.backend == "torch":
        assert torch.autograd.grad(gradient[0], policy)[0][0].item() == pytest.approx(curvature)
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            gradient[0].backward()


def regularized_grpo(policy, labels, other, **common):
    advantages = torch.tensor([1.0, -2.0, 0.0, 0.5], device=labels.device)
    options = {"old_logprobs": other, "reference": other, "kl_coef": 0.3, "entropy_coef": 0.1}
    return fa.grpo_loss(policy, labels, advantages, **options, **common)


def unfused_dpo(*arguments, **common):
    mix = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 0.5]}
    return fa.dpo_loss(*arguments, use_weighting=True, ld_alpha=0.5, **mix, **common)


@pytest.mark.parametrize("loss", [fa.dpo_loss, unfused_dpo, regularized_grpo])
@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
def test_from_the_model_to_its_gradients(target, loss, form):
    hidden, weight, labels = peaked((4, 4))
    dtype = torch.float32 if loss is unfused_dpo else torch.bfloat16
    options = {"dtype": dtype, "shift": True, "temperature": 0.8}
    policy, other = (
        build(target, form, x, weight, labels, **options) for x in (hidden, 0.9 * hidden)
    )
    found, _ = loss(policy.source(), policy.labels, other.source(), **policy.common)

    exact = policy.exact()
    wanted, _ = loss(exact.naive(), labels, other.exact().naive().logprobs, shift=True)
    assert found.item() == pytest.approx(wanted.item(), abs=1e-5)
    assert_gradients(policy.gradients(found), exact.gradients(wanted))
    found.backward()
    assert all(leaf.grad is None for leaf in other.leaves)


def test_rows_with_no_gradient_cost_no_backward_matmul(target, monkeypatch):
    case = build(target, "head", *peaked((3, 4), live=1))
    stats = case.stats(("entropy",))
    old = stats.logprobs.detach().clone()
    old[0, :3] -= 1  # clipped
    weights = torch.ones_like(old)
    weights[2, 0] = 0
    options = {"old_logprobs": old, "weights": weights, "reference": stats.logprobs, "kl_coef": 0.1}
    loss, _ = fa.grpo_loss(stats, case.labels, old.new_tensor([1, 0, -1]), **options, **case.common)
    backend, walked = select(target.backend, old.device, old.dtype), []
    prepare = backend.chunk_kernels
    monkeypatch.setattr(
        backend, "chunk_kernels", lambda rows: walked.append(len(rows.hidden)) or prepare(rows)
    )
    loss.backward()
    assert walked == [4]
