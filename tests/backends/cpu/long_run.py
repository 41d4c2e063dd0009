"""`make test-long`: the suite and many more random calls, on a build under ASan and UBSan."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pybind11

from csrc import build_cpu

ROOT = build_cpu.CSRC.parent
FOLDER = ROOT / "build" / "sanitized"
FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build():
    """A copy of the package and its tests, so that the installed extension stays as it is."""
    for name in ("fastalign", "tests"):
        skip = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        shutil.copytree(ROOT / name, FOLDER / name, ignore=skip)
    shutil.copy(ROOT / "pyproject.toml", FOLDER)
    built = build_cpu.compile_objects(["g++"], FOLDER / "objects", FLAGS)
    folders = (build_cpu.CSRC, pybind11.get_include(), sysconfig.get_paths()["include"])
    command = ["g++", *build_cpu.FLAGS, *FLAGS, *built.defines, *(f"-I{x}" for x in folders)]
    inputs = [build_cpu.CSRC / "cpu/module.cpp", *built.objects, *built.link_flags]
    subprocess.run(
        [*command, "-shared", *inputs, "-o", FOLDER / "fastalign/backends/_cpu.so"], check=True
    )


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def main():
    build()
    environment = {
        **os.environ,
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees everything
        "PYTHONPATH": os.pathsep.join(map(str, (FOLDER, ROOT))),
    }
    tests = [
        "tests/suite",
        "tests/backends/cpu/test_threads.py",
        "tests/logprobs/test_arguments.py",
    ]
    # ASan needs the address space that one test takes away.
    wanted = "(cpu- or test_threads or test_arguments) and not failed_allocation"
    options = ["-q", "-s", "-x", "-k", wanted, "--examples", "2000", *sys.argv[1:]]
    command = [sys.executable, "-m", "pytest", *tests, *options]
    return subprocess.run(command, cwd=FOLDER, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
