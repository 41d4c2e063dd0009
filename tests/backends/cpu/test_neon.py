"""The NEON build, cross-compiled and run under qemu."""

import shutil
import subprocess
from pathlib import Path

import pytest

from csrc import build_cpu
from tests.budget import LONG

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER}, {EMULATOR}"
)
def test_neon_matches_double_precision(tmp_path):
    built = build_cpu.compile_objects([COMPILER], tmp_path, [] if LONG else ["-O1"])
    source, program = Path(__file__).with_name("standalone.cpp"), tmp_path / "check"
    flags = ["-std=c++20", "-O1", "-static", f"-I{build_cpu.CSRC}", *built.defines]
    link = [*built.objects, *built.link_flags, "-o", program]
    subprocess.run([COMPILER, *flags, source, *link], check=True)
    done = subprocess.run([EMULATOR, program], capture_output=True, text=True)
    assert done.stdout.split() == ["neon", "portable"]
