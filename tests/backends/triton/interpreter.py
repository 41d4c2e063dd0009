"""Makes Triton's interpreter behave as a GPU does, and fail where a GPU would go wrong silently.

It needs TRITON_INTERPRET=1 before Triton is imported, and so a process of its own.
"""

import dataclasses
import functools
import types

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

#: The address ranges of the running kernel's arguments.
_storages = []
#: Set it to a list to collect the addresses that kernels load from.
loads = None


def _wrap(owner, name):
    def decorate(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return decorate


def _widen(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _round_as_hardware():
    @_wrap(InterpreterBuilder, "cast_impl")
    def _(original, builder, source, to):
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle(_widen(source), tl.float32)
        if to.scalar != tl.bfloat16:
            return original(builder, source, to)
        rounded = torch.from_numpy(_widen(source)).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, builder, left, right, total, precision, *rest):
        left, right = _widen(left), _widen(right)
        if precision.name == "TF32":
            left, right = ((x.view(np.int32) & ~0x1FFF).view(np.float32) for x in (left, right))
        # In float64, since the rounding of NumPy's matmul depends on a row's place in the tile.
        product = left.astype(np.float64) @ right.astype(np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, builder, left, right, operation):
        assert left.dtype.scalar != tl.bfloat16, "widen bfloat16 before any arithmetic"
        result = original(builder, left, right, operation)
        # It gives a comparison its operands' type, which breaks `&` once that is broadcast.
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _check_addresses(verb, pointers, mask):
    addresses = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
    if addresses.size:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(addresses.min()), int(addresses.max()) + size
        inside = any(begin <= low and high <= end for begin, end in _storages)
        assert inside, f"a {verb} lies outside every argument"
    return addresses


def _check_memory():
    @_wrap(GridExecutor, "_init_args_hst")
    def _(original, executor, args, kwargs):
        args, kwargs = original(executor, args, kwargs)
        _storages.clear()
        for argument in (*args, *kwargs.values()):
            tensor = getattr(argument, "base", argument)  # a descriptor's
            if torch.is_tensor(tensor):
                storage = tensor.untyped_storage()
                _storages.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return args, kwargs

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, builder, pointers, mask, other, *rest, **options):
        addresses = _check_addresses("load", pointers, mask)
        if loads is not None:
            loads.append(addresses)
        element = pointers.get_element_ty()
        # A GPU leaves masked lanes undefined. (For a scalar, `other=0` arrives here as None too.)
        if other is None and element.is_floating() and pointers.data.size > 1:
            nan = builder.cast_impl(builder.get_fp32(np.nan), element)
            other = builder.create_broadcast(nan, pointers.data.shape)
        return original(builder, pointers, mask, other, *rest, **options)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, builder, pointers, value, mask, *rest, **options):
        _check_addresses("store", pointers, mask)
        return original(builder, pointers, value, mask, *rest, **options)


def _multiple_of(value, divisor):
    """The compiler takes the hint on trust, and a false one is a misaligned access."""
    assert not (value.handle.data % divisor).any(), f"not a multiple of {divisor}"
    return value


def _patch_the_language_once():
    """The interpreter does it anew for each call of a helper, which takes most of its time."""
    patched = set()

    @_wrap(interpreter, "_patch_lang")
    def _(original, function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            original(function)
            tl.multiple_of = _multiple_of
            tl.tensor.__index__ = lambda tensor: tensor.handle.data.item()  # Triton 3.6, NumPy 2.4
        return types.SimpleNamespace(restore=lambda: None)


def _work_out_each_type_once():
    """Most of the remaining time goes to types, and not to values. A type's name is unique."""
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    blocks, tensors, numpy_types, same_shape = {}, {}, {}, set()

    def init_block(block, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in blocks:
            new_block(block, element_ty, shape)
            blocks[key] = vars(block)
        block.__dict__ = blocks[key]

    def init_tensor(tensor, handle, type):
        if type.name not in tensors:
            new_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor)
        tensor.__dict__ = {**tensors[type.name], "handle": handle}

    def to_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def broadcast_if_needed(semantic, left, right):
        key = (left.type.name, right.type.name)
        if key in same_shape:
            return left, right
        both = broadcast(semantic, left, right)
        if both[0] is left and both[1] is right:
            same_shape.add(key)
        return both

    tl.block_type.__init__, tl.tensor.__init__ = init_block, init_tensor
    interpreter._get_np_dtype = to_numpy_type
    TritonSemantic.broadcast_impl_value = broadcast_if_needed


def _leave_out_unread_checks():
    """Outside its debug mode, the interpreter looks for overflows and then drops the finding."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@functools.cache
def install():
    _round_as_hardware()
    _check_memory()
    _patch_the_language_once()
    _work_out_each_type_once()
    _leave_out_unread_checks()
