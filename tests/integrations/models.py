"""Tiny Transformers models, and their own forward as the reference."""

import peft
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from fastalign.integrations import hf
from fastalign.integrations.hf.head import whole

VOCAB = 101
IMAGE_TOKEN = 100

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}

# Each family, and what its config needs to show the trait that it is here for.
FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "phi": {},  # a bias
    "gemma2": {"final_logit_softcapping": 3.0},
    "recurrent_gemma": {"logits_soft_cap": 2.5, "lru_width": 16, "num_hidden_layers": 3},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},  # divides
    "hyperclovax": {"logits_scaling": 3.0},  # multiplies
    "falcon_h1": {
        "lm_head_multiplier": 0.4,
        "mamba_d_ssm": 16,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
    },
    "mpt": {"d_model": 16, "n_layers": 1, "n_heads": 2, "logit_scale": 0.5},  # never applied
    "modernbert-decoder": {"cls_token_id": 1, "sep_token_id": 2},  # a transform, then a bias
    "bert": {"is_decoder": True},  # the same, inside a module of its own
    "opt": {"word_embed_proj_dim": 8, "ffn_dim": 24},  # the head is narrower than the model
    "mamba": {"state_size": 4},
    "ergo": {"moe_intermediate_size": 8, "num_experts": 4, **_EXPERTS},  # a subclass of Linear
    "inkling_text": {"unpadded_vocab_size": 97, "moe_intermediate_size": 8, **_EXPERTS},
    "glm4_moe": {  # routers, and no auxiliary loss
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
}


_LINEAR = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_OTHERS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": {**_LINEAR, "mlp_only_layers": [0, 1]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "bart": {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8},
}


def tiny_config(family, **changes):
    known = AutoConfig.for_model(family).to_dict()
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    return AutoConfig.for_model(family, **sizes | (FAMILIES | _OTHERS).get(family, {}) | changes)


def _peaked(model):
    """Near-uniform logits would hide a dropped scale, cap or bias."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.2)
        for parameter in model.get_output_embeddings().parameters():
            parameter.normal_(0, 0.7)
    return model.eval()


def tiny_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return _peaked(AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


def tiny_vision_model():
    """LLaVA, for which an 8 × 8 image is four tokens."""
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    vision |= {name: _SIZES[name] for name in list(_SIZES)[1:5]}
    config = AutoConfig.for_model(
        "llava",
        text_config=tiny_config("llama"),
        vision_config=vision,
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    return _peaked(AutoModelForImageTextToText.from_config(config))


def tiny_multimodal_rotary_model():
    """Qwen2.5-VL, whose rotary positions have three axes."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {name: size for name, size in _SIZES.items() if name != "head_dim"}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 16, "patch_size": 2},
    )
    torch.manual_seed(0)
    return _peaked(AutoModelForImageTextToText.from_config(config))


def tiny_teacher(family="llama", **changes):
    return tiny_model(family, seed=1, hidden_size=32, **changes)


def tiny_tokenizer(unknown="<pad>"):
    """Each number in the vocabulary is the token of that id."""
    words = ["<pad>", "<s>", "</s>", *map(str, range(3, VOCAB))]
    core = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, unknown))
    core.pre_tokenizer = Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


ON_THE_HEAD = {"target_modules": ["q_proj", "lm_head"]}
TOKENS_IN_THE_HEAD = {"trainable_token_indices": {"lm_head": [40, 5, 99, 17]}}


def lora(**options):
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options)


def prompt_tuning(kind=peft.PromptTuningConfig):
    return kind(task_type="CAUSAL_LM", num_virtual_tokens=2)


def with_lora(model, **options):
    """What PEFT copies from the model is moved, so that it differs from its original."""
    model = peft.get_peft_model(model, lora(**options))
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name or "modules_to_save" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def checkpointed(model, reentrant=False, **options):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant, **options})
    return model.train()


#: A model for each kind of head.
MODELS = {
    "plain": lambda: tiny_model("cohere", tie_word_embeddings=False),
    "biased": lambda: tiny_model("phi"),
    "tied": lambda: tiny_model("gemma2"),
    "trimmed": lambda: tiny_model("inkling_text", unpadded_vocab_size=70),
    "lora": lambda: with_lora(tiny_model()),
    "head lora": lambda: with_lora(tiny_model("phi"), **ON_THE_HEAD),
    "tokens": lambda: with_lora(tiny_model(), **TOKENS_IN_THE_HEAD),
    "saved head": lambda: with_lora(tiny_model(), modules_to_save=["lm_head"]),
}


def batch(rows=4, length=9, seed=0):
    """Right-padded sequences, whose first three tokens are the prompt."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(3, 90, (rows, length), generator=generator)
    attention_mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % 3).long()
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    labels[:, :3] = -100
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def own_logprobs(model, input_ids, labels, temperature=1.0, **kwargs):
    """What the model's own forward gives, lined up with `labels`."""
    logits = model(input_ids=input_ids, use_cache=False, **kwargs).logits
    return logprobs_of(logits[:, -labels.shape[1] :].double() / temperature, labels)


def logprobs_of(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return F.pad(-losses, (1, 0))


def own_distribution(model, input_ids, labels, temperature=1.0, columns=None, **kwargs):
    """`[B, T, V]`: the log-probs that predict each position. The first position's mean nothing."""
    logits = model(input_ids=input_ids, use_cache=False, **kwargs).logits
    logits = logits[:, -labels.shape[1] :, :columns].double() / temperature
    return logits.log_softmax(-1).roll(1, 1)


def where_live(values, labels):
    live = F.pad(labels[:, 1:] != -100, (1, 0))
    return values.where(live if values.dim() == 2 else live[..., None], 0)


def divergence_of(q, p, labels, kind="forward_kl", jsd_weight=0.5):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    p, b = p.detach(), jsd_weight
    mixed = (b * p.exp() + (1 - b) * q.exp()).log()
    jsd = b * kl(p, mixed) + (1 - b) * kl(q, mixed)
    return where_live({"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": jsd}[kind], labels)


def own_divergence(model, teacher, kind="forward_kl", jsd_weight=0.5, **inputs):
    q, p = (own_distribution(x, **inputs) for x in (model, teacher))
    return divergence_of(q, p, inputs["labels"], kind, jsd_weight)


def uneven_sum(values):
    """A loss with another upstream gradient at each position."""
    return (values * torch.arange(values.shape[-1]).add(0.5).cos()).sum()


def gradients(model, loss):
    """By name, and whole where the model is sharded."""
    model.zero_grad()
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: whole(gradient).clone() for name, gradient in found.items()}


def assert_same_gradients(got, expected, tolerance=2e-5):
    assert got.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        # Some gradients (a key's bias) are zero but for rounding.
        allowed = tolerance * max(gradient.norm(), 0.05 * largest)
        assert (got[name] - gradient).norm() <= allowed, name


def distance(got, expected):
    """The relative error of all gradients together."""
    got, expected = (torch.cat([x[name].flatten() for name in expected]) for x in (got, expected))
    return float((got - expected).norm() / expected.norm())


def assert_near(got, expected):
    assert_close(got.double(), expected, atol=2e-5, rtol=0)


def assert_same_slopes(model, got, expected, tolerance=2e-5):
    """Two `[B, T]` results give the model the same gradients."""
    assert_same_gradients(*(gradients(model, uneven_sum(x)) for x in (got, expected)), tolerance)


def assert_same(model, got, expected, rtol=0):
    assert got.dtype == torch.float32
    assert_close(got.double(), expected, atol=2e-5, rtol=rtol)
    assert_same_slopes(model, got, expected)


def assert_matches_forward(model, inputs=None):
    inputs = inputs or batch()
    expected = own_logprobs(model, **inputs)
    assert_same(model, hf.token_logprobs(model, **inputs), expected)


def assert_compiles_once(model, compile, expected, after=1):
    """`compile(backend=...)` gives a step, whose result must have the gradients of `expected`."""
    graphs, counts, slopes = [], [], gradients(model, uneven_sum(expected))
    torch.compiler.reset()
    step = compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(after + 1):
        assert_near(got := step(), expected.double())
        assert_same_gradients(gradients(model, uneven_sum(got)), slopes)
        counts.append(len(graphs))
    assert counts[-1] == counts[-2]
    assert any("scaled_dot_product_attention" in graph.code for graph in graphs)
    torch.compiler.reset()


class Operators(TorchDispatchMode):
    """Records each operator's name, arguments and result shapes, but not those inside it."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "fastalign":
            self.calls.append((operator.__name__.split(".")[0], args))
        self.shapes |= {x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result

    def arguments_of(self, name):
        return [args for called, args in self.calls if called == name]

    def built_logits(self):
        return any(len(shape) > 2 and shape[-1] == VOCAB for shape in self.shapes)
