"""Builds, tests and times fastalign on this machine's GPU, and writes one report.

It uses the installed torch, needs no network, and stops whatever would outlast nine minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import meters, shared_prefixes, tables, trainer_step, worker
from benchmarks.cases import GROUPS
from benchmarks.contenders import CONTENDERS, is_ours
from benchmarks.race import ROUNDS, Race
from benchmarks.tables import Results

PARTS = ("build", "tests", "table", "step")

_MINUTES = 9
# Building and compiling may take this share of the time, or twice as much if no tests follow.
_BUILD_SHARE = 0.3
# The tests must leave these shares to the parts that follow them.
_RESERVED = {"table": 0.28, "step": 0.18}
_GRACE_SECONDS = 5
# Of each step's output, so that the report fits the 65,536 characters of a GitHub issue
_LOG_CHARACTERS = 6000

#: pytest's arguments for each step of tests. The steps run side by side.
TESTS = {
    # Triton compiles for each of the suite's random heads, so it gets only a few.
    "Suite": ("tests/suite", "--examples=6"),
    "Kernels": (
        "tests/backends/triton/test_kernels.py",
        "tests/backends/cuda/test_kernels.py",
        "tests/backends/test_divergence_kernels.py",
    ),
    "Real heads": ("tests/gpu/test_heads.py",),
    "Streams, graphs and real sizes": ("tests/gpu", "--ignore=tests/gpu/test_heads.py"),
}
# Without a GPU these take the interpreter or a compiler, and minutes.
_NOT_REHEARSED = ("Kernels",)
_CASES = {case.name: case for case in GROUPS["cuda"]["main"]}

_running: set[subprocess.Popen[bytes]] = set()


class Step(NamedTuple):
    """The verdicts "FAILED" and "out of time" fail the check."""

    title: str
    verdict: str
    seconds: float
    output: str = ""


def run(title: str, arguments: list[str], deadline: float, **environment: str) -> Step:
    """Runs Python with `arguments` until it ends or `time.monotonic()` reaches `deadline`."""
    if (start := time.monotonic()) >= deadline:
        return Step(title, "out of time", 0)
    with tempfile.TemporaryFile() as log:
        process = worker.start(arguments, environment, stdout=log, stderr=log)
        _running.add(process)
        try:
            verdict = "FAILED" if process.wait(deadline - start) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
            # When it is interrupted, pytest still says what has passed and what has failed.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_SECONDS)
        worker.stop(process)
        _running.discard(process)
        log.seek(0)
        output = f"$ python {shlex.join(arguments)}\n{log.read().decode(errors='replace').strip()}"
        return Step(title, verdict, time.monotonic() - start, output)


def _build(device: str, deadline: float) -> Step:
    """For this GPU alone, which spares nvcc most of its work."""
    only = {}
    if device == "cuda":
        only["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    return run("Build", ["setup.py", "build_ext", "--inplace"], deadline, **only)


def _tests(device: str, deadline: float) -> Iterator[Step]:
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--continue-on-collection-errors"]
    pytest.append("--device=cuda" if device == "cuda" else "--target=torch")
    together = {"Backends": ["-m", "fastalign", "check"]}
    for title, paths in TESTS.items():
        if device == "cuda" or title not in _NOT_REHEARSED:
            together[title] = [*pytest, *paths]
    if device == "cuda" and importlib.util.find_spec("xdist"):
        # Most of the suite's time goes to compiling. The other steps need 20 GiB beside it.
        fitting = ((torch.cuda.get_device_properties(0).total_memory >> 30) - 20) // 5
        if (count := min(len(os.sched_getaffinity(0)), fitting, 12)) > 1:
            together["Suite"] += ["-n", str(count), "--dist=worksteal"]
    pool = ThreadPoolExecutor(len(together))
    return pool.map(run, together, together.values(), itertools.repeat(deadline))


def _table(race: Race, results: Results, rounds: int) -> Iterator[Step]:
    """Only a failure of fastalign's own fails the check."""
    start = time.monotonic()
    for name in race.run(results, rounds):
        yield Step("Table", f"running, past {name}", time.monotonic() - start)
    race.close()
    rows = (row for entry in results["cases"].values() for row in entry["rows"].items())
    failed = any(is_ours(name) and "failure" in row for name, row in rows)
    yield Step("Table", "FAILED" if failed else "ok", time.monotonic() - start)


def _whole_step(device: str, results: Results, deadline: float) -> Step:
    """Shared prefixes on generated trees, then TRL's trainer."""
    start = time.monotonic()
    found: list[tuple[str, Results]] = []
    if importlib.util.find_spec("transformers") is None:
        return Step("Whole steps", "skipped: transformers is not installed", 0)
    # With several GPUs in sight, a Trainer would spread the batch over them.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with worker.Worker(deadline, {"CUDA_VISIBLE_DEVICES": first, "HF_HUB_OFFLINE": "1"}) as process:

        def each(measure: Callable[..., Results], names: Iterable[str]) -> Results:
            runs = {}
            for name in names:
                try:
                    runs[name] = process.call(120, measure, name, device)
                except worker.Failure as failure:
                    runs[name] = {"failure": str(failure)}
            found.extend(runs.items())
            return runs

        trees = functools.partial(shared_prefixes.measure_tree, rehearsal=device == "cpu")
        results["trees"] = each(trees, shared_prefixes.TREES)
        for task, settings in trainer_step.generated_settings(device).items():
            measure = functools.partial(trainer_step.measure_generated, task)
            results.setdefault("steps", {})[task] = each(measure, settings)
    failed = any("failure" in run and "liger" not in name for name, run in found)
    return Step("Whole steps", "FAILED" if failed else "ok", time.monotonic() - start)


def _steps(options: argparse.Namespace, results: Results) -> Iterator[Step]:
    device, parts, seconds = options.device, options.only, 60 * options.minutes
    start = time.monotonic()
    end, built = start + seconds, start + seconds * _BUILD_SHARE * (1 if "tests" in parts else 2)
    cases = [_CASES[x] if device == "cuda" else _CASES[x].shrunk() for x in options.cases]
    with Race(cases, options.contenders, device, end) as race:
        builds = {"build", "tests"} & set(parts)
        build = ThreadPoolExecutor().submit(_build, device, built) if builds else None
        if "table" in parts:
            race.compile(built)
            yield Step("Compile", "ok", time.monotonic() - start)
        if build:
            yield build.result()
        if "tests" in parts:
            reserved = seconds * sum(share for x, share in _RESERVED.items() if x in parts)
            yield from _tests(device, end - reserved - _GRACE_SECONDS)
        if "table" in parts:
            yield from _table(race, results, options.rounds)
    if "step" in parts:
        yield _whole_step(device, results, end)


def summary(steps: Sequence[Step], results: Results) -> str:
    """The verdicts and the figures."""
    verdicts = ([step.title, step.verdict, f"{step.seconds:.0f} s"] for step in steps)
    return f"{tables.table(['Step', 'Result', 'Time'], verdicts)}\n\n{tables.everything(results)}"


def report(steps: Sequence[Step], results: Results) -> str:
    """The summary, and then what each step printed."""
    parts = ["# fastalign's GPU check", summary(steps, results)]
    for step in (step for step in steps if step.output):
        log, half = step.output, _LOG_CHARACTERS // 2
        if (extra := len(log) - _LOG_CHARACTERS) > 0:
            log = f"{log[:half]}\n[{extra:,} characters are left out]\n{log[-half:]}"
        parts += [f"## {step.title}", f"````\n{log}\n````"]
    return "\n\n".join(parts) + "\n"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="tests also builds")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="timed turns of each contender")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses at tiny sizes"
    )
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="the time for all steps")
    parser.add_argument(
        "--output", type=Path, help="a new .md file (default: gpu-report.md); JSON goes beside it"
    )
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; --device cpu rehearses without one")
    if not 0 < options.minutes < float("inf") or options.rounds < 1:
        parser.error("--minutes and --rounds must be positive")

    def is_taken(path: Path) -> bool:
        return path.exists() or path.with_suffix(".json").exists()

    names = (Path(f"gpu-report{f'-{n}' if n > 1 else ''}.md") for n in itertools.count(1))
    options.output = options.output or next(itertools.filterfalse(is_taken, names))
    if options.output.suffix != ".md" or is_taken(options.output):
        parser.error(f"--output must be a new .md file with no .json beside it: {options.output}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    options = _parse(arguments)
    output, results = options.output, meters.machine(options.device)
    output.parent.mkdir(parents=True, exist_ok=True)
    results["rehearsal"] = options.device == "cpu"
    steps: dict[str, Step] = {}
    try:
        for step in _steps(options, results):
            steps[step.title] = step
            print(f"{step.title}: {step.verdict} ({step.seconds:.0f} s)", flush=True)
            output.write_text(report([*steps.values()], results), encoding="utf-8")
            output.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    finally:  # Ctrl-C does not reach their process groups
        for process in list(_running):
            worker.stop(process)
    print(f"\nThe report is {output}.\n\n{summary([*steps.values()], results)}")
    return int(any(step.verdict in ("FAILED", "out of time") for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
