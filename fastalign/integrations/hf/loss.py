"""A model's own `.loss`, without its logits.

The model's forward runs as it is, with its head and its `loss_function` replaced. So whatever it
adds to that loss, such as the experts' balance loss, stays its own.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from fastalign.integrations.hf.head import whole
from fastalign.integrations.hf.modules import (
    by_name,
    can_run,
    find_projections,
    parameters_of,
    refusal,
    undisturbed,
)
from fastalign.integrations.hf.scoring import Options, head_of, score
from fastalign.integrations.hf.verdicts import conditions, verdicts_of

_KEYWORDS = ("num_items_in_batch", "ignore_index", "shift_labels")
_LOSS_SIGNATURE = inspect.signature(ForCausalLMLoss)
_NO_LOGITS = (
    "This output has no logits: after hf.patch, a call with labels in training mode builds none. "
    "Call the model without labels, or in evaluation mode, or use hf.token_stats."
)


@dataclass(init=False)
class LossOutput(ModelOutput):
    """The model's output, less its logits."""

    loss: Tensor | None = None
    aux_loss: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    router_logits: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    def __init__(self, items: Any = (), /, **named: Any) -> None:
        """Takes any names, since DDP and accelerate rebuild an output from its items."""
        super().__init__()
        for name, value in dict(items, **named).items():
            if value is not None:
                self[name] = value

    def __reduce__(self) -> Any:
        return LossOutput, (dict(self),)

    @property
    def logits(self) -> Tensor:
        raise AttributeError(_NO_LOGITS)

    def __getitem__(self, key: Any) -> Any:
        if key in ("logits", 1):
            raise KeyError(_NO_LOGITS)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == "logits" else super().get(key, default)


class Recipe(NamedTuple):
    """How a model computes its loss.

    Attributes:
        calls_function: Through `loss_function`. Otherwise by itself, as the plain mean.
        keywords: Those of `_KEYWORDS` that it heeds.
    """

    calls_function: bool
    keywords: tuple[str, ...] = ()


def check_model(model: PreTrainedModel) -> None:
    """Refuse a model whose loss cannot be reproduced. If it cannot run yet, its first call does."""
    find_projections(model)
    if (function := _function_of(model)) is not ForCausalLMLoss:
        raise refusal(model, f"its loss_function is {getattr(function, '__name__', function)}")
    if can_run(model):
        inputs = {"input_ids": torch.arange(4, 12, device=model.device)[None]}
        head_of(model, model.forward, inputs)
        _recipe_of(model, model.forward, model.device)


def answer(
    options: Options, model: PreTrainedModel, own: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A patched model's forward."""
    inputs = by_name(parameters_of(type(model).forward) if args else (), args, kwargs)
    if not model.training or inputs.get("labels") is None or _needs_own_forward(model, inputs):
        return own(*args, **kwargs)
    given = {name: inputs.pop(name) for name in ("labels", *_KEYWORDS) if name in inputs}
    inputs.pop("logits_to_keep", None)
    inputs["use_cache"] = False
    head, recipe = head_of(model, own, inputs), _recipe_of(model, own, given["labels"].device)
    heeded = {name: given.get(name) for name in recipe.keywords}
    labels = _targets(given["labels"], heeded.get("shift_labels"), heeded.get("ignore_index"))
    live, z_weight = labels != -100, _z_weight(model)
    if z_weight:  # It covers every position, padding too.
        options = replace(options, outputs=("logsumexp",), share_prefixes=False)
        labels = labels.where(live, 0)

    def total(values: dict[str, Tensor]) -> Tensor:
        logprobs, count = values["logprobs"], heeded.get("num_items_in_batch")
        is_live = live.to(logprobs.device)
        count = is_live.sum() if count is None else count
        count = count.to(logprobs.device) if isinstance(count, Tensor) else count
        loss = -logprobs.where(is_live, 0).sum() / count
        return loss + z_weight * values["logsumexp"].square().mean() if z_weight else loss

    def with_labels(receive: Callable[[Tensor], dict[str, Tensor]]) -> Any:
        def loss_function(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
            ours = given["labels"]
            if labels is not ours and not torch.equal(labels, ours.to(labels)):
                raise refusal(model, "its forward changes the labels")
            return total(receive(logits))

        with _computing_loss(model, loss_function):
            return own(**inputs, **given)

    run = with_labels if recipe.calls_function else None
    values, output = score(model, head, own, inputs, labels, options, run=run)
    others = {name: x for name, x in output.items() if name not in ("loss", "logits")}
    return LossOutput(loss=output.loss if recipe.calls_function else total(values), **others)


def _needs_own_forward(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """Whether the caller wants some logits, a cache, a tuple or TRL's head, or has its own loss."""
    as_dict = inputs.get("return_dict")
    wanted = (inputs.get(name) for name in ("logits_to_keep", "use_cache", "fused_lm_head"))
    return (
        any(isinstance(x, Tensor) or x for x in wanted)
        or not (getattr(model.config, "return_dict", True) if as_dict is None else as_dict)
        or _function_of(model) is not ForCausalLMLoss
    )


def _targets(labels: Tensor, shifted: Tensor | None, ignore_index: int | None) -> Tensor:
    """The label that each position predicts."""
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100) if shifted is None else shifted
    shifted = shifted.reshape(labels.shape)
    return shifted if ignore_index is None else shifted.masked_fill(shifted == ignore_index, -100)


def _z_weight(model: PreTrainedModel) -> float:
    return max(getattr(model, "z_loss_coefficient", 0.0), 0.0)


@torch.compiler.disable
def _function_of(model: PreTrainedModel) -> Any:
    # The property warns of a class with no `loss_type`, even one that never calls it.
    is_default = getattr(model, "loss_type", None) is None and not hasattr(model, "_loss_function")
    return ForCausalLMLoss if is_default else model.loss_function


@contextmanager
def _computing_loss(model: PreTrainedModel, function: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the model's `loss_function`, for this thread."""
    thread, before = threading.get_ident(), vars(model).get("_loss_function")

    @torch.compiler.disable
    def replaced(*args: Any, **kwargs: Any) -> Tensor:
        return (function if threading.get_ident() == thread else ForCausalLMLoss)(*args, **kwargs)

    model.loss_function = replaced
    try:
        yield
    finally:
        del vars(model)["_loss_function"]
        if before is not None:
            model.loss_function = before


@torch.compiler.disable
def _recipe_of(model: PreTrainedModel, own: Callable[..., Any], device: torch.device) -> Recipe:
    with (verdicts := verdicts_of(model)).lock:
        key = "loss", conditions(model, []), _z_weight(model)
        recipe = verdicts.get(model, key, lambda: _learn(model, own, device))
    if not isinstance(recipe, Recipe):
        raise refusal(model, str(recipe))
    return recipe


def _learn(model: PreTrainedModel, own: Callable[..., Any], device: torch.device) -> Recipe | str:
    """Watch the model's own forward, on several sets of logits that are far from uniform."""
    ids = torch.arange(4, 20, device=device).view(2, 8)
    labels = ids.masked_fill(ids < 7, -100)
    inputs = {"input_ids": ids, "attention_mask": (ids < 18).long(), "labels": labels}
    kinds = [x.kind for x in inspect.signature(type(model).forward).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds:
        inputs |= dict(zip(_KEYWORDS, (3, 9, ids.flip(1)), strict=True))  # type: ignore[arg-type]
    calls, outputs = [], []

    def spy(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(_LOSS_SIGNATURE.bind_partial(*args, **kwargs).arguments)
        return torch.zeros((), device=calls[-1]["logits"].device)

    for factor in (1e3, 2e3, 3e3, 5e3, 7e3):
        scramble = model.get_output_embeddings().register_forward_hook(
            lambda _, __, logits, by=factor: (logits * by).sin() * 8
        )
        with undisturbed(model), scramble, _computing_loss(model, spy):
            vars(model)["training"] = True  # Some terms are added only then.
            try:
                outputs.append(own(**inputs, use_cache=False))
            finally:
                vars(model)["training"] = False
    if not all(isinstance(getattr(x, "loss", None), Tensor) for x in outputs):
        return "its forward returns no loss"
    logits = [whole(x.logits).float() for x in outputs]
    if not calls:
        means = (F.cross_entropy(x[:, :-1].mT, labels[:, 1:].to(x.device)) for x in logits)
        pairs = zip(means, outputs, strict=True)
        is_mean = all(torch.isclose(x, y.loss.to(x), rtol=0.01) for x, y in pairs)
        if not is_mean or hasattr(model.config, "output_router_logits"):
            return "its loss is its own, and not the mean cross-entropy of the next tokens"
        return Recipe(calls_function=False)
    seen = calls[0]
    passed = seen.get("labels")
    if len(calls) != len(outputs) or passed is None or not torch.equal(passed.to(device), labels):
        return "it does not call its loss_function once, with the labels as they are"
    if not torch.equal(whole(seen["logits"]).float(), logits[0]):
        return "its loss is of other logits than it returns"
    z_losses = [_z_weight(model) * x.logsumexp(-1).square().mean().cpu() for x in logits]
    rest = [x.loss.cpu() - z for x, z in zip(outputs, z_losses, strict=True)]
    if not abs(rest[0] - rest[1]) <= 1e-6 + 0.02 * z_losses[0]:
        return "its loss has a further term that reads the logits"
    heeded = [name for name in _KEYWORDS if seen.get(name) is not None]
    if any(seen[name] is not inputs.get(name) for name in heeded):
        return "it gives its loss_function other keywords than it got"
    return Recipe(True, tuple(heeded))
