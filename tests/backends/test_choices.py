"""How a way is chosen and remembered. A scripted clock stands in for the card's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fastalign.backends import choices, gpu

CARD, JOB, WAYS = torch.device("cpu"), {"card": "A", "triton": "3.8"}, ["wide", "narrow", "vendor"]


class Card:
    def __init__(self):
        self.times, self.prepared = {"wide": 3.0, "narrow": 2.0, "vendor": 2.5}, []

    def prepare(self, name):
        self.prepared.append(name)
        if isinstance(self.times[name], Exception):
            raise self.times[name]
        return lambda: self.times[name]

    def start(self, job=JOB):
        """What a new process chooses, and whether it timed anything."""
        self.prepared.clear()
        return choices.Choice(job, WAYS).get(CARD, self.prepare), bool(self.prepared)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def card(folder, monkeypatch):
    monkeypatch.setattr(gpu, "seconds", lambda device, step: step())
    return Card()


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def test_the_fastest_is_timed_once_for_each_job(card):
    assert card.start() == ("narrow", True)
    card.times["vendor"] = 1.0
    assert card.start() == ("narrow", False)
    assert card.start({**JOB, "triton": "3.9"}) == ("vendor", True)
    assert card.start({**JOB, "card": "B"}) == ("vendor", True)
    assert card.start() == ("narrow", False)


def test_a_tie_goes_to_the_fixed_way(card):
    card.times["wide"] = 2.01
    assert card.start() == ("wide", True)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"job": {"ca',
        b"\xff\x00\xfe",
        b"[1]",
        b"null",
        json.dumps({"job": JOB, "choice": "gone"}).encode(),
        json.dumps({"job": JOB, "choice": ["vendor"]}).encode(),
        json.dumps({"job": {"card": "B"}, "choice": "vendor"}).encode(),
    ],
)
def test_a_corrupt_or_stale_record_costs_one_timing(card, folder, content):
    card.start()
    (record,) = folder.iterdir()
    record.write_bytes(content)
    assert [card.start(), card.start()] == [("narrow", True), ("narrow", False)]


def test_a_record_that_cannot_be_written_costs_a_timing_for_each_process(card, folder):
    folder.write_text("a file in the folder's place stops even root")
    choice = choices.Choice(JOB, WAYS)
    assert choice.get(CARD, card.prepare) == "narrow"
    card.times["vendor"] = 1.0
    assert choice.get(CARD, card.prepare) == "narrow"
    assert card.start() == ("vendor", True)


def test_ranks_may_start_at_once(card, folder):
    together = threading.Barrier(4)

    def rank(_):
        def prepare(name):
            together.wait(10)
            return card.prepare(name)

        return choices.Choice(JOB, WAYS).get(CARD, prepare)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rank, range(4))) == {"narrow"}
    assert len(list(folder.iterdir())) == 1
    assert card.start() == ("narrow", False)


def test_nothing_is_timed_during_capture_and_the_answer_then_stands(card, folder):
    choice = choices.Choice(JOB, WAYS)
    with mock.patch.object(gpu, "is_capturing", return_value=True):
        assert choice.get(CARD, card.prepare) == "wide"
    assert choice.get(CARD, card.prepare) == "wide"
    assert (card.prepared, folder.exists()) == ([], False)


def test_tracing_settles_nothing(card):
    choice = choices.Choice(JOB, WAYS)
    with FakeTensorMode():
        assert (choice.get(CARD, card.prepare), card.prepared) == ("wide", [])
    assert choice.get(CARD, card.prepare) == "narrow"


def test_deterministic_mode_takes_the_fixed_way_or_says_that_it_came_too_late(card, deterministic):
    earlier = choices.Choice(JOB, WAYS)
    earlier.get(CARD, card.prepare)
    deterministic()
    assert card.start() == ("wide", False)
    with pytest.warns(UserWarning, match="Turn them on before the first loss"):
        assert earlier.get(CARD, card.prepare) == "narrow"


def test_a_way_that_fails_drops_out(card):
    card.times["narrow"] = RuntimeError("out of shared memory")
    with pytest.warns(UserWarning, match="narrow kernels.*shared memory"):
        assert card.start() == ("vendor", True)
    card.times = dict.fromkeys(WAYS, RuntimeError("no ptxas"))
    with pytest.raises(RuntimeError, match="no ptxas"):
        card.start({"card": "B"})


def test_a_full_card_gets_the_fixed_way_and_no_record(card, folder):
    card.times["vendor"] = torch.OutOfMemoryError()
    assert (card.start(), folder.exists()) == (("wide", True), False)


def test_pins(monkeypatch):
    def pinned(value):
        monkeypatch.setenv(choices.PIN, value)
        return choices.pinned(WAYS, lambda: [*WAYS, "deep"])

    assert [pinned(x) for x in ("", "vendor", "fixed")] == [None, "vendor", "wide"]
    with pytest.warns(UserWarning, match="does not suit this head"):
        assert pinned("deep") == "wide"
    with pytest.raises(ValueError, match=r"'vendr'.*deep, fixed, narrow, vendor, wide"):
        pinned("vendr")
