"""Every rate that the estimates assume. docs/gpu-estimates.md says where each comes from."""

from __future__ import annotations

from typing import NamedTuple


class Card(NamedTuple):
    """`flops` is what the vendor's BLAS reaches in bfloat16, and `bytes` what a copy reaches."""

    name: str
    architecture: str
    multiprocessors: int
    clock: float
    flops: float
    bytes: float
    memory: float


A100 = Card("A100", "sm_80", 108, 1.41e9, 250e12, 1.8e12, 80e9)
H100 = Card("H100", "sm_90", 132, 1.755e9, 720e12, 3.0e12, 80e9)
B200 = Card("B200", "sm_100", 148, 1.85e9, 1600e12, 7.0e12, 180e9)
CARDS = (A100, H100, B200)

#: The share of a card's memory that `cache_bytes="auto"` finds free.
FREE_SHARE = 0.5
#: The share of the head that `grad_noise=0.01` keeps for each run of tokens.
KEPT_SHARE = 0.19

# Seconds on the device
KERNEL_START = 2e-6
PIPELINE_FILL = 1e-6
#: A multiprocessor can issue four warps' instructions in a cycle, and an epilogue reaches half.
WARP_INSTRUCTIONS_PER_CYCLE = 2
#: The instructions of a thread, which holds 128 logits, after the last multiplication: on the path
#: that every tile takes, and in each branch. They are from `cuobjdump -sass` of sm_90's 128 × 256.
EPILOGUE = {
    "measure_tiles": {"always": 1100, "target": 890, "cache": 400, "squares": 1540},
    "recompute_tiles": {"always": 1470, "target": 490, "factors": 370},
}
#: The same for a divergence's 128 × 128, where a thread holds 64 logits of each model. These count
#: every branch, so they are upper bounds.
DIVERGENCE_EPILOGUE = {"measure": 3600, "mix": 6400, "gradient": 3400}
#: The share of the pieces of 128 × 128 logits that hold a target, for a vocabulary of 2¹⁷.
TARGET_SHARE = 0.12
#: The share of BLAS's rate at which a Triton tile multiplies, by its number of logits.
TILE_RATE = {128 * 256: 1.0, 128 * 128: 0.9}
#: The kernels of one sort.
SORT_PASSES = 4

# Seconds on the host, each with the Python around it
VIEW = 3e-6
ALLOCATION = 4e-6
OPERATION = 12e-6
MATMUL = 25e-6
LAUNCH = 35e-6
DESCRIPTOR = 8e-6
SYNC = 20e-6
PASS = 150e-6
