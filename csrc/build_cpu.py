"""Compiles the CPU kernels with ninja, once for each instruction set. Used by setup.py."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).resolve().parent

# Without contraction a multiply and an add fuse only where the source says so, and every
# instance of a kernel rounds alike.
FLAGS = ("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
FLAGS += ("-fno-strict-aliasing", "-fno-math-errno")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
#: For each set, its flags, and a macro that the compiler defines if it can target the set.
INSTRUCTION_SETS = {
    "portable": (("-DFASTALIGN_PORTABLE",), "__GNUC__"),
    "neon": ((), "__aarch64__"),
    "avx2": (_AVX2, "__AVX2__"),
    "avx512": (_AVX512, "__AVX512F__"),
    "avx512_bf16": ((*_AVX512, "-mavx512bf16"), "__AVX512BF16__"),
}


class BuildError(RuntimeError):
    """The kernels could not be compiled."""


class Built(NamedTuple):
    """What the extension module must be compiled and linked with."""

    objects: list[str]
    defines: list[str]
    link_flags: list[str]


def _defines(compiler: Sequence[str], flags: Sequence[str], macro: str, scratch: Path) -> bool:
    """Whether the compiler can build a library with `flags`, and then defines `macro`."""
    command = [*compiler, *FLAGS, *flags, "-shared", "-x", "c++", "-", "-o", str(scratch / "probe")]
    source = f"#ifndef {macro}\n#error\n#endif\n"
    try:
        return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0
    except OSError:
        return False


def compile_objects(compiler: Sequence[str], build_dir: Path, extra: Sequence[str] = ()) -> Built:
    """Builds every instruction set that `compiler` can target, with `extra` flags."""
    build_dir = build_dir.resolve()
    build_dir.mkdir(parents=True, exist_ok=True)
    sets = {
        name: flags
        for name, (flags, macro) in INSTRUCTION_SETS.items()
        if _defines(compiler, flags, macro, build_dir)
    }
    if "portable" not in sets:
        raise BuildError(f"{shlex.join(compiler)} is not a working C++20 compiler")
    threads = ["-fopenmp"] if _defines(compiler, ["-fopenmp"], "_OPENMP", build_dir) else []
    common = [*compiler, *FLAGS, *threads, *extra, f"-I{CSRC}", "-c", str(CSRC / "cpu/kernels.cpp")]
    commands = {
        f"{name}.o": [*common, *flags, f"-DFASTALIGN_KERNELS=kernels_{name}", "-o", f"{name}.o"]
        for name, flags in sets.items()
    }
    _run(commands, build_dir)
    objects = [str(build_dir / output) for output in commands]
    return Built(objects, [f"-DFASTALIGN_HAS_{name}" for name in sets], threads)


def _run(commands: dict[str, list[str]], build_dir: Path) -> None:
    """Runs the commands through ninja, or one by one where an offline build has no ninja."""
    steps = list(commands.values())
    if ninja := shutil.which("ninja"):
        lines = ["rule compile", "  command = $line -MD -MF $out.d", "  depfile = $out.d"]
        for output, command in commands.items():
            line = shlex.join(command).replace("$", "$$")
            lines += [f"build {output}: compile", f"  line = {line}"]
        (build_dir / "build.ninja").write_text("\n".join(lines) + "\n")
        steps = [[ninja]]
    for step in steps:
        done = subprocess.run(step, cwd=build_dir, text=True, capture_output=True)
        if done.returncode != 0:
            raise BuildError(done.stdout + done.stderr)
