"""Runs that each release's examples left unfinished at step 2 are upgraded, and resumed.

They share the first release's tiny model and data. `sharded.tar.xz` has those of two FSDP2 ranks.
"""

import importlib
import json
import shlex
import shutil
import tarfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from scripts import upgrade_run

from .runs import curve

RELEASES = Path(__file__).parents[1] / "release"
FIRST = RELEASES / "f131e67" / "examples"
RUNS = [f"1/{x}" for x in ("sft", "reward_lora", "dpo", "dpo_lora", "ppo", "is_reshape")]
RUNS += [f"2/{x}" for x in ("dpo", "grpo", "ppo", "is_reshape", "distill")]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIRST, tmp_path / "1")
    for path in RELEASES.glob("7ab8f64/*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / "2", filter="data")
    monkeypatch.syspath_prepend(tmp_path / "2")  # its reward function
    monkeypatch.chdir(tmp_path / "1")
    monkeypatch.setattr("toy_data.plot", lambda *_: None)
    return tmp_path


@pytest.fixture
def upgrade(stored, capsys):
    """Returns the script and the flags of the command that is printed."""

    def upgrade(name, *flags):
        files = {path: path.read_bytes() for path in stored.glob("[12]/**/*.*") if path.is_file()}
        upgrade_run.main([str(stored / name), str(stored / "new" / name), *flags])
        assert files == {path: path.read_bytes() for path in files}
        words = shlex.split(capsys.readouterr().out.splitlines()[-1])
        script = next((i for i, word in enumerate(words) if word.endswith(".py")), 0)
        return Path(words[script]).stem, words[script + 1 :]

    return upgrade


def resume(script, flags, weights, moments):
    """Before the first new step, the weights and the optimizer are those that were stored."""
    step, seen = transformers.Trainer.get_batch_samples, []

    def whole(x):
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def checked(trainer, *given):
        trained = {name: x for name, x in trainer.model.named_parameters() if x.requires_grad}
        assert trained.keys() == moments.keys()
        for name, parameter in {} if seen else trained.items():
            assert torch.equal(whole(parameter), weights[name])
            for key, value in moments[name].items():
                assert torch.equal(whole(trainer.optimizer.state[parameter][key]), value)
        seen.append((trainer.state.global_step, list(getattr(trainer, "replay", []))))
        return step(trainer, *given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Trainer, "get_batch_samples", checked)
        importlib.import_module(script).main(flags)
    return seen[0]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_whole(stored, upgrade, name):
    old, new = torch.load(stored / name / "checkpoint.pt"), stored / "new" / name
    # Format 1 lists the weights in the optimizer's order, for the same model.
    first = (
        old
        if "weights" in old
        else torch.load(FIRST / ("ppo" if "ppo" in name else "sft") / "checkpoint.pt")
    )
    weights = old.get("weights") or load_file(stored / name / "state-2/model.safetensors")
    state = (old.get("optimizer") or torch.load(stored / name / "state-2/optimizer.bin"))["state"]
    names = [key.removeprefix("network.") for key in first["weights"]]
    weights = {key.removeprefix("network."): x for key, x in weights.items()}

    step, replay = resume(*upgrade(name), weights, dict(zip(names, state.values(), strict=True)))
    updates = 2 if name[2:] in ("ppo", "is_reshape") else 1
    assert step == 2 * updates
    for key, renamed in ("loss", "loss"), ("lr", "learning_rate"):
        assert curve(new, renamed)[:2] == [row[key] for row in old["history"] if key in row]
    assert curve(new, "step")[-1] == 5 * updates
    groups = old["kept"][0]["groups"] if old["kept"][0] else []
    assert len(replay) == sum(map(len, groups))
    for row, kept in zip(replay, (row for group in groups for row in group), strict=True):
        assert kept.items() <= row.items()


def test_a_reward_model_that_began_as_a_language_model_s_adapter(stored, upgrade):
    rank = json.loads(Path("reward_lora/options.json").read_text())["lora"]
    lora = peft.LoraConfig(r=rank, task_type="CAUSAL_LM", target_modules="all-linear")
    model = transformers.AutoModelForCausalLM.from_pretrained(stored / "1/model")
    peft.get_peft_model(model, lora).save_pretrained("adapter")
    old = torch.load("reward_lora/checkpoint.pt")
    weights = {key.removeprefix("network."): x for key, x in old["weights"].items()}
    moments = dict(zip(weights, old["optimizer"]["state"].values(), strict=True))
    assert resume(*upgrade("1/reward_lora", "--model", "adapter"), weights, moments)[0] == 2


def test_reference_sums_are_computed_again_and_scores_kept(stored, upgrade):
    _, flags = upgrade("2/dpo")
    old, new = (
        map(json.loads, (stored / x / "pairs.jsonl").read_text().splitlines())
        for x in ("2/dpo", "new/2/dpo")
    )
    assert list(new) == [{key: row[key] for key in row if "ref_" not in key} for row in old]
    assert {"--precompute_ref_log_probs", str(stored / "new/2/dpo/pairs.jsonl")} <= set(flags)


def test_a_top_k_is_kept_only_for_its_own_tokens(stored, upgrade):
    script, flags = upgrade("2/distill")
    flags[flags.index("--teacher_model_name_or_path") + 1] = "gone"
    importlib.import_module(script).main(flags)
    # The student began as the teacher, so another row's top K would show.
    assert curve(stored / "new/2/distill", "eval_divergence")[-1] < 1e-3
    assert curve(stored / "new/2/distill", "eval_nll_loss") == pytest.approx([4.6] * 2, abs=0.1)

    shutil.rmtree(stored / "new")
    Path("other.jsonl").write_text(Path("data.jsonl").read_text().replace("+", " + "))
    script, flags = upgrade("2/distill", "--data", "other.jsonl")
    assert not (stored / "new/2/distill/top_k.pt").exists()
    importlib.import_module(script).main(flags)
    assert (stored / "new/2/distill/top_k.pt").exists()


def test_runs_that_have_finished_or_not_begun(stored, upgrade):
    shutil.copytree("model", "sft/model")
    Path("sft/state-2-keep").mkdir()
    assert upgrade("1/sft")[1][-1] == str(stored / "new/1/sft/model")
    assert (stored / "new/1/sft/state-2-keep").exists()
    assert len(curve(stored / "new/1/sft", "loss")) == 3

    Path("dpo_lora/checkpoint.pt").unlink()
    script, flags = upgrade("1/dpo_lora")
    importlib.import_module(script).main(flags)
    assert curve(stored / "new/1/dpo_lora/again", "eval_loss")[0] == pytest.approx(0.693, abs=1e-3)


def test_a_failure_leaves_nothing_behind(stored):
    Path("sft/checkpoint.pt").write_bytes(b"damaged")
    for new, cause in ("dpo", "in use"), ("sft/inside", "in use"), ("../new/sft", "Cannot upgrade"):
        with pytest.raises(SystemExit, match=cause):
            upgrade_run.main(["sft", new])
    assert list((stored / "new").iterdir()) == []
