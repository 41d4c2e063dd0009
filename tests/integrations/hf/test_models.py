"""`hf.token_logprobs` and `hf.token_stats` against each model's own forward."""

import threading

import peft
import pytest
import torch
from accelerate import cpu_offload
from torch.testing import assert_close
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutput

import fastalign as fa
from fastalign.integrations import hf
from fastalign.logprobs.calls import Results
from tests.integrations.models import (
    FAMILIES,
    MODELS,
    ON_THE_HEAD,
    TOKENS_IN_THE_HEAD,
    VOCAB,
    Operators,
    assert_matches_forward,
    assert_near,
    assert_same,
    assert_same_gradients,
    assert_same_slopes,
    batch,
    checkpointed,
    distance,
    gradients,
    logprobs_of,
    own_distribution,
    own_logprobs,
    prompt_tuning,
    tiny_model,
    uneven_sum,
    where_live,
    with_lora,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    assert_matches_forward(tiny_model(family))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi", ON_THE_HEAD | {"bias": "all"}),
        ("gemma2", ON_THE_HEAD | {"use_rslora": True}),
        ("inkling_text", ON_THE_HEAD),
        ("gemma2", {"trainable_token_indices": [40, 5, 99, 17]}),
        ("phi", TOKENS_IN_THE_HEAD),
        ("inkling_text", TOKENS_IN_THE_HEAD),
        ("qwen3", peft.TrainableTokensConfig(token_indices=[7, 3], init_weights=False)),
        ("phi", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("llama", prompt_tuning()),
        ("llama", prompt_tuning(peft.PrefixTuningConfig)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|disabling adapter layers)")
def test_each_adapter_on_and_off(family, options):
    model, is_lora = tiny_model(family), isinstance(options, dict)
    model = with_lora(model, **options) if is_lora else peft.get_peft_model(model, options)
    assert_matches_forward(model)
    with Operators() as seen:
        assert hf.token_stats(model, **batch()).hidden.shape[-1] == 16
    assert not any(len(shape) == 2 and shape[0] == VOCAB and shape[1] > 16 for shape in seen.shapes)
    with model.disable_adapter():
        assert_near(hf.token_logprobs(model, **batch()), own_logprobs(model, **batch()))


def test_two_loras_on_the_head_and_a_merged_one():
    model = MODELS["head lora"]()
    model.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False, **ON_THE_HEAD))
    model.base_model.set_adapter(["default", "other"])
    assert_matches_forward(model)
    expected = own_logprobs(model, **batch())
    model.merge_adapter()
    assert_near(hf.token_logprobs(model, **batch()), expected)


@pytest.mark.parametrize("options", [ON_THE_HEAD, TOKENS_IN_THE_HEAD])
def test_a_float32_adapter_on_a_bfloat16_head(options):
    model = with_lora(tiny_model().bfloat16(), **options)
    got = gradients(model, uneven_sum(hf.token_logprobs(model, **batch())))
    model.float()
    assert_same_gradients(got, gradients(model, uneven_sum(own_logprobs(model, **batch()))), 0.05)


def test_dropout_draws_as_in_the_models_own_forward():
    on_the_head = with_lora(tiny_model(), lora_dropout=0.5, **ON_THE_HEAD)
    for model in (tiny_model("opt", dropout=0.3).train(), on_the_head.train()):
        torch.manual_seed(1)
        got = hf.token_logprobs(model, **batch(), share_prefixes=False)
        torch.manual_seed(1)
        assert_near(got, own_logprobs(model, **batch()))
        assert all(module.training for module in model.modules())


def halve(module, args, output):
    return CausalLMOutput(logits=output.logits / 2)


def replace_forward(model):
    forward = model.forward
    model.forward = lambda **kwargs: halve(model, (), forward(**kwargs))


CHANGES = {
    "config": ("gemma2", lambda model: setattr(model.config, "final_logit_softcapping", None)),
    "attribute": ("cohere", lambda model: setattr(model, "logit_scale", 2)),
    "backbone": ("falcon_h1", lambda model: setattr(model.model, "lm_head_multiplier", 0.9)),
    "forward": ("llama", replace_forward),
    "hook": ("llama", lambda model: model.register_forward_hook(halve)),
    "vocabulary": ("llama", lambda model: model.resize_token_embeddings(VOCAB + 7, None, False)),
    "checkpoints": ("qwen3", checkpointed),
    "reentrant checkpoints": ("qwen3", lambda model: checkpointed(model, reentrant=True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call(name):
    family, change = CHANGES[name]
    model, inputs = tiny_model(family), batch()
    hf.token_logprobs(model, **inputs)
    hook = change(model)
    inputs["labels"][:, 4] = model.lm_head.out_features - 1
    assert_matches_forward(model, inputs)
    if name == "hook":
        hook.remove()
        assert_matches_forward(model)


def test_a_scale_after_a_softcap_in_float64():
    replace_forward(model := tiny_model("gemma2").double())
    got = hf.token_logprobs(model, **batch())
    assert_close(got, own_logprobs(model, **batch()), atol=1e-12, rtol=0)


def test_keywords_of_the_model_its_layers_and_its_wrappers_pass():
    model, inputs = tiny_model(), batch()
    mixed = {"adapter_names": ["default", "__base__"] * 2, "output_hidden_states": True}
    assert_matches_forward(MODELS["lora"]().eval(), inputs | mixed)
    assert_matches_forward(tiny_model("gpt2"), inputs | {"token_type_ids": 0 * inputs["labels"]})
    embeddings = model.get_input_embeddings()(inputs["input_ids"]).detach()
    assert_matches_forward(model, inputs | {"input_ids": None, "inputs_embeds": embeddings})
    # Transformers renames this one in a decorator, so no signature has it.
    cached = hf.token_logprobs(model, **inputs, past_key_values=DynamicCache())
    assert_close(cached, hf.token_logprobs(model, **inputs))
    layer, forward = model.model.layers[0], model.model.layers[0].forward
    layer.forward = lambda *args, gain, **kwargs: gain * forward(*args, **kwargs)
    assert_matches_forward(model, inputs | {"gain": -1.0})


def test_a_loss_counts_the_scored_tokens_and_experts_keep_their_own():
    model, inputs = tiny_model("mixtral"), batch() | {"output_router_logits": True}
    ids, real = inputs["input_ids"], inputs["attention_mask"].view(-1, 1)
    stats, own = hf.token_stats(model, **inputs), model(**inputs)
    assert_close(stats.router_logits, [x * real for x in own.router_logits])
    loss = fa.sft_loss(stats, ids).loss + 0.05 * stats.aux_loss
    assert_close(loss, own.loss)
    assert_same_gradients(gradients(model, loss), gradients(model, own.loss))
    logprobs = hf.token_logprobs(model, ids, ids)
    assert not logprobs[:, 0].any()
    for shift in ({}, {"shift": True}):
        assert_close(fa.sft_loss(logprobs, ids, **shift).loss, model(ids, labels=ids).loss)


def test_statistics_temperature_and_hidden_states():
    model, inputs = tiny_model("cohere"), batch()
    labels, temperature = inputs["labels"], torch.tensor([0.5, 1.0, 1.5, 2.0])
    outputs = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
    stats = hf.token_stats(model, **inputs, outputs=outputs, temperature=temperature)

    own = model(inputs["input_ids"], inputs["attention_mask"], output_hidden_states=True)
    logits = own.logits / temperature[:, None, None]
    before, live = logits.roll(1, dims=1).log_softmax(-1), labels != -100
    entropy = -(before.exp() * before).sum(-1) * live
    assert_close(stats.entropy, entropy)
    assert_close(stats.mean_logits, logits.roll(1, dims=1).mean(-1) * live)
    assert_close(stats.is_top1, before.argmax(-1) == labels)
    assert_close(stats.log_sum_sq_probs, (2 * before).logsumexp(-1) * live)
    hidden = own.hidden_states[-1] * inputs["attention_mask"][..., None]
    assert_close(stats.hidden, hidden)
    assert stats.aux_loss is stats.router_logits is None

    got = uneven_sum(stats.logprobs - stats.entropy) + uneven_sum(stats.hidden)
    expected = uneven_sum(logprobs_of(logits, labels) - entropy) + uneven_sum(hidden)
    assert_same_gradients(gradients(model, got), gradients(model, expected))


@pytest.mark.parametrize(("name", "shares"), [("tied", True), ("head lora", False)])
def test_supports_ids_and_the_top_k_line_up_with_the_labels(name, shares):
    model, inputs = MODELS[name](), batch()
    labels, ids = inputs["labels"], (inputs["input_ids"][..., None] + torch.arange(3) * 31) % VOCAB
    cooler = inputs | {"temperature": 0.8}
    expected = own_distribution(model, **cooler).gather(-1, ids).log_softmax(-1)[..., 0]
    got = hf.token_logprobs(model, support=ids, share_prefixes=shares, **cooler)
    assert_same(model, got, where_live(expected, labels))

    outputs = ("logsumexp", "mean_logprobs")
    stats = hf.token_stats(model, outputs=outputs, ids=ids, return_top_k=3, **inputs)
    logits = model(inputs["input_ids"], inputs["attention_mask"]).logits.double().roll(1, 1)
    own = logits.log_softmax(-1)
    got = torch.dstack([stats.logsumexp, stats.mean_logprobs, stats.id_logprobs])
    expected = torch.dstack([logits.logsumexp(-1), own.mean(-1), own.gather(-1, ids)])
    assert_same(model, got.flatten(1), where_live(expected, labels).flatten(1))
    assert_near(stats.top_k.logprobs, where_live(own.topk(3).values, labels))
    assert torch.equal(stats.top_k.ids + 1, where_live(own.topk(3).indices + 1, labels))


@pytest.mark.parametrize("frozen", [False, True])
def test_results_can_be_changed_in_place_and_go_backward_twice(frozen):
    model, weights = tiny_model(), torch.arange(9.0).cos()
    model.lm_head.requires_grad_(not frozen)
    one, other, *again = (hf.token_stats(model, **batch(seed=n)) for n in (0, 1, 0, 1))
    got = one.logprobs.mul_(weights) + other.entropy.mul_(weights)
    got.sum().backward(retain_graph=True)
    assert_same_slopes(model, got, (again[0].logprobs + again[1].entropy) * weights)


def test_the_head_is_learnt_once_and_does_only_the_work_that_is_needed():
    model, forwards = with_lora(tiny_model("gemma2")), []
    (backbone := model.get_decoder()).register_forward_hook(lambda *_: forwards.append(1))
    with Operators() as seen:
        for step in range(3):
            # A result that the model stores is no change to it.
            model.get_base_model().steps, backbone.rope_deltas = step, torch.tensor([[step]])
            hf.token_stats(model, **batch()).logprobs.sum().backward()
    assert len(forwards) == 4
    assert max(shape.numel() for shape in seen.shapes if VOCAB in shape) == VOCAB * 16
    forward, backward = (seen.arguments_of(f"linear_logprobs_{x}") for x in ("fwd", "bwd"))
    assert len(forward) == len(backward) == 3
    assert [x for x in forward[0] if isinstance(x, bool)][:3] == [True, False, False]
    grads = Results(*backward[0][-len(Results._fields) :])
    assert grads.logprobs is not None
    assert grads.entropy is None


def test_detach_entropy_and_grad_noise_reach_the_head():
    model = tiny_model("gemma2")
    exact = hf.token_stats(model, **batch(), detach_entropy=False)
    noisy = hf.token_stats(model, **batch(), detach_entropy=True, grad_noise=0.25)
    assert_close(noisy.entropy, exact.entropy)
    assert (exact.entropy.requires_grad, noisy.entropy.requires_grad) == (True, False)
    exact, noisy = (hf.token_logprobs(model, **batch(), grad_noise=x) for x in (0.0, 0.25))
    assert torch.equal(exact, noisy)
    assert 1e-3 < distance(gradients(model, noisy.sum()), gradients(model, exact.sum())) < 0.6
    assert fa.kept_share() < 0.7


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_the_logits_in_float32(autocast):
    model, inputs = tiny_model("granite"), batch()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        stats = hf.token_stats(model if autocast else model.bfloat16(), **inputs)
        rounded = own_logprobs(model, **inputs)
    hidden, weight = (x.bfloat16().double() for x in (stats.hidden, model.lm_head.weight))
    exact = logprobs_of(hidden @ weight.T / 3, inputs["labels"])
    assert_close(stats.logprobs.double(), exact, atol=1e-4, rtol=0)
    assert_same_slopes(model, stats.logprobs, rounded, tolerance=0.05)


def test_another_thread_still_gets_logits():
    model, inputs, shapes = tiny_model(), batch(), []
    thread = threading.current_thread()

    def meanwhile(*_):
        if threading.current_thread() is thread:
            other = threading.Thread(target=lambda: shapes.append(model(**inputs).logits.shape))
            other.start()
            other.join()

    model.model.register_forward_hook(meanwhile)
    hf.token_logprobs(model, **inputs)
    assert shapes == [(4, 9, VOCAB)] * 2


@torch.no_grad()
def test_an_offloaded_model():
    expected = own_logprobs(model := tiny_model("phi"), **batch())
    cpu_offload(model, execution_device=torch.device("cpu"))
    assert model.lm_head.weight.is_meta
    assert_near(hf.token_logprobs(model, **batch()), expected)
