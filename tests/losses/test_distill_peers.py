"""Distillation and DFT against TRL's and Liger's own loss code."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

import fastalign as fa
from tests.losses.distillation import TAILS, Data
from tests.losses.test_preference_peers import assert_same, liger, trainer

every_beta = pytest.mark.parametrize(
    ("beta", "options"),
    [(0.0, {}), (1.0, {"kind": "reverse_kl"}), (0.3, {"kind": "jsd", "jsd_weight": 0.3})],
    ids=["forward_kl", "reverse_kl", "jsd"],
)


@pytest.fixture
def data():
    """The teacher has a hidden size of its own."""
    data, head = Data.draw()
    other = torch.cat([data.other, torch.randn(3, 6, 8)], -1)
    other_head = torch.cat([head.detach(), torch.randn(83, 8) / 4], -1)
    return SimpleNamespace(
        hidden=data.hidden,
        weight=head,
        labels=data.labels,
        live=data.labels >= 0,
        student=(data.hidden, head),
        teacher=(other, other_head),
    )


def ours(data, **options):
    student, teacher = fa.LazyLogits(*data.student), fa.LazyLogits(*data.teacher)
    return fa.distill_loss(student, data.labels, teacher, **options)


@every_beta
def test_trls_chunked_divergence(data, beta, options):
    function = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    biases = torch.randn(2, 83)
    sides = [
        (h[data.live], w, b) for (h, w), b in zip((data.student, data.teacher), biases, strict=True)
    ]
    losses, entropy = function.apply(*sides[0], *sides[1], beta, 1.5, 0.8, 20.0, 1.1, 30.0)
    student = fa.LazyLogits(*data.student, biases[0], scale=0.8, softcap=20)
    teacher = fa.LazyLogits(*data.teacher, biases[1], scale=1.1, softcap=30)
    found = fa.distill_loss(student, data.labels, teacher, temperature=1.5, **options)
    assert_same(data, found, losses.mean(), {"entropy": entropy.mean().item()}, ["entropy"])


@every_beta
def test_trls_generalized_jsd(data, beta, options):
    theirs = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    loss = theirs(linear(*data.student), linear(*data.teacher), data.labels, beta, 2.0)
    assert_same(data, ours(data, temperature=2.0, **options), loss)


@every_beta
@pytest.mark.parametrize("tail", TAILS)
def test_trls_top_k(data, beta, options, tail):
    """SDPO takes the student's own top K, and the teacher's log-probs there."""
    module = pytest.importorskip("trl.experimental.sdpo.loss_utils")
    losses = module.compute_topk_self_distillation_loss(
        linear(*data.student).double(),
        linear(*data.teacher).double(),
        distillation_topk=5,
        distillation_alpha=beta,
        distillation_add_tail=tail == "bucket",
    )
    student, teacher = fa.LazyLogits(*data.student), fa.LazyLogits(*data.teacher)
    ids = fa.token_stats(student, data.labels, return_top_k=5).top_k.ids
    top = fa.TopK(ids, fa.token_stats(teacher, data.labels, ids=ids).id_logprobs)
    found = fa.distill_loss(student, data.labels, top, tail=tail, **options)
    assert_same(data, found, losses[data.live].mean())


@every_beta
def test_ligers_jsd_with_its_hard_loss(data, beta, options):
    theirs = liger("JSD", weight_hard_loss=0.4, weight_soft_loss=0.7, beta=beta, temperature=2.0)
    (hidden, head), (other, other_head) = data.student, data.teacher
    loss = theirs(
        hidden.flatten(0, 1), head, other.flatten(0, 1), other_head, data.labels.flatten()
    )
    mix = {"sft_weight": 0.4, "weights": torch.full((3,), 0.7), "temperature": 2.0}
    assert_same(data, ours(data, **mix, **options), loss)


def test_trls_dft(data):
    logprobs = linear(*data.student).log_softmax(-1).gather(2, data.labels.clamp(min=0)[..., None])
    outputs = SimpleNamespace(log_probs=logprobs[..., 0] * data.live, label_mask=data.live)
    outputs.entropy = outputs.is_top1 = torch.zeros(1)
    args = SimpleNamespace(loss_type="dft", average_tokens_across_devices=False)
    settings = {"args": args, "compute_loss_func": None, "label_smoother": None}
    theirs = trainer("trl.SFTTrainer", SimpleNamespace(training=False), **settings)
    theirs.accelerator.parallelism_config = None
    theirs._metrics["eval"] = theirs._metrics["train"]
    loss = inspect.unwrap(type(theirs).compute_loss)(theirs, lambda **_: outputs, {})
    assert_same(data, fa.sft_loss(fa.LazyLogits(*data.student), data.labels, loss_type="dft"), loss)
