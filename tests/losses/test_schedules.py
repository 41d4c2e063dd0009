"""Under `torch.compile` a loss is one graph, for every shape and for any schedule."""

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from fastalign.objectives.dpo import DPO_TYPES
from tests.budget import LONG
from tests.losses import distillation
from tests.losses.cases import LOSSES, POLICY, draw, own_pairs

DIFFERENCES = [name for name in DPO_TYPES if DPO_TYPES[name].reads in ("difference", "nothing")]
OTHERS = [name for name in DPO_TYPES if name not in DIFFERENCES]
EVERY_LOSS = LOSSES | distillation.LOSSES


def call(name, data, head=None, **options):
    """A policy loss gets its KL term and weights only if asked, since each takes long to trace."""
    if name in POLICY and "kl_coef" not in options:
        options = {"kl_coef": 0, "reference": None, "weights": None, **options}
    return EVERY_LOSS[name].on(data, head, **options)


def packed(data):
    return {"cu_seqlens": torch.arange(data.labels.shape[0] + 1) * data.labels.shape[1]}


def policy(data, _, x):
    return [
        call("gmpo", data, epsilon=x, epsilon_high=2 * x),
        call("cispo", data, epsilon_high=1 + x),
        call("sapo", data, sapo_temperatures=(x, 2 * x)),
        call("vespo", data, vespo_k=(x, 2 * x), vespo_lambda=(2 * x, x)),
        call(
            "is_token",
            data,
            gamma=x,
            max_weight=1 + x,
            max_weight_ratio=1 + x,
            self_normalize=False,
        ),
        fa.ppo_value_loss(data.hidden, data.labels, data.weights, old_values=data.other, epsilon=x),
    ]


def is_reshape(data, _, x):
    adaptive = {"min_ess": 2 * x, "max_weight_quantile": x, "self_normalize": True}
    return [call("is_sequence", data, **adaptive, **packed(data))]


def dpo(data, _, x):
    margin = data.gains.view(2, -1)[0]
    return [
        call("dpo", data, beta=x, label_smoothing=x, ld_alpha=x),
        call("dpo-robust", data, beta=fa.DynamicBeta(margin, x, x, x), label_smoothing=x),
    ]


def others(data, _, x):
    return [
        call("kto", data, beta=x, kl=x, desirable_weight=x, undesirable_weight=x),
        call("simpo", data, beta=x, gamma=x, cpo_alpha=x, alphapo_alpha=x, label_smoothing=x),
        call("orpo", data, beta=x, prompt_mask=data.weights < 0.2),
        fa.reward_loss(data.hidden[:, 1], margin=x, center_rewards_coefficient=x),
    ]


def from_logits(data, _, x):
    mix = {"loss_type": DIFFERENCES, "loss_weights": [x] * len(DIFFERENCES), "discopop_tau": x}
    mix |= {"f_alpha_divergence_coef": x, "label_smoothing": x, "use_weighting": True}
    return [
        call(
            "ppo", data, epsilon=x, epsilon_high=2 * x, dual_clip=1 + x, kl_coef=x, entropy_coef=x
        ),
        call("alpha", data, normalizer=x, nll_normalizer=x, ld_alpha=0.5, **mix, **packed(data)),
        call("smoothed", data, label_smoothing=x, z_loss=x),
        call("bucket", data, jsd_weight=x, sft_weight=x),
    ]


def from_a_head(data, head, x):
    logits = fa.LazyLogits(data.hidden, head, scale=x, softcap=9 * x)
    return [fa.sft_loss(logits, data.labels, temperature=x, normalizer=x)]


def without_numbers(data, *_):
    margin, count = data.gains.view(2, -1)[0], (data.labels >= 0).sum()
    return [
        *(call(name, data) for name in ("reinforce", "own_tokens", "own_pairs", "sft")),
        call("gspo", data, weights=data.weights),
        call("dr_grpo", data, normalizer=None, max_completion_length=20),
        call("ppo", data, level="sequence", weights=None, kl_coef=0.1),
        call("dpo", data, loss_type=[*OTHERS, own_pairs]),
        call("dpo", data, reference=data.other.nansum(1), beta=margin.exp()),
        call("kto", data, kl=margin),
        call("cpo", data, normalizer=count, nll_normalizer=count),
    ]


def with_two_heads(data, head, x):
    options = {"temperature": x, "aggregation": "sequence_mean"}
    return [call(name, data, head, **options) for name in ("whole", "exact_kl", "support")]


#: Each schedules all the numbers of its calls, from an `x` within (0, 0.5).
SCHEDULED = [policy, is_reshape, dpo, others, from_logits, from_a_head]
FORMS = {from_logits: "logits", from_a_head: "head", with_two_heads: "head"}


def assert_one_graph(losses, backend, steps):
    torch.compiler.reset()
    compiled = torch.compile(losses, fullgraph=True, dynamic=True, backend=backend)
    for step, (data, head, x) in enumerate(steps):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = compiled(data, head, x), losses(data, head, x)
        assert_close(*results)
        if data.hidden.requires_grad:
            leaves = [data.hidden] if head is None else [data.hidden, head]
            assert_close(*(torch.autograd.grad(sum(x for x, _ in r), leaves) for r in results))


@pytest.mark.parametrize("losses", [*SCHEDULED, without_numbers, with_two_heads])
def test_one_graph_serves_every_shape(losses):
    form, steps = FORMS.get(losses, "logprobs"), []
    for lengths, width in (((3, 4, 2, 4), 5), ((7, 2, 5, 1, 6, 4, 3, 3), 9)):
        data, head = draw(form, lengths, width)
        steps.append((data.map(lambda x: x.detach().requires_grad_(), "hidden"), head, 0.3))
    # Graph breaks and shape guards are decided in tracing; the later stages take far longer.
    assert_one_graph(losses, "aot_eager" if LONG or losses is is_reshape else "eager", steps)


@pytest.mark.parametrize("losses", SCHEDULED)
def test_one_graph_serves_every_value(losses):
    data, head = draw(FORMS.get(losses, "logprobs"))
    # Symbolic shapes and a traced backward take most of the time, and the test above has both.
    data.hidden.requires_grad_(LONG or losses is from_a_head)
    for tensor in () if LONG else vars(data).values():
        torch._dynamo.mark_static(tensor)
    assert_one_graph(losses, "aot_eager", [(data, head, x) for x in (0.11, 0.17, 0.23, 0.41)])
