"""What the examples of f131e67 wrote, as tests/release/f131e67/make_runs.py made it."""

import json
import shutil
from pathlib import Path

import pytest

from plumbing.options import Options
from plumbing.run import Run

from .runs import PAIRS, assert_same_metrics, curve, main, small_run, stopping_at, write_rows

RELEASED = Path(__file__).parents[1] / "release" / "f131e67" / "examples"
CURVES = json.loads((RELEASED / "curves.json").read_text())
FLAGS = json.loads((RELEASED / "flags.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "plot", lambda self: None)
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return tmp_path / "released"


@pytest.mark.parametrize("name", CURVES)
def test_a_run_resumes_to_that_release_s_own_curve(folder, name, capsys):
    main(name.removesuffix("_lora"), "--resume", name)
    assert_same_metrics(folder / name, CURVES[name])
    assert "warning" not in capsys.readouterr().err


def test_it_can_be_interrupted_again(folder):
    with stopping_at(5), pytest.raises(KeyboardInterrupt):
        main("ppo", "--resume", "ppo")
    assert (folder / "ppo" / "state-4").exists()
    main("ppo", "--resume", "ppo")
    assert_same_metrics(folder / "ppo", CURVES["ppo"])


def test_its_pairs_are_read_with_their_reference(folder, monkeypatch):
    monkeypatch.setattr("plumbing.models.Policy.reference", lambda _: pytest.fail("computed"))
    main("dpo", *small_run("model", "dpo/pairs.jsonl"), "--steps", 5, "--output", "new")
    assert_same_metrics(folder / "new", CURVES["dpo"], ignore="accurac")


def test_its_relative_paths_can_be_given_anew(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(SystemExit):
        main("sft", "--resume", "released/sft", "--model", "released/model")
    assert "pass --data NEW_PATH" in capsys.readouterr().err
    paths = ["--model", "released/model", "--data", "released/data.jsonl"]
    main("sft", "--resume", "released/sft", *paths)
    assert_same_metrics(folder / "sft", CURVES["sft"])


def test_other_tokens_get_a_warning_and_a_new_option_a_refusal(folder, capsys):
    with pytest.raises(SystemExit):
        main("sft", "--resume", "sft", "--grad-noise", 0.01)
    assert "started with --grad-noise 0.0" in capsys.readouterr().err
    write_rows(folder / "data.jsonl", PAIRS[:-2])
    main("sft", "--resume", "sft")
    assert "warning: the data's tokens" in capsys.readouterr().err
    assert len(curve(folder / "sft", "loss")) == 5


@pytest.mark.parametrize("script", FLAGS)
def test_every_flag_still_parses_and_has_its_default(script, monkeypatch):
    def check(parser, _):
        defaults = vars(parser.parse_args([]))
        for flag, old in FLAGS[script].items():
            assert defaults[old["dest"]] == old["default"], flag
            values = [[str(choice)] for choice in old["choices"] or [1]]
            values += {"?": [[]], "+": [["1", "1"]]}.get(old["nargs"], [])
            for value in [[]] if old["nargs"] == 0 else values:
                parser.parse_args([flag, *value])
        raise StopIteration

    monkeypatch.setattr(Options, "parse", check)
    with pytest.raises(StopIteration):
        main(script)
