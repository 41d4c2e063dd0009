"""What the GPU backends share: their matmuls, their chunks and their guard."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

from fastalign.backends import blas, gpu
from fastalign.backends.blas import BlasChunkKernels, Support
from fastalign.backends.interface import Chunk, Rows
from tests.backends.cpu_blas import cuda_matmuls_on_cpu
from tests.backends.triton.targets import tf32_allowed


class Matmuls(BlasChunkKernels):
    forward = recompute = None


def rows_of(hidden):
    count = len(hidden)
    return Rows(hidden, hidden.new_zeros(count).long(), hidden.new_ones(count).float(), 1.0, 0.0)


@pytest.mark.parametrize("support", Support)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [5, 64])
def test_every_kind_of_torch_build_sums_in_float32(support, dtype, count):
    # Integers, so that sums in float32 are exact and sums in half precision are not.
    generator = torch.Generator().manual_seed(0)
    hidden, weight, gradient = (
        torch.randint(-60, 60, shape, generator=generator).to(dtype)
        for shape in [(count, 8), (30, 8), (30, count)]
    )
    kernels = Matmuls(rows_of(hidden))
    padded, plain = kernels.new_hidden_grad(), torch.zeros(count, 8)
    wide, narrow, bias = torch.empty(30, 8), torch.empty(30, 8, dtype=dtype), torch.empty(30)
    with cuda_matmuls_on_cpu(support):
        if dtype != torch.float32:
            assert blas.support(hidden.device, dtype) is support
        for columns in (slice(0, 20), slice(20, 30)):
            chunk = Chunk(columns.start, weight[columns], None)
            kernels.adopt(chunk, pad(gradient[columns], (0, kernels.padded - count))[:, :count])
            kernels.add_hidden_grad(chunk, padded)
            kernels.add_hidden_grad(chunk, plain)
            kernels.write_weight_grad(wide[columns])
            kernels.write_weight_grad(narrow[columns])
            kernels.write_bias_grad(bias[columns])

    hidden, weight, gradient = hidden.double(), weight.double(), gradient.double()
    assert torch.equal(padded.double(), gradient.T @ weight)
    assert torch.equal(plain, padded)
    assert torch.equal(wide.double(), gradient @ hidden)
    assert torch.equal(narrow, wide.to(dtype))
    assert torch.equal(bias.double(), gradient.sum(1))


@pytest.mark.parametrize(
    ("count", "size", "width"),
    [
        (1, 896, 65536),
        (4096, 64, 32768),
        (65536, 4096, 8192),
        (2**20, 64, 8192),
        (2**16, 7000, 14336),
    ],
)
def test_a_chunk_stays_wide_at_any_batch(count, size, width):
    assert blas.chunk_width(rows_of(torch.empty(count, size, device="meta"))) == width


def test_tf32_follows_torch():
    with tf32_allowed():
        assert gpu.allows_tf32() is True
    assert gpu.allows_tf32() is False


@pytest.mark.parametrize(("index", "switches"), [(0, False), (1, True)])
def test_the_guard_switches_only_to_another_device(index, switches):
    switch = mock.MagicMock()
    state = {"is_initialized": lambda: True, "current_device": lambda: 0, "device": switch}
    with mock.patch.multiple(torch.cuda, **state), gpu.guard(torch.device("cuda", index)):
        assert switch.return_value.__enter__.called == switches
