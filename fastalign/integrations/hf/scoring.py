"""One forward of a model, with fastalign's primitive in place of the head's projection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from transformers import Cache, PreTrainedModel

import fastalign
from fastalign import LazyLogits, TopK
from fastalign.arguments import check_choice
from fastalign.backends.registry import NAMES
from fastalign.integrations.hf.adapters import Projection
from fastalign.integrations.hf.bypass import Bypass
from fastalign.integrations.hf.head import Head, learn_head, local, whole
from fastalign.integrations.hf.modules import (
    find_projections,
    head_intercepted,
    refusal,
    wrappers_of,
)
from fastalign.integrations.hf.places import Places
from fastalign.integrations.hf.sharing import Sharing
from fastalign.integrations.hf.sharing.layout import Layout
from fastalign.integrations.hf.sharing.refusals import check_sharing
from fastalign.integrations.hf.verdicts import conditions, verdicts_of
from fastalign.logprobs.lazy import check_backward_options
from fastalign.logprobs.targets import Common
from fastalign.torch_compat import forward_hooks


@dataclass(frozen=True)
class Options:
    """What to compute inside the head, as for `fastalign.token_stats` and `LazyLogits`."""

    outputs: Sequence[str]
    temperature: float | Tensor
    backend: str
    shift: bool = True
    detach_entropy: bool | None = None
    cache_bytes: int | str | None = None
    grad_noise: float = 0.0
    virtual_tokens: int = 0
    """Positions that prompt tuning puts before those of `labels`."""
    float32: bool = False
    """Project in float32 whatever the dtypes and autocast say."""
    share_prefixes: bool | str = False
    """Unless this is False, `score` also gives `saved_share`."""
    support: Tensor | None = None
    ids: Tensor | None = None
    return_top_k: int | None = None
    layout: Layout | None = None
    """Inside the head: where the batch's positions lie, if its input is a row of nodes."""

    @staticmethod
    def for_patch(
        share_prefixes: bool | str, grad_noise: float, cache_bytes: int | str | None, backend: str
    ) -> Options:
        """Check the keywords that every `patch` takes, so that a bad one raises before training."""
        check_choice("backend", backend, ("auto", *NAMES))
        grad_noise, cache_bytes = check_backward_options(grad_noise, cache_bytes)
        return Options(
            (),
            1.0,
            backend,
            cache_bytes=cache_bytes,
            grad_noise=grad_noise,
            share_prefixes=check_sharing(share_prefixes),
        )

    def on(self, device: torch.device) -> Options:
        """With its tensors where the head is."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {name: x.to(device) for name, x in tensors.items()}
        return replace(self, **moved)

    @property
    def node(self) -> Tensor | None:
        return None if self.layout is None else self.layout.node

    def rows(
        self, logits: LazyLogits, labels: Tensor, merges: bool = False
    ) -> tuple[LazyLogits, Places, Common]:
        """What to give the primitive: the logits, `Places.labels` and the common keywords."""
        places = Places(self.layout, labels, self.shift, merges)
        temperature = places.temperature(self.temperature)
        common = Common(shift=places.shift, temperature=temperature, backend=self.backend)
        return places.logits(logits, self.node), places, common


#: What is computed inside the head's call, from its logits and the labels.
Measure = Callable[[LazyLogits, Tensor, Options], dict[str, Tensor]]


def statistics(logits: LazyLogits, labels: Tensor, options: Options) -> dict[str, Tensor]:
    """The computed fields of `TokenStats`, with its `top_k` in two parts."""
    by_position = options.support, options.ids, options.temperature
    merges = not any(isinstance(x, Tensor) for x in by_position)
    logits, places, common = options.rows(logits, labels, merges)
    stats = fastalign.token_stats(
        logits,
        places.labels,
        outputs=options.outputs,
        detach_entropy=options.detach_entropy,
        support=places.take("support", options.support),
        ids=places.take("ids", options.ids),
        return_top_k=options.return_top_k,
        **common,
    )
    values = {item.name: getattr(stats, item.name) for item in fields(stats)}
    if (top := values.pop("top_k")) is not None:
        values |= {"top_ids": top.ids, "top_logprobs": top.logprobs}
    fills = {"top_ids": -1}
    return {
        name: places.spread(x, fills.get(name, 0)) for name, x in values.items() if x is not None
    }


def as_fields(values: dict[str, Any], options: Options) -> dict[str, Any]:
    """What `statistics` gave, with `top_k` whole again."""
    found: dict[str, Any] = dict(values)
    if "saved_share" in found:
        found["saved_share"] = found["logprobs"].new_full((), found["saved_share"])
    if "top_ids" in found:
        found["top_k"] = TopK(
            found.pop("top_ids"),
            found.pop("top_logprobs"),
            temperature=options.temperature,
            shift=options.shift,
        )
    return found


@torch.compiler.disable
def head_of(model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any]) -> Head:
    """The model's head, learnt through `call` whenever something around it has changed."""
    find_projections(model)  # refuses a head that cannot be probed
    backbone = model.base_model
    around = [
        model,
        *(m for child in model.children() if child is not backbone for m in child.modules()),
    ]
    # TRL calls a bare forward, which no hook of the model or of a wrapper surrounds.
    wrappers = wrappers_of(call, model) if isinstance(call, nn.Module) else None
    verdicts = verdicts_of(model)
    with verdicts.lock:
        key = (
            conditions(model, [*around, backbone]),
            tuple(forward_hooks(around[1:] if wrappers is None else wrappers + around)),
            tuple(map(type, wrappers or ())),
            # Inference mode hides trainable parameters.
            torch.is_inference_mode_enabled(),
        )
        owner = call if isinstance(call, nn.Module) else model
        head = verdicts.get(owner, key, lambda: _learn(model, call, inputs))
    assert head is not None
    return head


def _learn(model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any]) -> Head:
    """A few tokens of text will do, unless the model needs more, such as an image."""
    given = next(
        x for name in ("input_ids", "inputs_embeds") if (x := inputs.get(name)) is not None
    )
    few = {"input_ids": torch.arange(4, 12, device=given.device)[None], "use_cache": False}
    if "adapter_names" in inputs:
        few["adapter_names"] = inputs["adapter_names"][:1]
    with suppress(ValueError, TypeError, AttributeError, IndexError, AssertionError):
        return learn_head(model, lambda: call(**few))
    return learn_head(model, lambda: call(**repeatable(inputs)))


def repeatable(inputs: dict[str, Any]) -> dict[str, Any]:
    """Inputs for an extra forward, which must not extend a cache (prefix tuning has one)."""
    if not any(isinstance(value, Cache) for value in inputs.values()):
        return inputs
    # Masks and positions count the cached tokens in, so they go too.
    return {name: inputs[name] for name in ("input_ids", "inputs_embeds") if name in inputs}


# Inside a compiled region, only the model's own forward is to be compiled.
@torch.compiler.disable(recursive=False)
def score(
    model: PreTrainedModel,
    head: Head,
    call: Callable[..., Any],
    inputs: dict[str, Any],
    labels: Tensor,
    options: Options,
    measure: Measure = statistics,
    run: Callable[[Callable[[Tensor], dict[str, Tensor]]], Any] | None = None,
) -> tuple[dict[str, Any], Any]:
    """Run `call(**inputs)`, which calls `model` through its wrappers.

    Args:
        run: Makes that call instead. It gets a function from the model's `logits` to the results.

    Returns:
        The results of `measure` by name, and the model's output, whose `logits` mean nothing. The
        former also hold `hidden`, or a function that builds it, and `saved_share` as a number.
    """
    bypass = Bypass()
    wants_gradient = torch.is_grad_enabled()
    calls = 0
    sharing = Sharing(options.share_prefixes, model, call, inputs, labels, options.shift)

    def project(layer: Projection, forward: Any, hidden: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        if wants_gradient and not torch.is_grad_enabled():
            raise refusal(model, "its head runs without gradients, as in a reentrant checkpoint")
        inside = replace(options, layout=sharing.layout)
        found = _in_the_head(layer, head, whole(hidden), labels, inside, measure)
        placeholder = bypass.send(found, hidden)
        if isinstance(hidden, DTensor):  # tensor parallelism's output hook expects one back
            mesh = hidden.device_mesh
            return DTensor.from_local(placeholder, mesh, [Replicate()] * mesh.ndim)
        return placeholder

    with verdicts_of(model).lock, head_intercepted(model, project), sharing.active():
        output = call(**inputs) if run is None else run(lambda x: bypass.receive(local(x)))
    if calls != 1:
        raise refusal(model, f"its forward called the head {calls} times, not once")
    if not isinstance(getattr(output, "logits", None), Tensor):
        raise refusal(model, "a wrapper around it does not return its `logits`")
    values: dict[str, Any] = dict(bypass.receive(local(output.logits)))
    if sharing.layout is not None:
        values["hidden"] = partial(sharing.layout.to_batch, values["hidden"])
    if options.share_prefixes:
        values["saved_share"] = sharing.saved_share
    return values, output


def _in_the_head(
    layer: Projection,
    head: Head,
    hidden: Tensor,
    labels: Tensor,
    options: Options,
    measure: Measure,
) -> dict[str, Tensor]:
    if options.virtual_tokens and hidden.shape[1] == options.virtual_tokens + labels.shape[1]:
        hidden = hidden[:, options.virtual_tokens :]
    if options.layout is None and hidden.shape[:2] != labels.shape:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)}, but the model's head got "
            f"{tuple(hidden.shape[:2])} positions. Give one label per position, unshifted."
        )
    with torch.autocast(hidden.device.type, enabled=False) if options.float32 else nullcontext():
        states = hidden.float() if options.float32 else hidden
        logits = head.logits(
            states, layer, cache_bytes=options.cache_bytes, grad_noise=options.grad_noise
        )
    values = measure(logits, labels.to(hidden.device), options.on(hidden.device))
    if layer.adapter is not None:
        hidden = hidden[..., : layer.weight.shape[1]]
    return values | {"hidden": hidden}
