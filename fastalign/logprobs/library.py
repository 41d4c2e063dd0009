"""Registers Python functions as `torch.library` operators.

`torch.library.custom_op` would do, but it imports the compiler on its first call and adds a
fixed cost to every later one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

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
    """Defines `fastalign::<name of function>` for every device, and returns the operator."""
    name = function.__name__.lstrip("_")
    schema = torch.library.infer_schema(function, mutates_args=mutates)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastalign, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
    return cast(Function, op)
