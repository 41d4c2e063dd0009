"""The manual's recipe for a plain `Trainer`, run from its own text."""

import pytest
from transformers import Trainer, TrainingArguments

from tests.integrations.models import VOCAB, Operators, batch, tiny_model
from tests.integrations.trl.trainers import ARGUMENTS, assert_same_training, train
from tests.test_docs import ROOT, snippets


def test_it_takes_the_steps_of_the_stock_trainer(tmp_path):
    namespace = {}
    exec("".join(snippets(ROOT / "docs/trl.md")), namespace)
    rows = batch(rows=16)
    data = [{name: values[row] for name, values in rows.items()} for row in range(16)]
    args = TrainingArguments(tmp_path, gradient_accumulation_steps=2, **ARGUMENTS)
    stock, ours = (
        kind(tiny_model("gemma2"), args, train_dataset=data)
        for kind in (Trainer, namespace["FusedTrainer"])
    )
    with Operators() as seen:
        got = train(ours)
    assert (4, 9, VOCAB) not in seen.shapes
    assert_same_training(got, train(stock))
    assert ours.evaluate(data)["eval_loss"] == pytest.approx(stock.evaluate(data)["eval_loss"])
