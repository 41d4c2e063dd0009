"""A TRL that the tests have never seen, made by changing the installed one."""

import functools
import re
from pathlib import Path
from types import MethodType

import pytest
import torch
import trl
from trl.trainer import utils

from fastalign.integrations.trl import contract, patch
from tests.integrations.models import batch
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import make_trainer, train_patched

ROOT = Path(__file__).parents[3]


@pytest.fixture
def newer(monkeypatch):
    """Call it with `change(output)` to alter what TRL's head returns."""
    monkeypatch.setattr(trl, "__version__", "1.99.0.dev0")
    add_head = utils.add_fused_lm_head

    def install(change):
        @functools.wraps(add_head)
        def add(model, **settings):
            add_head(model, **settings)
            stock = model.forward

            def forward(self, *, token_weights=None, **kwargs):
                return change(stock(**kwargs))

            model.forward = MethodType(forward, model)

        monkeypatch.setattr(utils, "add_fused_lm_head", add)

    return install


def test_a_newer_trl_gets_a_warning_and_trains(newer, tmp_path):
    expected, trainer = train(make_trainer("DPO", tmp_path)), make_trainer("DPO", tmp_path)
    with pytest.warns(UserWarning, match=r"tested up to TRL .*1\.99\.0"):
        assert_same_training(train_patched(trainer), expected)


@pytest.mark.filterwarnings("ignore:fastalign is tested up to|`label_smoothing_factor` is")
def test_smoothing_is_refused_and_a_new_keyword_once_it_is_used(newer, tmp_path):
    trainer, inputs = make_trainer("DPO", tmp_path), batch() | {"fused_lm_head": True}
    newer(lambda output: output)
    state = torch.get_rng_state()
    patch(trainer)
    assert torch.equal(torch.get_rng_state(), state)
    trainer.model(**inputs, token_weights=None)
    with pytest.raises(NotImplementedError, match="does not know token_weights"):
        trainer.model(**inputs, token_weights=torch.ones(4, 9))
    with pytest.raises(NotImplementedError, match="only on the tested releases"):
        patch(make_trainer("SFT", tmp_path, label_smoothing_factor=0.2))


@pytest.mark.parametrize(
    "change",
    [
        lambda output: {**output, "log_probs": output.log_probs.roll(1, 1)},
        lambda output: {**output, "entropy": output.entropy / 0.693},
        lambda output: {**output, "ranks": output.is_top1},
    ],
    ids=["shifted", "in-bits", "a-new-field"],
)
def test_another_output_is_an_error(change, newer):
    newer(change)
    with pytest.raises(NotImplementedError, match="its head takes or returns something else"):
        contract.check_trl()


def test_what_is_missing_or_new_is_named(tmp_path, monkeypatch):
    trainer = make_trainer("GRPO", tmp_path)
    del trainer._entropy_bonus_enabled
    with pytest.raises(NotImplementedError, match="GRPOTrainer has no _entropy_bonus_enabled"):
        patch(trainer)
    monkeypatch.setattr(utils, "add_fused_lm_head", lambda model, top_k=None: None)
    with pytest.raises(NotImplementedError, match=r"settings of its head differ in .*top_k"):
        patch(trainer)
    monkeypatch.delattr(utils, "add_fused_lm_head")  # as in TRL 1.14
    with pytest.raises(NotImplementedError, match=r"has no add_fused_lm_head\. Install 'trl>="):
        patch(trainer)


def test_the_tested_releases_are_those_that_get_installed():
    assert contract.is_tested()
    oldest, newest = (".".join(map(str, x)) for x in (contract.OLDEST, contract.NEWEST))
    declared = re.findall(r'"trl>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    assert declared == [oldest, newest, newest]  # the extras trl, examples and peers
    assert f"TRL ?= {oldest}.0" in (ROOT / "Makefile").read_text()
