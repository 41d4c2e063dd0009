"""`make test-installs`: installs the last commit in each way, and runs the README's first snippet.

Everything happens in a new environment outside the checkout. `--python` and `--torch` choose the
versions, for example the oldest that pyproject.toml claims.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SNIPPET = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
PROBE = f"""
import importlib.util, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec({SNIPPET!r})
    exec({SNIPPET!r})
from fastalign.backends.registry import select
print(select("auto", torch.device("cpu"), torch.float32).name)
print(importlib.util.find_spec("fastalign.backends._cuda") is not None)
print(sum("fastalign" in str(warning.message) for warning in caught))
"""


def check_installs(folder, python, torch):
    def run(*command, **variables):
        environment = {**os.environ, "PYTHONPATH": "", **variables}
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run(python, "-m", "venv", "venv")
    python = folder / "venv/bin/python"
    pip = (python, "-m", "pip", "--quiet")
    run(*pip, "install", torch, "build")
    run("git", "clone", "--quiet", ROOT, "clone")
    run(python, "-m", "build", "--outdir", "dist", "clone")  # the wheel is made from the sdist
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")

    no_nvcc = {"CUDA_HOME": str(folder)}
    ways = {
        "wheel": (wheel, {}, "cpu"),
        "sdist, without nvcc": (sdist, no_nvcc, "cpu"),
        "git URL, without nvcc": (f"git+{ROOT.as_uri()}", no_nvcc, "cpu"),
        "sdist, without a compiler": (sdist, {**no_nvcc, "CC": "false", "CXX": "false"}, "torch"),
    }
    for name, (source, variables, expected) in ways.items():
        run(*pip, "install", "--no-cache-dir", source, **variables)
        backend, has_cuda, warnings = run(python, "-c", PROBE).split()[-3:]
        print(f"{name}: {backend} backend, CUDA extension {has_cuda}, {warnings} warnings")
        assert (backend, warnings) == (expected, "1" if expected == "torch" else "0")
        assert not variables or has_cuda == "False"
        run(*pip, "uninstall", "--yes", "fastalign")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", default="torch", help="a requirement, such as torch==2.8.0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check_installs(Path(temporary), options.python, options.torch)
