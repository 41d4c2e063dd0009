"""The script that is there to be copied, against DPO on the model's own logits."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "simple_dpo.py"


def test_it_trains_and_its_loss_is_dpos(tiny_model, tmp_path, capsys):
    script = tmp_path / SCRIPT.name
    source = SCRIPT.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    script.write_text(
        source.replace(
            "    optimizer.step()", "    before = copy.deepcopy(model)\n    optimizer.step()"
        )
    )
    names = runpy.run_path(str(script))
    assert capsys.readouterr().out.startswith("step 1: loss 0.693")
    batch = copy.copy(names["batch"])
    labels = batch.pop("labels")[:, 1:]
    assert names["tokenizer"].decode(labels[-1][labels[-1] >= 0]) == names["drawn"][-1][2] + "</s>"

    def sums(model):
        logits = model(**batch).logits[:, :-1].double()
        return -torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none").sum(1)

    chosen, rejected = (sums(names["before"]) - sums(names["reference_model"])).chunk(2)
    wanted = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean().item()
    assert names["loss"].item() == pytest.approx(wanted, abs=1e-5)
    assert wanted < 0.69
