"""The forward that verl's FSDP engine calls with `use_fused_kernels`, by way of the model's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from fastalign.integrations.hf.modules import by_name, find_projections
from fastalign.integrations.hf.patching import replace_forward
from fastalign.integrations.hf.scoring import Options, head_of, score
from fastalign.integrations.hf.sharing import log_once


@dataclass
class Scores(ModelOutput):
    """`[B, T]` each: position `t` has the log-prob of the token after it."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None


def patch_forward(
    options: Options,
    stock: Callable[..., None],
    model: nn.Module,
    use_fused_kernels: bool = False,
    fused_kernels_backend: str | None = None,
) -> None:
    """Stands for `patch_forward_with_backends`, for any backend. A critic is left to it."""
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        stock(model, use_fused_kernels, fused_kernels_backend)
    elif not use_fused_kernels:
        log_once(model, "is not patched, since verl reads logits unless use_fused_kernels=True")
    else:
        find_projections(model)
        replace_forward(model, "_fastalign_verl", partial(_answer, options))


def _answer(
    options: Options, model: PreTrainedModel, own: Callable[..., Any], /, *args: Any, **inputs: Any
) -> Any:
    if "temperature" not in inputs:
        return own(*args, **inputs)
    inputs = by_name(["input_ids"], args, inputs) | {"use_cache": False}
    options = replace(options, temperature=inputs.pop("temperature"))
    labels, shifted = inputs.pop("labels", None), inputs.pop("shift_labels", None)
    if shifted is None:
        shifted = (inputs["input_ids"] if labels is None else labels).roll(-1, -1)
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == shifted.shape:
        shifted = shifted.masked_fill(mask == 0, -100)
    values, _ = score(model, head_of(model, own, inputs), own, inputs, shifted, options)
    # Copies, since FSDP2 warns of a view.
    return Scores(values["logprobs"].clone(), values["entropy"].clone())
