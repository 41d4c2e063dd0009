"""Ids and supports for a `Case`, and the fields that they give by plain PyTorch."""

import torch

import fastalign as fa
from tests.suite.cases import assert_gradients

FIELDS = ("logprobs", "entropy", "logsumexp", "mean_logprobs", "id_logprobs")
OUTPUTS = FIELDS[1:4]


def likely_ids(case, width=6):
    """The likeliest ids, shuffled, with a repeat, padding, and nonsense at ignored positions."""
    exact = case.exact()
    logits, live = exact.logits_by_position(exact.whole_logits())
    ids = logits.topk(width).indices
    ids[::2, 1], ids[::3, 2], ids[1::4, 3] = ids[::2, 0], -1, logits.shape[1] - 1
    ids[1::2, 4] = 0
    ids = ids[:, torch.randperm(width)].masked_fill(~live[:, None], 10**9)
    return ids.view(*case.labels.shape, width).to(case.labels.device)


def with_labels(case, ids):
    return torch.cat([ids, case.labels[..., None]], -1)


def fused(case, outputs=OUTPUTS, **options):
    return fa.token_stats(case.source(), case.labels, outputs=outputs, **options, **case.common)


def naive(case, ids=None, support=None):
    """For a case from `exact`."""
    shape, labels = case.labels.shape, case.labels.reshape(-1, 1)
    logits, live = case.logits_by_position(case.whole_logits())
    vocabulary, whole = logits.shape[1], logits.log_softmax(1)

    def flat(ids):
        return ids.cpu().reshape(len(logits), -1).long().masked_fill(~live[:, None], -1)

    chosen = whole
    if support is not None:
        inside = torch.zeros(len(logits), vocabulary + 1, dtype=torch.bool)
        inside = inside.scatter_(1, flat(support) + 1, True)[:, 1:] | ~live[:, None]
        chosen = logits - logits.masked_fill(~inside, -torch.inf).logsumexp(1, keepdim=True)

    def at(ids):
        return chosen.gather(1, flat(ids).clamp(min=0)).masked_fill(flat(ids) < 0, 0)

    fields = {
        "logprobs": at(labels)[:, 0],
        "entropy": -(whole.exp() * whole.clamp(min=-1e4)).sum(1),
        "logsumexp": logits.logsumexp(1),
        "mean_logprobs": whole.mean(1),
    }
    fields = {name: x.masked_fill(~live, 0).view(shape) for name, x in fields.items()}
    return fa.TokenStats(**fields, id_logprobs=None if ids is None else at(ids).view(ids.shape))


def assert_fields(case, names, *, run=fused, **picks):
    """Compares the fields of those names, and the gradients for a random upstream."""
    exact_case = case.exact()
    found = run(case, [name for name in names if name in OUTPUTS], **picks)
    exact = naive(exact_case, **picks)
    totals = [0, 0]
    for name in names:
        pair = getattr(found, name), getattr(exact, name)
        torch.testing.assert_close(pair[0].detach().cpu().double(), pair[1], rtol=0, atol=1e-4)
        # Some tokens have a gradient through one field only, and some through none.
        upstream = torch.randn(pair[1].shape) * (torch.rand(pair[1].shape) < 0.7)
        totals = [t + (x * upstream.to(x)).sum() for t, x in zip(totals, pair, strict=True)]
    assert_gradients(torch.autograd.grad(totals[0], case.leaves), exact_case.gradients(totals[1]))
