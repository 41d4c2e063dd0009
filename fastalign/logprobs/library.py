"""Registers Python functions as `torch.library` operators.

`torch.library.custom_op` would do, but it imports the compiler on its first call, and its handling
of default and list arguments costs more than a small batch's kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("fastalign", "DEF")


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
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    mutates: tuple[str, ...] = (),
) -> Function:
    """Defines `fastalign::<name of function>` for every device, and returns the operator.

    Call it with every argument, by position. A tensor inside a list gets no gradient.
    """
    name = function.__name__.lstrip("_")
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastalign, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is not None:
        _LIBRARY.impl(name, _autograd_kernel(op, name, backward, setup_context), "Autograd")
    return cast(Function, op)


def _autograd_kernel(
    op: Callable[..., Any],
    name: str,
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None,
) -> Callable[..., Any]:
    def below_autograd(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = below_autograd(*inputs)
        if setup_context is not None:
            setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fastalign_{name}_", (torch.autograd.Function,), methods)

    def kernel(*inputs: Any) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        # Forward-mode tangents must meet the Function, which refuses them, and not be dropped.
        if tracked or forward_ad._current_level >= 0:
            return function.apply(*inputs)
        return below_autograd(*inputs)

    return kernel
