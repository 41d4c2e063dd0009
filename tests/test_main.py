"""`python -m fastalign check`."""

import subprocess
import sys

import pytest
import torch

from fastalign.__main__ import main
from fastalign.backends import registry
from tests.backends.faulty import DoesNotCompile, LosesLastColumn


def rows(report):
    lines = [line for line in report.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def check_cpu_backend(backend, monkeypatch, capsys):
    monkeypatch.setattr(registry, "load", lambda _: backend)
    status = main(["check", "--backend", "cpu"])
    return status, capsys.readouterr().out


def test_the_command_lists_every_backend():
    report = subprocess.check_output([sys.executable, "-m", "fastalign", "check"], text=True)
    assert f"torch {torch.__version__}" in report
    assert {row[0] for row in rows(report)} == set(registry.NAMES)
    for name, _, _, value_error, gradient_error, verdict in rows(report):
        if verdict == "ok":
            assert 0 < float(value_error) < 1e-4
            assert 0 < float(gradient_error) < 2**-7
        else:
            assert verdict == "cannot run"
            assert f"\n- {name}" in report


def test_a_wrong_result_fails_and_is_named(monkeypatch, capsys):
    status, report = check_cpu_backend(LosesLastColumn("cpu"), monkeypatch, capsys)
    assert status == 1
    assert [row[4:] for row in rows(report)] == [["nan", "FAILED"]] * 3
    assert "- cpu, cpu, float16: the error of the logits' gradient is nan" in report


def test_an_exception_is_reported_and_the_rest_is_still_checked(monkeypatch, capsys):
    status, report = check_cpu_backend(DoesNotCompile("cpu"), monkeypatch, capsys)
    assert status == 1
    assert all(float(row[3]) < 1e-4 and row[5] == "FAILED" for row in rows(report))
    assert "its logits kernels raised RuntimeError: at 12:4:" in report
    assert "ValueError: no such instruction" in report


def test_a_named_backend_must_run(monkeypatch, capsys):
    status, report = check_cpu_backend("its extension was not built", monkeypatch, capsys)
    assert status == 1
    assert report.endswith("- cpu: its extension was not built\n")


@pytest.mark.parametrize("device", ["cuda:99", "abacus", "meta"])
def test_a_bad_device_is_a_usage_error(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", device])
    assert repr(device) in capsys.readouterr().err
