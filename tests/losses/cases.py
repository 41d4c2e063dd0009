"""Every loss behind one call, and inputs for it. A new DPO or policy type joins by itself."""

import inspect
import math
from dataclasses import dataclass, replace

import pytest
import torch

import fastalign as fa
from fastalign.losses.preference.dpo_options import Variant, parse_mix
from fastalign.objectives.dpo import DPO_TYPES
from fastalign.objectives.policy_types import POLICY_TYPES
from tests.suite.cases import peaked, top_k


@dataclass
class Data:
    """Both models' outputs, and what lines up with the labels.

    Attributes:
        hidden, other: The hidden states, logits or log-probs of the model and of a frozen one.
        ids, logprobs: The frozen model's likeliest entries.
        gains: An advantage for each sequence. Every other field has a value for each token.
    """

    hidden: torch.Tensor
    other: torch.Tensor
    labels: torch.Tensor
    ids: torch.Tensor
    logprobs: torch.Tensor
    support: torch.Tensor
    weights: torch.Tensor
    advantages: torch.Tensor
    gains: torch.Tensor

    @staticmethod
    def draw(shape=(3, 6), **options):
        """Also returns the head."""
        hidden, head, labels = peaked(shape, **options)
        other = hidden + 0.3 * torch.randn_like(hidden)
        top = top_k(other @ head.T)
        support = torch.cat([top.ids, labels.clamp(min=0)[..., None]], -1)
        rest = top.ids, top.logprobs, support, torch.rand(shape), torch.randn(shape)
        data = Data(hidden.requires_grad_(), other, labels, *rest, torch.randn(shape[0]))
        return data, head.requires_grad_()

    @property
    def top(self):
        return fa.TopK(self.ids, self.logprobs)

    @property
    def desirable(self):
        return self.gains > 0

    def map(self, change, *names):
        return replace(self, **{name: change(getattr(self, name)) for name in names or vars(self)})

    def map_tokens(self, change):
        return self.map(change, *(name for name in vars(self) if name != "gains"))

    def to(self, dtype):
        return self.map(lambda x: x.to(dtype) if x.is_floating_point() else x)


def draw(form="logprobs", lengths=(3, 5, 2, 4, 1, 2), width=6):
    """`Data` whose outputs have that form, and the head or None. No first position is live."""
    data, head = Data.draw((len(lengths), width), live=1)
    positions = torch.arange(width)
    dead = (positions == 0) | (positions > torch.tensor(lengths)[:, None])
    data.labels[dead] = -100
    if form == "logits":
        data = data.map(lambda x: (x @ head.T).detach(), "hidden", "other")
    elif form == "logprobs":
        data.hidden, data.other = (-0.05 - 2 * torch.rand(2, *dead.shape)).masked_fill(
            dead, math.nan
        )
    return data, head if form == "head" else None


class Loss:
    """A public loss with some of its options.

    Args:
        fields: From more of its arguments to the field of `Data` that each gets.
    """

    def __init__(self, function, fields=None, **options):
        self.function, self.options = function, options
        takes = inspect.signature(function).parameters
        self.frozen = [name for name in ("reference", "old_logprobs", "teacher") if name in takes]
        usual = {"advantages": "gains", "weights": "weights", "desirable": "desirable"}
        self.fields = {name: usual[name] for name in usual if name in takes} | (fields or {})
        self.has_beta = "beta" in takes
        self.has_pairs = "nll_normalizer" in takes

    def __call__(self, policy, other, data, **more):
        options = dict.fromkeys(self.frozen, other)
        options.update({name: getattr(data, field) for name, field in self.fields.items()})
        options = {**options, **self.options, **more}
        if options.get("use_weighting") and getattr(policy, "ndim", None) == data.labels.ndim:
            # Any numbers will do for log Σ p². These hold WPO's weights, p / Σ p², still.
            policy = fa.TokenStats(policy, log_sum_sq_probs=policy.detach() + 0.5)
        return self.function(policy, data.labels, **options)

    def on(self, data, head=None, **more):
        sources = (x if head is None else fa.LazyLogits(x, head) for x in (data.hidden, data.other))
        return self(*sources, data, **more)

    def run(self, data, head=None, **more):
        """The loss, its metrics, and its gradients by `data.hidden` and by the head, or else 0."""
        data = data.map(lambda x: x.detach().clone().requires_grad_(), "hidden")
        loss, metrics = self.on(data, head, **more)
        leaves = data.hidden, torch.zeros((), requires_grad=True) if head is None else head
        return loss.detach(), metrics, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    def reads(self, *forms):
        """Whether this is DPO, with a type that reads the log-ratios in one of those forms."""
        kinds = self.options.get("loss_type", "sigmoid")
        return self.function is fa.dpo_loss and Variant(*parse_mix(kinds, None)).reads(*forms)

    def normalizers(self, whole, nll):
        """The keywords that replace its denominators."""
        always = self.function in (fa.cpo_loss, fa.orpo_loss)
        has_nll = self.reads("nothing") or self.options.get("cpo_alpha", always)
        return {"normalizer": whole, **({"nll_normalizer": nll} if has_nll else {})}


def own_pairs(pairs):
    """It is NaN for a pair with no live token."""
    return (1 - pairs.margin).square() / pairs.lengths.sum(0) * pairs.live


def own_tokens(tokens):
    """It uses every part of the record, and is NaN at ignored positions."""
    drift = tokens.sequence_mean(tokens.log_ratio) + tokens.sequence_sum(tokens.old_logprobs) / 9
    return -drift.tanh() * tokens.advantages * tokens.logprobs / tokens.live


PREFERENCE = {
    "dpo": Loss(fa.dpo_loss),
    **{
        f"dpo-{name}": Loss(
            fa.dpo_loss, loss_type=name, label_smoothing=0.1 * ("smoothing" in kind.options)
        )
        for name, kind in DPO_TYPES.items()
    },
    "mix": Loss(
        fa.dpo_loss, loss_type=["sigmoid", "bco_pair", "sft"], loss_weights=[0.8, 0.2, 0.5]
    ),
    "forward_kl": Loss(fa.dpo_loss, loss_type=["ipo", "discopop"], f_divergence_type="forward_kl"),
    "own_pairs": Loss(fa.dpo_loss, loss_type=own_pairs),
    "js": Loss(fa.dpo_loss, f_divergence_type="js_divergence"),
    "alpha": Loss(fa.dpo_loss, f_divergence_type="alpha_divergence", f_alpha_divergence_coef=2.0),
    "ld": Loss(fa.dpo_loss, ld_alpha=0.3),
    "wpo": Loss(fa.dpo_loss, use_weighting=True),
    "kto": Loss(fa.kto_loss, kl=0.4, undesirable_weight=1.5),
    "cpo": Loss(fa.cpo_loss, label_smoothing=0.1),
    "cpo-hinge": Loss(fa.cpo_loss, loss_type="hinge", cpo_alpha=0.0),
    "cpo-ipo": Loss(fa.cpo_loss, loss_type="ipo"),
    "simpo": Loss(fa.simpo_loss),
    "alphapo": Loss(fa.simpo_loss, alphapo_alpha=1.5, cpo_alpha=0.3),
    "orpo": Loss(fa.orpo_loss),
}
POLICY = {
    **{
        name: Loss(fa.grpo_loss, loss_type=name, kl_coef=0.1)
        for name in POLICY_TYPES
        if name not in ("bnpo", "dapo", "gspo_token")  # These differ from another only by name.
    },
    "dr_grpo": Loss(fa.grpo_loss, loss_type="dr_grpo", normalizer=27, kl_coef=0.1),
    "own_tokens": Loss(fa.grpo_loss, loss_type=own_tokens, kl_coef=0.1),
    "ppo": Loss(fa.ppo_loss, kl_coef=0.1),
    "reinforce": Loss(fa.reinforce_loss, kl_coef=0.1),
    "is_sequence": Loss(
        fa.is_reshape_loss, gamma="adaptive", min_ess=0.9, max_weight_quantile=0.8, kl_coef=0.1
    ),
    "is_token": Loss(fa.is_reshape_loss, level="token", self_normalize=True, kl_coef=0.1),
}
#: The losses that need only the labels' log-probs.
LOSSES = {**PREFERENCE, **POLICY, "sft": Loss(fa.sft_loss, weights=None)}
#: One variant of each public call, for what does not depend on the variant.
CALLS = {
    name: LOSSES[name]
    for name in "dpo wpo kto cpo simpo orpo sft grpo ppo reinforce is_token".split()  # noqa: SIM905
}


def each(losses, where=lambda loss: True):
    chosen = {name: loss for name, loss in losses.items() if where(loss)}
    return pytest.mark.parametrize("loss", chosen.values(), ids=chosen)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1.3e-6, atol=1e-6, check_dtype=False)
