"""Registers Python functions as `torch.library` operators that take and return named tuples.

An operator's schema is flat, so each field of a named tuple becomes one argument of its own name.

`torch.library.custom_op` imports the compiler on its first call, and its handling of default and
list arguments costs more than a small batch's kernels do.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any, NamedTuple, NoReturn, TypeVar, cast, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=NamedTuple)

_BY_POSITION = inspect.Parameter.POSITIONAL_OR_KEYWORD
_NO_TENSORS = frozenset((type(None), bool, int, float, str, list, torch.dtype))
_LIBRARY = torch.library.Library("fastalign", "DEF")


class Derivative(NamedTuple):
    """How an operator is differentiated.

    Attributes:
        of: The fields of its result that have a gradient.
        keep: From the arguments and the result to the named tuples that backward needs.
        backward: From those and the result's gradients (None where unused) to the gradients of
            the arguments' fields, by name.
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


def dense(record: Record, but: str = "") -> Record:
    """The named tuple with its tensors contiguous, as kernels read them, `but` for one field."""
    strided = {
        name: value.contiguous()
        for name, value in zip(record._fields, record, strict=True)
        if isinstance(value, Tensor) and not value.is_contiguous() and name != but
    }
    return record._replace(**strided) if strided else record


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
    fields = {
        field: hint for kind in kinds.values() for field, hint in get_type_hints(kind).items()
    }
    assert len(fields) == sum(len(kind._fields) for kind in kinds.values()), (
        "a field is named twice"
    )
    outputs = () if mutates else (Tensor,) * len(result._fields)

    ends = list(itertools.accumulate(len(kind._fields) for kind in kinds.values()))
    parts = list(zip(kinds.values(), map(slice, [0, *ends], ends), strict=True))

    constant = (
        [i for i, x in enumerate(result._fields) if x not in derivative.of] if derivative else []
    )

    def unflatten(flat: Sequence[Any]) -> list[Any]:
        return [tuple.__new__(kind, flat[part]) for kind, part in parts]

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

    def below_autograd(direct: bool, *flat: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return run(*flat) if direct else op(*flat)

    def forward(ctx: Any, direct: bool, *flat: Any) -> Any:
        output = below_autograd(direct, *flat)
        if derivative is not None:
            named = result(*output)
            _save(ctx, derivative.keep(*unflatten(flat), named))
            ctx.mark_non_differentiable(*[output[place] for place in constant])
            ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if derivative is None:
            refuse_second_derivative()
        return None, *map(derivative.backward(*_load(ctx), result(*gradients)).get, fields)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"fastalign_{name}_", (torch.autograd.Function,), methods)

    def with_autograd(*flat: Any, direct: bool = False) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*flat)
        # Forward-mode tangents must meet the Function, which refuses them, and not be dropped.
        if tracked or forward_ad._current_level >= 0:
            return node.apply(direct, *flat)
        return below_autograd(direct, *flat)

    def call(*arguments: Sequence[Any]) -> Any:
        flat = [value for argument in arguments for value in argument]
        direct = not (mutates or torch.compiler.is_compiling()) and _needs_no_dispatch(flat)
        output = with_autograd(*flat, direct=True) if direct else op(*flat)
        return (
            None if mutates else result(output) if isinstance(output, Tensor) else result(*output)
        )

    if not mutates:
        _LIBRARY.impl(name, with_autograd, "Autograd")
    return cast(Function, call)


def _needs_no_dispatch(flat: Sequence[Any]) -> bool:
    """Whether the dispatcher would only call us back, which costs more than a small kernel does."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
    ):
        return False
    for value in flat:
        if type(value) in _NO_TENSORS:
            continue
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta or value.is_neg():
            return False
    return True


def _plain(result: Sequence[Tensor] | None) -> Tensor | tuple[Tensor, ...] | None:
    return None if result is None else result[0] if len(result) == 1 else tuple(result)


def _save(ctx: Any, records: Sequence[Any]) -> None:
    flat = [value for record in records for value in record]
    ctx.places = [
        place
        for place, value in enumerate(flat)
        if type(value) not in _NO_TENSORS and isinstance(value, Tensor)
    ]
    ctx.save_for_backward(*[flat[place] for place in ctx.places])
    for place in ctx.places:
        flat[place] = None
    ctx.flat, ctx.kinds = flat, [type(record) for record in records]


def _load(ctx: Any) -> list[Any]:
    flat = ctx.flat.copy()
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        flat[place] = tensor
    values = iter(flat)
    return [kind._make(itertools.islice(values, len(kind._fields))) for kind in ctx.kinds]
