"""Registers Python functions as `torch.library` operators that take and return named tuples.

An operator's schema is flat, so each field of a named tuple becomes one argument of its own name.

`torch.library.custom_op` imports the compiler on its first call, and its handling of default and
list arguments costs more than a small batch's kernels do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any, NamedTuple, NoReturn, TypeVar, cast, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastalign.logprobs.records import Flat, Layout

Function = TypeVar("Function", bound=Callable[..., Any])

_BY_POSITION = inspect.Parameter.POSITIONAL_OR_KEYWORD
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_LIBRARY = torch.library.Library("fastalign", "DEF")


class Derivative(NamedTuple):
    """How an operator is differentiated.

    Attributes:
        of: The fields of its result that have a gradient.
        keep: From the arguments and the result to the named tuples that backward needs.
        backward: From those and the result's gradients (None where unused) to the gradients of
            the arguments' fields, by name. Its annotations say which named tuples those are.
    """

    of: tuple[str, ...]
    keep: Callable[..., Sequence[Any]]
    backward: Callable[..., dict[str, Tensor | None]]


def refuse_second_derivative(*_: Any) -> NoReturn:
    """The backward of a backward kernel."""
    raise RuntimeError(
        "fastalign has no second derivative: a gradient that was taken with create_graph=True "
        "cannot be differentiated again. Use a plain PyTorch loss for that term."
    )


def operator(
    function: Function,
    *,
    fake: Callable[..., Any],
    derivative: Derivative | None = None,
    mutates: tuple[str, ...] = (),
    syncs: bool = False,
) -> Function:
    """Defines `fastalign::<name of function>` for every device, and returns a call to it.

    Each argument of `function` and `fake` is a named tuple. So is the result, unless it `mutates`
    the fields of those names and returns None. One that `syncs` waits for the device, so the
    compiler must leave it out of its CUDA graphs.
    """
    name, kinds = function.__name__.lstrip("_"), get_type_hints(function)
    result = kinds.pop("return")
    layout = Layout(kinds.values())
    fields, unflatten, tensors_of = layout.fields, layout.unflatten, layout.tensors
    outputs = () if mutates else (Tensor,) * len(result._fields)

    def run(*flat: Any) -> Any:
        return _plain(function(*unflatten(flat)))

    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(field, _BY_POSITION, annotation=hint) for field, hint in fields.items()],
        return_annotation=Tensor
        if len(outputs) == 1
        else GenericAlias(tuple, outputs)
        if outputs
        else None,
    )
    schema = torch.library.infer_schema(run, mutates_args=mutates)
    unsafe = [torch.Tag.cudagraph_unsafe] if syncs else []
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *unsafe))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastalign, name).default
    torch.library.register_fake(op, lambda *flat: _plain(fake(*unflatten(flat))), lib=_LIBRARY)

    def dispatched(*records: Any) -> Any:
        output = op(*[value for record in records for value in record])
        return (
            None if mutates else result(output) if isinstance(output, Tensor) else result(*output)
        )

    if mutates:
        return cast(Function, dispatched)
    node = _autograd_node(name, layout, result, derivative)

    def with_autograd(compute: Callable[..., Any], records: Sequence[Any], tensors: Flat) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
        # Forward-mode tangents must meet the Function, which refuses them, and not be dropped.
        if tracked or forward_ad._current_level >= 0:
            return tuple.__new__(result, node.apply(compute, records, *tensors))
        return compute(records)

    def below_autograd(records: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return dispatched(*records)

    def directly(records: Sequence[Any]) -> Any:
        # `function` changes no argument and returns no view of one, so views need no tracking.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return function(*records)

    def call(*records: Any) -> Any:
        if not torch.compiler.is_compiling():
            tensors = tensors_of(sum(records, ()))
            if _needs_no_dispatch(tensors):
                return with_autograd(directly, records, tensors)
        return dispatched(*records)

    _LIBRARY.impl(
        name,
        lambda *flat: _plain(with_autograd(below_autograd, unflatten(flat), tensors_of(flat))),
        "Autograd",
    )
    return cast(Function, call)


def _autograd_node(name: str, layout: Layout, result: Any, derivative: Derivative | None) -> Any:
    """An `autograd.Function` of what to compute, its named tuples, and the tensors in them."""
    if derivative is not None:
        kept = Layout(list(get_type_hints(derivative.backward).values())[:-2])
        constant = [i for i, field in enumerate(result._fields) if field not in derivative.of]

    def forward(ctx: Any, compute: Any, records: Sequence[Any], *_: Tensor | None) -> Flat:
        output = compute(records)
        if derivative is not None:
            flat: Flat = sum(derivative.keep(*records, output), ())
            ctx.save_for_backward(*kept.tensors(flat))
            ctx.others = kept.others(flat)
            ctx.mark_non_differentiable(*map(output.__getitem__, constant))
            ctx.set_materialize_grads(False)
        return tuple(output)

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if derivative is None:
            refuse_second_derivative()
        records = kept.join(ctx.saved_tensors, ctx.others)
        found = derivative.backward(*records, tuple.__new__(result, gradients))
        return None, None, *map(found.get, layout.tensor_fields)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"fastalign_{name}_", (torch.autograd.Function,), methods)


def _needs_no_dispatch(tensors: Flat) -> bool:
    """Whether the dispatcher would only call us back, which costs more than a small kernel does."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
    ):
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN_TENSORS or x.is_meta or x.is_neg()):
            return False
    return True


def _plain(result: Sequence[Tensor] | None) -> Tensor | tuple[Tensor, ...] | None:
    return None if result is None else result[0] if len(result) == 1 else tuple(result)
