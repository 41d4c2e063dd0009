"""Finding a model's head under its wrappers, and stepping into a module's call."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from fastalign.arguments import FLOAT_DTYPES
from fastalign.integrations.hf.adapters import (
    Adaptation,
    Projection,
    adapt,
    adapted_method,
    objection,
)
from fastalign.torch_compat import uncompiled


def refusal(model: nn.Module, cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"fastalign cannot score {type(model).__name__} without building its logits: {cause}. "
        "You can still call the model yourself and give its logits to fastalign, with shift=True, "
        "or leave a TRL trainer unpatched."
    )


def find_language_model(model: nn.Module) -> PreTrainedModel:
    """Find the Transformers model inside DDP, FSDP, DeepSpeed, PEFT or `torch.compile` wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Transformers causal LM, got {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            raise NotImplementedError(
                "nn.DataParallel copies the model on every call, which fastalign cannot follow. "
                "Use DistributedDataParallel."
            )
        if isinstance(module, PreTrainedModel):
            if getattr(module.config, "is_encoder_decoder", False):
                raise NotImplementedError(
                    f"{type(module).__name__} is an encoder-decoder model, and a causal LM was "
                    "expected. Give its logits to fastalign, with shift=False."
                )
            return module
    raise TypeError(
        f"model must be a Transformers causal LM or wrap one, got {type(model).__name__}. "
        "For other models, use fastalign.LazyLogits(hidden, head.weight)."
    )


def wrappers_of(model: nn.Module, language_model: nn.Module) -> list[nn.Module]:
    return list(takewhile(lambda module: module is not language_model, model.modules()))


def without_replication(model: nn.Module) -> nn.Module:
    """Unwrap DDP, so that a forward on one rank alone waits for no other."""
    model = uncompiled(model)
    return model.module if isinstance(model, DistributedDataParallel) else model


def can_run(model: PreTrainedModel) -> bool:
    """Whether a forward may run outside its trainer: not one that is sharded, or awaits its GPU."""
    if "flash" in str(model.config._attn_implementation) and model.device.type == "cpu":
        return False
    return not any(
        x.is_meta or isinstance(x, DTensor) or hasattr(x, "ds_id") or hasattr(x, "_fsdp_flattened")
        for x in model.parameters()
    )


def parameters_of(method: Callable[..., Any]) -> list[str]:
    """The names that a class's method declares after `self`."""
    return list(inspect.signature(method).parameters)[1:]


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


@torch.compiler.disable
def find_projections(model: PreTrainedModel) -> list[nn.Linear]:
    """Find the linear layers that may project to the vocabulary. Each forward calls one of them."""
    layers = [layer.base_layer if adapted_method(layer) else layer for layer in _head_layers(model)]
    for layer in layers:
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        if hasattr(layer, "base_layer") or hasattr(layer, "token_adapter"):
            raise refusal(
                model,
                f"its head has a {name}, and only one plain LoRA or trainable tokens are "
                "supported there. Move the head from target_modules to modules_to_save",
            )
        if not _is_linear(layer):
            raise refusal(model, f"its head is a {name}, not a plain torch.nn.Linear")
    return layers


@torch.compiler.disable
def _head_layers(model: PreTrainedModel) -> list[Any]:
    """Return the head, or PEFT's copies of it, with any adapter around them."""
    head = model.get_output_embeddings()
    if head is None:
        raise TypeError(
            f"{type(model).__name__} has no language-model head (get_output_embeddings() is None). "
            "If this is a backbone or a classifier, load it with AutoModelForCausalLM. For a head "
            "of your own, use fastalign.LazyLogits(hidden, head.weight)."
        )
    layers = [head]
    if hasattr(head, "modules_to_save"):
        layers = [head.original_module, *head.modules_to_save.values()]
    return [getattr(layer, "token_adapter", layer) for layer in layers]


def _is_linear(layer: nn.Module) -> bool:
    """A subclass with a forward of its own passes if it holds only a float weight and a bias."""
    if type(layer).forward is nn.Linear.forward:
        return True
    return (
        isinstance(layer, nn.Linear)
        and layer.weight.dtype in FLOAT_DTYPES
        and not any(True for _ in layer.children())
        and {name for name, _ in layer.named_parameters()} <= {"weight", "bias"}
    )


@contextmanager
def head_intercepted(model: PreTrainedModel, project: Callable[..., Any]) -> Iterator[None]:
    """Run `project(projection, original_forward, states)` as the projection to the vocabulary."""
    projections = _Projections(model, project)

    def by_rows(_: nn.Module, forward: Callable[..., Any], hidden: Any, **kwargs: Any) -> Any:
        if len(hidden) > 1:
            raise refusal(
                model,
                "with adapter_names, PEFT splits the rows among the copies of a head that is in "
                "modules_to_save. Score each adapter's rows in their own call, after set_adapter()",
            )
        return forward(hidden, **kwargs)

    head = model.get_output_embeddings()
    copies = [head] if hasattr(head, "_mixed_batch_forward") else []
    with ExitStack() as stack:
        stack.enter_context(intercepted(find_projections(model), projections.linear))
        stack.enter_context(intercepted(copies, by_rows, "_mixed_batch_forward"))
        for layer in _head_layers(model):
            if method := adapted_method(layer):
                stack.enter_context(intercepted([layer], projections.adapted, method))
        yield


class _Projections:
    """Projects inside the base layer's call, where its weight is gathered, with any adapter."""

    def __init__(self, model: PreTrainedModel, project: Callable[..., Any]) -> None:
        self.model, self.project = model, project
        self.pending: tuple[Adaptation, Callable[[Tensor], Tensor]] | None = None
        self.runs_original = False

    def adapted(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if cause := objection(layer, kwargs):
            raise refusal(self.model, cause)

        def original(states: Tensor) -> Tensor:
            self.runs_original = True
            try:
                return forward(states[..., : hidden.shape[-1]], *args, **kwargs)
            finally:
                self.runs_original = False

        self.pending = adapt(layer, hidden, *args), original
        return layer.base_layer(hidden)

    def linear(self, layer: nn.Linear, forward: Callable[..., Tensor], hidden: Tensor) -> Any:
        if self.runs_original:
            return forward(hidden)
        pending, self.pending = self.pending, None
        if pending is None or pending[0].adapter is None:
            return self.project(Projection(layer.weight, layer.bias), forward, hidden)
        (states, adapter, replaced), original = pending
        if layer.weight.requires_grad:
            raise refusal(
                self.model,
                "its head has an adapter, and the weight below that trains too. Freeze the weight, "
                "or train the head without an adapter",
            )
        if isinstance(layer.weight, DTensor):
            raise refusal(self.model, "its head has an adapter, and is split by tensor parallelism")
        projection = Projection(layer.weight, layer.bias, adapter, replaced)
        return self.project(projection, original, states.to(hidden.device))


@contextmanager
def intercepted(
    modules: Sequence[nn.Module],
    replacement: Callable[..., Any],
    method: str = "forward",
    compiled: bool = False,
) -> Iterator[None]:
    """Run `replacement(module, original_forward, *args, **kwargs)` as each module's `method`.

    The modules' hooks still run around it, so FSDP and DeepSpeed have gathered the weights. Other
    threads (one that generates, say) keep the original forward. Only with `compiled` does
    `torch.compile` reach what `replacement` calls.
    """
    with ExitStack() as stack:
        for module in modules:
            # Accelerate's device hooks are not module hooks: they wrap `_old_forward` in a partial.
            hooked = hasattr(module, "_old_forward") and isinstance(
                getattr(module, method), functools.partial
            )
            name = "_old_forward" if hooked else method
            original = getattr(module, name)
            if name in vars(module):
                stack.callback(setattr, module, name, original)
            else:
                stack.callback(delattr, module, name)
            setattr(module, name, _on_this_thread(module, original, replacement, compiled))
        yield


@torch.compiler.disable
def _on_this_thread(
    module: nn.Module, original: Callable[..., Any], replacement: Callable[..., Any], compiled: bool
) -> Callable[..., Any]:
    thread = threading.get_ident()

    @torch.compiler.disable(recursive=not compiled)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return replacement(module, original, *args, **kwargs)

    return forward


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout off for a while, and then give each module the mode that it had."""
    # `eval()` and `train()` may be overridden to do more, such as merging an adapter.
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Let an extra forward leave no trace: no graph, no compilation and no change of state."""
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    # In checkpointed layers PEFT leaves hooks behind, for a backward that would never come.
    checkpointed = [x for x in model.modules() if vars(x).get("gradient_checkpointing")]
    with (
        evaluating(model),
        # Some models draw their layer-drop numbers in evaluation too.
        torch.random.fork_rng(devices=gpus),
        without_gradients(),
        torch.compiler.set_stance("force_eager"),
        ExitStack() as undo,
    ):
        for module in checkpointed:
            undo.callback(setattr, module, "gradient_checkpointing", module.gradient_checkpointing)
            vars(module)["gradient_checkpointing"] = False
        yield


@contextmanager
def without_gradients() -> Iterator[None]:
    """`torch.no_grad`, for weights that may go on to train under the same autocast.

    Up to torch 2.10, autocast would reuse the casts from here, which pass no gradient on.
    """
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
