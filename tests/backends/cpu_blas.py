"""CPU versions of torch's half-precision matmuls with a float32 result, which only CUDA has."""

import contextlib

import torch

from fastalign.backends import blas
from fastalign.backends.blas import Support


def _product(left, right, out_dtype, out):
    assert left.dtype == right.dtype
    assert left.dtype in (torch.bfloat16, torch.float16)
    assert out.dtype == out_dtype == torch.float32
    assert out.shape == (len(left), right.shape[1])
    return left.float() @ right.float()


def _mm(left, right, out_dtype, *, out):
    return out.copy_(_product(left, right, out_dtype, out))


def _addmm(addend, left, right, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * addend + alpha * _product(left, right, out_dtype, out))


@contextlib.contextmanager
def cuda_matmuls_on_cpu(support=Support.ADDS):
    """Inside, `backends.blas` takes the path on CPU tensors that it takes on such a GPU build."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if support is not Support.NONE:
            library.impl("mm.dtype_out", _mm, "CPU")
        if support is Support.ADDS:
            library.impl("addmm.dtype_out", _addmm, "CPU")
        blas._probe.cache_clear()
        try:
            yield
        finally:
            blas._probe.cache_clear()
