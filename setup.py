"""Builds the native backends. One that cannot be built is left out, and the rest still installs."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
import build_cpu
import build_cuda

# For a wheel that is handed to others. A failed build is then an error, and the kernels take OpenMP
# from torch, which loads its own for the whole process. Linking ours would make auditwheel copy it
# into the wheel, and that second pool of threads would compete with torch's for the cores.
MANYLINUX = os.environ.get("FASTALIGN_MANYLINUX") == "1"


def pybind11_headers() -> str:
    """pybind11's own or, for an offline build that lacks it, the copy that torch ships."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    return str(Path(spec.origin).parent / "include") if spec and spec.origin else "."


def extension(name: str, standard: str) -> Extension:
    """A module that uses no torch headers, and so runs beside every torch version."""
    sources = [path for part in ("common", name) for path in Path("csrc", part).glob("*")]
    return Extension(
        f"fastalign.backends._{name}",
        [f"csrc/{name}/module.cpp"],
        include_dirs=["csrc", pybind11_headers()],
        depends=sorted(map(str, sources)),
        extra_compile_args=[f"-std={standard}", "-O2", "-g0", "-fvisibility=hidden"],
        language="c++",
        optional=not MANYLINUX,
    )


class BuildKernels(build_ext):
    """Compiles an extension's kernels, then lets setuptools add its bindings and link."""

    def build_extension(self, ext: Extension) -> None:
        build_dir = Path(self.build_temp, ext.name)
        try:
            if ext.name.endswith("_cpu"):
                compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
                built = build_cpu.compile_objects(shlex.split(compiler), build_dir)
                ext.extra_objects, defines, openmp = built
                if MANYLINUX and not openmp:
                    raise CompileError(
                        f"{compiler} has no OpenMP, so the wheel would use one thread"
                    )
                ext.extra_link_args = [] if MANYLINUX else openmp
                ext.extra_compile_args += [*defines, "-ffp-contract=off"]
            else:
                built = build_cuda.compile_objects(NVCC, build_dir)
                ext.extra_objects, ext.extra_link_args = built
        except (build_cpu.BuildError, build_cuda.BuildError) as error:
            raise CompileError(str(error)) from error
        ext.depends += ext.extra_objects
        super().build_extension(ext)


NVCC = build_cuda.find_nvcc()
EXTENSIONS = [extension("cpu", "c++20"), *([extension("cuda", "c++17")] if NVCC else [])]

setup(ext_modules=EXTENSIONS, cmdclass={"build_ext": BuildKernels})
