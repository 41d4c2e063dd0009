"""Any Transformers family at a small size, with limits that a batch of short rows goes past."""

import itertools
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = sorted({*CAUSAL, *MULTIMODAL})

_VOCAB, _WIDTH, _HEAD, _MOST_PARAMETERS = 160, 32, 16, 30_000_000
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth|num_blocks"
# The first pattern that matches a field's whole name gives its value.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": _VOCAB,
    r"(out_|text_|projector_|mm_|llm_|output_)?hidden_size|d_model|n_embd|(word_)?emb\w*_dim"
    r"|embedding_size|(in|out)put_embedding_size|hidden_dim|lru_width|projection_dim"
    r"|output_dim|d_embed": _WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|n_inner|d_inner|dff|dim_ff": 48,
    r"\w*(attention_heads|key_value_heads|kv_heads|query_groups)|n_heads?|num_heads": 2,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": _HEAD // 2,
    r"\w*head_dim|d_head|dim_head|kv_channels": _HEAD,
    r"\w*lora_rank|hidden_size_per_layer_input|laurel_rank": 16,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts|moe_k|moe_top_k": 2,
    r"(moe_)?num_(local_|routed_)?experts|n_(routed|shared)_experts|zero_expert_num": 4,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size": 8,
    r"mamba_n(um)?_heads|linear_num_(key|value)_heads|index_n_heads": 4,
    r"(mamba_)?n_groups": 1,
    r"mamba_d_head": _HEAD,
    r"mamba_d_ssm": 2 * _WIDTH,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size|local_attention": 6,
    r"index_topk|floor_scale|keep_window_size": 6,
    r"original_max_position_embeddings": 16,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"\w*(dropout|pdrop|layerdrop|jitter)\w*": 0.0,
}
_PICTURE = {"patch_size": 4, "image_size": 16, "window_size": 16, "num_position_embeddings": 16}
# What a family needs beyond those.
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
_CONVOLVED = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_ONE_INDEXER = {"indexer_kv_heads": 1}
_TOKEN_MAP = {"vocabulary_map": {"<image>": 140, "<|extra_200|>": 141}}
_CHANGES = {
    "chameleon": _TOKEN_MAP,
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "emu3": _TOKEN_MAP | {"vq_config": {"base_channels": 32}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _AXES}},
    "gemma3": {"mm_tokens_per_image": 4},
    "glm5_next": {"text_config": {"index_topk": 16}},
    "hy_v4_vl": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "inkling_text": {"unpadded_vocab_size": 150},
    "janus": {"vq_config": {"base_channels": 32, "latent_channels": 32, "num_embeddings": 32}},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "lfm2_vl": {"text_config": _CONVOLVED},
    "llava_next": {"image_grid_pinpoints": [[16, 16]]},
    "llava_next_video": {"image_grid_pinpoints": [[16, 16]]},
    "llava_onevision": {"image_grid_pinpoints": [[16, 16]]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "mpt": {"logit_scale": 0.5},
    "qwen2_5_omni_thinker": {
        "vision_start_token_id": 140,
        "text_config": {"rope_parameters": _AXES},
    },
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 140},
    "qwen4": {"text_config": _ONE_INDEXER},
    "qwen4_moe": {"text_config": _ONE_INDEXER},
    "qwen4_moe_text": _ONE_INDEXER,
    "qwen4_text": _ONE_INDEXER,
    "reformer": {"axial_pos_embds": False},
    "step3p7": {"text_config": {"sliding_window": 6}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 2 * _WIDTH},
    "zaya": {"num_experts_per_tok": 1},
}
# Some configs leave these unset, and their models cannot do without.
_NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"


def small_model(family):
    """With an image encoder if the family has one, and weights large enough to show an error."""
    default = AutoConfig.for_model(family)
    fields = _shrunk(default.to_dict(), {}, in_picture=False)
    config = type(default).from_dict(_merged(fields, _CHANGES.get(family, {})))
    auto = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(0, 0.15)
            elif parameter.is_floating_point():  # a gate that starts at 0 would hide its branch
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def _merged(fields, changes):
    return fields | {
        name: _merged(fields.get(name) or {}, value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def _shrunk(fields, tokens, in_picture):
    """`tokens` gives each special token that is too large its new id."""
    depth = next((x for name, x in fields.items() if re.fullmatch(_LAYERS, str(name))), None)
    by_layer = {name: x for name, x in fields.items() if isinstance(x, list) and len(x) == depth}
    layers = _one_of_each_kind(by_layer, depth) if isinstance(depth, int) else []
    small = {}
    for name, value in fields.items():
        label = str(name)
        if name in by_layer:
            value = [value[layer] for layer in layers]
        if name == "per_layer_config" and value:
            old = {int(layer): x for layer, x in value.items()}
            value = {new: old[layer] for new, layer in enumerate(layers) if layer in old}
        if isinstance(value, dict):
            value = _shrunk(value, tokens, in_picture or bool(re.search("vis(ion|ual)", label)))
        elif re.fullmatch(_LAYERS, label) and isinstance(value, int):
            value = len(layers)
        elif re.search(r"_token_(id|index)$|^pad_index$", label):
            value = _token(value, tokens)
        elif name == "is_decoder" and not in_picture:
            value = True
        elif name == "deepstack_visual_indexes":
            value = [0]
        elif in_picture and name in _PICTURE:
            value = [_PICTURE[name]] * 2 if isinstance(value, list | tuple) else _PICTURE[name]
        else:
            value = _sized(label, value)
        small[name] = value
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        same = fields["head_dim"] == fields["qk_rope_head_dim"]
        small["head_dim"] = small["qk_rope_head_dim"] if same else small["head_dim"]
    rope = small.get("rope_parameters") or {}
    if "mrope_section" in rope or re.search("_vl|glm4v|glm_ocr", fields.get("model_type") or ""):
        half = int(_HEAD * rope.get("partial_rotary_factor", 1)) // 2
        if rope and "rope_type" in rope and not in_picture:
            rope["mrope_section"] = [(half + axis) // 3 for axis in (1, 0, 2)]
    return small


def _one_of_each_kind(by_layer, depth):
    kinds = {}
    for layer in range(depth):
        kinds.setdefault(repr([x[layer] for x in by_layer.values()]), layer)
    chosen = list(kinds.values())[:5]
    spare = (layer for layer in range(depth) if layer not in chosen)
    return sorted([*chosen, *itertools.islice(spare, max(0, 2 - len(chosen)))])


def _token(value, tokens):
    if isinstance(value, list):
        return [_token(item, tokens) for item in value]
    if isinstance(value, int) and value > 2:
        return tokens.setdefault(value, _VOCAB - 1 - len(tokens))
    return value


def _sized(name, value):
    if isinstance(value, list):
        return [_sized(name, item) for item in value]
    needed = value is None and re.fullmatch(_NEEDED, name)
    if not needed and (type(value) not in (int, float) or value <= 0):
        return value
    return next((size for known, size in _SIZES.items() if re.fullmatch(known, name)), value)
