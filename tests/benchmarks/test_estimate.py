"""The estimate counts what the schedule does, and its page is up to date."""

import re

import pytest
import torch

from benchmarks.estimate import measure, page, rates, steps, work
from benchmarks.estimate.rates import H100
from benchmarks.estimate.recording import Recorder
from benchmarks.estimate.steps import Step
from benchmarks.estimate.timeline import WAITING, estimate
from benchmarks.estimate.work import Work

pytest.importorskip("triton")

TOKENS, SIZE, VOCABULARY = 1024, 512, 8192


@pytest.mark.parametrize("offer", ["128x256", "vendor"])
@pytest.mark.parametrize(
    ("options", "matmuls"),
    [({}, 3.5), ({"cache_bytes": "auto"}, 3), ({"frozen": True}, 2)],
    ids=["half_cached", "auto", "frozen"],
)
def test_the_matmuls_are_those_of_the_closed_form(options, matmuls, offer):
    found = estimate(steps.record(Step(TOKENS, SIZE, VOCABULARY, **options), H100, offer), H100)
    assert found.flops == matmuls * 2 * TOKENS * SIZE * VOCABULARY
    assert found.counts["sync"] <= 2


def test_a_shortlist_multiplies_the_share_that_it_keeps():
    schedule = steps.record(Step(TOKENS, SIZE, 65_536, grad_noise=0.01), H100, "128x256", 0.1)
    matmuls = estimate(schedule, H100).flops / (2 * TOKENS * SIZE * 65_536)
    assert matmuls == pytest.approx(1 + 3 * 0.1, abs=0.02)


def test_logits_are_read_twice_and_written_once():
    found = steps.fastalign(Step(TOKENS, 0, VOCABULARY), H100)
    assert found.bytes == pytest.approx(3 * 2 * TOKENS * VOCABULARY, rel=0.01)
    assert (found.flops, found.counts["launch"], found.counts["sync"]) == (0, 2, 0)


def test_the_host_runs_ahead_until_it_syncs():
    long, view = Work("long", "launch", bytes=H100.bytes, kernels=1), Work("view", "view")
    alone = rates.LAUNCH + rates.KERNEL_START + 1
    assert estimate([long, view], H100).seconds == pytest.approx(alone, abs=1e-9)
    found = estimate([long, Work("read", "sync"), view, long], H100)
    assert found.seconds == pytest.approx(2 * alone + rates.SYNC + rates.VIEW, abs=1e-9)
    assert found.parts[WAITING] == pytest.approx(2 * rates.LAUNCH + rates.SYNC + rates.VIEW)


def test_what_it_does_not_know_is_an_error():
    with pytest.raises(LookupError, match="the kernel new_kernel"):
        work.of_launch("new_kernel", (1,), {})
    unwritten = torch.empty(4, 4, device="meta")
    with Recorder(), pytest.raises(LookupError, match=r"the operation aten\.tril"):
        unwritten.tril()
    with Recorder(), pytest.raises(LookupError, match="reads what a kernel wrote"):
        unwritten.sum().item()


def test_the_page_is_up_to_date():
    """To within 2%, since torch's versions differ by a few views."""
    written, number = page.PAGE.read_text("utf-8"), re.compile(r"\d[\d,]*\.?\d*")
    fresh = page.fill(written, page.tables())
    advice = "run `python -m benchmarks.estimate --write`"
    assert re.findall(r"[a-z]+", written) == re.findall(r"[a-z]+", fresh), advice
    old, new = ([float(x.replace(",", "")) for x in number.findall(t)] for t in (written, fresh))
    assert old == pytest.approx(new, rel=0.02), advice


def test_measured_times_stand_beside_the_estimates(capsys):
    measure.main(["--device", "cpu"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "999" in line]
    assert len(rows) == 6
    assert all(float(measured) > 0 and float(estimated) > 0 for _, measured, estimated, _ in rows)
