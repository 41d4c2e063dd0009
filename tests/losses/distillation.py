"""The losses that read more of the vocabulary than the label, and each by plain PyTorch."""

from dataclasses import dataclass, replace

import torch

import fastalign as fa
from tests.suite.cases import peaked
from tests.suite.divergences import naive_divergence

TAILS = ("bucket", "renormalize")


def top_k(logits, count=6):
    logprobs, ids = logits.detach().double().log_softmax(-1).topk(count)
    return fa.TopK(ids, logprobs.float())


def naive_top_k(logits, teacher, kind="forward_kl", tail="bucket", b=0.5):
    """For a teacher with no padding and no repeats."""

    def complete(logprobs):
        if tail == "renormalize":
            return logprobs.log_softmax(-1)
        mass = logprobs.logsumexp(-1, keepdim=True).clamp(max=-1e-7)
        return torch.cat([logprobs, (-mass.expm1()).log()], -1)

    log_q = logits.log_softmax(-1).gather(-1, teacher.ids)
    return naive_divergence(complete(log_q), complete(teacher.logprobs.double()), kind, b)


@dataclass
class Data:
    """A student's and a teacher's hidden states, and what lines up with the labels."""

    hidden: torch.Tensor
    other: torch.Tensor
    labels: torch.Tensor
    ids: torch.Tensor
    logprobs: torch.Tensor
    support: torch.Tensor
    weights: torch.Tensor
    advantages: torch.Tensor

    @staticmethod
    def draw(shape=(3, 6), **options):
        """Also returns the head."""
        hidden, head, labels = peaked(shape, **options)
        other = hidden + 0.3 * torch.randn_like(hidden)
        top = top_k(other @ head.T)
        support = torch.cat([top.ids, labels.clamp(min=0)[..., None]], -1)
        rest = top.ids, top.logprobs, support, torch.rand(shape), torch.randn(shape)
        return Data(hidden.requires_grad_(), other, labels, *rest), head.requires_grad_()

    @property
    def top(self):
        return fa.TopK(self.ids, self.logprobs)

    def map(self, change, *names):
        return replace(self, **{name: change(getattr(self, name)) for name in names or vars(self)})


def _distill(teacher, **options):
    def loss(student, other, data, **common):
        given = other if teacher == "whole" else data.top
        return fa.distill_loss(
            student, data.labels, given, weights=data.weights, **options, **common
        )

    return loss


def _sft(**options):
    return lambda student, _, data, **common: fa.sft_loss(
        student, data.labels, weights=data.weights, **options, **common
    )


def _policy(uses_support):
    def loss(student, other, data, **common):
        common |= {"support": data.support} if uses_support else {"kl_estimator": "exact"}
        common |= {"old_logprobs": other, "reference": other, "kl_coef": 0.5, "epsilon": 9.0}
        return fa.ppo_loss(student, data.labels, data.advantages, weights=data.weights, **common)

    return loss


#: Each takes the student, the other model, the `Data`, `aggregation`, `normalizer` and `common`.
LOSSES = {
    "whole": _distill("whole", kind="jsd", jsd_weight=0.3, sft_weight=0.4),
    "bucket": _distill("top_k", kind="jsd", jsd_weight=0.3, sft_weight=0.4),
    "renormalize": _distill("top_k", kind="reverse_kl", tail="renormalize"),
    "smoothed": _sft(label_smoothing=0.1, z_loss=0.01),
    "dft": _sft(loss_type="dft"),
    "exact_kl": _policy(False),
    "support": _policy(True),
}


def naive_tokens(name, z, t, data, temperature=1.0):
    """Each token's loss under `LOSSES[name]`, from both models' float64 logits."""
    labels, weights = data.labels.clamp(min=0)[..., None], data.weights.double()
    nll = -z.log_softmax(-1).gather(-1, labels)[..., 0]
    z, t = z / temperature, t / temperature
    if name == "support":
        outside = torch.ones_like(z, dtype=torch.bool).scatter(-1, data.support, False)
        z, t = z.masked_fill(outside, -torch.inf), t.masked_fill(outside, -torch.inf)
    log_q, log_p = z.log_softmax(-1), t.log_softmax(-1)
    ours, theirs = (x.gather(-1, labels)[..., 0] for x in (log_q, log_p))
    surrogate = -(ours - theirs).exp() * data.advantages
    surrogate = surrogate.maximum(-(ours - theirs).exp().clamp(max=10) * data.advantages) * weights
    if name == "whole":
        losses = weights * naive_divergence(log_q, log_p, "jsd", 0.3) + 0.4 * nll
    elif name == "bucket":
        losses = weights * naive_top_k(z, data.top, "jsd", b=0.3) + 0.4 * nll
    elif name == "renormalize":
        losses = weights * naive_top_k(z, data.top, "reverse_kl", name)
    elif name == "smoothed":
        losses = weights * (-0.9 * ours - 0.1 * log_q.mean(-1) + 0.01 * z.logsumexp(-1) ** 2)
    elif name == "dft":
        losses = weights * -ours.exp().detach() * ours
    elif name == "exact_kl":
        losses = surrogate + 0.5 * naive_divergence(log_q, log_p, "reverse_kl")
    else:
        losses = surrogate + 0.5 * ((theirs - ours).expm1() - (theirs - ours))
    return losses.masked_fill(data.labels < 0, 0)
