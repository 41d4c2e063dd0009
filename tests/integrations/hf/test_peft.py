import peft
import pytest
import torch
from torch.testing import assert_close

from fastalign.integrations import hf
from tests.integrations.models import (
    Operators,
    assert_matches_forward,
    batch,
    own_logprobs,
    tiny_model,
    with_lora,
)


def test_a_frozen_head_asks_only_for_the_hidden_gradient():
    model = with_lora(tiny_model("gemma2"))
    with Operators() as seen:
        assert_matches_forward(model, batch())
    (arguments,) = seen.arguments_of("head_forward")
    assert [True, False, False] in [x for x in arguments if isinstance(x, list)]


@pytest.mark.parametrize("family", ["phi", "qwen3"])
def test_modules_to_save_and_the_disabled_adapter(family):
    original = own_logprobs(tiny_model(family), **batch())
    model = with_lora(tiny_model(family), modules_to_save=["lm_head"])
    saved = model.get_output_embeddings().modules_to_save["default"]
    saved.weight.data += 0.1 * torch.randn_like(saved.weight)
    assert_matches_forward(model, batch())
    assert saved.weight.grad.any()
    with model.disable_adapter():
        assert_close(hf.token_logprobs(model, **batch()).double(), original, atol=2e-5, rtol=0)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning(config):
    model = peft.get_peft_model(tiny_model(), config(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_matches_forward(model, batch())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "from target_modules to modules_to_save"),
        ({"trainable_token_indices": [4, 5]}, "Remove trainable_token_indices"),
        (
            {"trainable_token_indices": [4, 5], "modules_to_save": ["lm_head"]},
            "Remove trainable_token_indices",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_the_head_is_refused(options, advice):
    model = with_lora(tiny_model("qwen3"), **options)
    with pytest.raises(NotImplementedError, match=advice):
        hf.token_logprobs(model, **batch())


def test_the_remedy_for_trainable_tokens_works():
    options = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    assert_matches_forward(with_lora(tiny_model("qwen3"), **options), batch())


@pytest.mark.parametrize("names", [["default", "__base__"] * 2, ["default"] * 4])
def test_an_adapter_for_each_row(names):
    inputs = batch() | {"adapter_names": names}
    assert_matches_forward(with_lora(tiny_model()).eval(), inputs)
    model = with_lora(tiny_model(), modules_to_save=["lm_head"]).eval()
    for _ in range(2):  # before and after the head is learnt
        with pytest.raises(NotImplementedError, match=r"adapter_names.*set_adapter"):
            hf.token_logprobs(model, **inputs)
        assert_matches_forward(model, {name: value[:1] for name, value in inputs.items()})
