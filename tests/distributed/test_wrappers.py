"""`integrations.hf` under DDP, FSDP and tensor parallelism, against one process's own forward."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastalign as fa
from fastalign.integrations import hf
from tests.budget import LONG
from tests.integrations import models
from tests.integrations.models import (
    MODELS,
    assert_near,
    batch,
    gradients,
    own_logprobs,
    uneven_sum,
)
from tests.integrations.sharing import forked_batch, packed

pytestmark = pytest.mark.usefixtures("ranks")


def my_batch(step, idle=False, group=None):
    """This rank's part of the step's batch. With `idle`, the second rank has no live token."""
    inputs, size, rank = batch(rows=8, seed=step), dist.get_world_size(group), dist.get_rank(group)
    labels = inputs["labels"]
    inputs["labels"] = torch.where((labels < 0) | (idle and rank == 1), -100, labels % 70)
    return {name: x.chunk(size)[rank] for name, x in inputs.items()}


def summed_gradients(alone, loss, group=None):
    """Those of the whole batch, from a model that no wrapper has touched."""
    for gradient in (found := gradients(alone, loss)).values():
        dist.all_reduce(gradient, group=group)
    return found


def compare(
    model, wrap, ours=hf.token_logprobs, own=own_logprobs, batches=my_batch, group=None, error=2e-5
):
    """Two steps: the first learns the head, and the second shows that the wrapper is in order."""
    alone, wrapped = copy.deepcopy(model), wrap(model)
    for inputs in map(batches, range(2)):
        expected = summed_gradients(alone, uneven_sum(own(alone, **inputs)), group)
        loss = dist.get_world_size(group) * uneven_sum(ours(wrapped, **inputs))
        models.assert_same_gradients(gradients(model, loss), expected, error)


def shard(model, unit="head", mesh=None, **options):
    """FSDP2 on each layer and the root, and on what `unit` names."""
    options["mesh"] = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    backbone, head = model.get_decoder(), model.get_output_embeddings()
    for layer in backbone.layers:
        fully_shard(layer, **options)
    if unit == "head":
        fully_shard(head, **options)
    if unit == "saved copy":
        fully_shard(head.modules_to_save["default"], **options)
    if unit.endswith("and head"):
        fully_shard([backbone.norm if "norm" in unit else backbone.embed_tokens, head], **options)
    return fully_shard(model, reshard_after_forward=True, **options)


@pytest.mark.parametrize(
    ("kind", "options", "idle"),
    [
        ("biased", {}, True),
        ("tied", {"find_unused_parameters": True}, True),
        ("plain", {"static_graph": True}, False),
        ("lora", {}, True),
        ("saved head", {}, False),
        ("head lora", {}, True),
    ],
    ids=str,
)
def test_ddp(kind, options, idle):
    wrap = partial(DistributedDataParallel, **options)
    compare(MODELS[kind](), wrap, batches=partial(my_batch, idle=idle))


def test_ranks_need_not_learn_the_head_together_under_ddp():
    wrapped = DistributedDataParallel(model := MODELS["biased"]())
    if dist.get_rank() == 0:
        with torch.no_grad():
            hf.token_logprobs(model, **batch())
    compare(model, lambda _: wrapped)


MORE_UNITS = [
    ("biased", "head", False),
    ("tied", "root", True),
    ("lora", "root", False),
    ("lora", "head", True),
    ("saved head", "root", False),
    ("saved head", "head", False),
]


@pytest.mark.parametrize(
    ("kind", "unit", "idle"),
    [
        ("plain", "root", False),
        ("biased", "head", True),
        ("trimmed", "head", False),
        ("plain", "norm and head", False),
        ("tied", "embedding and head", False),
        ("head lora", "head", True),
        ("tokens", "root", False),
        ("saved head", "saved copy", True),
        *MORE_UNITS * LONG,
    ],
)
def test_fsdp2(kind, unit, idle):
    compare(MODELS[kind](), partial(shard, unit=unit), batches=partial(my_batch, idle=idle))


def test_a_mixed_precision_policy_rounds_neither_the_scale_nor_the_results():
    model, mine = MODELS["plain"](), my_batch(0)
    weight = model.lm_head.weight.bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    compare(model, partial(shard, mp_policy=policy), error=0.1)
    stats = hf.token_stats(model, **mine)
    head = fa.LazyLogits(stats.hidden, weight, scale=0.3)
    assert_close(stats.logprobs, fa.token_logprobs(head, mine["labels"], shift=True))


def test_reading_an_fsdp2_head_directly_is_refused():
    logits = fa.LazyLogits(torch.randn(2, 9, 16), shard(MODELS["plain"]()).lm_head.weight)
    with pytest.raises(ValueError, match=r"FSDP2.*integrations\.hf"):
        fa.token_logprobs(logits, my_batch(0)["labels"])


def forks(step):
    """One rank has nothing to share, and must keep in step with the others."""
    if dist.get_rank() == step:
        return dict.fromkeys(["input_ids", "labels"], torch.arange(3, 27).view(3, 8))
    return forked_batch("both", seed=dist.get_rank())


@pytest.mark.parametrize("checkpointed_lora", [False, True])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
def test_shared_prefixes(wrap, checkpointed_lora):
    def logprobs(model, **inputs):
        stats = hf.token_stats(model, **inputs)
        assert (stats.saved_share > 0) == ("attention_mask" in inputs)
        return stats.logprobs

    model = models.tiny_model("mistral", num_hidden_layers=2, sliding_window=3)
    model = models.checkpointed(models.with_lora(model)) if checkpointed_lora else model
    compare(model, wrap, logprobs, batches=forks)


@pytest.mark.parametrize(("kind", "patches_first"), [("biased", True), ("lora", False)])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
def test_a_patched_models_loss(wrap, kind, patches_first):
    def loss(model, **inputs):
        output = model(**inputs)
        assert not hasattr(output, "logits")
        return output.loss[None]

    def patched(model):
        return wrap(hf.patch(model)) if patches_first else hf.patch(wrap(model))

    compare(MODELS[kind]().train(), patched, loss, lambda x, **y: x(**y).loss[None], forks)


@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp_every_rank_runs_a_probe_that_one_needs(version):
    """Only rank 0's batch is packed."""
    model, inputs = (
        MODELS["plain"](),
        forks(dist.get_rank()) if dist.get_rank() else packed(forked_batch()),
    )
    expected = own_logprobs(model, **inputs)
    first = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    found = hf.token_logprobs(first(model) if version == 1 else shard(model), **inputs)
    found.sum().backward()
    assert_near(found, expected)


def test_all_ranks_learn_the_head_again_when_one_has_to():
    model, calls = MODELS["plain"](), []
    expected = own_logprobs(model, **batch())
    hf.token_logprobs(shard(model), **batch())
    model.model.register_forward_hook(lambda *_: calls.append(1))
    if dist.get_rank() == 0:
        model.register_forward_hook(lambda *_: None)
    for _ in range(2):
        assert_near(hf.token_logprobs(model, **batch()), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("unit", ["root", "head", "tensor parallel"])
def test_a_sharded_teacher(unit):
    """FSDP2 frees the teacher's head long before the student's backward, which needs it again."""
    teacher, wrap, group = models.tiny_teacher("phi"), partial(shard, unit=unit), None
    if unit == "tensor parallel":
        mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "tp"))
        wrap, group = partial(split_head, style="gathered", mesh=mesh), mesh["dp"].get_group()
    own, caches = partial(models.own_divergence, teacher=copy.deepcopy(teacher)), [None, 0]
    wrap(teacher)

    def batches(step):
        return my_batch(step, step == 1, group) | {"kind": ("forward_kl", "jsd")[step]}

    def ours(model, **inputs):
        return hf.token_divergence(model, teacher=teacher, cache_bytes=caches.pop(), **inputs)

    compare(MODELS["plain"](), wrap, ours, own, batches, group)


@pytest.mark.parametrize("unit", ["root", "head"] if LONG else ["head"])
def test_ids_supports_and_a_top_k_under_fsdp2(unit):
    """Backward reads the head again: all of it for a bucket, and a few rows for a support."""

    def loss(model, **inputs):
        with torch.no_grad():
            top = hf.token_stats(model, return_top_k=3, temperature=2.0, **inputs).top_k
        top, labels = fa.TopK(top.ids, top.logprobs), inputs["labels"]  # as of a flatter teacher
        support = torch.cat([top.ids, labels[..., None]], -1)
        stats = hf.token_stats(model, ids=top.ids, **inputs)
        return (
            fa.distill_loss(stats, labels, top, sft_weight=1, normalizer=1).loss
            + hf.token_divergence(model, teacher=top, cache_bytes=0, **inputs)
            + hf.token_logprobs(model, support=support, **inputs)
        )

    batches = partial(my_batch, idle=True)
    compare(MODELS["biased"](), lambda x: shard(models.checkpointed(x), unit), loss, loss, batches)


def split_head(model, style, mesh):
    if style == "transformers":
        from transformers.distributed.tensor_parallel import ColwiseParallel as Theirs

        theirs = Theirs(output_layouts=Replicate())
        for name in ("weight", "bias"):
            theirs.shard_param(model.lm_head, name, mesh["tp"])
        theirs.install_forward(model.lm_head, mesh["tp"])
    else:
        layout = Replicate() if style == "gathered" else Shard(-1)
        plan = ColwiseParallel(output_layouts=layout, use_local_output=style != "dtensor")
        parallelize_module(model.lm_head, mesh["tp"], plan)
    return shard(model, "head", mesh["dp"]) if mesh["dp"].size() > 1 else model


@pytest.mark.parametrize(
    ("kind", "style", "replicas"),
    [
        ("biased", "gathered", 1),
        ("plain", "local", 1),
        ("plain", "dtensor", 1),
        ("trimmed", "gathered", 1),
        ("biased", "transformers", 1),
        ("plain", "gathered", 2),
    ],
)
def test_tensor_parallel_head(kind, style, replicas):
    mesh = init_device_mesh("cpu", (replicas, 4 // replicas), mesh_dim_names=("dp", "tp"))
    # Two-dimensional sharding needs a vocabulary that it divides.
    model = MODELS[kind]() if replicas == 1 else models.tiny_model(vocab_size=104)
    wrap, group = partial(split_head, style=style, mesh=mesh), mesh["dp"].get_group()
    compare(model, wrap, batches=partial(my_batch, group=group), group=group)
