"""Learning what a model does around its head, from one run of its own forward.

Configs do not say: `logits_scaling` divides in one family and multiplies in another, and MPT
declares a `logit_scale` that it never applies. So the forward is observed in two parts.

1. The head runs on a few rows, and must give `hidden @ weight.T + bias`.
2. Its result is swapped for known numbers, and the logits that the model returns show the rest.
   For `y = cap · tanh(scale · z / cap)`, `y / z` is the scale at a tiny `z`, and `y` is the cap at
   an infinite one. A sweep of ordinary values then has to match that formula for every id.

Whatever precedes the projection needs no learning, since the head's real input is used.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from fastalign import LazyLogits
from fastalign.integrations.hf.adapters import Projection
from fastalign.integrations.hf.modules import head_intercepted, intercepted, refusal, undisturbed
from fastalign.logprobs.lazy import with_adapter

_TINY = 2.0**-30
_SWEEP = 100.0
_ROWS = 4


@dataclass(frozen=True)
class Head:
    """The transform after the projection. `vocabulary` counts the logits left after any trim."""

    scale: float
    softcap: float | None
    vocabulary: int
    trims: bool

    def logits(self, states: Tensor, projection: Projection, **options: Any) -> LazyLogits:
        if self.trims:
            columns = self.vocabulary
            if isinstance(projection.weight, DTensor):
                # Slicing a DTensor along its shards would gather the whole head.
                options["process_group"] = projection.weight.device_mesh.get_group()
                columns = max(0, columns - _first_id(projection.weight))
            projection = _local_part(projection).trimmed(columns)
        weight, bias, adapter, replaced = projection
        hidden = states if adapter is None else states[..., : weight.shape[1]]
        logits = LazyLogits(hidden, weight, bias, scale=self.scale, softcap=self.softcap, **options)
        return logits if adapter is None else with_adapter(logits, states, adapter, replaced)


def _local_part(projection: Projection) -> Projection:
    weight, bias = projection.weight, projection.bias
    return projection._replace(weight=local(weight), bias=None if bias is None else local(bias))


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def head_input(model: PreTrainedModel, run: Callable[[], Any]) -> tuple[Tensor, torch.dtype]:
    """Return the hidden states that the head gets in `run()`, and the dtype of its matmul."""
    seen = []

    def project(_: Projection, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        logits = forward(hidden)
        seen.append((whole(hidden), logits.dtype))
        return logits

    with head_intercepted(model, project):
        run()
    return seen[0]


def learn_head(model: PreTrainedModel, run: Callable[[], Any]) -> Head:
    """Observe `run()`, which calls `model` through its wrappers, or refuse with the cause."""
    probe = _Probe(model)
    hook = model.get_output_embeddings().register_forward_hook(probe.swap_logits)
    try:
        with (
            undisturbed(model),
            head_intercepted(model, probe.project),
            intercepted([model], probe.keep_output),
        ):
            output = run()
    except (RuntimeError, IndexError) as error:
        if probe.sent is None or isinstance(error, NotImplementedError):
            raise
        raise refusal(model, "it combines the logits with other per-token values") from error
    finally:
        hook.remove()
    if probe.sent is None:
        raise refusal(model, "its forward never calls the module of get_output_embeddings()")
    logits = getattr(output if probe.output is None else probe.output, "logits", None)
    if not isinstance(logits, Tensor):
        raise refusal(model, "its forward returns no `logits`")
    outer = getattr(output, "logits", None)
    if isinstance(outer, Tensor) and not _same_to_rounding(outer, logits):
        logits = outer  # a hook or a wrapper has changed them
    return _fit(model, probe.sent, logits)


class _Probe:
    """The three places where `learn_head` looks into the forward."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.thread = threading.get_ident()
        self.projected: tuple[Tensor, int, int] | None = None
        self.sent: Tensor | None = None
        self.output: Any = None

    def project(self, layer: Projection, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        if self.projected is not None:
            raise refusal(self.model, "its forward calls the head more than once")
        if hidden.dim() != 3:
            raise refusal(self.model, f"its head takes {tuple(hidden.shape)}, not [B, T, H]")
        rows = hidden[:1, :: max(1, hidden.shape[1] // _ROWS)].contiguous()
        expected = _local_part(layer).dense_logits(whole(rows))
        self.projected = expected, _first_id(layer.weight), layer.weight.shape[0]
        return forward(rows)

    def swap_logits(self, head: nn.Module, args: Any, result: Tensor) -> Tensor | None:
        if self.projected is None or threading.get_ident() != self.thread:
            return None
        expected, first, vocab = self.projected
        result = whole(result)
        if result.shape[-1] == vocab:
            result = result[..., first : first + expected.shape[-1]]
        if not _same_to_rounding(result, expected):
            raise refusal(
                self.model,
                "its head does not return hidden @ weight.T + bias (a hook or its own forward "
                "changes the result)",
            )
        sent = result.new_empty(1, 3, vocab, dtype=torch.promote_types(result.dtype, torch.float32))
        sent[0, 0], sent[0, 1] = _TINY, math.inf
        sent[0, 2] = torch.linspace(-_SWEEP, _SWEEP, vocab, dtype=sent.dtype, device=sent.device)
        self.sent = sent
        # From here on, logits that require a gradient have met a trainable parameter.
        torch.set_grad_enabled(True)
        return sent.clone()

    def keep_output(
        self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Take the output before a mixed-precision wrapper rounds it."""
        with torch.no_grad():
            self.output = forward(*args, **kwargs)
        return self.output


def _fit(model: PreTrainedModel, sent: Tensor, logits: Tensor) -> Head:
    if logits.requires_grad:
        raise refusal(model, "a trainable parameter acts on the logits after the head")
    if logits.shape[:-1] != sent.shape[:-1] or not 0 < logits.shape[-1] <= sent.shape[-1]:
        raise refusal(
            model, f"it turns head outputs of shape {tuple(sent.shape)} into {tuple(logits.shape)}"
        )
    eps = max(torch.finfo(t.dtype).eps for t in (sent, logits))
    tolerance = 16 * min(eps, torch.finfo(torch.float32).eps)
    tiny, infinite, sweep = logits[0].cpu().double()
    if not torch.allclose(tiny, tiny[0], rtol=tolerance, atol=0):
        raise refusal(model, "it masks, shifts or scales some tokens' logits after the head")
    scale, cap = float(tiny[0]) / _TINY, float(infinite[0])
    if 0 < scale < math.inf and cap > 0:
        softcap = None if cap == math.inf else _tidy(cap, tolerance / 4)
        scale = _tidy(scale, tolerance / 4)
        expected = scale * sent[0, 2, : len(sweep)].cpu().double()
        if softcap is not None:
            expected = softcap * torch.tanh(expected / softcap)
        if torch.allclose(sweep, expected, rtol=tolerance, atol=0):
            return Head(scale, softcap, len(sweep), len(sweep) < sent.shape[-1])
    raise refusal(model, "what follows its head is not a scale, a tanh softcap or a trim")


def _tidy(value: float, tolerance: float) -> float:
    """Undo rounding: a measured scale of 0.99999994 is 1."""
    short = float(f"{value:.4g}")
    return short if math.isclose(short, value, rel_tol=tolerance) else value


def _same_to_rounding(result: Tensor, expected: Tensor) -> bool:
    if result.shape != expected.shape:
        return False
    eps = max(torch.finfo(t.dtype).eps for t in (result, expected))
    result, expected = (t.cpu().double().nan_to_num(0, 0, 0) for t in (result, expected))
    return bool((result - expected).norm() <= max(eps / 2, 1e-5) * expected.norm())


def _first_id(weight: Tensor) -> int:
    """Return the first id of this rank's shard. DTensor splits as `torch.chunk` does."""
    if not isinstance(weight, DTensor) or not weight.placements[-1].is_shard(0):
        return 0
    mesh = weight.device_mesh
    return mesh.get_local_rank(mesh.ndim - 1) * -(-weight.shape[0] // mesh.size(mesh.ndim - 1))
