"""`make test-installs`: installs the last commit in each way, and runs the README's first snippet.

The wheel, which is that of `make dist`, also trains examples/simple_dpo.py.
Everything happens in a new environment outside the checkout. `--python` and `--torch` choose the
versions, for example the oldest that pyproject.toml claims.
"""

import argparse
import os
import re
import shutil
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
# The script trains, and then three threads each do a share of one of our kernels.
TRAINING = """
import os, pathlib, runpy, torch
import fastalign as fa
from fastalign.backends import registry

assert "site-packages" in fa.__file__
assert runpy.run_path("simple_dpo.py")["loss"] < 0.3
assert registry.select("auto", torch.device("cpu"), torch.float32).name == "cpu"

def ticks():
    stats = pathlib.Path("/proc/self/task").glob("*/stat")
    return {path: int(path.read_text().rpartition(")")[2].split()[11]) for path in stats}

torch.set_num_threads(3)
hidden, head, before = torch.randn(2048, 1024), torch.randn(32768, 1024), ticks()
fa.token_logprobs(fa.LazyLogits(hidden, head), torch.arange(2048), backend="cpu")
spent = sorted(now - before.get(path, 0) for path, now in ticks().items())
assert spent[-3] > sum(spent) / 8, spent
pools = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
assert len(pools) == 1, pools
print(f"wheel: it trains, and three threads took {spent[-3:]} ticks")
"""


def check_installs(folder, python, torch):
    def run(*command, **variables):
        environment = {**os.environ, "PYTHONPATH": "", **variables}
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run(python, "-m", "venv", "venv")
    python = folder / "venv/bin/python"
    pip = (python, "-m", "pip", "--quiet")
    run(*pip, "install", torch, "transformers", "auditwheel", "build", "patchelf", "twine")
    run("git", "clone", "--quiet", ROOT, "clone")
    run(python, "clone/scripts/dist.py")
    (wheel,), (sdist,) = folder.glob("clone/dist/*manylinux*.whl"), folder.glob("clone/dist/*.gz")
    shutil.copy(folder / "clone/examples/simple_dpo.py", folder)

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
        if name == "wheel":
            print(run(python, "-c", TRAINING), end="")
        run(*pip, "uninstall", "--yes", "fastalign")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", default="torch", help="a requirement, such as torch==2.8.0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check_installs(Path(temporary), options.python, options.torch)
