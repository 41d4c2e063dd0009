"""Transformers models from a folder, a Hub name or an adapter, made ready to train."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .data import note


def adapter_config(name: str) -> Any:
    """PEFT's config if `name` is an adapter, and None if it is a model."""
    try:
        if not transformers.utils.find_adapter_config_file(name):
            return None
    except (OSError, ValueError):
        return None  # loading it says why
    import peft  # slow to import, and seldom needed

    config = peft.PeftConfig.from_pretrained(name)
    if config.peft_type != "LORA":
        raise SystemExit(f"{name} is a {config.peft_type.value} adapter; only LoRA can be loaded")
    return config


def attention(args: Namespace) -> str | None:
    """flash-attn where it can run. None leaves it to Transformers: SDPA, if the model has it."""
    flash = args.precision == "bf16" and transformers.utils.is_flash_attn_2_available()
    return "flash_attention_2" if flash else None


def load(args: Namespace, kind: Any, name: str, *, half: bool = False, **options: Any) -> Any:
    """The network, with `--lora`'s adapters on. Without that option, an adapter is merged in.

    What is trained is float32, since bf16 would round small updates away. The rest, which is all
    with `half`, is in `--precision`.
    """
    adapter = adapter_config(name)
    half = bool(half or args.lora) and args.precision == "bf16"
    base = adapter.base_model_name_or_path if adapter else name
    network = _read(args, kind, base, dtype=torch.bfloat16 if half else torch.float32, **options)
    if adapter or args.lora:
        network = _with_adapter(args, network, name, adapter)
    if adapter and not args.lora:
        network = network.merge_and_unload().requires_grad_(True)
    if kind is transformers.AutoModelForImageTextToText:
        text = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
        for parameter in set(network.parameters()) - text:
            parameter.requires_grad_(False)
    if args.gradient_checkpointing:
        # Transformers' own switch needs the layers in training mode, where some drop out.
        layers = [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]
        if not layers:
            raise SystemExit(f"--gradient-checkpointing: {name} marks no layers for it")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return network


def _read(args: Namespace, kind: Any, name: str, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    if implementation := attention(args):
        try:
            return kind.from_pretrained(name, attn_implementation=implementation, **options)
        except ValueError:
            pass  # this family has no flash attention; any other fault shows again below
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load {name}: {error}") from None


def _with_adapter(args: Namespace, network: Any, name: str, saved: Any) -> Any:
    import peft

    config = saved or peft.LoraConfig(
        r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear"
    )
    if not saved and hasattr(network.config, "vision_config"):
        text = set(network.get_decoder().modules())
        config.exclude_modules = {name for name, m in network.named_modules() if m not in text}
    config.task_type = "CAUSAL_LM" if network.can_generate() else "SEQ_CLS"
    config.inference_mode = False
    network = peft.get_peft_model(network, config)
    if saved:
        # A new reward model's head is not among the saved weights.
        weights = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        weights |= peft.load_peft_weights(name, "cpu")
        if unknown := peft.set_peft_model_state_dict(network, weights).unexpected_keys:
            raise SystemExit(
                f"the adapter {name} is for another kind of model: it has {unknown[0]}"
            )
        if args.lora not in (None, saved.r):
            note(f"--lora goes on with the adapter {name}, whose rank is {saved.r}")
    for parameter in network.parameters():
        if parameter.requires_grad and args.lora:
            parameter.data = parameter.data.float()
    return network
