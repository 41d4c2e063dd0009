"""What a step over a tree computes and holds, how it is cut up, and what its probes cost."""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fastalign.integrations import hf
from fastalign.integrations.hf.sharing import flash, probe
from tests.integrations import models
from tests.integrations.flash import use_stand_in
from tests.integrations.models import Operators, gradients, own_logprobs, tiny_model
from tests.integrations.sharing import assert_shares_exactly, attending, forked_batch, padded


def group(prompt=300, reply=5, count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    start, *ends = (
        torch.randint(3, 100, (size,), generator=generator).tolist()
        for size in (prompt, *[reply] * count)
    )
    return [(start, [3 + row, *end[1:]]) for row, end in enumerate(ends)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_nothing_has_the_size_of_the_batch_until_hidden_is_read(attention):
    model, inputs = tiny_model("mistral", sliding_window=200), padded(group(), "left")
    model.config._attn_implementation = attention
    hf.token_stats(model, **inputs)
    with Operators() as seen:
        stats = hf.token_stats(model, **inputs)
        stats.logprobs.sum().backward(retain_graph=True)
    scores = 2 * 340 * 340  # of two heads, if the whole tree were one call
    assert max(shape.numel() for shape in seen.shapes) <= scores
    assert not [x for x in seen.shapes if x.numel() in (8 * 305 * 16, 8 * 305 * 305)]
    expected = hf.token_stats(model, **inputs, share_prefixes=False).hidden
    with torch.no_grad():
        assert stats.hidden.requires_grad
        unread = pickle.dumps(hf.token_stats(model, **inputs))
    assert_close(stats.hidden, expected, atol=1e-4, rtol=0)
    assert_close(pickle.loads(unread).hidden, stats.hidden)


def test_a_prompt_is_attended_once():
    model, inputs, flops = tiny_model(), padded(group()), []
    model.config._attn_implementation = "eager"
    for mode in ("auto", "auto", False):
        with FlopCounterMode(display=False) as counter:
            hf.token_logprobs(model, **inputs, share_prefixes=mode)
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.bmm])
    assert flops[1] < flops[2] / 6


def test_the_head_runs_once_for_each_node_and_label():
    model, inputs = tiny_model(), forked_batch()
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
    rows = [ids[ids > 0].tolist() for ids in inputs["input_ids"]]
    edges = {tuple(row[:end]) for row in rows for end in range(2, len(row) + 1)}
    assert_shares_exactly(model, inputs)
    with Operators() as seen:
        hf.token_logprobs(model, **inputs)
    assert seen.arguments_of("linear_logprobs_fwd")[0][0].shape[0] == len(edges)


def test_every_field_and_option_lines_up_with_the_labels():
    model, inputs = tiny_model(), forked_batch("both")
    ids = torch.randint(100, (*inputs["labels"].shape, 3))
    for options in (
        {"outputs": ("entropy", "is_top1", "logsumexp"), "return_top_k": 2},
        {"ids": ids, "temperature": torch.linspace(0.5, 2, 6)},
        {"support": torch.cat([ids, inputs["input_ids"][..., None]], -1)},
    ):
        run = partial(hf.token_stats, model, **inputs, **options)
        got, expected = run(share_prefixes=True), run(share_prefixes=False)
        for name in ("logprobs", "entropy", "is_top1", "logsumexp", "id_logprobs"):
            assert_close(getattr(got, name), getattr(expected, name), atol=2e-5, rtol=0)
        if got.top_k is not None:
            assert torch.equal(got.top_k.ids, expected.top_k.ids)


@pytest.mark.parametrize("mode", [False, True])
def test_nothing_live_gives_zero_gradients(mode):
    model, inputs = tiny_model(), forked_batch()
    inputs["labels"].fill_(-100)
    got = gradients(model, hf.token_logprobs(model, **inputs, share_prefixes=mode).sum())
    assert got.keys() == dict(model.named_parameters()).keys()
    assert not any(gradient.any() for gradient in got.values())


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_flash_attention_is_one_call_for_each_layer(attention, window, monkeypatch):
    model = tiny_model("mistral", num_hidden_layers=2, num_key_value_heads=1, sliding_window=window)
    calls = use_stand_in(monkeypatch, for_sdpa=attention == "sdpa")
    model.config._attn_implementation = attention
    assert_shares_exactly(model, forked_batch("within"), ["segments"])
    assert_shares_exactly(model, inputs := forked_batch("both"), ["segments"])
    calls.clear()
    with attending("segments"):
        stats = hf.token_stats(model, **inputs)
    nodes = round((1 - stats.saved_share.item()) * inputs["labels"].numel())
    assert calls.count("varlen") == 2
    assert sum(shape[1] for shape in calls if shape != "varlen") == 2 * nodes


def test_a_flash_kernel_with_a_wrong_gradient_is_not_used(monkeypatch):
    use_stand_in(monkeypatch, for_sdpa=True)
    check, right = flash._is_right.__wrapped__, flash.torch_compat.varlen_attention
    assert check(torch.device("cpu"), torch.float32, 4, 2, 8)

    def wrong(q, k, *others, **named):
        return right(q, 0.9 * k + 0.1 * k.detach(), *others, **named)

    monkeypatch.setattr(flash.torch_compat, "varlen_attention", wrong)
    assert not check(torch.device("cpu"), torch.float32, 4, 2, 8)


@pytest.mark.parametrize("way", ["segments", "joined", "sequences"])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_nan_reaches_its_own_row_alone(family, way):
    model, inputs = tiny_model(family, num_hidden_layers=2), padded(group(6, 4, 4) + group(3, 2, 1))
    inputs["input_ids"][0, 7], inputs["labels"][0, 7] = 100, -100
    expected = own_logprobs(model, **inputs)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[100] = torch.nan
    with attending(way):
        found = hf.token_logprobs(model, **inputs, share_prefixes=True)
    assert found[0, 8:].isnan().all()
    models.assert_near(found[1:], expected[1:])


def test_the_probes_run_once_on_a_few_tokens_whatever_checkpointing_adds():
    model, inputs, widths = tiny_model().train(), padded(group()), []
    forward = type(model.model.layers[0]).forward

    def counted(layer, hidden, *args, **kwargs):
        widths.append(hidden.shape[:2].numel())
        return forward(layer, hidden, *args, **kwargs)

    with mock.patch.object(type(model.model.layers[0]), "forward", counted):
        hf.token_logprobs(model, **inputs)
        assert max(widths[:-1]) < 64
        widths.clear()
        for _ in range(3):
            model.gradient_checkpointing_enable()
            model.gradient_checkpointing_disable()
            hf.token_logprobs(model, **inputs)
    assert widths == [340] * 3


def test_a_first_call_under_autocast_shares_and_gives_every_gradient():
    model, inputs = tiny_model(num_hidden_layers=2), forked_batch()
    with torch.autocast("cpu", torch.bfloat16):
        got = hf.token_logprobs(model, **inputs, share_prefixes=True)
        assert_close(got, own_logprobs(model, **inputs).float(), atol=0.05, rtol=0)
    hint = {"input_ids": inputs["input_ids"].flip(0)}
    with torch.autocast("cpu", torch.bfloat16):  # A teacher's forward must leave no casts either.
        taught = hf.token_divergence(model, **inputs, teacher=model, teacher_kwargs=hint)
    for found in (got, taught):
        assert len(gradients(model, found.sum())) == len(list(model.parameters()))


def test_activated_lora_with_checkpointing():
    model, inputs = models.with_lora(tiny_model(), alora_invocation_tokens=[5]), forked_batch()
    inputs["input_ids"][:, 2] = 5
    got = gradients(model, hf.token_logprobs(models.checkpointed(model), **inputs).sum())
    models.assert_same_gradients(got, gradients(model, own_logprobs(model, **inputs).sum()))


def test_tf32_set_the_new_way_widens_the_probes_tolerance():
    matmul = torch.backends.cuda.matmul
    name, on = ("fp32_precision", "tf32") if torch.__version__ >= "2.9" else ("allow_tf32", True)
    before = getattr(matmul, name)
    setattr(matmul, name, on)
    try:
        assert probe._tolerance(tiny_model(), torch.device("cuda")) == 0.1
    finally:
        setattr(matmul, name, before)


@pytest.mark.parametrize("most", [25, 60, 130, 10**6])
def test_micro_batches_keep_groups_together_within_the_limit(most):
    rows = [row for seed in range(5) for row in group(20, 5, 8, seed)]
    order = torch.randperm(40)
    inputs = {name: x[order] for name, x in padded(rows).items()}
    parts = hf.micro_batches(inputs["input_ids"], inputs["attention_mask"], max_tokens=most)
    assert sorted(torch.cat(parts).tolist()) == list(range(40))
    assert len(parts) == {25: 40, 60: 5, 130: 3, 10**6: 1}[most]
    model = tiny_model()
    for part in parts[:3]:
        stats = hf.token_stats(model, **{name: x[part] for name, x in inputs.items()})
        assert round((1 - stats.saved_share.item()) * 25 * len(part)) <= most
        assert most < 60 or len(part) == 8 * len((order[part] // 8).unique())


def test_micro_batches_of_bad_input():
    ids = torch.ones(2, 9, dtype=torch.long)
    assert hf.micro_batches(ids[:0], max_tokens=8) == []
    with pytest.raises(ValueError, match="max_tokens is 8, but row 0 alone has 9"):
        hf.micro_batches(ids, max_tokens=8)
    with pytest.raises(ValueError, match="attention_mask has shape"):
        hf.micro_batches(ids, ids[:1], max_tokens=9)
