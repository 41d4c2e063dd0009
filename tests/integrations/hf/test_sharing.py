"""`share_prefixes=True` on text, against the model's own forward on the whole batch."""

import copy
import pickle
import re
from functools import partial
from itertools import product

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.integrations.neftune import neftune_post_forward_hook

from fastalign.integrations import hf
from fastalign.integrations.hf.sharing.trie import Rows, Trie
from tests.integrations import models
from tests.integrations.families.small import small_model
from tests.integrations.flash import use_stand_in
from tests.integrations.models import assert_matches_forward, assert_near, own_logprobs, tiny_model
from tests.integrations.sharing import (
    assert_shares_exactly,
    attending,
    forked_batch,
    numbered,
    packed,
)

WINDOWS = {"num_hidden_layers": 2, "sliding_window": 3, "num_key_value_heads": 1}


def shared(model, **inputs):
    return hf.token_stats(model, **inputs, share_prefixes=True)


@pytest.mark.parametrize("padding", ["right", "left", "both", "within", "packed"])
@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2"])
def test_padding_attention_and_windows(padding, attention, monkeypatch):
    layers = ["sliding_attention", "full_attention"]
    model = tiny_model("gemma3_text", **WINDOWS, layer_types=layers)
    kernel_calls = use_stand_in(monkeypatch)
    model.config._attn_implementation = attention
    if padding == "packed":
        inputs = packed(forked_batch())
        bounds = F.pad(inputs["position_ids"][0], (0, 1)).eq(0).nonzero()[:, 0].int()
        stated = inputs | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        stated |= {"max_length_q": 13, "max_length_k": 13}
    else:
        stated = numbered(inputs := forked_batch(padding))
    assert_shares_exactly(model, inputs)
    assert_shares_exactly(model, stated)
    assert bool(kernel_calls) == (attention == "flash_attention_2")


@pytest.mark.parametrize(
    ("family", "attention"),
    [("gpt2", "sdpa"), *product(["mistral", "opt"], ["sdpa", "flash_attention_2"])],
)
def test_without_a_mask_and_with_learnt_positions(family, attention, monkeypatch):
    model = tiny_model(family, **WINDOWS if family == "mistral" else {})
    use_stand_in(monkeypatch)
    model.config._attn_implementation = attention
    assert_shares_exactly(model, inputs := forked_batch("within"))
    del inputs["attention_mask"]
    assert_shares_exactly(model, inputs)


@pytest.mark.parametrize("padding", ["right", "left"])
def test_the_layers_see_each_prefix_once(padding):
    model, inputs = tiny_model(), forked_batch(padding)
    real = inputs["attention_mask"].bool()
    rows = [ids[keep].tolist() for ids, keep in zip(inputs["input_ids"], real, strict=True)]
    prefixes = {tuple(row[: end + 1]) for row in rows for end in range(len(row))}
    seen = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    stats = shared(model, **numbered(inputs))
    assert seen[-1] == (1, len(prefixes))
    assert stats.saved_share.shape == ()
    assert stats.saved_share.item() == pytest.approx(1 - len(prefixes) / real.numel())
    assert hf.token_stats(model, **inputs, share_prefixes=False).saved_share is None


def test_the_trie_is_that_of_a_plain_walk():
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        ids = torch.randint(2, (6, 7), generator=generator)
        real = torch.rand(6, 7, generator=generator) < 0.8
        rows = Rows(real.numpy())
        trie, nodes, parents = Trie(rows, rows.read([ids])), {}, {}
        found = iter(trie.node.tolist())
        for row in range(6):
            parent, before = None, None
            for column in real[row].nonzero()[:, 0].tolist():
                gap, node = 0 if before is None else column - before, next(found)
                assert nodes.setdefault((parent, int(ids[row, column]), gap), node) == node
                parents[node], parent, before = parent, node, column
        assert sorted(nodes.values()) == list(range(len(trie.first)))
        ends = trie.ends()
        for start, stop, path in trie.segments():
            assert [parents[node] for node in path] == [None, *path[:-1]]
            assert [x for x in range(stop) if stop - 1 < ends[x]] == path.tolist()
            assert all(list(parents.values()).count(x) == 1 for x in range(start, stop - 1))


def test_next_to_nothing_to_share_is_the_plain_forward():
    model, ids = tiny_model(), torch.arange(3, 99).view(2, 48)
    ids[:, 0] = 1
    stats = shared(model, input_ids=ids, labels=ids)
    assert stats.saved_share == 0
    assert torch.equal(stats.logprobs, hf.token_logprobs(model, ids, ids, share_prefixes=False))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_labels_that_are_scored_from_padding(attention):
    model, inputs = tiny_model(num_hidden_layers=2), forked_batch("both")
    model.config._attn_implementation = attention
    assert_shares_exactly(model, inputs | {"labels": inputs["input_ids"]})


def test_rotary_scaling_that_padding_sets_off():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    model, inputs = tiny_model(rope_parameters=rope, max_position_embeddings=64), forked_batch()
    padding = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    assert_shares_exactly(model, {k: F.pad(x, (0, 6), value=padding[k]) for k, x in inputs.items()})


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "wrapper"])
def test_checkpointed_lora_with_other_calls_before_backward(kind):
    base = tiny_model("mistral", **WINDOWS)
    model, inputs, other = models.with_lora(base).train(), forked_batch(), forked_batch("left")
    if kind == "wrapper":
        base.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, base.model.layers))
    else:
        models.checkpointed(model, kind == "reentrant")
    logprobs = shared(model, **inputs).logprobs
    with torch.no_grad(), model.disable_adapter():
        assert_near(shared(model, **other).logprobs, own_logprobs(model, **other))
    models.assert_same(model, logprobs, own_logprobs(model, **inputs))


@pytest.mark.parametrize("name", ["head lora", "tokens"])
def test_an_adapter_on_the_head(name):
    assert_shares_exactly(models.MODELS[name](), forked_batch())


def test_inference_mode_and_then_training():
    model, inputs = tiny_model("gemma2", **WINDOWS), forked_batch("both")
    with torch.inference_mode():
        stats = shared(model, **inputs)
        assert_near(stats.logprobs, own_logprobs(model, **inputs))
    assert stats.saved_share > 0
    assert_shares_exactly(model, inputs)


def test_one_padded_row_and_a_row_of_padding_alone():
    model, inputs = tiny_model("mistral", **WINDOWS), forked_batch("left")
    assert_shares_exactly(model, {name: x[1:2] for name, x in inputs.items()})
    inputs["attention_mask"][0], inputs["labels"][0] = 0, -100
    assert_shares_exactly(model, inputs)


def test_experts_and_hidden_states_are_in_the_batch_layout():
    model = tiny_model("mixtral", num_hidden_layers=2)
    inputs = forked_batch("both") | {"output_router_logits": True}
    real = inputs["attention_mask"].bool()
    got, expected = shared(model, **inputs), hf.token_stats(model, **inputs, share_prefixes=False)
    assert_close(got.hidden, expected.hidden * real[..., None])
    assert_close(got.entropy, expected.entropy)
    assert_close(got.aux_loss, expected.aux_loss)
    assert_close(got.router_logits, [x * real.view(-1, 1) for x in expected.router_logits])
    losses = (stats.aux_loss + stats.hidden[real].sin().mean() for stats in (got, expected))
    models.assert_same_gradients(*(models.gradients(model, loss) for loss in losses))


def test_a_compiled_model_stays_compiled():
    model, inputs = tiny_model(), forked_batch()

    def step(compiled):
        stats = shared(compiled, **inputs)
        assert stats.saved_share > 0
        return stats.logprobs

    def compile(backend):
        return partial(step, torch.compile(model, backend=backend))

    models.assert_compiles_once(model, compile, own_logprobs(model, **inputs))
    whole = torch.compile(model, backend="eager", fullgraph=True)  # with the dispatcher installed
    assert_close(own_logprobs(whole, **inputs), own_logprobs(model, **inputs))


def test_the_model_is_left_as_it_was_even_by_an_error(tmp_path):
    def state():
        generated = model.generate(inputs["input_ids"][:1, :5], max_new_tokens=4, do_sample=False)
        parts = [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        return generated.tolist(), parts, copy.deepcopy(vars(model.config))

    model, inputs = tiny_model("qwen3"), forked_batch()
    before, expected = state(), shared(model, **inputs).logprobs
    with pytest.raises(IndexError, match="500"):
        shared(model, **inputs | {"labels": torch.full_like(inputs["labels"], 500)})
    assert state() == before
    pickled = pickle.dumps(model)
    assert b"fastalign" not in pickled
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickled), loaded):
        assert_close(shared(other, **inputs).logprobs, expected)


@pytest.mark.parametrize("mode", ["auto", True])
@pytest.mark.parametrize("lora", [False, True])
def test_rows_with_dropout_stay_apart_and_lose_their_padding(lora, mode, caplog):
    model, inputs = tiny_model(attention_dropout=0.0 if lora else 0.3), forked_batch()
    model = (models.with_lora(model, lora_dropout=0.3) if lora else model).train()
    for _ in range(2):
        stats = hf.token_stats(model, **inputs, share_prefixes=mode)
    assert torch.equal(inputs["input_ids"][1], inputs["input_ids"][5])
    assert not torch.allclose(stats.logprobs[1], stats.logprobs[5])
    assert stats.saved_share == pytest.approx(1 - inputs["attention_mask"].float().mean())
    assert caplog.text.count("noise for each row") == 1


def test_neftune_draws_the_stock_noise():
    model, inputs = tiny_model().train(), forked_batch()
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.get_input_embeddings().register_forward_hook(neftune_post_forward_hook)
    results = []
    for mode in ("auto", False):
        torch.manual_seed(0)
        results.append(hf.token_stats(model, **inputs, share_prefixes=mode))
    assert results[0].saved_share > 0
    assert_close(results[0].logprobs, results[1].logprobs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("padding", ["right", "left", "within"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2", "falcon_h1"])
def test_hybrids_with_checkpointing(family, padding):
    model = models.checkpointed(tiny_model(family))
    assert_shares_exactly(model, numbered(forked_batch(padding)), ["segments"])


def assert_auto_carries_on(model, inputs, cause, caplog):
    caplog.clear()
    expected = hf.token_logprobs(model, **inputs, share_prefixes=False)
    for _ in range(2):
        assert torch.equal(hf.token_logprobs(model, **inputs), expected)
    (record,) = (x for x in caplog.records if x.name == "fastalign")
    assert re.search(cause, record.getMessage())


def with_faint_positions(model):
    """Half precision would hide these, if the probe only compared results."""
    for name, parameter in model.bfloat16().named_parameters():
        if "position" in name:
            parameter.data *= 0.05
    return model


def test_models_and_inputs_that_are_refused(caplog):
    ids, llama = torch.arange(3, 9).repeat(2, 1), tiny_model()
    for model, inputs, cause in [
        (tiny_model("mpt"), {}, "attention interface"),
        (tiny_model("bloom"), {}, "attention interface"),
        (tiny_model("mamba"), {}, "recurrent|interface"),
        (tiny_model(is_causal=False), {}, "not causal"),
        (tiny_model("bert", is_decoder=False), {}, "not causal"),
        (tiny_model("bert"), {"token_type_ids": 0 * ids}, "take token_type_ids"),
        (tiny_model("llama4_text", intermediate_size_mlp=8), {}, "attn_temperature_tuning"),
        (with_faint_positions(tiny_model("roberta", is_decoder=True)), {}, "numbers its positions"),
        (with_faint_positions(tiny_model("bart")), {}, "from position_ids"),
        (llama, {"input_ids": None, "inputs_embeds": torch.randn(2, 6, 16)}, "inputs_embeds"),
        (llama, {"is_causal": False}, "is_causal"),
        (llama, {"attention_mask": ids // 3}, "mark packed sequences"),
        (tiny_model(), {"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]])}, "position_ids jump"),
        (llama, {"attention_mask": torch.ones(2, 1, 6, 6).tril().bool()}, "2-D attention"),
        (models.MODELS["lora"]().eval(), {"adapter_names": ["default"] * 2}, "adapter_names"),
        (models.with_lora(tiny_model(), alora_invocation_tokens=[5]), {}, "activated LoRA"),
        (peft.get_peft_model(tiny_model(), models.prompt_tuning()), {}, "prompt or prefix tuning"),
    ]:
        inputs = {"input_ids": ids, "labels": ids} | inputs
        with pytest.raises(NotImplementedError, match=cause):
            shared(model, **inputs)
        assert_auto_carries_on(model, inputs, cause, caplog)
    with pytest.raises(NotImplementedError, match="a cache"):
        shared(llama, input_ids=ids, labels=ids, past_key_values=DynamicCache())


def test_mixing_with_a_weight_of_zero_is_found_after_a_first_verdict():
    model, inputs = tiny_model().bfloat16(), forked_batch()
    shared(model, **inputs)
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + 0 * y.roll(1, 1))
    with pytest.raises(NotImplementedError, match="mix tokens outside attention"):
        shared(model, **inputs)


def test_auto_leaves_the_batch_to_a_users_hook_and_to_replaced_attention(caplog, monkeypatch):
    model, inputs = tiny_model(), forked_batch()
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert_auto_carries_on(model, inputs, "hooks", caplog)
    stock = F.scaled_dot_product_attention
    monkeypatch.setattr(F, stock.__name__, lambda *x, **y: stock(*x, **y))
    assert_auto_carries_on(model, inputs, "context or sequence parallelism", caplog)


@pytest.mark.parametrize("change", ["mask", "embeddings", "positions"])
def test_what_a_wrapper_gives_the_layers_counts(change):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model()

        def forward(self, input_ids, **kwargs):
            rows, length = input_ids.shape
            if change == "mask":
                kwargs["attention_mask"] = input_ids != 0
            elif change == "positions":
                kwargs["position_ids"] = torch.arange(length)[None] % 5
            else:
                shift = torch.arange(rows)[:, None, None] * (length > 10)  # not in a probe
                return self.model(inputs_embeds=self.model.model.embed_tokens(input_ids) + shift)
            return self.model(input_ids, **kwargs)

    inputs = forked_batch("left")
    del inputs["attention_mask"]
    assert_matches_forward(Wrapper().eval(), inputs)


def test_attention_that_is_causal_only_by_its_mask():
    ids = torch.arange(3, 12).repeat(2, 1)
    assert_matches_forward(small_model("paligemma"), {"input_ids": ids, "labels": ids})


def test_a_selective_checkpoint_that_saves_most_operations():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.add.Tensor])
    model = models.checkpointed(tiny_model("mistral", **WINDOWS), context_fn=contexts)
    assert_shares_exactly(model, forked_batch(), ["joined"])


def test_auto_leaves_a_compiled_stack_and_does_not_pad_a_skewed_packed_row():
    model, ids = tiny_model(), torch.ones(1, 64, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(64)[None]}
    inputs["position_ids"][0, 32:] = 0
    with attending("sequences"):
        assert hf.token_stats(model, **inputs).saved_share == 0
    torch.compiler.reset()
    model.model.compile(backend="eager", fullgraph=True)
    assert_matches_forward(model, forked_batch())
