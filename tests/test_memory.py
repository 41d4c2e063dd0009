"""Promise 1: nothing of tokens × vocabulary, and no float32 copy of the head or its gradient."""

import sys

import pytest
import torch

import fastalign as fa
from benchmarks.meters import MIB, PeakMemory, resident_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

# In bfloat16 the logits would take 49 MiB, and the head in float32 as much. A GPU gets twice that.
TOKENS, HIDDEN_SIZE, VOCABULARY = 256, 128, 100_000
BACKENDS = [("cpu", "cpu", 32), ("torch", "cpu", 32)]
if torch.cuda.is_available():
    BACKENDS += [("triton", "cuda", 48), ("cuda", "cuda", 48)]


def extra_mib(case, size, *options):
    for each in (size // 64, size):  # the first loads the code
        loss, leaves = case(each, *options)
        with PeakMemory(leaves[0].device.type) as peak:
            torch.autograd.grad(loss(), leaves)
    gradients = sum(leaf.nbytes for leaf in leaves)
    assert peak.bytes > gradients / 2, "the gauge must see the gradients"
    return (peak.bytes - gradients) / MIB


def _dpo(vocabulary, form, backend, device):
    size = vocabulary if form == "logits" else HIDDEN_SIZE
    hidden = torch.ones(2, TOKENS // 2, size, dtype=torch.bfloat16, device=device)
    weight = hidden.new_ones(vocabulary, HIDDEN_SIZE).requires_grad_(form == "head")
    labels = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
    source = hidden if form == "logits" else fa.LazyLogits(hidden, weight)
    leaves = [x for x in (hidden.requires_grad_(), weight) if x.requires_grad]
    return lambda: fa.dpo_loss(source, labels, source, shift=True, backend=backend).loss, leaves


@pytest.mark.parametrize(("backend", "device", "limit"), BACKENDS)
@pytest.mark.parametrize("form", ["head", "frozen", "logits"])
def test_extra_memory_is_one_chunk(in_a_fresh_heap, backend, device, limit, form):
    vocabulary = VOCABULARY if device == "cpu" else 2 * VOCABULARY
    assert in_a_fresh_heap(extra_mib, _dpo, vocabulary, form, backend, device) < limit


def _divergence(tokens, form, kind):
    size = 50_000 if form == "logits" else 16
    hidden = torch.ones(tokens, size, dtype=torch.bfloat16)
    weight = hidden.new_ones(50_000, 16).requires_grad_(form == "head")
    source = hidden if form == "logits" else fa.LazyLogits(hidden, weight)
    leaves = [x for x in (hidden.requires_grad_(), weight) if x.requires_grad]
    labels = torch.zeros(tokens, dtype=torch.long)
    return lambda: fa.token_divergence(source, labels, source, kind=kind).sum(), leaves


@pytest.mark.parametrize(
    ("form", "kind"), [("head", "jsd"), ("frozen", "forward_kl"), ("logits", "reverse_kl")]
)
def test_a_divergence_holds_one_run_of_tokens(in_a_fresh_heap, form, kind):
    """Both models' logits would take 390 MiB in float32, and a run's take 48."""
    assert in_a_fresh_heap(extra_mib, _divergence, 1024, form, kind) < 64


def _top_k(tokens, name):
    ids = torch.arange(8).repeat(tokens, 1)
    leaves = [torch.ones(tokens, 16), torch.zeros(50_000, 16).index_fill_(0, ids[0], 1.5)]
    source, labels = fa.LazyLogits(*(x.requires_grad_() for x in leaves)), ids[:, 0]
    if name == "top_k":
        return lambda: fa.token_stats(source, labels, return_top_k=64).logprobs.sum(), leaves
    teacher = fa.TopK(ids, torch.full((tokens, 8), -3.0))
    return lambda: fa.distill_loss(source, labels, teacher, sft_weight=0.5).loss, leaves


@pytest.mark.parametrize("name", ["top_k", "bucket"])
def test_a_top_k_is_made_and_used_a_chunk_at_a_time(in_a_fresh_heap, name):
    """The logits would take 195 MiB. Every bucket is small, so it takes a pass of its own."""
    assert in_a_fresh_heap(extra_mib, _top_k, 1024, name) < 32


def test_memory_stays_flat_over_a_thousand_changing_shapes():
    weight = torch.randn(3000, 32, requires_grad=True)

    def steps(count):
        for step in range(count):
            labels = torch.randint(3000, (2 + step % 3 * 2, 1 + step % 17))
            hidden = torch.randn(*labels.shape, 32, requires_grad=True)
            policy = fa.LazyLogits(hidden, weight if step % 2 else weight.detach())
            loss = fa.dpo_loss(policy, labels, policy, backend="cpu").loss
            if step % 5:  # a graph that is dropped must take its cache along
                loss.backward()

    steps(100)
    before = resident_bytes()
    steps(1000)
    assert resident_bytes() - before < 8 * MIB


@pytest.mark.parametrize("head", ["itself", "a_view", "gathered_anew"])
def test_pending_forwards_share_one_buffer_of_the_heads_size(head):
    weight = torch.ones(100_000, HIDDEN_SIZE, requires_grad=True)
    hidden, labels = torch.ones(64, HIDDEN_SIZE), torch.zeros(64, dtype=torch.long)

    def score():
        if head == "gathered_anew":
            weight.data = torch.ones_like(weight)
        return fa.token_logprobs(
            fa.LazyLogits(hidden, weight[:] if head == "a_view" else weight), labels
        )

    score()
    before = resident_bytes()
    pending = [score() for _ in range(8)]
    assert resident_bytes() - before < 1.5 * weight.nbytes
    assert all(logprobs.requires_grad for logprobs in pending)
