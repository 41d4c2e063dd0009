"""Divergences in float64, from the logits of models' own forwards."""

import torch
import torch.nn.functional as F


def own_distribution(model, input_ids, labels, temperature=1.0, columns=None, **kwargs):
    """`[B, T, V]`: the log-probs that predict each position. The first position's mean nothing."""
    logits = model(input_ids=input_ids, use_cache=False, **kwargs).logits
    logits = logits[:, -labels.shape[1] :, :columns].double() / temperature
    return logits.log_softmax(-1).roll(1, 1)


def where_live(values, labels):
    live = F.pad(labels[:, 1:] != -100, (1, 0))
    return values.where(live if values.dim() == 2 else live[..., None], 0)


def divergence_of(q, p, labels, kind="forward_kl", jsd_weight=0.5):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    p, b = p.detach(), jsd_weight
    mixed = (b * p.exp() + (1 - b) * q.exp()).log()
    jsd = b * kl(p, mixed) + (1 - b) * kl(q, mixed)
    return where_live({"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": jsd}[kind], labels)


def own_divergence(model, teacher, kind="forward_kl", jsd_weight=0.5, **inputs):
    with torch.no_grad():
        p = own_distribution(teacher, **inputs)
    return divergence_of(own_distribution(model, **inputs), p, inputs["labels"], kind, jsd_weight)
