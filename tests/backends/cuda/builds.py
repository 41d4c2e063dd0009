"""Builds of the CUDA extension for tests. They are kept in `build/` until a source changes."""

import contextlib
import fcntl
import functools
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from csrc import build_cuda
from tests.budget import LONG

HOST = Path(__file__).parent / "host"
BUILD = build_cuda.CSRC.parent / "build" / "cuda-tests"
NVCC = build_cuda.find_nvcc()
SOURCES = sorted(build_cuda.CSRC.glob("cuda/*.cu"))

NO_NVCC = "no nvcc, whose headers even the host build needs"
needs_nvcc = pytest.mark.skipif(NVCC is None, reason=NO_NVCC)

#: The sanitizers of each host build, and the runtime that must be loaded before Python starts.
SANITIZERS = {
    "address": ("-fsanitize=address,undefined", "libasan.so"),
    "thread": ("-fsanitize=thread", "libtsan.so"),
}


@contextlib.contextmanager
def _locked(folder):
    """Of several test processes, one builds and the others wait."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _gxx(output, *arguments, reads=()):
    """Runs g++ unless it has already run with the same arguments and files."""
    contents = (path.read_text() for path in (*sorted(HOST.iterdir()), *reads))
    arguments = [str(argument) for argument in arguments]
    target = BUILD / build_cuda.fingerprint(*arguments, *contents) / output
    with _locked(target.parent):
        if not target.exists():
            partial = target.with_suffix(".partial")
            subprocess.run(["g++", *arguments, "-o", partial], check=True)
            partial.replace(target)
    return target


def _compile(source, *flags, reads=()):
    common = ("-std=c++17", "-fPIC", f"-I{build_cuda.CSRC}", "-c", "-x", "c++")
    return _gxx(f"{source.stem}.o", *common, *flags, source, reads=reads)


@functools.cache
def _cuda_headers():
    includes = build_cuda.toolkit_flags(NVCC, "INCLUDES")
    return [f"-isystem{flag[2:]}" for flag in includes if flag.startswith("-I")]


def _module_object():
    import pybind11

    includes = (f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}")
    return _compile(build_cuda.CSRC / "cuda" / "module.cpp", "-fvisibility=hidden", *includes)


def host_object(source, sanitizer=None):
    """A `.cu` file, compiled for the host."""
    # Optimizing the code that UBSan makes would take longer than running it.
    level = "-O0" if sanitizer == "address" else "-O1"
    flags = [level, "-Wall", "-Wno-unknown-pragmas", "-ffp-contract=off", "-fno-strict-aliasing"]
    if sanitizer:
        flags += [SANITIZERS[sanitizer][0], "-fno-sanitize-recover=all", "-g1"]
    shim = ("-include", HOST / "cuda_on_host.h")
    return _compile(source, *flags, *_cuda_headers(), *shim, reads=[source])


def _scheduler():
    # A shadow stack would not survive the switches.
    return _compile(HOST / "scheduler.cpp", "-O2", "-fcf-protection=none", *_cuda_headers())


def host_extension(sanitizer=None):
    """The extension with its kernels on host threads."""
    objects = [host_object(source, sanitizer) for source in SOURCES]
    # torch has loaded the real runtime, whose functions would otherwise replace the scheduler's.
    flags = ("-Wl,-Bsymbolic", *(SANITIZERS[sanitizer][:1] if sanitizer else ()))
    return _gxx("_cuda.so", "-shared", *flags, _module_object(), _scheduler(), *objects)


@functools.cache
def nvcc_objects():
    """What `setup.py` gets: the object files, and the arguments that link them."""
    architectures = "" if LONG else "9.0+PTX"  # "" stands for the default list
    with _locked(BUILD / "nvcc"), mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST=architectures):
        return build_cuda.compile_objects(NVCC, BUILD / "nvcc")


def nvcc_extension():
    """The real extension."""
    objects, link_arguments = nvcc_objects()
    return _gxx("_cuda.so", "-shared", _module_object(), *objects, *link_arguments)


def load(path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
