"""A program written against a release, and what it stored, keep working."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fastalign as fa
from tests.release import record

HERE = Path(__file__).parent


def recorded(name):
    """What each release recorded under `name`, by its commit."""
    return {x.parent.name: json.loads(x.read_text()) for x in sorted(HERE.glob(f"*/{name}.json"))}


SIGNATURES, RESULTS, MODEL_RESULTS = map(recorded, ("signatures", "results", "model_results"))
#: CHANGELOG.md gives the step for each.
NEW_DEFAULTS = {"share_prefixes": "'auto'", "detach_entropy": "None"}


def assert_holds(found, released, error):
    """A call may report more metrics than it did."""
    kept = {key: found.get(key) for key in released}
    assert kept == pytest.approx(released, rel=error, abs=error)


def breaks(released, now):
    """Why a call that suits the `released` parameters may not suit those of `now`."""
    by_position = [p for p in released if p[1].startswith(("POSITIONAL", "VAR_POSITIONAL"))]
    # A parameter that was required may have gained a default.
    now = [[*p[:2], None] if [*p[:2], None] in released else p for p in now]
    if now[: len(by_position)] != by_position:
        yield "the positional parameters changed"
    kept = [[*p[:2], NEW_DEFAULTS.get(p[0], p[2])] for p in released]
    yield from (f"{p} is gone or changed" for p in kept if p not in now)
    for name, kind, default in (p for p in now if p not in released):
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize("release", SIGNATURES)
def test_every_name_signature_and_default_holds(release):
    released, now = SIGNATURES[release], record.signatures()
    assert not set(released) - set(now)
    assert not [(name, why) for name, old in released.items() for why in breaks(old, now[name])]


@pytest.mark.parametrize(("release", "name"), [(x, y) for x in RESULTS for y in RESULTS[x]])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
def test_every_metric_key_and_value_holds(release, name, dtype, error):
    """float64 runs the plain objectives, and float32 the fused ones."""
    found = record.result(record.calls(HERE / release)[name], dtype)
    assert_holds(found, RESULTS[release][name], error)


@pytest.mark.parametrize("release", MODEL_RESULTS)
def test_the_integrations_results_hold(release):
    found = record.model_results()
    for name, released in MODEL_RESULTS[release].items():
        assert_holds(found[name], released, 2e-4)


@pytest.mark.parametrize("release", RESULTS)
@pytest.mark.parametrize("seen", range(len(record.BASELINE_BATCHES)))
def test_a_saved_moving_baseline_carries_on(release, seen):
    uninterrupted, resumed = fa.signals.MovingBaseline(0.9), fa.signals.MovingBaseline()
    resumed.load_state_dict(torch.load(HERE / release / "moving_baseline.pt")[seen])
    for index, rewards in enumerate(map(torch.tensor, record.BASELINE_BATCHES)):
        expected = uninterrupted(rewards)
        if index >= seen:
            torch.testing.assert_close(resumed(rewards), expected)
    assert resumed.state_dict() == {"decay": 0.9, "value": pytest.approx(2.4625)}


def test_the_check_command_keeps_its_flags_table_and_status(monkeypatch, capsys):
    def status(flags):
        monkeypatch.setattr(sys, "argv", ["fastalign", "check", *flags.split()])
        monkeypatch.delitem(sys.modules, "fastalign.__main__", raising=False)
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("fastalign", run_name="__main__")
        return stopped.value.code

    assert status("--backend torch --backend cpu --device cpu --device cpu") == 0
    lines = (line for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header == ["Backend", "Device", "Type", "Value error", "Gradient error", "Result"]
    assert {(row[0], row[5]) for row in rows} == {("torch", "ok"), ("cpu", "ok")}
    assert status("--backend triton --backend cuda --device cpu") == 1
