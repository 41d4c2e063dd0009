"""What cannot be reproduced is refused with its cause."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForSeq2SeqLM
from transformers.modeling_outputs import CausalLMOutput

from fastalign.integrations import hf
from tests.integrations.models import (
    MODELS,
    ON_THE_HEAD,
    VOCAB,
    assert_matches_forward,
    batch,
    tiny_model,
    with_lora,
)


def assert_refused(model, cause, error=NotImplementedError, **changes):
    with pytest.raises(error, match=cause):
        hf.token_logprobs(model, **batch() | changes)


def ending_in(logits_of):
    """A model whose forward ends in `logits_of(model, hidden)`."""
    model = tiny_model()
    model.gain = nn.Parameter(torch.ones(()))
    model.forward = lambda **kwargs: CausalLMOutput(
        logits=logits_of(model, model.model(**kwargs).last_hidden_state)
    )
    return model


ENDINGS = {
    "masks, shifts": lambda m, h: m.lm_head(h).index_fill(-1, torch.tensor([7]), -1e30),
    "some tokens' logits": lambda m, h: m.lm_head(h) + torch.arange(VOCAB) * 1e-3,
    "not a scale": lambda m, h: m.lm_head(h).clamp(-30, 30),
    "a tanh softcap": lambda m, h: -m.lm_head(h),
    "or a trim": lambda m, h: m.lm_head(h)[..., 2:],
    "trainable parameter": lambda m, h: m.lm_head(h) * m.gain,
    "other per-token values": lambda m, h: m.lm_head(h) * h.norm(dim=-1, keepdim=True),
    r"into \(1, 2, 101\)": lambda m, h: m.lm_head(h)[:, 1:],
    "never calls": lambda m, h: h @ m.lm_head.weight.T,
    "more than once": lambda m, h: m.lm_head(h) + m.lm_head(-h),
    r"not \[B, T, H\]": lambda m, h: m.lm_head(h.flatten(0, 1)),
}


@pytest.mark.parametrize("cause", ENDINGS)
def test_what_follows_the_head(cause):
    model = ending_in(ENDINGS[cause]).train()
    assert_refused(model, f"LlamaForCausalLM.*{cause}")
    assert model.training
    assert torch.is_grad_enabled()
    assert "forward" not in vars(model.lm_head)


def test_a_head_inside_a_reentrant_checkpoint():
    model = ending_in(lambda m, h: checkpoint(m.lm_head, h, use_reentrant=True))
    with pytest.warns(UserWarning, match="requires_grad"):
        assert_refused(model, "reentrant checkpoint")


def test_heads_and_models_of_other_kinds():
    wrapped, ia3 = tiny_model(), peft.IA3Config(feedforward_modules=[], **ON_THE_HEAD)
    wrapped.lm_head = checkpoint_wrapper(wrapped.lm_head)
    config = AutoConfig.for_model("t5", vocab_size=VOCAB, d_model=8, d_ff=8, num_layers=1)
    assert_refused(tiny_model("dory"), "DoryLMHead")
    assert_refused(wrapped, "CheckpointWrapper")
    assert_refused(with_lora(tiny_model(), use_dora=True, **ON_THE_HEAD), "DoRA")
    assert_refused(with_lora(tiny_model("phi"), lora_bias=True, **ON_THE_HEAD), "with a bias")
    assert_refused(peft.get_peft_model(tiny_model(), ia3), "ia3.*modules_to_save")
    assert_refused(AutoModelForSeq2SeqLM.from_config(config), "encoder-decoder")
    assert_refused(nn.DataParallel(tiny_model()), "DistributedDataParallel")
    assert_refused(tiny_model().model, "AutoModelForCausalLM", TypeError)
    assert_refused(nn.Linear(2, 2), "LazyLogits", TypeError)
    assert_refused("gpt2", "got str", TypeError)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_late_hook_on_the_head(everywhere):
    hf.token_logprobs(model := tiny_model(), **batch())
    register = register_module_forward_hook if everywhere else model.lm_head.register_forward_hook
    with register(lambda module, args, x: 1.001 * x if module is model.lm_head else None):
        assert_refused(model, "a hook")
    assert_matches_forward(model)


def test_a_scale_in_a_tensor_changes_and_then_trains():
    model = tiny_model("cohere")
    model.logit_scale = nn.Parameter(torch.tensor(0.5), requires_grad=False)
    hf.token_logprobs(model, **batch())
    model.logit_scale.data.fill_(0.25)
    assert_matches_forward(model)
    model.logit_scale.requires_grad_()
    with torch.inference_mode():  # which hides that it trains
        hf.token_logprobs(model, **batch())
    assert_refused(model, "trainable parameter")


def test_an_adapter_on_a_head_that_begins_to_train():
    hf.token_logprobs(model := MODELS["head lora"](), **batch())
    model.get_output_embeddings().base_layer.weight.requires_grad_()
    assert_refused(model, "Freeze the weight")


@pytest.mark.parametrize("names", [["default", "__base__"] * 2, ["default"] * 4])
def test_an_adapter_for_each_row_of_the_head(names):
    cause, model = r"adapter_names.*set_adapter", MODELS["saved head"]().eval()
    assert_refused(MODELS["head lora"]().eval(), cause, adapter_names=names)
    for _ in range(2):  # before and after the head is learnt
        assert_refused(model, cause, adapter_names=names)
        assert_matches_forward(model, batch(rows=1) | {"adapter_names": names[:1]})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": batch()["labels"][:, 1:]}, ValueError, r"\(4, 8\).*\(4, 9\)"),
        ({"labels": batch()["labels"][0]}, ValueError, r"\[B, T\], got \(9,\)"),
        ({"labels": [1]}, TypeError, "labels must be a tensor"),
        ({"input_ids": None}, ValueError, "inputs_embeds"),
        ({"logits_to_keep": 3}, TypeError, "logits_to_keep"),
        ({"mask": torch.ones(4, 8)}, ValueError, "mask has shape"),
        ({"use_cache": True}, TypeError, "use_cache"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"backend": "fast"}, ValueError, "backend"),
        ({"grad_noise": 1}, ValueError, "grad_noise must be"),
        ({"share_prefixes": "false"}, ValueError, "must be 'auto', True or False, got 'false'"),
        ({"ids": torch.ones(4, 8, 3).long()}, ValueError, "ids has shape"),
        ({"position_ids": torch.arange(8)[None]}, ValueError, r"\(1, 8\), but labels \(4, 9\)"),
        ({"temprature": 0.5}, TypeError, "declares temprature,"),
        ({"top_p": 0.5}, TypeError, "declares top_p,"),
        ({"completion_mask": 1}, TypeError, "declares completion_mask,"),
        ({"adapter_names": ["a"] * 4}, TypeError, "declares adapter_names,"),
    ],
)
def test_bad_arguments(changes, error, message):
    assert_refused(tiny_model(), message, error, **changes)
