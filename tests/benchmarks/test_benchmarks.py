"""Contenders compute the case's loss, and the GPU check gives its tables whatever fails."""

import fcntl
import json
import math
import os
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import gpu_check, publish, race, trials, worker
from benchmarks.cases import GROUPS, Case
from benchmarks.trials import Trial
from benchmarks.worker import Failure, Worker
from fastalign.backends import registry
from tests.budget import LONG

DPO = Case("small", "dpo", 4, 8, 0.5, 16, 100, "float32")


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    """A worker's settings would outlive the test."""
    monkeypatch.setattr(trials, "_set_up", lambda _: None)
    monkeypatch.setattr(trials, "_release", trials._held.clear)


@pytest.mark.parametrize(("name", "setting"), [("fastalign", None), ("naive", None), ("trl", 64)])
@pytest.mark.parametrize("case", GROUPS["cuda"]["main"], ids=lambda case: case.name)
def test_contenders_give_the_exact_gradient(case, name, setting):
    found = trials.examine(Trial(replace(case.shrunk(), dtype="float32"), "cpu", name, setting))
    if (name, case.name) == ("trl", "distill-logits"):
        assert found == {"lacks": "no such call"}
    else:
        assert 0 <= max(found["errors"]) < 1e-4


def test_a_backend_that_cannot_run_is_an_error_and_no_fallback(monkeypatch):
    monkeypatch.setattr(registry.load("cpu"), "refusal", lambda _: "it is broken")
    with pytest.raises(RuntimeError, match="backend='cpu' cannot run here: it is broken"):
        trials.examine(Trial(DPO, "cpu", "fastalign", None))


def test_a_failure_costs_only_its_own_row(monkeypatch):
    def call(_, patience, function, trial, *arguments):
        if function not in (trials.examine, trials.sample):
            raise Failure("left out")
        if trial.name == "trl":
            raise Failure("it hung", fatal=True)
        found = function(trial, *arguments)
        return {**found, "errors": [math.nan]} if trial.name == "naive" else found

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(race, "_ENOUGH_SECONDS", math.inf)
    results = {}
    list(race.Race([DPO], ["trl", "naive", "fastalign"], "cpu").run(results, rounds=2))
    rows = results["cases"]["small"]["rows"]
    assert rows["trl"] == {"failure": "it hung"}
    assert rows["naive"] == {"failure": "its gradient is off by nan%"}
    assert len(rows["fastalign"]["samples"]) == 3


def test_a_crash_or_a_hang_costs_a_worker_only_its_process():
    with Worker(math.inf) as one:
        with pytest.raises(Failure, match="ValueError"):
            one.call(600, int, "x")
        with pytest.raises(Failure, match="died"):
            one.call(600, os._exit, 1)
        with pytest.raises(Failure, match="no answer"):
            one.call(0.1, time.sleep, 600)


def test_a_rehearsal_ends_in_its_tables_and_is_not_published(tmp_path, monkeypatch, capsys):
    if not LONG:  # Each worker would import torch and Transformers anew.
        monkeypatch.setattr(Worker, "call", lambda _, __, function, *given: function(*given))
    monkeypatch.chdir(tmp_path)
    Path("gpu-report.md").write_text("earlier")
    arguments = "--device cpu --only table step --cases dpo --contenders fastalign --rounds 1"
    assert gpu_check.main(arguments.split()) == 0
    assert Path("gpu-report.md").read_text() == "earlier"
    for text in (capsys.readouterr().out, Path("gpu-report-2.md").read_text()):
        assert re.search(r"\| dpo +\| fastalign +\| [\d.]+ m?s", text)
        assert "| `patch(trainer)`" in text
        assert "| 8 replies of 64" in text
    stock, *patched = json.loads(Path("gpu-report-2.json").read_text())["steps"]["DPO"].values()
    for run in patched:
        assert run["grad_norm"] == pytest.approx(stock["grad_norm"], rel=0.02)
    with pytest.raises(SystemExit):
        publish.main(["gpu-report-2.json"])


def test_tests_that_run_out_of_time_leave_the_table_its_own(tmp_path, monkeypatch):
    commands = {}

    def run(title, arguments, deadline):
        commands[title] = arguments, deadline
        return gpu_check.Step(title, "out of time", 1, "first" + "x" * 10**6 + "last")

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(gpu_check.Race, "compile", lambda *_: None)
    monkeypatch.setattr(gpu_check, "_table", lambda *_: [gpu_check.Step("Table", "ok", 1)])
    output = tmp_path / "report.md"
    arguments = ["--device", "cpu", "--only", "tests", "table", "--output", str(output)]
    assert gpu_check.main(arguments) == 1
    assert max(deadline for _, deadline in commands.values()) < time.monotonic() + 9 * 60 - 120
    report = output.read_text()
    assert "| Table" in report
    assert report.count("first") == report.count("last") == len(commands)
    assert len(report) < 65_536, "the limit of a GitHub issue"
    paths = [x for each in gpu_check.TESTS.values() for x in each if x.startswith("tests/")]
    assert all((worker.ROOT / path).exists() for path in paths)


def test_a_step_that_hangs_is_stopped_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 0.1)
    lock = tmp_path / "lock"
    hang = (
        "import fcntl, os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
        f"held = open({str(lock)!r}, 'w'); fcntl.flock(held, fcntl.LOCK_EX); "
        "os.fork(); time.sleep(600)"
    )
    assert gpu_check.run("", ["-c", hang], time.monotonic() + 1).verdict == "out of time"
    with lock.open("w") as free:
        fcntl.flock(free, fcntl.LOCK_EX)  # waits for as long as either process lives


@pytest.mark.parametrize("folder", ["benchmarks", "examples"])
def test_scripts_do_not_import_the_tests(folder):
    imports = re.compile(r"""(^\s*(from|import) |import(_module|__)\(f?["'])tests\b""", re.M)
    paths = list((worker.ROOT / folder).rglob("*.py"))
    assert paths
    assert [path for path in paths if imports.search(path.read_text())] == []
