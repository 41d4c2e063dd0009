"""`distill_loss`, and `token_divergence` from a `TopK`."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.nn.functional import linear, pad
from torch.testing import assert_close

import fastalign as fa
from tests.losses.cases import Data
from tests.losses.distillation import TAILS
from tests.suite.cases import assert_gradients, assert_values, peaked, relative_error, top_k
from tests.suite.divergences import KINDS, naive_divergence, naive_top_k

every_kind = pytest.mark.parametrize("kind", KINDS)
every_tail = pytest.mark.parametrize("tail", TAILS)


def run(logits, teacher, **options):
    """One token's divergence and gradient."""
    logits = torch.tensor([logits], requires_grad=True)
    teacher = fa.TopK(*(torch.tensor([x]) for x in teacher))
    found = fa.token_divergence(logits, torch.zeros(1).long(), teacher, **options)
    return found.item(), torch.autograd.grad(found, logits)[0][0]


def test_values_by_hand():
    logits, teacher = [0.0] * 4, ([1, 2], [math.log(0.6), math.log(0.2)])
    value, gradient = run(logits, teacher)
    assert value == pytest.approx(0.6 * math.log(2.4) + 0.2 * math.log(0.8) + 0.2 * math.log(0.4))
    assert_close(gradient, torch.tensor([0.15, -0.35, 0.05, 0.15]))
    value, gradient = run(logits, teacher, tail="renormalize")
    assert value == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert_close(gradient, torch.tensor([0, -0.25, 0.25, 0]))


@every_kind
@pytest.mark.parametrize(("tail", "sharpness"), [("bucket", 1), ("renormalize", 1), ("bucket", 4)])
@pytest.mark.parametrize("form", [fa.LazyLogits, linear], ids=["head", "logits"])
def test_a_top_k_matches_float64(kind, tail, sharpness, form):
    """A sharp student's buckets run from 1e-2 to below the floor. Its teacher is much softer."""
    data, head = Data.draw((4, 8), vocabulary=1100)
    leaves, options = (sharpness * data.hidden, head), {"kind": kind, "tail": tail}
    logits = leaves[0].double() @ head.double().T
    teacher = data.top if sharpness == 1 else top_k(logits / 5)
    found = fa.token_divergence(form(*leaves), data.labels, teacher, **options)
    wanted = naive_top_k(logits, teacher, **options) * (data.labels >= 0)
    assert_values(found, wanted)
    assert_gradients(*(torch.autograd.grad(x, leaves, data.advantages) for x in (found, wanted)))


@every_kind
@every_tail
@pytest.mark.parametrize(("sharpness", "count"), [(1, 8), (1, 64), (2, 64)])
@pytest.mark.parametrize("offset", [0, 16])
def test_a_top_k_near_agreement(kind, tail, sharpness, count, offset):
    hidden, head, labels = peaked((4, 16), vocabulary=500, live=1)
    hidden, head = (pad(x, (1, 0), value=offset**0.5) for x in (sharpness * hidden, head))
    hidden, labels = hidden.requires_grad_(), torch.zeros_like(labels)
    logits = hidden.double() @ head.double().T
    teacher = top_k(logits + 1e-3 * torch.randn_like(logits), count)
    found = fa.token_divergence(fa.LazyLogits(hidden, head), labels, teacher, kind=kind, tail=tail)
    wanted = naive_top_k(logits, teacher, kind, tail)
    assert relative_error(found, wanted.detach()) < 0.01
    assert (
        relative_error(*(torch.autograd.grad(x.sum(), hidden)[0] for x in (found, wanted))) < 0.01
    )


@every_kind
@every_tail
def test_a_top_k_of_everything_is_the_whole_teacher(kind, tail):
    data, head = Data.draw()
    student, teacher = fa.LazyLogits(data.hidden, head), fa.LazyLogits(data.other, head)
    common = {"shift": True, "temperature": 1.5}
    top = fa.token_stats(teacher, data.labels, outputs=(), return_top_k=83, **common).top_k
    found = fa.token_divergence(student, data.labels, top, kind=kind, tail=tail, **common)
    assert_values(found, fa.token_divergence(student, data.labels, teacher, kind=kind, **common))


@every_kind
@every_tail
def test_padding_and_repeats_count_for_nothing(kind, tail):
    call = partial(run, [1.0, -2, 3, 0.5], kind=kind, tail=tail)
    found = call(([-1, 2, 0, 2, -1], [0, -0.5, -2, -0.6, math.nan]))
    assert_close(found, call(([2, 0], [-0.5, -2])))


@every_kind
@every_tail
def test_ids_that_both_sides_rule_out(kind, tail):
    call = partial(run, [1.0, -math.inf, 3, 0.5], kind=kind, tail=tail)
    assert_close(call(([2, 1, 0], [-0.5, -math.inf, -2])), call(([2, 0], [-0.5, -2])))


@pytest.mark.parametrize(("kind", "value"), [("reverse_kl", math.log(2)), ("jsd", 0.215762)])
def test_an_id_that_only_the_student_rules_out(kind, value):
    arguments = [0.0, -math.inf], ([1], [math.log(0.5)])
    found, gradient = run(*arguments, kind=kind)
    assert found == pytest.approx(value, rel=1e-5)
    assert gradient.isfinite().all()
    assert run(*arguments)[0] == math.inf


@every_kind
def test_a_teacher_rounded_to_bfloat16_may_hold_more_than_1(kind):
    data, head = Data.draw()
    logits = data.other @ head.T
    teacher = top_k(logits, 40).to(torch.bfloat16)
    assert teacher.logprobs.double().logsumexp(-1).max() > 1e-4
    found = fa.token_divergence(logits, data.labels, teacher, kind=kind)
    assert 0 <= found.min() <= found.max() < 0.01


def test_a_confident_student_keeps_its_bucket():
    """The bucket is 2e-6, which float32 cannot take from 1."""
    logits, teacher = [14.0, 0, 0, 0], ([0, 1], [math.log(0.5), math.log(0.25)])
    value, gradient = run(logits, teacher)
    assert value == pytest.approx(7 - 1.75 * math.log(2), abs=1e-4)
    assert_close(gradient, torch.tensor([0.5, -0.25, -0.125, -0.125]))


@pytest.mark.parametrize("way", ["accelerator", "statistics"])
def test_a_bucket_that_is_not_summed_cannot_blow_up_the_gradient(monkeypatch, way):
    """The bucket's logits share the gradient `q − p` of their class."""
    monkeypatch.setattr("fastalign.logprobs.divergence.top_k._sums_directly", lambda _: False)
    logits = torch.cat([torch.randn(200, 4) + 20, torch.randn(200, 20) + 4], 1).requires_grad_()
    ids, labels = torch.arange(4).repeat(200, 1), torch.zeros(200).long()
    teacher, student = fa.TopK(ids, torch.full((200, 4), math.log(0.2))), logits
    if way == "statistics":
        student = fa.token_stats(logits, labels, ids=ids)
    fa.distill_loss(student, labels, teacher, normalizer=1).loss.backward()
    assert logits.grad[:, 4:].sum(1).abs().max() < 2 * 0.2


@pytest.mark.parametrize(
    ("made_with", "options", "message"),
    [
        ({"ids": [[1, 0]]}, {}, "other ids than the teacher's"),
        ({"support": [[0, 1]]}, {}, "made with a support"),
        ({"support": [[0, 1]]}, {"tail": "renormalize", "sft_weight": 1}, "made with a support"),
    ],
)
def test_statistics_must_be_those_of_the_teachers_ids(made_with, options, message):
    teacher, labels = fa.TopK(IDS[0, :1], LOGPROBS[0, :1]), torch.zeros(1).long()
    picks = {"ids": teacher.ids, **{name: torch.tensor(x) for name, x in made_with.items()}}
    stats = copy.copy(fa.token_stats(torch.zeros(1, 5), labels, **picks))
    with pytest.raises(ValueError, match=message):
        fa.distill_loss(stats, labels, teacher, **options)


def test_metrics():
    data, head = Data.draw()
    z, t = ((x @ head.T).detach() for x in (data.hidden, data.other))
    live, log_q = data.labels >= 0, z.log_softmax(-1)
    options = {"sft_weight": 2.0, "weights": data.weights, "aggregation": "sequence_sum"}
    shared = {"nll_loss": fa.sft_loss(z, data.labels).loss, "num_tokens": live.sum()}
    whole = {
        "divergence": naive_divergence(log_q, t.log_softmax(-1), "forward_kl"),
        "entropy": -(log_q.exp() * log_q).sum(-1),
    }
    sparse = {
        "divergence": naive_top_k(z.double(), data.top).float(),
        "top_k/teacher_mass": data.logprobs.exp().sum(-1),
        "top_k/student_mass": log_q.gather(-1, data.ids).exp().sum(-1),
    }
    for teacher, per_token in ((t, whole), (data.top, sparse)):
        expected = shared | {name: x[live].mean() for name, x in per_token.items()}
        assert_close(fa.distill_loss(z, data.labels, teacher, **options).metrics, expected)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_nll_beside_a_renormalized_teacher_is_over_the_vocabulary(temperature):
    data, head = Data.draw()
    student = fa.LazyLogits(data.hidden, head)
    loss = partial(fa.distill_loss, student, data.labels, data.top, tail="renormalize")
    found = loss(temperature=temperature, sft_weight=0.5).loss
    wanted = loss(temperature=temperature).loss + 0.5 * fa.sft_loss(student, data.labels).loss
    assert_close(*((x, torch.autograd.grad(x, head)) for x in (found, wanted)))


IDS, LOGPROBS = torch.tensor([0, 1]).expand(2, 3, 2), torch.full((2, 3, 2), -1.0)
BAD_TEACHERS = [
    (fa.TopK(IDS, LOGPROBS + 3), "add up to more than 1"),
    (fa.TopK(IDS, LOGPROBS.exp()), "not logits or probabilities"),
    (fa.TopK(IDS.index_fill(1, torch.tensor(0), -1), LOGPROBS), "only padding for some tokens"),
]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"teacher": teacher}, message) for teacher, message in BAD_TEACHERS),
        ({"teacher": fa.TopK(IDS[:, 1:], LOGPROBS[:, 1:])}, r"teacher.ids .*\[2, 2, 2\].*\[2, 3\]"),
        ({"teacher": fa.TopK(IDS + 4, LOGPROBS)}, "holds 5, which is outside the vocabulary"),
        ({"teacher": fa.TopK(IDS - 100, LOGPROBS)}, "holds -100, .* Padding is -1"),
        ({"teacher": fa.TopK(IDS, LOGPROBS).to("meta")}, "teacher.ids is on meta"),
        ({"teacher": (IDS, LOGPROBS)}, "teacher must be logits, a LazyLogits or a TopK, got tuple"),
        (
            {"teacher": torch.zeros(2, 3, 5), "tail": "renormalize"},
            "Only a TopK teacher has a tail",
        ),
        ({"teacher": torch.zeros(2, 3)}, r"teacher has shape \[2, 3\]"),
        ({"student": torch.zeros(2, 3)}, r"student has shape \[2, 3\]"),
        (
            {"student": fa.LazyLogits(torch.ones(2, 3, 5), torch.eye(5)), "inplace_backward": True},
            "none was given",
        ),
        ({"labels": torch.full((2, 3), 7)}, "Label 7 is outside"),
        ({"labels": torch.full((2, 3), 7), "tail": "renormalize"}, "7.* is outside"),
        ({"tail": "drop"}, "tail must be one of"),
        ({"kind": "kl"}, "kind.*forward_kl"),
        ({"kind": "jsd", "jsd_weight": 1.0}, "jsd_weight"),
        ({"teacher": torch.zeros(2, 3, 1030)}, "different tokenizers"),
        ({"teacher": torch.zeros(2, 2, 5)}, r"teacher has shape \[2, 2, 5\].*\[2, 3\]"),
        ({"teacher": torch.zeros(2, 3, 5), "labels": IDS[..., 0] + 5}, "Label 5 is outside"),
        ({"teacher": torch.zeros(2, 3, 5), "inplace_backward": True}, "would ignore inplace_back"),
        ({"jsd_weight": 0.1}, "would ignore jsd_weight"),
    ],
)
@pytest.mark.parametrize("call", [fa.token_divergence, fa.distill_loss])
def test_bad_input(call, options, message):
    given = {"student": torch.zeros(2, 3, 5), "labels": IDS[..., 0]}
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(**given | {"teacher": fa.TopK(IDS, LOGPROBS)} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sft_weight": -1}, "sft_weight must be finite and ≥ 0"),
        ({"aggregation": "mean"}, "aggregation must be one of"),
        ({"weights": torch.ones(3)}, r"weights has shape \[3\]"),
        ({"normalizer": -1}, "normalizer must be"),
        ({"student": fa.TokenStats(LOGPROBS[..., 0])}, "needs the id_logprobs of student"),
        (
            {"student": fa.TokenStats(LOGPROBS[..., 0], id_logprobs=LOGPROBS[..., :1])},
            r"\[2, 3, 1\].*\[2, 3, 2\]",
        ),
        ({"student": fa.TokenStats(LOGPROBS[..., 0]), "temperature": 2}, "applies to logits"),
        ({"student": fa.TokenStats(LOGPROBS[..., 0]), "teacher": LOGPROBS}, "only with a TopK"),
    ],
)
def test_bad_arguments_of_the_loss(options, message):
    given = {"student": torch.zeros(2, 3, 5), "labels": IDS[..., 0]}
    with pytest.raises((TypeError, ValueError), match=message):
        fa.distill_loss(**given | {"teacher": fa.TopK(IDS, LOGPROBS)} | options)


def test_a_bad_teacher_gives_nan_where_it_cannot_be_read():
    torch.compiler.reset()
    compiled = torch.compile(fa.distill_loss, fullgraph=True, backend="eager")
    for teacher, _ in BAD_TEACHERS:
        teacher = fa.TopK(teacher.ids.contiguous(), teacher.logprobs)
        assert compiled(torch.zeros(2, 3, 5), IDS[..., 0], teacher, tail="renormalize").loss.isnan()
