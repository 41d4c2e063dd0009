"""A number that changes at every step does not compile the loss again."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from tests.budget import LONG

LABELS, GAINS = torch.tensor([[0, 1, 2], [2, -100, 1]]), torch.tensor([1.0, -0.5])
OLD = torch.tensor([[-1.0, -1.5, -0.7], [-0.9, -1.0, -1.6]])


def grpo(z, **options):
    return fa.grpo_loss(z, LABELS, GAINS, old_logprobs=OLD, **options)


def dpo(z, **options):
    return fa.dpo_loss(z, LABELS, OLD, **options)


reshape = partial(fa.is_reshape_loss, labels=LABELS, advantages=GAINS, old_logprobs=OLD)

#: Each schedules all the numbers of one call, from an `x` within (0, 0.5).
CALLS = {
    "ppo": lambda z, x: grpo(
        z, epsilon=x, epsilon_high=2 * x, dual_clip=1 + x, reference=OLD, kl_coef=x, entropy_coef=x
    ),
    "variants": lambda z, x: [
        grpo(z, loss_type="gmpo", epsilon=x, epsilon_high=2 * x),
        grpo(z, loss_type="cispo", epsilon_high=1 + x),
        grpo(z, loss_type="sapo", sapo_temperatures=(x, 2 * x)),
        grpo(z, loss_type="vespo", vespo_k=(x, 2 * x), vespo_lambda=(2 * x, x)),
        fa.ppo_value_loss(z[..., 0], LABELS, OLD, old_values=-OLD, epsilon=x),
    ],
    "is_reshape": lambda z, x: [
        reshape(z, gamma=x, max_weight=1 + x, max_weight_ratio=1 + x),
        reshape(z, gamma="adaptive", min_ess=2 * x, max_weight_quantile=x, self_normalize=True),
    ],
    "head": lambda z, x: fa.sft_loss(
        fa.LazyLogits(z, OLD.T @ OLD, scale=x, softcap=9 * x), LABELS, temperature=x, normalizer=x
    ),
    "dpo": lambda z, x: [
        dpo(z, beta=x, label_smoothing=x, ld_alpha=x),
        dpo(z, beta=fa.DynamicBeta(GAINS[:1], x, x, x), loss_type="robust", label_smoothing=x),
        dpo(z, f_divergence_type="alpha_divergence", f_alpha_divergence_coef=x),
    ],
    "dpo_mix": lambda z, x: dpo(
        z,
        loss_type=["exo_pair", "udpo", "discopop", "sft"],
        loss_weights=[x, x, x, x],
        label_smoothing=x,
        discopop_tau=x,
        normalizer=x,
        nll_normalizer=x,
    ),
    "others": lambda z, x: [
        fa.kto_loss(
            z, LABELS, OLD, GAINS > 0, beta=x, kl=x, desirable_weight=x, undesirable_weight=x
        ),
        fa.simpo_loss(z, LABELS, beta=x, gamma=x, cpo_alpha=x, alphapo_alpha=x, label_smoothing=x),
        fa.orpo_loss(z, LABELS, beta=x),
        fa.reward_loss(z[:, 0, 0], margin=x, center_rewards_coefficient=x),
    ],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_graph_serves_every_value(call):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    # Symbolic shapes and a traced backward take most of the time. Other tests have both, with
    # fixed numbers.
    z = torch.randn(2, 3, 3, requires_grad=LONG or call is CALLS["head"])
    for tensor in () if LONG else (z, LABELS, GAINS, OLD):
        torch._dynamo.mark_static(tensor)
    for step, x in enumerate([0.11, 0.17, 0.23, 0.41]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(z, x)
        assert_close(found, call(z, x), rtol=1e-4, atol=1e-5)
