"""Runs the kernels in Triton's interpreter, which has to be chosen before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

from tests.backends.triton.targets import INTERPRETER

ROOT = Path(__file__).parents[3]
TESTS = [
    "tests/suite",
    "tests/backends/triton/test_kernels.py",
    "tests/backends/test_verify.py",
    "tests/backends/test_divergence_kernels.py",
    "tests/examples/test_simple_dpo.py",
]


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = subprocess.run(
        [*command, *TESTS, "--target", INTERPRETER, "-k", INTERPRETER],
        cwd=ROOT,
        env={**environment, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
