"""A head that is split by vocabulary, against float64 on the whole one."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import fastalign as fa
from fastalign import LazyLogits
from fastalign.backends import moments
from fastalign.integrations.verl import linear_cross_entropy
from tests.losses import distillation
from tests.suite import picks
from tests.suite.cases import Case
from tests.suite.divergences import related
from tests.suite.test_shortlist import excess, text_like
from tests.targets import Target

pytestmark = pytest.mark.usefixtures("ranks")

VOCAB, WIDTH = 1001, 24
SIZES = [700, 0, 1, 300]
OUTPUTS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")


def problem(dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(4, 10, WIDTH), torch.randn(VOCAB, WIDTH), torch.randn(VOCAB)
    labels = (hidden @ weight.T).argmax(-1)
    labels[0, :5] = torch.tensor([0, 699, 700, 701, 1000])  # each edge of each shard
    labels[1, :4] = -100
    return *(x.to(dtype).requires_grad_() for x in (hidden, weight, bias)), labels


def mine(tensor, sizes=SIZES):
    return tensor.detach().split(sizes)[dist.get_rank()].clone()


def objective(logprobs, entropy=None):
    weights = torch.arange(logprobs.numel()).view(logprobs.shape) % 5 - 2
    return (weights * logprobs).sum() + (0 if entropy is None else entropy.square().sum())


def assert_near(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("frozen", "entropy", "options"),
    [
        (False, False, {}),
        (False, False, {"cache_bytes": 0, "scale": 0.7}),
        (False, True, {"softcap": 9.0}),
        (True, False, {"softcap": 9.0}),
        (True, True, {}),
    ],
    ids=str,
)
def test_uneven_and_empty_shards(dtype, frozen, entropy, options):
    hidden, weight, bias, labels = problem(dtype)
    wide = [x.detach().double().requires_grad_() for x in (hidden, weight, bias)]
    logits = (wide[0] @ wide[1].T + wide[2]) * options.get("scale", 1)
    if "softcap" in options:
        logits = options["softcap"] * (logits / options["softcap"]).tanh()
    logits, live = logits / 0.8, labels != -100
    table = logits.log_softmax(-1)
    expected = {
        "logprobs": table.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * live,
        "entropy": -(table.exp() * table).sum(-1) * live,
        "mean_logits": logits.mean(-1) * live,
        "is_top1": logits.argmax(-1) == labels,
        "log_sum_sq_probs": (2 * table).logsumexp(-1) * live,
    }
    objective(expected["logprobs"], expected["entropy"] if entropy else None).backward()

    weight, bias = (mine(x).requires_grad_(not frozen) for x in (weight, bias))
    lazy = LazyLogits(hidden, weight, bias, process_group=dist.group.WORLD, **options)
    stats = fa.token_stats(lazy, labels, outputs=OUTPUTS, temperature=0.8)
    objective(stats.logprobs, stats.entropy if entropy else None).backward()
    found = {name: getattr(stats, name) for name in expected}
    assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    assert_near(hidden.grad, wide[0].grad, tolerance)
    if not frozen:
        assert_near(weight.grad, mine(wide[1].grad), tolerance)
        assert_near(bias.grad, mine(wide[2].grad), tolerance)


def test_ids_and_supports_across_shards():
    *leaves, labels = problem()
    case = Case(tuple(leaves), labels, {"softcap": 9.0})
    exact, ids = case.exact(), picks.likely_ids(case)
    ids[2, :, 0] = 700  # the shard of one entry
    own = [leaves[0], *(mine(x).requires_grad_() for x in leaves[1:])]
    sharded = Case(tuple(own), labels, {**case.head, "process_group": dist.group.WORLD})
    best = picks.fused(sharded, (), return_top_k=3).top_k
    assert_close(vars(best), vars(picks.fused(case, (), return_top_k=3).top_k))
    for support, names in ((None, picks.FIELDS), (picks.with_labels(case, ids), ["id_logprobs"])):
        found = picks.fused(sharded, ids=ids, support=support)
        both = found, picks.naive(exact, ids, support)
        totals = [sum(objective(getattr(stats, name)) for name in names) for stats in both]
        assert_close(*totals, check_dtype=False, atol=1e-3, rtol=0)
        gradients, wanted = sharded.gradients(totals[0]), exact.gradients(totals[1])
        for pair in zip(gradients, (wanted[0], *map(mine, wanted[1:])), strict=True):
            assert_near(*pair)


@pytest.mark.parametrize(("frozen", "one_is_exact"), [(False, True), (True, False)])
def test_each_shard_draws_its_own_shortlist(frozen, one_is_exact):
    hidden, weight, labels, bias = text_like(vocabulary=VOCAB)
    if one_is_exact:  # the one-entry shard always keeps its column, and so goes the exact way
        labels[0] = 700
    wide = [x.double().requires_grad_() for x in (hidden, weight, bias)]
    expected = fa.token_logprobs(wide[0] @ wide[1].T + wide[2], labels)
    exact = torch.autograd.grad(expected.sum(), wide)

    own = (mine(x).requires_grad_(not frozen) for x in (weight, bias))
    leaves = [hidden.requires_grad_(), *own]
    group = {"process_group": dist.group.WORLD}
    logprobs = fa.token_logprobs(LazyLogits(*leaves, grad_noise=0.05, **group), labels)
    assert torch.equal(logprobs, fa.token_logprobs(LazyLogits(*leaves, **group), labels))
    draws, trained = [], leaves[: 1 if frozen else 2]
    for seed in range(60):
        torch.manual_seed(seed)
        draws.append(torch.autograd.grad(logprobs.sum(), trained, retain_graph=True))
    for found, wanted in zip(zip(*draws, strict=True), (exact[0], mine(exact[1])), strict=False):
        found = torch.stack(found).double().flatten(1)
        if found.shape[1] > WIDTH:
            assert excess(found, wanted.flatten()) < 3
    assert fa.kept_share() < 0.7 or SIZES[dist.get_rank()] <= 1
    assert fa.kept_share() == 1 or not (one_is_exact and dist.get_rank() == 2)


def test_dtensors_through_a_loss():
    hidden, weight, bias, labels = problem()
    reference = torch.tensor([-30.0, -20.0, -10.0, -15.0])
    expected = fa.dpo_loss(hidden.double() @ weight.double().T + bias, labels, reference).loss
    expected_gradients = torch.autograd.grad(expected, (hidden, weight, bias))

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    leaves = [
        distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        for x, placement in ((hidden, Shard(1)), (weight, Shard(0)), (bias, Shard(0)))
    ]
    loss = fa.dpo_loss(LazyLogits(*leaves), labels, reference).loss
    assert_close(loss, expected.float())
    for got, wanted in zip(torch.autograd.grad(loss, leaves), expected_gradients, strict=True):
        assert_near(got.full_tensor(), wanted)


def test_only_statistics_and_the_hidden_gradient_are_exchanged():
    hidden, weight, _, labels = problem()
    sent = []

    def recording(collective, position):
        def record(*args, **kwargs):
            sent.append(args[position].numel())
            return collective(*args, **kwargs)

        return record

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = distribute_tensor(weight.detach(), mesh, [Shard(0)]).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather", recording(dist.all_gather, 1))
        patch.setattr(dist, "all_reduce", recording(dist.all_reduce, 0))
        before = dist.group.WORLD._get_sequence_number_for_group()
        fa.token_logprobs(LazyLogits(hidden, weight), labels).sum().backward()
        assert dist.group.WORLD._get_sequence_number_for_group() - before == len(sent)
    live = int((labels != -100).sum())
    statistics = len(moments.initial(0, hidden))
    assert [size for size in sent if size > 20] == [statistics * live, live * WIDTH]


def test_nothing_live():
    hidden, weight, _, labels = problem()
    weight = mine(weight).requires_grad_()
    lazy = LazyLogits(hidden, weight, process_group=dist.group.WORLD)
    loss = fa.sft_loss(lazy, labels.fill_(-100)).loss
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_every_rank_refuses_bad_input():
    hidden, weight, bias, labels = problem()
    group, mesh = dist.group.WORLD, init_device_mesh("cpu", (dist.get_world_size(),))
    lazy = LazyLogits(hidden, mine(weight), process_group=group)
    with pytest.raises(IndexError, match=r"1001 is outside the vocabulary \[0, 1001\)"):
        fa.token_logprobs(lazy, labels.masked_fill(labels == 0, VOCAB))
    for other in (labels.roll(1, 0), torch.full_like(labels, -100)):
        with pytest.raises(ValueError, match="different labels"):
            fa.token_logprobs(lazy, other if dist.get_rank() == 3 else labels)
    lazy = LazyLogits(hidden.roll(dist.get_rank(), 0), mine(weight), process_group=group)
    with pytest.raises(ValueError, match="different hidden states"):
        fa.token_logprobs(lazy, labels)

    def spread(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement])

    for arguments, options, message in [
        ((spread(weight, Shard(1)),), {}, "Shard"),
        ((spread(weight, Shard(0)),), {"process_group": group}, "process_group"),
        ((spread(weight, Shard(0)), spread(bias, Replicate())), {}, "bias"),
        ((weight,), {"process_group": mesh}, "ProcessGroup"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            LazyLogits(hidden, *arguments, **options)


def test_ranks_may_differ_in_rounding_and_at_ignored_positions():
    hidden, weight, _, labels = problem()
    expected = fa.token_logprobs(LazyLogits(hidden, weight), labels, shift=True)
    hidden = hidden.detach() * (1 + 1e-7 * dist.get_rank())
    hidden[1, :3], hidden[:, -1] = dist.get_rank(), torch.nan  # these score no label
    lazy = LazyLogits(hidden, mine(weight), process_group=dist.group.WORLD)
    assert_close(fa.token_logprobs(lazy, labels, shift=True), expected, atol=1e-4, rtol=0)


def test_verls_caller_adds_up_the_hidden_gradient():
    hidden, weight, _, labels = problem()
    expected = linear_cross_entropy(hidden.double(), weight.double(), labels, 0.7)
    hidden_grad, weight_grad = torch.autograd.grad(objective(*expected), (hidden, weight))
    weight = mine(weight).requires_grad_()
    got = linear_cross_entropy(hidden, weight, labels, 0.7, "none", dist.group.WORLD)
    objective(*got).backward()
    assert_close(got, expected, atol=1e-4, rtol=0, check_dtype=False)
    assert_near(weight.grad, mine(weight_grad))
    dist.all_reduce(hidden.grad)  # as Megatron does
    assert_near(hidden.grad, hidden_grad)


def models(kind, form="head"):
    torch.manual_seed(0)
    return related(Target("cpu", "cpu"), (form, "head"), kind, (2, 40), vocabulary=VOCAB)


def split(case, *sizes, **options):
    hidden, weight = case.tensors
    weight = mine(weight, *sizes).requires_grad_(weight.requires_grad)
    return LazyLogits(hidden, weight, process_group=dist.group.WORLD, **options), weight


@pytest.mark.parametrize(
    ("kind", "form", "teacher_form", "cache_bytes"),
    [
        ("forward_kl", "head", "sharded", None),
        ("reverse_kl", "head", "whole", "auto"),
        ("jsd", "head", "sharded", 0),
        ("jsd", "head", "logits", 32 * 700 * 4),
        ("jsd", "frozen", "sharded", None),
    ],
)
def test_a_divergence(kind, form, teacher_form, cache_bytes):
    both = models(kind, form)
    student, weight = split(both.student, cache_bytes=cache_bytes)
    teacher = {
        "sharded": split(both.teacher)[0],
        "whole": both.teacher.source(),
        "logits": both.teacher.whole_logits(),
    }[teacher_form]
    found = fa.token_divergence(student, both.student.labels, teacher, **both.options)
    exact, upstream = both.exact(), torch.randn(found.shape)
    gradients = exact.student.gradients(wanted := exact.naive(), upstream)
    found.backward(upstream)
    assert_near(found, wanted)
    assert_near(both.student.tensors[0].grad, gradients[0])
    if form == "head":
        assert_near(weight.grad, mine(gradients[1]))


def test_every_rank_refuses_a_teacher_with_other_boundaries():
    both = models("forward_kl")
    teacher, _ = split(both.teacher, [700, 1, 0, 300])
    for student in (split(both.student)[0], both.student.source()):
        with pytest.raises(ValueError, match="Shard them alike"):
            fa.token_divergence(student, both.student.labels, teacher)


def test_losses_that_read_more_than_the_label():
    torch.manual_seed(0)
    usual, head = distillation.Data.draw()
    sharp = usual.map(lambda x: 3 * x, "hidden")  # whose buckets are summed directly
    rows = torch.arange(len(head)).tensor_split(dist.get_world_size())[dist.get_rank()]
    for name, loss in distillation.LOSSES.items():
        data, results = sharp if name == "bucket" else usual, []
        for part, group in ((head, None), (head[rows], dist.group.WORLD)):
            sides = (LazyLogits(x, part, process_group=group) for x in (data.hidden, data.other))
            found = loss(*sides, data)
            by_hidden, by_head = torch.autograd.grad(found.loss, (data.hidden, head))
            results.append({name: (found, by_hidden, by_head[rows])})
        assert_close(*results)
