"""The losses that read more of the vocabulary than the label, and each by plain PyTorch."""

import torch

import fastalign as fa
from tests.losses.cases import Data, Loss
from tests.suite.divergences import naive_divergence, naive_top_k

TAILS = ("bucket", "renormalize")

_JSD = {"kind": "jsd", "jsd_weight": 0.3, "sft_weight": 0.4}
_PPO, _BY_TOKEN = {"kl_coef": 0.5, "epsilon": 9.0}, {"advantages": "advantages"}
LOSSES = {
    "whole": Loss(fa.distill_loss, **_JSD),
    "bucket": Loss(fa.distill_loss, {"teacher": "top"}, **_JSD),
    "renormalize": Loss(fa.distill_loss, {"teacher": "top"}, kind="reverse_kl", tail="renormalize"),
    "smoothed": Loss(fa.sft_loss, label_smoothing=0.1, z_loss=0.01),
    "dft": Loss(fa.sft_loss, loss_type="dft"),
    "exact_kl": Loss(fa.ppo_loss, _BY_TOKEN, kl_estimator="exact", **_PPO),
    "support": Loss(fa.ppo_loss, {"support": "support", **_BY_TOKEN}, **_PPO),
}


def naive_tokens(name, z, t, data: Data, temperature=1.0):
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
