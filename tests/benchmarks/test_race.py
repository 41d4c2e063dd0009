"""The benchmark's peers compute our loss, and one that does not is never timed."""

from dataclasses import replace

import pytest

from benchmarks import limits, race
from benchmarks.cases import Case, make_inputs
from benchmarks.contenders import CONTENDERS

DPO = Case("small", "dpo", 4, 8, 0.5, 16, 100, "float32")
CASES = [DPO, replace(DPO, loss="grpo"), replace(DPO, loss="logprobs"), replace(DPO, hidden=0)]


def fingerprint(name, case, scale=1):
    contender, inputs = CONTENDERS[name], make_inputs(case, "cpu")
    loss = contender.build(case, inputs, contender.settings.get("cpu", (None,))[0])()
    (loss * scale).backward()
    return race._fingerprint(loss, inputs)


@pytest.mark.parametrize("name", ["naive", "trl"])
@pytest.mark.parametrize("case", CASES, ids=["dpo", "grpo", "logprobs", "logits"])
def test_peers_agree(name, case):
    assert race._distance(fingerprint(name, case), fingerprint("fastalign", case)) < 1e-5


def test_a_wrong_gradient_with_the_right_loss_disagrees():
    distance = race._distance(fingerprint("naive", DPO, 1.05), fingerprint("fastalign", DPO))
    assert distance > max(race.AGREEMENT.values())


def test_a_race_reports_each_contender_or_its_error():
    results = race.race(DPO, ["fastalign", "naive", "flash-attn"], "cpu", rounds=2)
    assert [len(results[name]["samples"]) for name in ("fastalign", "naive")] == [2, 2]
    assert list(results["flash-attn"]) == ["error"]


@pytest.mark.parametrize(
    ("changes", "matmuls"),
    [({}, 4), ({"head": "frozen"}, 3), ({"length": 16}, 4.5), ({"loss": "grpo", "idle": 0.5}, 2)],
)
def test_the_limit_counts_the_schedules_matmuls(changes, matmuls):
    case = replace(DPO, **changes)
    assert limits.work_of(case)[0] == matmuls * 2 * case.live_tokens * 16 * 100
