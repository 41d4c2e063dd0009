"""The benchmark's peers compute our loss, and one that does not is never timed."""

from dataclasses import replace

import pytest
import torch

from benchmarks import limits, race
from benchmarks.cases import DIVERGENCES, Case, make_inputs
from benchmarks.contenders import CONTENDERS, backend_of
from fastalign.backends import registry

DPO = Case("small", "dpo", 4, 8, 0.5, 16, 100, "float32")
CASES = [DPO, replace(DPO, loss="grpo"), replace(DPO, loss="logprobs"), replace(DPO, hidden=0)]


def fingerprint(name, case, scale=1, widened=False):
    contender, inputs = CONTENDERS[name], make_inputs(case, "cpu", widened)
    loss = contender.build(case, inputs, contender.settings.get("cpu", (None,))[0])()
    (loss * scale).backward()
    return race._fingerprint(loss, inputs)


@pytest.mark.parametrize("name", ["naive", "trl"])
@pytest.mark.parametrize("case", CASES, ids=["dpo", "grpo", "logprobs", "logits"])
def test_peers_agree(name, case):
    assert race._distance(fingerprint(name, case), fingerprint("fastalign", case)) < 1e-5


@pytest.mark.parametrize("name", ["naive-divergence", "trl-divergence"])
@pytest.mark.parametrize("kind", DIVERGENCES)
def test_peers_of_a_divergence_agree(name, kind):
    case = replace(DPO, loss=kind, live=1.0, teacher_hidden=24)
    assert race._distance(fingerprint(name, case), fingerprint("fastalign", case)) < 1e-5


def test_a_widened_peer_gets_the_same_values():
    case = replace(DPO, dtype="bfloat16", head="strided")
    assert [x.dtype for x in make_inputs(case, "cpu", True).leaves] == [torch.float32] * 2
    ours, theirs = fingerprint("fastalign", case), fingerprint("naive", case, widened=True)
    assert theirs[0] == pytest.approx(ours[0], rel=1e-5)
    assert race._distance(theirs, ours) < 2**-7


def test_only_peers_far_behind_another_peer_lose_their_turns():
    times = {"fastalign": 5, "naive": 30, "compiled": 10, "compiled-huge-pages": 7, "trl": 11}
    assert race._hopeless(times) == ["naive"]
    assert race._hopeless({name: time / 10 for name, time in times.items()}) == []


def test_a_wrong_gradient_with_the_right_loss_disagrees():
    distance = race._distance(fingerprint("naive", DPO, 1.05), fingerprint("fastalign", DPO))
    assert distance > max(race.AGREEMENT.values())


def test_a_race_reports_each_contender_or_its_error():
    results = race.race(DPO, ["fastalign", "naive", "flash-attn"], "cpu", rounds=2)
    assert [len(results[name]["samples"]) for name in ("fastalign", "naive")] == [3, 3]
    assert list(results["flash-attn"]) == ["error"]
    assert [results[name].get("backend") for name in ("fastalign", "naive")] == ["cpu", None]


@pytest.mark.parametrize("name", ["fastalign", "fastalign-shortlist", "fastalign-auto"])
def test_a_backend_that_cannot_run_is_an_error_and_no_fallback(name, monkeypatch):
    monkeypatch.setattr(registry.load("cpu"), "refusal", lambda _: "it is broken")
    with pytest.raises(RuntimeError, match="backend='cpu' cannot run here: it is broken"):
        fingerprint(name, DPO)
    assert backend_of(DPO, "cuda") == "triton"


@pytest.mark.parametrize(
    ("changes", "matmuls"),
    [({}, 4), ({"head": "frozen"}, 3), ({"length": 16}, 4.5), ({"loss": "grpo", "idle": 0.5}, 2)],
)
def test_the_limit_counts_the_schedules_matmuls(changes, matmuls):
    case = replace(DPO, **changes)
    assert limits.work_of(case)[0] == matmuls * 2 * case.live_tokens * 16 * 100
