"""The backend suite under ASan with UBSan, and under TSan, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cpu.long_run import library
from tests.backends.cuda import builds

pytestmark = builds.needs_nvcc

ROOT = Path(__file__).parents[3]
OPTIONS = {
    # Python leaks by design, and recording where each block was allocated is half of the cost.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    "TSAN_OPTIONS": "halt_on_error=1",
    # TSan cannot see how torch's uninstrumented thread pool synchronizes.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def run(*command):
    # Older sanitizers cannot place their shadow memory under a recent kernel's randomization.
    unrandomized = ["setarch", os.uname().machine, "-R"]
    if subprocess.run([*unrandomized, "true"], capture_output=True).returncode == 0:
        command = (*unrandomized, *command)
    environment = {**os.environ, **OPTIONS}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizer", builds.SANITIZERS)
def test_the_suite_is_clean(sanitizer):
    builds.host_extension(sanitizer)
    # A runtime must be loaded first, and must find the C++ library to intercept exceptions.
    preload = f"{library(builds.SANITIZERS[sanitizer][1])} {library('libstdc++.so')}"
    done = run(
        *("env", f"LD_PRELOAD={preload}", sys.executable, "-m", "pytest", "-qx", "--capture=sys"),
        *("-p", "no:cacheprovider", "--target", f"cuda-host-{sanitizer}"),
        *("-k", f"cuda-host-{sanitizer}", "tests/suite", "tests/backends/cuda/test_kernels.py"),
        "tests/backends/test_divergence_kernels.py",
    )
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[:8000]}"
    assert " passed" in done.stdout
    assert " skipped" not in done.stdout
